import tracemalloc

import pytest
import torch

from outsize.errors import OutsizeError
from outsize.feed.scratch import ScratchFile, scratch_folder
from outsize.feed.spool import Spool

WINDOW = 1 << 17  # 8,192 rows


@pytest.fixture
def filled(tmp_path):
    files = []

    def filled(count, piece=10_000, seed=0):
        files.append(ScratchFile(tmp_path))
        spool = Spool(files[-1], seed, WINDOW)
        for start in range(0, count, piece):
            ids = torch.arange(start, min(start + piece, count))
            spool.append({"id": ids, "pair": torch.stack([ids, -ids], dim=1).float()})
        return spool

    yield filled
    for file in files:
        file.__exit__()


def order(spool, size=500, epoch=0):
    return torch.cat([batch["id"] for batch in spool.batches(size, epoch)])


@pytest.mark.parametrize(("count", "size"), [(1, 4), (8192, 1024), (30_001, 700), (30_001, 20_000)])
def test_every_row_comes_once_and_whole(filled, count, size):
    batches = list(filled(count).batches(size))
    assert [len(batch["id"]) for batch in batches] == [
        len(part) for part in torch.arange(count).split(size)
    ]
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(count))
    assert all(torch.equal(batch["pair"][:, 1], -batch["id"].float()) for batch in batches)


def test_order_depends_on_seed_and_epoch_and_on_nothing_else(filled):
    first = order(filled(20_000))
    assert torch.equal(first, order(filled(20_000, piece=333), size=77))
    assert (first == order(filled(20_000), epoch=1)).sum() < 20
    assert (first == order(filled(20_000, seed=1))).sum() < 20


def test_every_batch_of_a_sorted_file_samples_all_of_it(filled):
    count = 25 * 8192
    for batch in filled(count).batches(1024):
        assert torch.bincount(batch["id"] * 4 // count).tolist() == pytest.approx([256] * 4, abs=64)
        # Neighbours in the file, such as one user's rows, do not travel together.
        assert len(torch.unique(batch["id"] // 16)) > 940


def test_memory_does_not_grow_with_the_rows(filled):
    def peak(count):
        tracemalloc.start()
        assert sum(len(batch["id"]) for batch in filled(count).batches(1000)) == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(600_000) < 1.2 * peak(30_000)


def test_scratch_files_leave_nothing_behind(filled, tmp_path):
    order(filled(100))
    assert not list(tmp_path.iterdir())


def test_scratch_goes_beside_the_output_unless_tmpdir_is_set(tmp_path, monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    assert scratch_folder(tmp_path / "models" / "new") == tmp_path
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(OutsizeError, match=r"scratch file in .*absent: No such file.*Set TMPDIR"):
        ScratchFile(scratch_folder(tmp_path))
