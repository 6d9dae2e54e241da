import pytest
import torch
from torch import nn

from outsize import volumes
from outsize.errors import ArgumentError
from outsize.volumes import precision


@pytest.fixture
def model():
    return nn.Sequential(
        *(nn.Conv3d(1, 32, 3, padding=1), nn.InstanceNorm3d(32), nn.Tanh()),
        *(nn.Conv3d(32, 32, 3, padding=1), nn.Conv3d(32, 32, 3, 2, 1), nn.Tanh()),
        *(nn.ConvTranspose3d(32, 32, 3, 2, 1, 1), nn.Conv3d(32, 2, 1)),
    )


@pytest.fixture
def processor(monkeypatch):
    """Torch computes in bfloat16 on any processor, if slowly."""
    return lambda kind: monkeypatch.setattr(precision, "instructions", lambda: kind)


def assert_rounded(found, expected):
    assert found.dtype == torch.float32
    assert 1e-4 < (found - expected).abs().max() / expected.abs().max() < 3e-2


@pytest.mark.parametrize(
    ("kind", "layers"), [("matrices", "2 bfloat16_conv"), ("vectors", "direct_conv, bfloat16_conv")]
)
def test_wide_layers_multiply_in_bfloat16(model, processor, kind, layers):
    processor(kind)
    x = torch.randn(1, 1, 6, 8, 8)
    assert "bfloat16" not in str(volumes.plan(model, x))
    assert layers in str(volumes.plan(model, x, precision="bfloat16"))
    for patch in (None, 6):
        found = volumes.apply(model, x, patch=patch, precision="bfloat16")
        assert_rounded(found, volumes.apply(model, x, patch=patch))
        assert torch.equal(found, volumes.apply(model, x, patch=patch, precision=torch.bfloat16))


def test_gradients_stay_float32(model, processor):
    processor("matrices")
    x = torch.randn(1, 1, 6, 8, 8, requires_grad=True)
    leaves, tiled = (
        [x, model[3].weight, model[6].weight],
        volumes.Tiled(model, precision="bfloat16"),
    )
    grads = (torch.autograd.grad(one(x).square().sum(), leaves) for one in (tiled, model))
    for found, expected in zip(*grads, strict=True):
        assert_rounded(found, expected)
    assert "precision='bfloat16'" in repr(tiled)


def test_a_network_that_cannot_be_tiled_runs_under_autocast(model, processor):
    class Peeking(nn.Sequential):
        def forward(self, x):
            return super().forward(x / float(x.abs().max()))

    processor("vectors")
    model, x = Peeking(*model), torch.randn(1, 1, 6, 6, 8)
    found = volumes.apply(model, x, patch=6, precision="bfloat16")
    assert_rounded(found, volumes.apply(model, x, patch=6))


def test_without_the_instructions_it_is_float32(model, processor):
    processor(None)
    x = torch.randn(1, 1, 6, 8, 8)
    assert torch.equal(volumes.apply(model, x, precision="bfloat16"), volumes.apply(model, x))


@pytest.mark.parametrize("given", ["float16", torch.float64, None])
def test_another_precision_is_refused(model, given):
    with pytest.raises(ArgumentError, match=f'must be "float32" or "bfloat16", not {given!r}'):
        volumes.apply(model, torch.zeros(1, 1, 4, 4, 4), precision=given)
    with pytest.raises(ArgumentError, match="precision must be"):
        volumes.Tiled(model, precision=given)
