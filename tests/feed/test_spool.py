import tracemalloc

import pytest
import torch

from outsize.errors import OutsizeError
from outsize.feed.order import Span
from outsize.feed.scratch import ScratchFile
from outsize.feed.spool import Spool
from outsize.storage.scratch import scratch_folder

WINDOW = 1 << 17  # 8,192 rows


@pytest.fixture
def filled(tmp_path):
    files = []

    def filled(count, piece=10_000):
        files.append(ScratchFile(tmp_path))
        spool = Spool(files[-1], window_bytes=WINDOW)
        for start in range(0, count, piece):
            ids = torch.arange(start, min(start + piece, count))
            spool.append({"id": ids, "pair": torch.stack([ids, -ids], dim=1).float()})
        spool.finish()
        return spool

    yield filled
    for file in files:
        file.close()


def batches(spool, size, epoch=0, seed=0, shuffle=True):
    for start in range(0, len(spool), size):
        yield spool.read(Span(seed, shuffle, epoch, start, min(start + size, len(spool))))


def order(spool, size=500, **options):
    return torch.cat([batch["id"] for batch in batches(spool, size, **options)])


@pytest.mark.parametrize(("count", "size"), [(1, 4), (8192, 1024), (30_001, 700), (30_001, 20_000)])
def test_every_row_comes_once_and_whole(filled, count, size):
    found = list(batches(filled(count), size))
    assert [len(batch["id"]) for batch in found] == [
        len(part) for part in torch.arange(count).split(size)
    ]
    assert sorted(torch.cat([batch["id"] for batch in found]).tolist()) == list(range(count))
    assert all(torch.equal(batch["pair"][:, 1], -batch["id"].float()) for batch in found)


def test_order_depends_on_seed_and_epoch_and_on_nothing_else(filled):
    first = order(filled(20_000))
    assert torch.equal(first, order(filled(20_000, piece=333), size=77))
    assert (first == order(filled(20_000), epoch=1)).sum() < 20
    assert (first == order(filled(20_000), seed=1)).sum() < 20


def test_every_batch_of_a_sorted_file_samples_all_of_it(filled):
    count = 25 * 8192
    for batch in batches(filled(count), 1024):
        assert torch.bincount(batch["id"] * 4 // count).tolist() == pytest.approx([256] * 4, abs=64)
        # Neighbours in the file, such as one user's rows, do not travel together.
        assert len(torch.unique(batch["id"] // 16)) > 940


@pytest.mark.parametrize("count", [5, 8192, 8193, 30_001])
def test_file_order_is_kept_unless_shuffled(filled, count):
    assert torch.equal(order(filled(count), 777, shuffle=False), torch.arange(count))


@pytest.mark.parametrize("count", [8193, 16_383, 30_001])
def test_any_position_can_be_read_without_those_before_it(filled, count):
    spool = filled(count)
    for epoch in range(4):  # the short block falls in a different window each time
        whole = order(spool, count, epoch=epoch)
        assert torch.equal(whole.sort().values, torch.arange(count))
        windows = -(-count // 8192)
        edges = [count * at // windows for at in range(1, windows)]
        for start in [
            count - 1,
            *(edge + near for edge in edges for near in range(40, -40, -1)),
            0,
        ]:
            assert spool.read(Span(0, True, epoch, start, start + 1))["id"] == whole[start]


def test_the_last_batches_of_a_sorted_file_are_as_mixed_as_the_first(filled):
    last = order(filled(4 * 8192 + 8))[-512:]
    assert torch.bincount(last // 8194).tolist() == pytest.approx([128] * 4, abs=40)


def test_memory_does_not_grow_with_the_rows(filled):
    def peak(count):
        tracemalloc.start()
        assert sum(len(batch["id"]) for batch in batches(filled(count), 1000)) == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(300_000) < 1.2 * peak(30_000)


def test_scratch_files_leave_nothing_behind(filled, tmp_path):
    order(filled(100))
    assert not list(tmp_path.iterdir())


def test_scratch_goes_beside_the_output_unless_tmpdir_is_set(tmp_path, monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    assert scratch_folder(tmp_path / "models" / "new") == tmp_path
    monkeypatch.setenv("TMPDIR", str(tmp_path / "chosen"))
    assert scratch_folder(tmp_path / "new") == tmp_path
    (tmp_path / "chosen").mkdir()
    assert scratch_folder(tmp_path / "new") == tmp_path / "chosen"
    with pytest.raises(OutsizeError, match=r"scratch file in .*absent: No such file.*Set TMPDIR"):
        ScratchFile(tmp_path / "absent")


@pytest.mark.parametrize(("count", "rows"), [(0, 10), (100, 7), (9000, 100), (9000, 10**6)])
def test_a_scan_gives_every_row_once(filled, count, rows):
    spool = filled(count)
    batches = list(spool.scan(rows, ()))
    assert all(0 < len(batch["id"]) <= rows for batch in batches)
    assert sorted(n for batch in batches for n in batch["id"].tolist()) == [*range(count)]
    for batch, part in zip(batches, spool.scan(rows, ["id"]), strict=True):
        assert [*part] == ["pair"]
        assert torch.equal(part["pair"][:, 0].long(), batch["id"])
