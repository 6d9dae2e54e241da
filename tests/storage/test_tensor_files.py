import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outsize.storage import tensor_files
from outsize.storage.checksums import DamagedError
from outsize.storage.tensor_files import DTYPES, map_tensors, write_tensors


@pytest.fixture
def tensors():
    return {str(dtype): (torch.rand(3, 5) * 100).to(dtype) for dtype in reversed(DTYPES)} | {
        "scalar": torch.tensor(2.5),
        "no rows": torch.zeros(0, 8),
        "transposed": torch.rand(7, 9).t(),
        "column": torch.rand(11, 3)[:, 1],
        "trained": torch.nn.Parameter(torch.rand(2)),
    }


def test_the_safetensors_library_reads_what_is_written_in_chunks(tmp_path, tensors, monkeypatch):
    monkeypatch.setattr(tensor_files, "_CHUNK_BYTES", 20)
    write_tensors(tmp_path / "file", tensors)
    assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
    mapped = map_tensors(tmp_path / "file")
    assert_close(mapped, tensors, rtol=0, atol=0)
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in mapped.values())


def test_a_file_from_the_safetensors_library_is_mapped(tmp_path, tensors):
    save_file({k: v.contiguous() for k, v in tensors.items()}, tmp_path / "file", {"by": "them"})
    assert_close(map_tensors(tmp_path / "file"), tensors, rtol=0, atol=0)


def test_writing_to_a_mapped_tensor_does_not_reach_the_file(tmp_path):
    write_tensors(tmp_path / "file", {"rows": torch.ones(4, 4)})
    map_tensors(tmp_path / "file")["rows"].zero_()
    assert map_tensors(tmp_path / "file")["rows"].sum() == 16


def test_a_file_far_larger_than_memory_is_mapped(tmp_path):
    size = 1 << 40
    header = f'{{"rows":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}}}}'.encode()
    with (tmp_path / "file").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(size - 1, 1)
        file.write(b"\x07")
    rows = map_tensors(tmp_path / "file")["rows"]
    (tmp_path / "file").unlink()
    assert rows[-2:].tolist() == [0, 7]


@pytest.mark.parametrize("kept", [0, 4, 20, 4100])
def test_a_truncated_file_is_named(tmp_path, kept):
    write_tensors(tmp_path / "file", {"rows": torch.ones(4, 4)})
    (tmp_path / "file").write_bytes((tmp_path / "file").read_bytes()[:kept])
    with pytest.raises(DamagedError, match="file is not a whole safetensors file"):
        map_tensors(tmp_path / "file")
