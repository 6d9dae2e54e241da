import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import volumes
from outsize.errors import DataError, OutOfMemoryError


class Opaque(nn.Sequential):
    """It looks at its values, so it cannot be traced."""

    def forward(self, x):
        return super().forward(x) * float(x.abs().max())


def network(kind):
    return kind(nn.Conv3d(1, 8, 3, padding=1), nn.InstanceNorm3d(8), nn.Conv3d(8, 3, 1)).double()


@pytest.mark.parametrize("on_gpu", ["device", "home source"])
@pytest.mark.parametrize("kind", [nn.Sequential, Opaque])
@pytest.mark.first
def test_patches_on_a_gpu_give_the_hosts_result(kind, on_gpu, gpu):
    model, x = network(kind), torch.randn(1, 1, 12, 6, 13, dtype=torch.float64)
    options = {"patch": 8, "mirror": [1], "normalize": True}
    expected = volumes.apply(model, x, **options)
    if on_gpu == "device":
        found = volumes.apply(model, x, device=gpu, **options)
        assert all(parameter.is_cpu for parameter in model.parameters())
    else:
        found = volumes.apply(model.to(gpu), x := x.to(gpu), **options)
    assert found.device == x.device
    assert_close(found.cpu(), expected)
    assert volumes.plan(model, x, device=gpu, **options).device_memory > 0


@pytest.mark.parametrize("kind", [nn.Sequential, Opaque])
def test_patches_keep_to_the_gpus_budget(kind, gpu):
    x = torch.randn(1, 1, 12, 6, 13, dtype=torch.float64)
    with pytest.raises(OutOfMemoryError, match="needs GPU memory of at least"):
        volumes.apply(network(kind), x, patch=8, device=gpu, device_memory="16KiB")


@pytest.mark.parametrize("patch", [None, 8])
def test_nan_on_a_gpu_gets_no_label(patch, gpu):
    model, x = nn.Conv3d(1, 3, 1).double(), torch.randn(1, 1, 9, 8, 7, dtype=torch.float64)
    found = volumes.apply(model, x, patch=patch, argmax=True, device=gpu)
    assert_close(found, model(x).argmax(1, True).byte())
    x[0, 0, 8, 2, 3] = torch.nan
    with pytest.raises(DataError, match="scores are NaN"):
        volumes.apply(model, x, patch=patch, argmax=True, device=gpu)
