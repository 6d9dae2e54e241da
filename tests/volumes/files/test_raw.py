import os
import resource

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outsize.errors import DataError, StorageError
from outsize.volumes.files import raw
from outsize.volumes.files.raw import RawArray


@st.composite
def regions(draw, shape):
    ends = [sorted(draw(st.integers(0, size)) for _ in range(2)) for size in shape]
    return tuple(slice(None) if draw(st.booleans()) else slice(*pair) for pair in ends)


@given(st.data())
def test_regions_are_read_and_written_as_in_a_tensor(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=5))
    order = data.draw(st.permutations(range(len(shape))))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.uint8, torch.int64]))
    expected = torch.zeros(shape, dtype=dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(raw, "PIECE_BYTES", data.draw(st.sampled_from([8, 64, 1 << 20])))
        patch.setattr(raw, "_GAP_BYTES", data.draw(st.sampled_from([0, 16, 1 << 13])))
        patch.setattr(raw, "_MOST_RUNS", data.draw(st.sampled_from([1, 3, 1000])))
        with RawArray.scratch(tmp_path_factory.getbasetemp(), shape, dtype, order=order) as array:
            for _ in range(3):
                region = data.draw(regions(shape))
                expected[region] = torch.randint(1, 100, expected[region].shape).to(dtype)
                array.write(region, expected[region])
                region = data.draw(regions(shape))
                kind = data.draw(st.sampled_from([dtype, torch.float64]))
                out = torch.full(expected[region].shape, 111, dtype=kind)
                array.read(region, out)
                assert torch.equal(out, expected[region].to(kind))
            stored = expected.permute(order).flatten().contiguous().view(torch.uint8)
            assert os.pread(array.file.fileno(), 1 << 20, 0) == stored.numpy().tobytes()


def test_offsets_go_past_32_bits(tmp_path):
    with RawArray((tmp_path / "sparse").open("w+b", buffering=0), [2048] * 3, torch.int16) as array:
        corner, values = [slice(2046, 2048)] * 3, torch.arange(1, 9).view(2, 2, 2)
        array.write(corner, values)
        array.read(corner, out := torch.empty_like(values))
    assert torch.equal(out, values)
    assert (tmp_path / "sparse").stat().st_size == 2 * 2048**3


def test_a_scratch_array_has_no_name_and_no_room_is_found_at_once(tmp_path):
    with RawArray.scratch(tmp_path, [4], torch.float32):
        assert not list(tmp_path.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"cannot write 4\.0 GiB to a scratch file in"):
            RawArray.scratch(tmp_path, [1024] * 3, torch.float32)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_file_that_shrinks_is_an_error_and_not_a_signal(tmp_path):
    with RawArray.scratch(tmp_path, [100], torch.float32) as array:
        array.file.truncate(10)
        with pytest.raises(DataError, match="was cut short"):
            array.read([slice(None)], torch.empty(100))
