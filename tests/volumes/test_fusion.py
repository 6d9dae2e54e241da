import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from outsize import volumes


class Block(nn.Module):
    """Has each pattern that is folded: norms, activations, joins and sums."""

    def __init__(self, axes, norm, activation):
        super().__init__()
        conv, up = getattr(nn, f"Conv{axes}d"), getattr(nn, f"ConvTranspose{axes}d")
        self.first, self.skip = conv(2, 8, 3, padding=1), conv(2, 8, 1, bias=False)
        self.down, self.up = conv(8, 8, 3, 2, 1), up(8, 8, 2, 2)
        self.joined, self.last = conv(18, 8, 3, padding=1, bias=False), conv(8, 2, 3, padding=1)
        self.steps = nn.ModuleList(nn.Sequential(norm(), activation()) for _ in range(4))
        for parameter in self.steps.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        a, b, c, d = self.steps
        top = a(self.first(x)) + self.skip(x)
        up = c(self.up(b(self.down(top))))
        joined = d(self.joined(torch.cat([torch.cat([up, x], 1), top], 1)))
        return self.last(joined + up)


def assert_as_in_float64(model, x, memory="1GiB"):
    expected = copy.deepcopy(model).double().eval()(x.double())
    atol = 1e-5 * float(expected.detach().abs().max())
    torch.testing.assert_close(
        volumes.apply(model, x, memory=memory).double(), expected, atol=atol, rtol=0
    )


@pytest.mark.parametrize("memory", ["1GiB", "600KiB"])
@pytest.mark.parametrize(
    ("axes", "norm", "activation"),
    [
        (3, lambda: nn.InstanceNorm3d(8, affine=True), lambda: nn.LeakyReLU(0.2, inplace=True)),
        (3, lambda: nn.GroupNorm(2, 8), lambda: nn.PReLU(8)),
        (3, lambda: nn.BatchNorm3d(8), nn.ReLU),
        (2, nn.Identity, nn.PReLU),
        (2, lambda: nn.InstanceNorm2d(8), nn.Identity),
    ],
)
def test_norms_activations_and_joins_take_no_pass_of_their_own(
    tight, axes, norm, activation, memory
):
    model, x = Block(axes, norm, activation), torch.randn(2, 2, *(12, 16, 22)[-axes:])
    assert_as_in_float64(model, x, memory)
    plan = str(volumes.plan(model, x, memory=memory))
    assert not any(name in plan for name in ("norm", "relu", "cat"))


@pytest.mark.parametrize(
    ("axes", "norm", "activation", "narrow"),
    [
        (3, lambda: nn.InstanceNorm3d(8, affine=True), lambda: nn.PReLU(8), True),
        (3, lambda: nn.BatchNorm3d(8), nn.ReLU, False),
        (2, lambda: nn.GroupNorm(2, 8), nn.PReLU, False),
    ],
)
def test_gradients_go_through_what_is_folded(check, monkeypatch, axes, norm, activation, narrow):
    monkeypatch.setattr(volumes.direct, "wins", lambda *_: narrow)
    plan = check(Block(axes, norm, activation), torch.randn(2, 2, *(8, 8, 22)[-axes:]), tiles=2)
    assert not any(name in str(plan) for name in ("norm", "relu", "cat"))


def test_a_step_without_gradients_still_stops_them(check):
    class Stopped(nn.Conv3d):
        def forward(self, x):
            with torch.no_grad():
                y = x.relu()
            return super().forward(torch.cat([y, x.relu()], 1))

    check(Stopped(2, 2, 3), torch.randn(1, 1, 6, 6, 6), tiles=1)


def test_what_cannot_be_folded_is_computed():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Conv3d(1, 8, 3, padding=1), nn.Conv3d(17, 8, 3, padding=1)

        def forward(self, x):
            y = functional.instance_norm(self.first(x)).relu()
            pooled = functional.max_pool3d(y, 3, 1, 1)
            joined = torch.cat([pooled, functional.gelu(y), x.relu()], 1).relu()
            return self.last(torch.cat([joined, joined], 0)) + torch.cat([y, pooled.relu()], 0)

    assert_as_in_float64(Mixed(), torch.randn(1, 1, 8, 12, 22))


def test_frozen_layers_are_folded_below_those_that_learn(check):
    class Headed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = Block(3, lambda: nn.InstanceNorm3d(8), nn.ReLU).requires_grad_(False)
            self.head = nn.Conv3d(2, 2, 3, padding=1)

        def forward(self, x):
            return self.head(self.body(x.detach()).relu()) + x

    assert "norm" not in str(check(Headed(), torch.randn(1, 2, 8, 8, 22), tiles=2))


@pytest.mark.parametrize("size", [(1, 2, 3), (7, 9, 11)])
def test_trilinear_doubling_and_its_gradient_are_torchs(check, size):
    check(nn.Upsample(scale_factor=2, mode="trilinear"), torch.randn(2, 3, *size), tiles=27)


def test_a_relu_that_is_folded_stops_an_infinite_gradient(check):
    class Magnitude(nn.Module):
        def forward(self, x, y):
            return ((x - 1).relu() + (y - 1).relu()).sqrt()

    check(Magnitude(), *torch.randint(4, (2, 1, 2, 4, 5, 21)).float(), tiles=1)


def test_one_slope_may_serve_several_parts(check):
    class Shared(nn.Conv3d):
        def forward(self, x):
            parts = [functional.prelu(part, self.bias[0]) for part in (x, -x, x)]
            return super().forward(torch.cat(parts, 1)) + parts[0]

    check(Shared(6, 2, 3, padding=1, groups=2), torch.randn(2, 2, 5, 6, 7), tiles=2)
