"""Damaged blocks of a segment are rebuilt, for a few percent of disk."""

import errno
import os

import numpy as np
import pytest

from outsize.segments.chain import find_damage
from outsize.segments.files import add_parity, repair, write_segment
from outsize.segments.records import Batch, Column, fingerprints

LAYOUT = (Column("weight", "float32", (19,)),)


def written(folder, rows):
    records = np.random.default_rng(0).integers(256, size=(rows, 76), dtype=np.uint8)
    cuts = np.split(np.arange(rows), [1, 3, 100, 20_000])
    batches = (Batch(ids, records[ids], fingerprints([records[ids]])) for ids in cuts)
    [segment] = write_segment(folder, LAYOUT, batches, with_parity=True)
    return segment, *(folder / name for name in segment.names())


@pytest.mark.parametrize("rows", [1, 300, 30_000])
def test_any_one_block_is_rebuilt(rows, tmp_path):
    segment, *files, _ = written(tmp_path, rows)
    for path in files:
        whole = path.read_bytes()
        last = (len(whole) - 1) // 4096 * 4096
        for start in {0, last // 8192 * 4096, last}:
            block = bytes(byte ^ 0xFF for byte in whole[start : start + 4096])
            path.write_bytes(whole[:start] + block + whole[start + 4096 :])
            assert repair(segment, tmp_path) == [path]
            assert path.read_bytes() == whole
        path.write_bytes(whole[:last])
        assert repair(segment, tmp_path) == [path]
        assert path.read_bytes() == whole
    assert repair(segment, tmp_path) == []


def test_a_block_that_the_disk_cannot_read_is_rebuilt(tmp_path, monkeypatch):
    segment, _, rows, _ = written(tmp_path, 300)
    whole = rows.read_bytes()
    rows.write_bytes(whole[:4096] + b"?" * 4096 + whole[8192:])

    def failing(real, size_of):
        def read(descriptor, what, start):
            if os.fstat(descriptor).st_size == len(whole) and start <= 4096 < start + size_of(what):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(descriptor, what, start)

        return read

    monkeypatch.setattr(os, "pread", failing(os.pread, int))
    monkeypatch.setattr(os, "preadv", failing(os.preadv, lambda buffers: len(buffers[0])))
    assert repair(segment, tmp_path) == [rows]
    assert rows.read_bytes() == whole


def test_parity_is_small_and_the_same_when_added_later(tmp_path):
    segment, *_, parity = written(tmp_path, 30_000)
    assert len(first := parity.read_bytes()) < 0.035 * sum(segment.sizes().values())
    parity.unlink()
    add_parity(segment, tmp_path)
    assert parity.read_bytes() == first


def test_damaged_parity_harms_no_whole_file(tmp_path):
    segment, *_, parity = written(tmp_path, 300)
    for junk in (b"?" * parity.stat().st_size, b"?" * 20, b""):
        parity.write_bytes(junk)
        assert repair(segment, tmp_path) == []
    assert find_damage(tmp_path, segment) is None
