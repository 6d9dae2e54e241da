"""Whole networks: random ones, and MONAI's as they come."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from outsize import bundles, volumes
from outsize.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Residual(nn.Module):
    """Resizes its branch back, then adds, gates or joins it."""

    def __init__(self, branch, join, mix):
        super().__init__()
        self.branch, self.join, self.mix = branch, join, mix

    def forward(self, x):
        y = self.branch(x)
        if self.join == "gate":
            return x * y.mean([*range(2, x.ndim)], keepdim=True).sigmoid()
        y = F.interpolate(y, x.shape[2:], mode="trilinear" if x.ndim == 5 else "bilinear")
        return x + y if self.join == "add" else self.mix(torch.cat([y, x], 1))


def layers(axes, channels):
    def kind(name):
        return getattr(nn, f"{name}{axes}d")

    def each(low, high):
        return st.tuples(*[st.integers(low, high)] * axes)

    def convolution(name, **options):
        sizes = st.just(channels), st.just(channels), each(1, 4)
        groups = st.sampled_from([1, channels])
        return st.builds(kind(name), *sizes, groups=groups, bias=st.booleans(), **options)

    modes = st.sampled_from(["zeros", "reflect", "replicate", "circular"])
    geometry = {"stride": each(1, 2), "padding": each(0, 2), "dilation": each(1, 2)}
    pooling = {"stride": each(1, 2), "padding": each(0, 1), "ceil_mode": st.booleans()}
    resizing = st.sampled_from(["nearest", "trilinear" if axes == 3 else "bilinear"])
    plain = st.one_of(
        convolution("Conv", padding_mode=modes, **geometry),
        convolution("Conv", padding=st.just("same"), padding_mode=modes),
        convolution("ConvTranspose", **geometry),
        st.builds(kind("MaxPool"), each(2, 3), **pooling),
        st.builds(kind("AvgPool"), each(2, 3), count_include_pad=st.booleans(), **pooling),
        st.builds(nn.Upsample, scale_factor=st.sampled_from([0.6, 1.4]), mode=resizing),
        st.builds(kind("ConstantPad"), st.tuples(*[st.integers(-2, 3)] * 2 * axes), st.just(0.5)),
        st.builds(kind("BatchNorm"), st.just(channels)),
        st.builds(kind("InstanceNorm"), st.just(channels), affine=st.booleans()),
        st.builds(nn.GroupNorm, st.just(1), st.just(channels)),
        st.builds(nn.SiLU),
        st.builds(nn.ELU),
    )

    def residuals(inner):
        branch = st.lists(inner, min_size=1, max_size=3).map(lambda some: nn.Sequential(*some))
        mix = st.builds(kind("Conv"), st.just(2 * channels), st.just(channels), st.just(1))
        return st.builds(Residual, branch, st.sampled_from(["add", "cat", "gate"]), mix)

    return st.one_of(plain, residuals(st.one_of(plain, residuals(plain))))


@st.composite
def cases(draw):
    axes, channels = draw(st.sampled_from([3, 2])), draw(st.integers(1, 3))
    model = nn.Sequential(*draw(st.lists(layers(axes, channels), min_size=2, max_size=4)))
    sizes = draw(st.tuples(*[st.integers(7, 15 if axes == 3 else 40)] * axes))
    return model.double(), (draw(st.integers(1, 2)), channels, *sizes)


def test_random_networks_shapes_and_budgets(check):
    plans = []

    @settings(max_examples=40)
    @given(cases(), st.sampled_from([6, 3, 12, 1]))
    def agrees(case, tiles):
        model, shape = case
        torch.manual_seed(0)
        for parameter in model.parameters():
            nn.init.normal_(parameter, 0, 0.3)
        x = torch.randn(shape, dtype=torch.float64)
        try:
            assume(model(x).numel())
        except (RuntimeError, ValueError):  # The volume shrinks to nothing.
            assume(False)
        plans.append(check(model, x, tiles=tiles, tolerance=1e-7))

    agrees()
    assert sum(plan.disk > 0 for plan in plans) >= 8
    assert sum(plan.tiles > 2 * plan.passes for plan in plans) >= 20


@pytest.fixture(scope="module")
def nets():
    with pytest.MonkeyPatch.context() as patch:
        if "tensorflow" not in sys.modules:  # MONAI would spend ten seconds on importing it.
            patch.setitem(sys.modules, "tensorflow", None)
        return pytest.importorskip("monai.networks.nets")


MONAI = {
    "UNet": ((3, 1, 2, (4, 8, 16), (2, 2)), {"num_res_units": 2}, (20, 24, 28), 1600),
    "BasicUNet": ((3, 1, 2, (2, 2, 4, 4, 8, 2)), {}, (33, 16, 19), 2500),
    "SegResNet": ((3, 4, 1, 2), {"norm": ("group", {"num_groups": 2})}, (16, 24, 16), 3000),
}


@pytest.mark.parametrize("name", MONAI)
def test_monai_networks_forward_and_backward(name, nets, check):
    args, options, sizes, kibibytes = MONAI[name]
    model, x = getattr(nets, name)(*args, **options), torch.randn(1, 1, *sizes)
    found = volumes.apply(model, x, memory=kibibytes << 9)
    torch.testing.assert_close(found, model(x), atol=1e-4, rtol=0)
    # In float32, a few voxels would fall on the other side of a ReLU's kink.
    plan = check(model.double(), x.double(), memory=kibibytes << 10)
    assert plan.tiles >= 2 * plan.passes


def test_a_monai_network_exported_with_free_sizes(nets):
    model = nets.UNet(3, 1, 2, (2, 4, 4), (2, 2)).eval()
    free = dict.fromkeys((2, 3, 4), torch.export.Dim.AUTO)
    program = torch.export.export(model, (torch.randn(1, 1, 16, 16, 16),), dynamic_shapes=[free])
    x = torch.randn(1, 1, 20, 12, 28)
    torch.testing.assert_close(volumes.apply(program, x), model(x), atol=1e-4, rtol=0)
    with pytest.raises(ArgumentError, match=r"exported for|do not match"):
        volumes.apply(program, torch.randn(1, 1, 20, 13, 28))


FAMILIES = runpy.run_path(str(Path(__file__).with_name("families.py")))["FAMILIES"]


@pytest.mark.parametrize("name", [*FAMILIES, "MedNeXt"])
def test_networks_that_people_have_forward_and_backward(name, request, check):
    if name == "MedNeXt":
        blocks = {"blocks_down": (1,), "blocks_bottleneck": 1, "blocks_up": (1,)}
        make = request.getfixturevalue("nets").MedNeXt
        model = make(3, 2, 1, 2, kernel_size=3, global_resp_norm=True, **blocks)
        shape = (1, 1, 12, 14, 16)
    else:
        model, shape = FAMILIES[name][0](), FAMILIES[name][1]
    for parameter in model.parameters():  # Many start at zero, which would hide their branches.
        nn.init.normal_(parameter, 0, 0.3)
    model, x = model.double(), torch.randn(shape, dtype=torch.float64)
    plan = check(model, x, tiles=3)
    assert plan.tiles >= 2 * plan.passes
    assert ("whole" in str(plan)) == (name == "diffusion U-Net")
    torch.testing.assert_close(volumes.apply(model, x, memory=plan.memory), model.eval()(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["ConvNeXt", "PSPNet"])
def test_networks_that_were_decomposed_into_core_operators(name):
    model, x = FAMILIES[name][0]().eval(), torch.randn(FAMILIES[name][1])
    program = torch.export.export(model, (x,)).run_decompositions()
    torch.testing.assert_close(volumes.apply(program, x), model(x), atol=1e-4, rtol=0)
    assert "whole" not in str(volumes.plan(program, x))


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Conv3d(1, 2, 3, 2, 1), nn.ConvTranspose3d(2, 2, 2, 2))

    def forward(self, x):
        d, h, w = x.shape[2:]
        return self.network(F.pad(x, (0, -w % 4, 0, -h % 4, 0, -d % 4)))[..., :d, :h, :w]


@pytest.mark.parametrize("size", [8, 9])
def test_a_padding_model_takes_any_size_whether_or_not_its_example_was_padded(size, tmp_path):
    model, example = Padded().eval(), (torch.randn(1, 1, size, size, size),)
    free = [dict.fromkeys((2, 3, 4), torch.export.Dim.AUTO)]
    program = torch.export.export(model, example, dynamic_shapes=free)
    bundle = bundles.load(bundles.save(model, example, tmp_path, dynamic_shapes=free))
    for x in (torch.randn(1, 1, 13, 7, 10), torch.randn(1, 1, 12, 16, 8)):
        torch.testing.assert_close([volumes.apply(program, x), bundle(x)], [model(x)] * 2)


def test_the_bundle_of_a_padding_model_without_strides_takes_any_size(tmp_path):
    model, x = Padded().eval(), torch.randn(1, 1, 13, 7, 10)
    model.network = nn.Conv3d(1, 2, 3, padding=1)
    free = [dict.fromkeys((2, 3, 4), torch.export.Dim.AUTO)]
    saved = bundles.save(model, (torch.ones(1, 1, 8, 8, 8),), tmp_path, dynamic_shapes=free)
    torch.testing.assert_close(bundles.load(saved)(x), model(x))
