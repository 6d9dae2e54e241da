"""What an on-disk table's folder holds, and who may open it."""

import copy
import errno
import gc
import io
import json
import os
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode, in_kernel_invocation_manager

from outsize import optim
from outsize.errors import ArgumentError, StorageError, UnsupportedError
from outsize.storage import checksums
from outsize.storage.checksums import write_document
from outsize.tables import Embedding
from outsize.train.snapshots import load, save

ROWS, WIDTH, MEMORY = 3000, 8, "64KiB"


def build(path=None, rows=ROWS, make=optim.Adam, **options):
    # A sharded table in memory draws from initialisers as one on disk does; a plain one as torch.
    options = {"sharded": not path, **options}
    table = Embedding(rows, WIDTH, path=path, memory=path and MEMORY, **options)
    nn.init.normal_(table.weight, std=0.5)  # as a model's constructor would
    return {"model": table, "optimizer": make(table.parameters(), lr=0.1)}


def adagrad(parameters, lr):
    return optim.Adagrad(parameters, lr, lr_decay=0.1, initial_accumulator_value=0.3)


def train(parts, steps):
    for step in steps:
        ids = torch.randint(ROWS, (90,), generator=torch.Generator().manual_seed(step))
        parts["model"](ids).square().sum().backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
    return torch.cat([parts["model"].take(ids) for ids in torch.arange(ROWS).split(200)])


def size_of(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


@pytest.mark.parametrize("rows", [ROWS, None])
def test_a_reopened_table_goes_on_with_its_rows_seed_and_state(rows, tmp_path):
    expected = train(build(rows=rows, seed=3), range(20))
    parts = build(tmp_path, rows, seed=3)
    train(parts, range(7))
    parts["model"].close()
    with pytest.raises(StorageError, match="is closed"):
        parts["model"](torch.tensor([1]))
    parts = build(tmp_path, rows)
    train(parts, range(7, 14))
    del parts  # Dropping the table flushes it too.
    assert torch.equal(train(build(tmp_path, rows), range(14, 20)), expected)


def test_each_kind_of_optimizer_keeps_its_own_state(tmp_path):
    kinds = (optim.Adagrad, optim.RowwiseAdagrad, optim.SGD, optim.Adam)
    table = build(seed=1)["model"]
    optimizers = {make: make(table.parameters(), lr=0.1) for make in kinds}
    for turn, make in enumerate(kinds * 2):
        expected = train({"model": table, "optimizer": optimizers[make]}, [turn, turn + 1])
        parts = build(tmp_path / "table", make=make, seed=1)
        assert torch.equal(train(parts, [turn, turn + 1]), expected)
        save(tmp_path / str(turn), **parts)
        parts["model"].close()
        if turn == 5:  # Its state has the name of Adagrad's.
            later = [build(path, make=make) for path in (None, tmp_path / "other")]
            for parts in later:
                load(tmp_path / "5", **parts)
            assert torch.equal(*(train(parts, [9]) for parts in later))


def test_disk_use_follows_the_rows_that_changed(tmp_path):
    table = Embedding(10**9, 128, path=tmp_path, memory="1MiB")
    assert size_of(tmp_path) <= 16 << 10
    ids = torch.arange(1, 1001) * 10**6 - 1
    for turn in range(12):
        table.put(ids, torch.full((1000, 128), float(turn)))
        table.flush()
        assert size_of(tmp_path) < 2.2 * 1000 * 512


@pytest.mark.parametrize("rows", [ROWS, None])
@pytest.mark.parametrize(("source", "target"), [("a", "a"), ("a", "b"), ("a", None), (None, "b")])
def test_snapshots_roll_back_and_move_between_kinds(source, target, rows, tmp_path):
    expected = train(build(None, rows, adagrad, seed=3), range(16))
    parts = build(source and tmp_path / source, rows, adagrad, seed=3)
    at_snapshot = train(parts, range(8))
    save(tmp_path / "snapshots", **parts)
    train(parts, range(100, 110))
    parts["model"].close()
    if source != target:
        shutil.rmtree(tmp_path / "a", ignore_errors=True)

    parts = build(target and tmp_path / target, rows, adagrad)
    load(tmp_path / "snapshots", **parts)
    if target:  # The table's own folder has gone back too, and needs no snapshot.
        shutil.rmtree(tmp_path / "snapshots")
        shutil.copytree(tmp_path / target, tmp_path / "copy")
        assert torch.equal(train(build(tmp_path / "copy", rows, adagrad), []), at_snapshot)
    assert torch.equal(train(parts, range(8, 16)), expected)


def test_weights_loaded_alone_bring_no_optimizer_state(tmp_path):
    parts = build(tmp_path / "a")
    train(parts, range(5))
    save(tmp_path / "snapshots", **parts)
    results = []
    for parts in (build(sharded=False), build(tmp_path / "b")):
        load(tmp_path / "snapshots", model=parts["model"])
        results.append(train(parts, range(5)))
    assert torch.equal(*results)


def test_damage_is_named_when_it_is_read_and_a_snapshot_repairs_it(tmp_path, caplog):
    parts = build(tmp_path / "table")
    train(parts, range(5))
    save(tmp_path / "snapshots", **parts)
    good = train(parts, [5])
    save(tmp_path / "snapshots", **parts)
    parts["model"].close()
    newest = json.loads((tmp_path / "table/table.json").read_text())["shares"][0]["segments"][-1]
    path = tmp_path / f"table/segments/{newest[0]}.rows"
    with path.open("r+b") as file:
        file.write(b"oops")

    parts = build(tmp_path / "table")
    with pytest.raises(StorageError, match=f"{path} is damaged"):
        train(parts, [])
    load(tmp_path / "snapshots", **parts)
    assert path.name in caplog.text
    assert torch.equal(train(parts, []), good)


def test_what_would_lose_data_is_refused(tmp_path):
    path = tmp_path / "table"
    table = Embedding(ROWS, WIDTH, path=path)
    with pytest.raises(StorageError, match="in use by another table of this process"):
        Embedding(ROWS, WIDTH, path=path)
    for act in (copy.deepcopy, Embedding.half, lambda t: torch.save(t.state_dict(), io.BytesIO())):
        with pytest.raises(UnsupportedError, match=r"outsize\.train\.save"):
            act(table)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(UnsupportedError, match=r"outsize\.optim"):
        torch.optim.SGD(table.parameters()).step()
    table.close()

    for shape, dtype in ((None, WIDTH), None), ((ROWS, 4), None), ((ROWS, WIDTH), torch.bfloat16):
        with pytest.raises(ArgumentError, match="is 3000 × 8 of float32, not"):
            Embedding(*shape, dtype=dtype, path=path)
    with pytest.raises(ArgumentError, match="holds other files"):
        Embedding(ROWS, WIDTH, path=tmp_path)
    with pytest.raises(ArgumentError, match="is a file"):
        Embedding(ROWS, WIDTH, path=path / "table.json")
    with pytest.raises(ArgumentError, match="Give path= as well"):
        Embedding(ROWS, WIDTH, memory="1GiB")
    with pytest.raises(UnsupportedError, match="has no path="):
        Embedding(ROWS, WIDTH).flush()

    with pytest.raises(ArgumentError, match="more elements than torch can count"):
        Embedding(2**62, 2, path=tmp_path / "endless")
    assert not (tmp_path / "endless").exists()

    manifest = path / "table.json"
    manifest.unlink()
    with mock.patch.object(checksums, "VERSION", 3):
        write_document(manifest, "outsize.table", {})
    with pytest.raises(StorageError, match=r'version 3 of the format "outsize\.table"'):
        Embedding(ROWS, WIDTH, path=path)
    manifest.unlink()
    with pytest.raises(StorageError, match=r"table\.json is missing"):
        Embedding(ROWS, WIDTH, path=path)


def test_a_table_whose_folder_was_deleted_leaves_its_successor_alone(tmp_path):
    old = build(tmp_path / "table")
    train(old, range(2))
    shutil.rmtree(tmp_path / "table")
    new = build(tmp_path / "table")
    expected = train(new, range(3))
    new["model"].close()
    with pytest.raises(StorageError, match="was deleted or moved while it was open"):
        old["model"].flush()
    del old
    assert torch.equal(train(build(tmp_path / "table"), []), expected)


def test_a_table_whose_folder_was_moved_leaves_its_successor_alone(tmp_path):
    other = build(tmp_path / "other")
    expected = train(other, range(3))
    other["model"].close()
    old = build(tmp_path / "table")
    old["model"].put(torch.tensor([1]), torch.ones(1, WIDTH))
    (tmp_path / "table").rename(tmp_path / "aside")
    (tmp_path / "other").rename(tmp_path / "table")
    with pytest.raises(StorageError, match="was deleted or moved while it was open"):
        old["model"].flush()
    del old
    assert torch.equal(train(build(tmp_path / "table"), []), expected)


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_load_that_fails_leaves_the_table_its_own_seed(tmp_path, monkeypatch):
    save(tmp_path / "snapshots", model=Embedding(ROWS, WIDTH, seed=1, sharded=True))
    parts = build(tmp_path / "table", seed=2)
    expected = train(parts, range(2))
    monkeypatch.setattr(os, "link", no_space)
    with pytest.raises(StorageError, match="No space"):
        load(tmp_path / "snapshots", model=parts["model"])
    parts["model"].close()
    assert torch.equal(train(build(tmp_path / "table"), []), expected)


@pytest.mark.parametrize("within", [lambda _: nullcontext(), in_kernel_invocation_manager])
def test_a_table_that_is_dropped_while_torch_traces_is_flushed(within, tmp_path):
    parts = build(tmp_path)
    expected = train(parts, range(2))
    with FakeTensorMode() as mode, torch.device("meta"), within(mode):
        del parts
        gc.collect()
    assert torch.equal(train(build(tmp_path), []), expected)


def test_pretrained_rows_that_were_cut_short_are_not_continued_from(tmp_path, monkeypatch):
    rows = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    write = os.write

    def fill_up(descriptor, data):
        is_full = len(list(tmp_path.glob("segments/*.rows"))) > 2
        return (no_space if is_full else write)(descriptor, data)

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fill_up)
        with pytest.raises(StorageError, match="No space") as failure:
            Embedding.from_pretrained(rows, path=tmp_path, memory=MEMORY)
    del failure  # Its traceback kept the table alive.
    table = Embedding.from_pretrained(rows, path=tmp_path)
    assert torch.equal(table.take(torch.arange(ROWS)), rows)


@pytest.mark.parametrize("resumes", [False, True])
def test_the_count_of_steps_is_dropped_with_the_state(resumes, tmp_path):
    used, fresh = build(tmp_path / "a"), build(tmp_path / "b")
    train(used, range(5))
    save(tmp_path / "weights", model=used["model"])
    for parts in (used, fresh):
        load(tmp_path / "weights", model=parts["model"])
    if resumes:
        load(save(tmp_path / "run", **used), **used)
    assert torch.equal(train(used, range(3)), train(fresh, range(3)))


def test_a_flush_in_the_middle_of_a_step_does_not_hide_it_from_the_next(tmp_path):
    table, ids = Embedding(100, 2, path=tmp_path / "table"), torch.arange(3)
    optimizer, before = optim.SGD(table.parameters(), lr=1), table.take(ids)
    loss = table(ids).sum()
    for action in (loss.backward, optimizer.step, optimizer.step, optimizer.zero_grad):
        table.flush()
        action()
    table.close()
    assert torch.equal(Embedding(100, 2, path=tmp_path / "table").take(ids), before - 1 - 1)
