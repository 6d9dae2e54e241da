import resource
import signal

import pytest
import torch

from outsize.errors import DataError, StorageError
from outsize.volumes.files.raw import RawArray
from outsize.volumes.graph import Value
from outsize.volumes.running.holders import spill

SHAPE = (1, 4, 6, 300, 128)
PART = (slice(0, 1), slice(0, 4), slice(1, 5), slice(7, 290), slice(0, 128))


@pytest.fixture
def spilled(tmp_path):
    value = Value(0, SHAPE, torch.float32, axes=3, volume=True, requires_grad=False)
    with spill(value, SHAPE, tmp_path, for_cpu=True) as array:
        yield array, array.laid_out(torch.empty(SHAPE)[PART].shape, lambda s, _: torch.randn(s))


def test_a_kernel_moves_large_tiles_to_and_from_their_place(spilled, monkeypatch):
    (array, tile), expected = spilled, torch.zeros(SHAPE)
    expected[PART] = tile
    with monkeypatch.context() as patch:
        patch.setattr(RawArray, "_runs", pytest.fail)
        array.write(PART, tile)
        array.read(PART, tile.zero_())
    assert torch.equal(tile, expected[PART])
    array.read([slice(None)] * 5, found := torch.empty(SHAPE))
    assert torch.equal(found, expected)


def test_a_failed_transfer_is_reported_with_its_cause(spilled):
    array, tile = spilled
    array.file.truncate(array.nbytes // 2)
    with pytest.raises(DataError, match="was cut short"):
        array.read(PART, tile)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (array.nbytes // 2, limits[1]))
    try:
        with pytest.raises(StorageError, match="File too large"):
            array.write(PART, tile)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
