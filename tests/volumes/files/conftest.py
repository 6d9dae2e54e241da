import pytest
import torch

from outsize.volumes.files import create_volume, open_volume


@pytest.fixture
def scan(tmp_path):
    def scan(source, axes=3):
        """All the values as a model gets them, and the closed file."""
        with open_volume(source, scratch=tmp_path, axes=axes) as volume:
            whole = torch.empty(volume.shape, dtype=torch.float64)
            volume.read([slice(None)] * whole.ndim, whole)
            region = tuple(slice(size // 3, size - size // 4) for size in volume.shape)
            volume.read(region, part := torch.empty(whole[region].shape, dtype=torch.float64))
        assert torch.equal(part, whole[region])
        return whole.numpy(), volume

    return scan


@pytest.fixture
def convert(tmp_path, scan):
    def convert(source, name, axes=3, dtype=torch.float32, change=lambda x: x):
        values, like = scan(source, axes)
        values = change(torch.from_numpy(values)).to(dtype)
        with create_volume(
            tmp_path / name, values.shape, dtype, like=like, scratch=tmp_path
        ) as out:
            out.write([slice(None)] * values.ndim, values)
        return tmp_path / name

    return convert
