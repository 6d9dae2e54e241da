"""Each operator, in many tiles, against torch on the whole volume: results and gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from outsize import volumes
from outsize.errors import ArgumentError, OutOfMemoryError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *volumes):
        return self.function(*volumes, *self.layers)


def randomized(norm):
    for tensor in (norm.weight, norm.bias, *[*norm.buffers()][:2]):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def excite(x, squeeze, norm, expand):
    gate = expand(norm(squeeze(F.adaptive_avg_pool3d(x, 1).flatten(1))).relu_()).sigmoid()
    return x * gate.view(*x.shape[:2], 1, 1, 1).expand_as(x)


def in_place(x, conv):
    y = conv(x)
    kept = y.clone()
    y += x
    y.mul_(2)
    F.leaky_relu(y, 0.1, inplace=True)
    return y - kept


def partly_frozen(x, conv):
    with torch.no_grad():
        fixed = conv(x)
    return fixed + conv(x) * x.detach()


RAMP = torch.linspace(0, 1, 11, dtype=torch.float64)
LAYERS = {
    "conv": lambda: nn.Conv3d(4, 3, (3, 2, 5), (2, 1, 3), (1, 0, 2), (1, 3, 1)),
    "conv groups": lambda: nn.Conv3d(4, 8, 3, padding=1, groups=4, bias=False),
    "conv same even": lambda: nn.Conv3d(4, 2, (4, 2, 3), padding="same", dilation=(1, 3, 2)),
    "conv valid": lambda: nn.Conv3d(4, 2, 2, padding="valid"),
    "conv stride past kernel": lambda: nn.Conv3d(4, 2, 1, 3),
    "conv padding past kernel": lambda: nn.Conv3d(4, 2, 2, padding=5),
    "conv reflect": lambda: nn.Conv3d(4, 2, 4, padding="same", padding_mode="reflect"),
    "conv replicate": lambda: nn.Conv3d(4, 2, 3, 2, 2, padding_mode="replicate"),
    "conv circular": lambda: nn.Conv3d(4, 2, 3, padding=(1, 2, 0), padding_mode="circular"),
    "transposed": lambda: nn.ConvTranspose3d(4, 2, 3, 2, 1, 1),
    "transposed gaps": lambda: nn.ConvTranspose3d(4, 2, (1, 2, 2), 3, 0, (2, 0, 1), groups=2),
    "transposed dilated": lambda: nn.ConvTranspose3d(4, 3, (3, 4, 2), (1, 2, 2), 2, 1, dilation=2),
}
FUNCTIONS = {
    "max pool": lambda x: F.max_pool3d(x, 3, 2, 1, (1, 2, 1), ceil_mode=True),
    "max pool remainder": lambda x: F.max_pool3d(x, 2),
    "average pool": lambda x: F.avg_pool3d(x, (3, 2, 4), (2, 2, 3), 1, ceil_mode=True),
    "average without pad": lambda x: F.avg_pool3d(x, 3, 2, 1, True, count_include_pad=False),
    "average divisor": lambda x: F.avg_pool3d(x, 2, divisor_override=3),
    "adaptive": lambda x: (
        F.adaptive_avg_pool3d(x, (3, 5, None)) * F.adaptive_max_pool3d(x, (3, 5, 1))
    ),
    "global pools": lambda x: x * F.adaptive_avg_pool3d(x, 1) + F.adaptive_max_pool3d(x, 1),
    "max ties": lambda x: (
        F.adaptive_max_pool3d(x.round() + x - x.detach(), 1),
        (x - x.detach()).max(),
    ),
    "statistics": lambda x: (
        (x - x.mean()) / x.std((2, 3, 4), keepdim=True) - x.amin((1, 2, 3, 4), True)
    ),
    "whole results": lambda x: (x.sum((2, 3, 4)), x.var(unbiased=False), (x > 0).sum()),
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 0.7, 1.3)),
    "nearest exact": lambda x: F.interpolate(x, (13, 4, 11), mode="nearest-exact"),
    "linear": lambda x: F.interpolate(x, scale_factor=(2, 0.45, 1.7), mode="trilinear"),
    "linear corners": lambda x: F.interpolate(x, (20, 1, 7), mode="trilinear", align_corners=True),
    "pooled and resized": lambda x: torch.cat(
        [x, F.interpolate(x.mean((2, 3, 4), True), x.shape[2:])], 1
    ),
    "pad constant": lambda x: F.pad(x, (7, -2, 0, 3, -1, 9, 1, 2), value=1.5),
    "pad reflect": lambda x: F.pad(x, (10, 3, 0, 9, -1, 2), "reflect"),
    "pad circular": lambda x: F.pad(x.sin(), (11, 3, 0, 9, 4, 2), "circular"),
    "crop": lambda x: x[:, 1:3, 2:-1, ::3].narrow(4, -6, 5) + x[:, :2, :6, :4, :5],
    "flip": lambda x: x + x.flip(2, 4).flip(1),
    "cat": lambda x: torch.cat([torch.cat([x, x.cos()[:, :1]], 1)] * 2),
    "cat spatially": lambda x: torch.cat([x, x[:, :, :, :2].exp(), x], 3),
    "pointwise": lambda x: torch.where(x > 0, F.gelu(x) ** 2, 1 - F.softplus(x)) / (2 + x.tanh()),
    "activations": lambda x: F.mish(F.relu6(F.elu(F.hardswish(F.silu(F.logsigmoid(x)) + x)))),
    "broadcast constant": lambda x: x * RAMP + RAMP[:9, None, None],
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-4),
    "argmax": lambda x: (x.argmax(1), x.argmax(1, keepdim=True).to(torch.uint8), *x.max(1)),
    "channels": lambda x: torch.stack([*x.chunk(2, 1)], 1).flatten(1, 2) * x.sum(1).unsqueeze(1),
    "shuffle channels": lambda x: x.unflatten(1, (2, 2)).transpose(1, 2).reshape(x.shape),
    "casts": lambda x: x * RAMP.float().type_as(x) + RAMP.half().to(x) + x.new_ones(4, 1, 1, 1),
    "input untouched": lambda x: (+x).relu() + x.contiguous()[:, :, :].tanh(),
    "identity": lambda x: x.contiguous(),
}
MODELS = {
    "batch norm": lambda: randomized(nn.BatchNorm3d(4)),
    "batch norm cumulative": lambda: randomized(nn.BatchNorm3d(4, momentum=None)),
    "batch norm eval": lambda: randomized(nn.BatchNorm3d(4)).eval(),
    "instance norm": lambda: nn.InstanceNorm3d(4),
    "instance norm tracked": lambda: randomized(nn.InstanceNorm3d(4, 1e-3, 0.3, True, True)),
    "group norm": lambda: randomized(nn.GroupNorm(2, 4)),
    "prelu": lambda: nn.Sequential(nn.PReLU(4), nn.Tanh(), nn.PReLU(init=-0.5)),
    "excitation": lambda: Lambda(excite, nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 4)),
    "in place": lambda: Lambda(in_place, nn.Conv3d(4, 4, 3, padding=1)),
    "partly frozen": lambda: Lambda(partly_frozen, nn.Conv3d(4, 4, 3, padding=1)),
    "tied weights": lambda: nn.Sequential(*[nn.Conv3d(4, 4, 3, padding=1), nn.Tanh()] * 2),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv3d(4, 2, 3)),
    "unused layer": lambda: Lambda(
        lambda x, a, b: (a(x), b(x))[0], nn.Conv3d(4, 1, 1), nn.Conv3d(4, 1, 1)
    ),
}


def last(x):
    return x.permute(0, 2, 3, 4, 1)


def channels_last(x, norm, widen, narrow):
    y = F.gelu(widen(norm(last(x))))
    response = torch.norm(y, p=2, dim=(1, 2, 3), keepdim=True)
    y = y * (response / response.mean(-1, keepdim=True)) + RAMP[:6]
    y += F.normalize(y.clone(), dim=-1).softmax(-1)
    return x + narrow(y).movedim(-1, 1)


def moved_and_cut(x):
    y = F.pad(last(x), (1, 0, 2, 1, 0, 3))[:, 1:, ::2].flip(3)
    y = torch.cat([*y.split([2, 3], -1)[::-1], y.amax(-1, True), y[..., :1].float().double()], -1)
    return torch.stack(y.unbind(-1), 1), y[..., 0], y.sum(-1), y.max(-1).values, y.mean((1, 2, 3))


def tokens(x, norm, linear):
    y = x.flatten(2).transpose(1, 2)
    y = y + linear(norm(y)) * y.mean(1, keepdim=True)
    return y.transpose(1, 2).reshape(x.shape)


def shuffled(x):
    cells = x.view(2, 1, 2, 1, 2, 9, 10, 11).permute(0, 1, 5, 2, 6, 3, 7, 4)
    y = cells.reshape(2, 1, 18, 10, 22)[:, :, :, :, 1:]
    return y, y.view(2, 6, 3, 5, 2, 21).permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def labels(x):
    return x.detach().roll(1, 0).argmax(1)


def looked_up(x, table):
    keys = labels(x)
    rows = table(keys) + table.weight[keys] + F.one_hot(keys, 4)
    listed = table.weight.index_select(0, keys.flatten()).view(rows.shape)
    levels = RAMP[torch.bucketize(x.detach(), RAMP[:10])] + RAMP.take(keys[:, None])
    return (rows * listed).movedim(-1, 1) * x + levels, x.gather(1, keys[:, None]), x[:, [2, 0]]


def assigned(x):
    y = x.sin()
    y[:, 1] = x[:, 0] * 2
    y[:, 2:, :, 3:-2] *= 3
    y[..., -1] = 0.5
    y[:, :1].neg_()
    y[y < -0.5] = -0.5
    return y


def attention(x, down, norm, attend, up):
    y = down(x)
    rows = norm(y.flatten(2)).mT
    rows = attend(rows, rows, rows)[0] + F.scaled_dot_product_attention(*[rows[:, None]] * 3)[:, 0]
    return up(rows.mT.reshape(y.shape))[..., :9, :10, :11] + x


FUNCTIONS |= {
    "permute": lambda x: F.avg_pool3d(x.permute(0, 1, 4, 2, 3)[..., 1:], (1, 2, 3), 1).mT,
    "permute both ways": lambda x: (y := x[..., :9, :9].sin()) * y.transpose(2, 4) + y.mT,
    "rotate": lambda x: sum(
        x.rot90(k, (2, 4)).tanh()[..., 1:].rot90(-k, (2, 4))[:, :, :8, :, :8] for k in range(4)
    ),
    "roll": lambda x: x.sin().roll((3, -12), (2, 4)).repeat_interleave(2, 3),
    "split spatially": lambda x: (*x.chunk(3, 3), torch.stack([x, -x], -1).flatten(-2)),
    "moved and cut": moved_and_cut,
    "shuffle": shuffled,
    "assigned": assigned,
    "pooled by one window": lambda x: (
        F.linear(F.avg_pool3d(x, x.shape[2:]).flatten(1), RAMP[:4]),
        F.max_pool3d(x, x.shape[2:]) * x,
    ),
    "pixel shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x.transpose(1, 2), 2)[..., 1:], 1),
    "flattened": lambda x: (
        x.view(2, 4, -1).mean(-1),
        x.reshape(2, 2, -1).var(2),
        (x.view(-1) * x.sin().view(-1)).sum(),
        *torch.std_mean(last(x).flatten(0, 3), 0),
    ),
    "projected": lambda x: (
        x * x.mean(2, True) + x.amax((1, 3, 4), True) + x.max(4, True).values,
        x.sum(-1).std(-1).mean(-1),
        x[:, :, 3],
    ),
    "norms over positions": lambda x: (
        x / torch.norm(x, 2, (2, 3, 4), True) + F.layer_norm(x, x.shape[1:]),
        F.rms_norm(x, [11], RAMP) * torch.linalg.vector_norm(x, 3) * x.norm(torch.inf),
        (x * 0).norm(),
    ),
    "uneven bins": lambda x: (
        F.interpolate(F.adaptive_avg_pool3d(x, (2, 3, 6)), (9, 10, 11), mode="trilinear"),
        F.adaptive_avg_pool3d(x, (7, 13, 8)),
        F.adaptive_max_pool3d(x.round() + x - x.detach(), (4, 3, 15)),
    ),
    "elementwise losses": lambda x: (
        F.mse_loss(x, x.flip(0)) + F.l1_loss(x, x.flip(1), reduction="sum"),
        F.smooth_l1_loss(x, x.flip(2)) + F.huber_loss(x, x.flip(3), delta=0.5),
        F.binary_cross_entropy(x.sigmoid(), x.flip(0).sigmoid(), RAMP),
        F.binary_cross_entropy_with_logits(x, x.cos().abs(), pos_weight=RAMP, reduction="none"),
        F.kl_div(x.log_softmax(1), x.flip(0).softmax(1), reduction="batchmean"),
        F.poisson_nll_loss(x, x.abs()) + F.soft_margin_loss(x, x.detach().sign()),
        F.cosine_similarity(x, x.flip(2)).mean(),
    ),
    "class losses": lambda x: (
        F.cross_entropy(x, labels(x)),
        F.cross_entropy(x, labels(x), RAMP[1:5].to(x), ignore_index=2, label_smoothing=0.1),
        F.cross_entropy(x, x.flip(0).softmax(1), RAMP[1:5].to(x)),
        F.nll_loss(x, labels(x), reduction="sum") + F.cross_entropy(x, labels(x), reduction="none"),
    ),
}
MODELS |= {
    "channels last": lambda: Lambda(
        channels_last, nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 4)
    ),
    "tokens": lambda: Lambda(tokens, nn.RMSNorm(4), nn.Linear(4, 4)),
    "lookup tables": lambda: Lambda(looked_up, nn.Embedding(4, 4, padding_idx=1)),
    "attention": lambda: Lambda(
        attention,
        nn.Conv3d(4, 4, 3, 3, 1),
        nn.GroupNorm(2, 4),
        nn.MultiheadAttention(4, 2, batch_first=True),
        nn.ConvTranspose3d(4, 4, 3, 3),
    ),
}
GRID = torch.linspace(-1, 1, 2 * 8**3 * 3, dtype=torch.float64).view(2, 8, 8, 8, 3).mul(99).sin()
ON_WHOLES = {
    "softmax": lambda x: x.softmax(-1) + x,
    "cumsum": lambda x: x.cumsum(2).tanh(),
    "argmax": lambda x: x * x.argmax(),
    "do not come last": last,
    "linear": lambda x: F.linear(x, x.new_ones(5, x.shape[-1])),
    "fft_fftn": lambda x: torch.fft.ifftn(torch.fft.fftn(x) ** 2).real / 1000,
    "grid_sampler": lambda x: F.grid_sample(x, GRID.to(x), align_corners=True),
    "indices": lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2, 2, 0, x.shape),
    "prelu cannot": lambda x: F.prelu(x.sum(1), x.new_ones(x.shape[2]).cumsum(0)),
    "einsum": lambda x: torch.einsum("ncdhw,nkdhw->nck", x, x.sin()),
}
CASES = (
    LAYERS | MODELS | {name: lambda f=f: Lambda(f) for name, f in (FUNCTIONS | ON_WHOLES).items()}
)


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_torch(name, check):
    plan = check(CASES[name]().double(), torch.randn(2, 4, 9, 10, 11, dtype=torch.float64))
    assert plan.tiles > plan.passes


@pytest.mark.parametrize("kernel", ["ours", "both", "torch's"])
@pytest.mark.parametrize("name", LAYERS)
def test_both_float32_convolutions_match_torch(name, kernel, check, monkeypatch):
    monkeypatch.setattr(volumes.direct, "takes", lambda *_: kernel != "torch's")
    monkeypatch.setattr(volumes.direct, "wins", lambda *_, **__: kernel == "ours")
    plan = check(LAYERS[name](), torch.randn(1, 4, 9, 10, 11))
    assert ("direct" in str(plan)) == (kernel != "torch's")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_images_work_as_volumes_do(dtype, check):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 4, padding="same", padding_mode="circular"),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(3, 2, 1),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.ConvTranspose2d(4, 2, 3, 2),
        nn.InstanceNorm2d(2),
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.ReflectionPad2d(2),
        nn.Upsample(scale_factor=2),
        nn.Softmax(1),
    )
    check(model.to(dtype), torch.randn(2, 3, 21, 34, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [5, 75])
@pytest.mark.parametrize(("mode", "scale"), [("nearest-exact", 2.3), ("nearest", 2.03)])
def test_nearest_resizing_rounds_as_torch_does_at_that_size(mode, scale, width, dtype):
    model = nn.Upsample(scale_factor=(scale, 3), mode=mode)
    x = torch.randn(1, 2, 20, width, dtype=dtype)
    assert torch.equal(volumes.apply(model, x), model(x))


def test_several_inputs_and_results(check):
    def both(x, mask, shift, conv):
        y = conv(x) * mask + shift.view(1, -1, 1, 1, 1)
        return {"y": y, "again": y, "small": [F.avg_pool3d(y, 2), y.mean()]}

    args = torch.randn(1, 2, 9, 8, 7), torch.randn(1, 1, 9, 1, 7), torch.randn(3)
    check(Lambda(both, nn.Conv3d(2, 3, 3, padding=1)), *args)


def test_statistics_survive_a_large_mean(check):
    check(nn.InstanceNorm3d(2), torch.randn(1, 2, 20, 20, 20) + 1000, tolerance=1e-3)


def test_bfloat16(squeeze):
    model = nn.Sequential(nn.Conv3d(2, 4, 3), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2))
    x = torch.randn(1, 2, 9, 10, 11)
    expected = model(x)
    found = squeeze(model.bfloat16(), x.bfloat16())(x.bfloat16())
    found.sum().backward()
    torch.testing.assert_close(found.float(), expected, atol=0.06, rtol=0.02)
    assert model[1].bias.grad.tolist() == pytest.approx([14 * 16 * 18] * 4, rel=0.01)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


def through_a_view(x):
    y = x * 2
    y.view(-1).relu_()
    return y


REFUSED = {
    "as_strided": lambda x: x.as_strided([4], [1]),
    "rand_like": torch.rand_like,
    "is_nonzero": lambda x: x if x.sum() > 0 else -x,
    "autograd.Function": Reverse.apply,
    "relu_ changed through a view": through_a_view,
    "add.*in place": lambda x: torch.zeros(x.shape).add_(x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_operators_are_refused_by_name_before_any_work(name):
    model = nn.Sequential(nn.Conv3d(2, 2, 3, padding=1), Lambda(REFUSED[name]))
    with pytest.raises(UnsupportedError, match=name):
        volumes.Tiled(model, progress=pytest.fail)(torch.randn(1, 2, 6, 6, 6))


def huge():
    return torch.ones(()).expand(2, 4, 512, 512, 512)


@pytest.mark.parametrize("name", ON_WHOLES)
def test_an_operator_on_a_whole_tensor_that_does_not_fit_is_named_before_any_work(name):
    with pytest.raises(OutOfMemoryError, match=f"{name}.*at least.*--patch"):
        volumes.apply(Lambda(ON_WHOLES[name]), huge(), progress=pytest.fail)


@pytest.mark.parametrize(
    "name",
    [
        "assigned",
        "moved and cut",
        "flattened",
        "class losses",
        "channels last",
        "tokens",
        "lookup tables",
    ],
)
def test_moved_axes_and_losses_need_no_whole_tensor(name):
    x = torch.ones(2, 4, 9, 10, 11, dtype=torch.float64)
    assert "whole" not in str(volumes.Tiled(CASES[name]().double()).plan(x))


@pytest.mark.parametrize("name", ["softmax", "indices"])
def test_a_patch_that_needs_whole_tensors_is_left_to_torch(name):
    model, x = Lambda(ON_WHOLES[name]), torch.randn(1, 2, 8, 8, 12)
    assert "tiled" not in str(volumes.plan(model, x, patch=8))
    assert "tiled" in str(volumes.plan(nn.Tanh(), x, patch=8))


def test_errors_name_the_layer():
    inner = nn.Sequential(nn.Conv3d(2, 2, 3), Lambda(torch.rand_like))
    model = nn.Sequential(nn.Conv3d(1, 2, 3), inner)
    with pytest.raises(OutOfMemoryError, match=r'layer "1" \(Softmax\): softmax cannot be tiled'):
        volumes.apply(nn.Sequential(nn.Tanh(), nn.Softmax(2)), huge())
    with pytest.raises(
        UnsupportedError, match=r'layer "1.1" \(Lambda\): rand_like cannot.*--patch'
    ):
        volumes.apply(model, torch.ones(1, 1, 6, 6, 6))
    with pytest.raises(ArgumentError, match=r'layer "1.0" \(Conv3d\): the input is too small'):
        volumes.apply(model, torch.ones(1, 1, 6, 4, 6))
    with pytest.raises(ArgumentError, match="got 3 channels, but takes 1"):
        volumes.apply(model, torch.ones(1, 3, 6, 6, 6))
    with pytest.raises(ArgumentError, match=r"got torch\.float64.*\.to\(torch\.float32\)"):
        volumes.apply(model, torch.ones(1, 1, 6, 6, 6).double())
    with pytest.raises(ArgumentError, match=r"Add the missing axis"):
        volumes.apply(model, torch.ones(1, 6, 6, 6))
    with pytest.raises(ArgumentError, match=r"cat got sizes that do not match.*Pad or crop"):
        volumes.apply(Lambda(lambda x: torch.cat([x, x[..., 1:]], 1)), torch.ones(1, 1, 6, 6, 6))
