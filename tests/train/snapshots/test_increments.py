"""Snapshots write only changed rows, stay bounded, and survive damage and failed writes."""

import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from outsize import optim
from outsize.errors import StorageError
from outsize.storage import checksums
from outsize.storage.checksums import write_document
from outsize.tables import Embedding
from outsize.train.snapshots import load, save

ROWS, WIDTH = 5000, 128


def own_bytes(snapshot):
    """Of the segments that it shares with no other snapshot."""
    files = [path.stat() for path in snapshot.glob("segments/*")]
    return sum(file.st_size for file in files if file.st_nlink == 1)


def restored(path):
    table = Embedding(ROWS, WIDTH)
    load(path, table=table, random_state=False)
    return table.weight


def change(table, count=50):
    table.weight.data[torch.randperm(ROWS)[:count]] += 1


def stepped(table, ids, make):
    optimizer = make(table.parameters(), lr=0.1)
    table(ids).sum().backward()
    optimizer.step()


def reloaded(table, ids):
    table.load_state_dict({"weight": table.weight.detach().index_fill(0, ids, 2)})


def limited(table, ids):
    table.max_norm = 1.0
    table(ids)


@pytest.mark.parametrize(
    "write",
    [
        lambda table, ids: stepped(table, ids, optim.SGD),
        lambda table, ids: stepped(table, ids, torch.optim.SGD),
        lambda table, ids: table.put(ids, -table.take(ids)),
        lambda table, ids: table.put(ids, table.take(ids).roll(2, 1)),
        lambda table, ids: table.weight.detach().numpy().view("i4").__setitem__((ids, 77), 1),
        reloaded,
        limited,
    ],
)
def test_a_change_is_found_however_it_was_made(write, tmp_path):
    table = Embedding(ROWS, WIDTH)
    save(tmp_path, table=table)
    write(table, torch.arange(0, ROWS, 100))
    assert 0 < own_bytes(save(tmp_path, table=table)) <= 0.02 * table.weight.nbytes
    assert torch.equal(restored(tmp_path), table.weight)
    assert own_bytes(save(tmp_path, table=table)) == 0


def test_keys_state_and_torchs_tables_are_incremental_also_after_a_load(tmp_path):
    def build():
        model = nn.ModuleList([Embedding(None, WIDTH), nn.Embedding(ROWS, WIDTH, sparse=True)])
        return {"model": model, "optimizer": optim.Adagrad(model.parameters())}

    def step(parts, ids):
        parts["optimizer"].zero_grad()
        (parts["model"][0](ids * -7919) * parts["model"][1](ids % ROWS)).sum().backward()
        parts["optimizer"].step()

    first, second = build(), build()
    step(first, torch.arange(ROWS))
    whole = own_bytes(save(tmp_path, **first))
    load(tmp_path, **second)
    step(second, torch.arange(ROWS - 25, ROWS + 25))
    assert own_bytes(save(tmp_path, **second)) <= 0.02 * whole
    load(tmp_path, **first)
    for name, part in first.items():
        found, expected = part.state_dict(), second[name].state_dict()
        torch.testing.assert_close(found.get("state", found), expected.get("state", expected))


def test_chains_stay_short_and_pruning_breaks_no_snapshot(tmp_path):
    table, states = Embedding(ROWS, WIDTH), {}
    (tmp_path / "0").mkdir()  # not a snapshot, so not ours to remove
    for step in range(45):
        change(table, 20 if step < 35 else 2000)
        snapshot = save(tmp_path, keep=2, table=table)
        states = {**dict(list(states.items())[-1:]), snapshot: table.weight.detach().clone()}
        files = list(snapshot.glob("segments/*.rows"))
        assert len(files) <= 20
        assert sum(file.stat().st_size for file in files) < 3 * table.weight.nbytes
    assert sorted(tmp_path.iterdir()) == [tmp_path / "0", *states]
    for snapshot, weight in states.items():
        assert torch.equal(restored(snapshot), weight)
        shutil.rmtree(snapshot)


@pytest.mark.parametrize("missing", [False, True])
def test_a_damaged_snapshot_is_named_and_passed_over(missing, tmp_path, caplog):
    table = Embedding(ROWS, WIDTH)
    first, good = save(tmp_path, table=table), table.weight.detach().clone()
    change(table)
    second = save(tmp_path, table=table)
    for path in second.rglob("*.parity"):  # Or the damage would be repaired.
        path.unlink()
    files = [path for path in second.rglob("*.*") if path.stat().st_nlink == 1]
    assert len(files) == 5
    for path in files:
        whole = path.read_bytes()
        path.unlink()
        if not missing:
            path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
        caplog.clear()
        assert torch.equal(restored(tmp_path), good)
        assert f"{path} is {'missing' if missing else 'damaged'}" in caplog.text
        assert f"Falling back to {first}" in caplog.text
        with pytest.raises(StorageError, match="holds no whole snapshot"):
            restored(tmp_path / "2")
        if path != files[-1]:
            path.write_bytes(whole)
    save(tmp_path, keep=2, table=table)
    assert first.exists()  # The damaged one does not count.
    assert torch.equal(restored(tmp_path), table.weight)


@pytest.mark.parametrize("suffix", ["rows", "index"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_damaged_block_in_a_shared_file_costs_no_snapshot(on_disk, suffix, tmp_path, caplog):
    rows, run = torch.randn(ROWS, WIDTH), tmp_path / "run"
    table = Embedding.from_pretrained(rows.clone(), path=tmp_path / "table" if on_disk else None)
    for path in save(run, table=table).rglob("*.parity"):
        path.unlink()  # as release 0.1.0 left it
    for step in range(3):
        table.put(torch.tensor(step), rows[step].neg_())
        save(run, table=table)
    path = max(run.glob(f"4/segments/*.{suffix}"), key=lambda path: path.stat().st_size)
    with path.open("r+b") as file:
        file.seek(8192)
        file.write(b"?" * 4096)
    assert torch.equal(restored(run), rows)
    assert torch.equal(restored(run / "2")[3:], rows[3:])
    assert caplog.text.count(f"Rebuilt damaged blocks of {path}") == 1


def test_a_snapshot_does_not_build_on_a_base_that_lost_a_file(tmp_path):
    table = Embedding(ROWS, WIDTH)
    next(save(tmp_path, table=table).glob("segments/*.rows")).unlink()
    save(tmp_path, table=table)
    assert torch.equal(restored(tmp_path), table.weight)


def test_a_newer_format_is_refused_not_passed_over(tmp_path):
    save(tmp_path, step=1)
    path = save(tmp_path, step=2) / "snapshot.json"
    path.unlink()
    with mock.patch.object(checksums, "VERSION", 7):
        write_document(path, "outsize.snapshot", {})
    with pytest.raises(StorageError, match=r'version 7 of the format "outsize\.snapshot"'):
        load(tmp_path)


def test_a_flipped_bit_in_the_version_is_damage(tmp_path, caplog):
    save(tmp_path, step=1)
    path = save(tmp_path, step=2) / "snapshot.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 3'))
    assert load(tmp_path) == {"step": 1}
    assert f"{path} is damaged" in caplog.text


def test_without_hard_links_files_are_copied(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    table = Embedding(ROWS, WIDTH)
    for _ in range(2):
        change(table)
        save(tmp_path, keep=1, table=table)
    assert torch.equal(restored(tmp_path), table.weight)


def test_small_tables_are_all_written_first_and_then_synced_before_the_commit(
    tmp_path, monkeypatch
):
    written, real_sync = {}, os.fsync

    def sync(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if path.parent.name == "segments" and path.parents[1].name.startswith(".draft"):
            written[path.name] = len(list(path.parent.iterdir()))
        real_sync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    tables = nn.ModuleList(Embedding(rows, WIDTH) for rows in (3, 5, 500))
    names = [path.name for path in save(tmp_path, tables=tables).glob("segments/*")]
    assert len(names) == 7  # The largest has parity.
    assert written == dict.fromkeys(names, 7)


def test_a_segment_that_cannot_be_synced_leaves_no_snapshot(tmp_path, monkeypatch):
    def sync(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").readlink().suffix == ".rows":
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(StorageError, match=r"Input/output error \(.*\.rows\)"):
        save(tmp_path, table=Embedding(3, WIDTH))
    assert not list(tmp_path.iterdir())
