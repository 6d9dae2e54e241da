"""What a graph of calls could lose: changes in place, hooks, and work that autograd hides."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from outsize import volumes
from outsize.errors import UnsupportedError


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, nn.Conv3d(2, 2, 3, padding=1)
        self.gain, self.attention = nn.Parameter(torch.randn(())), nn.MultiheadAttention(2, 1)

    def forward(self, x):
        return self.function(self, x)


def volume():
    return torch.randn(2, 2, 9, 10, 11)


class Binary(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: x * weight.sign())
    backward = staticmethod(lambda ctx, grad: (None, grad.sum()))


def changed_after_use(net, x):
    scale = torch.ones(1)
    y = x * scale
    scale += 1
    return y


def copy_or_not(net, x):
    y = net.conv(x)[:, :, 1:]
    return y.contiguous().mul_(2) + y


def behind_autograd(net, x):
    y = net.conv(x)
    with torch.no_grad():
        return y.clamp_(0, 1)


def assigned(net, x):
    y = net.conv(x)
    y.data = y.data.sign()
    return y


def hooked(net, x):
    if (y := net.conv(x)).requires_grad:
        y.register_hook(torch.neg)
    return y


REFUSED = {
    "in place after using it": changed_after_use,
    "mul_ changed through a view": copy_or_not,
    "clamp.*behind autograd": behind_autograd,
    r"assigning to \.data": assigned,
    "register_hook": hooked,
    "Binary.*autograd.Function": lambda net, x: Binary.apply(x, net.gain),
    "index.*depend on the values": lambda _, x: x * len((m := x.mean((2, 3, 4)))[m > 0]),
    "one_hot": lambda _, x: x * F.one_hot(x.mean((2, 3, 4)).argmax(1)).shape[1],
    "equal": lambda _, x: x * torch.equal(x, -x),
    "numpy": lambda _, x: torch.from_numpy(x.numpy()),
    "blends torch.uint8": lambda _, x: F.interpolate(x.byte(), (5, 5, 5), mode="trilinear"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_differ_from_torch_is_refused(message):
    with pytest.raises(UnsupportedError, match=message):
        volumes.Tiled(Network(REFUSED[message]), progress=pytest.fail)(volume())


def test_a_backward_hook_is_refused_only_in_training():
    model, x = nn.Sequential(nn.Conv3d(2, 2, 1)), volume()
    model[0].register_full_backward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match='layer "0" has a backward hook'):
        volumes.Tiled(model)(x)
    torch.testing.assert_close(volumes.apply(model, x), model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch dropped it")
def test_torchscript_is_refused():
    with pytest.raises(UnsupportedError, match="the model is TorchScript"):
        volumes.apply(torch.jit.script(nn.Tanh()), volume())


def attending(net, x):
    means = x.mean((2, 3, 4))[:, None]
    return x * net.attention(means, means, means)[0].view(2, 2, 1, 1, 1)


def narrowed_mask(net, x):
    mask = same = x > 0
    mask &= x < 1
    return x * same


MATCHING = {
    "weights that torch's own function splits": attending,
    "augmented logic": narrowed_mask,
    "contiguous, then in place": lambda net, x: net.conv(x).contiguous().relu_(),
    "deviation of a constant": lambda net, x: (x * 0).std((2, 3, 4)),
}


@pytest.mark.parametrize("name", MATCHING)
def test_gradients_match_torch(name, check):
    check(Network(MATCHING[name]).double(), volume().double())


def test_weights_learn_under_the_models_own_autocast():
    model, x = Network(lambda net, x: torch.autocast("cpu")(net.conv)(x)), volume()
    twin = copy.deepcopy(model)
    for module in (volumes.Tiled(model), twin):
        module(x).float().square().mean().backward()
    torch.testing.assert_close(model.conv.weight.grad, twin.conv.weight.grad, atol=0.01, rtol=0.03)


def test_the_largest_voxel_gets_its_gradient_though_tiles_round_differently(check, monkeypatch):
    """Torch's vector and scalar code differ in the last bit. Here every tile does."""
    run = volumes.operators.local.Local.run

    def rounding(op, tile):
        return run(op, tile) * (1 + 1e-12 * torch.rand((), dtype=torch.float64))

    monkeypatch.setattr(volumes.operators.local.Local, "run", rounding)
    check(Network(lambda _, x: x.tanh().amax((2, 3, 4))).double(), volume().double())


def test_a_plan_leaves_spectral_norm_as_it_was(check):
    model = nn.utils.parametrizations.spectral_norm(nn.Conv3d(2, 8, 3)).double()
    nn.init.normal_(model.parametrizations.weight.original)
    check(model, volume().double())  # It plans before it calls.
