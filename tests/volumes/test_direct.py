import itertools
import math
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from outsize.errors import ArgumentError
from outsize.kernels import convolution, launch, winograd
from outsize.kernels.blocks import FORMS, blocks_for, grids_for
from outsize.kernels.catalog import OPERATIONS, Kernel
from outsize.kernels.compiler import compile_object
from outsize.kernels.target import Target, host
from outsize.volumes import direct

NARROWER = {
    "avx2": Target(host().triple, "haswell", "+avx,+avx2,+fma"),
    "sse2": Target(host().triple, "x86-64", ""),  # Its vectors are as long as NEON's.
}
ONES, SAME = (1, 1, 1), ((1, 1),) * 3


@pytest.fixture(
    scope="module",
    params=["host", *(pytest.param(name, marks=pytest.mark.big) for name in NARROWER)],
)
def target(request):
    if request.param == "host":
        yield host()
        return
    if not host().has("avx512f"):
        pytest.skip("only a processor with AVX-512 has the other targets to run")
    chosen = NARROWER[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "host", lambda: chosen)
        patch.setattr(winograd, "host", lambda: chosen)
        for kernel in (Kernel(name) for name, operation in OPERATIONS.items() if operation.emitted):
            patch.setitem(launch._functions, kernel, launch._link(compile_object(kernel, chosen)))
        yield chosen


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def ours(x, weight, bias, grad, **options):
    return (
        direct.conv(x, weight, bias, **options),
        direct.conv_input_grad(grad, weight, size=x.shape[2:], **options),
        direct.conv_weight_grad(x, grad, weight.shape, **options),
    )


def in_float64(x, weight, bias, padding=((0, 0),) * 3, **options):
    """Return a random gradient of the result, and what `ours` should give for it."""
    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    padded = functional.pad(leaves[0], [side for sides in padding[::-1] for side in sides])
    result = functional.conv3d(padded, *leaves[1:], **options)
    grad = torch.randn(result.shape)
    return grad, (result.detach(), *torch.autograd.grad(result, leaves[:2], grad.double()))


def assert_close(found, expected):
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    atol = 2e-6 * (scale + 10)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=atol, equal_nan=True)


def check(x, weight, **options):
    bias = torch.randn(len(weight))
    grad, expected = in_float64(x, weight, bias, **options)
    for found, wanted in zip(ours(x, weight, bias, grad, **options), expected, strict=True):
        assert_close(found, wanted)


def triples(*values):
    return st.tuples(*[st.sampled_from(values)] * 3)


@settings(max_examples=80)
@given(
    sizes=st.tuples(*map(st.sampled_from, ([1, 2], [1, 2, 3], [1, 2, 5], [1, 2, 3, 9]))),
    kernel=triples(1, 2, 3, 4, 5),
    stride=st.just(ONES) | triples(1, 2, 3),
    dilation=st.just(ONES) | triples(1, 2, 3),
    padding=st.tuples(*[st.tuples(st.integers(-1, 5), st.integers(-1, 5))] * 3),
    extra=st.tuples(st.integers(0, 3), st.integers(0, 20), st.integers(0, 70)),
    channels_last=st.booleans(),
)
def test_any_convolution_and_its_gradients_match_float64(
    target, sizes, kernel, stride, dilation, padding, extra, channels_last
):
    samples, groups, inputs, outputs = sizes
    axes = zip(kernel, dilation, padding, extra, strict=True)
    size = [max((k - 1) * d + 1 - sum(sides), 3) + more for k, d, sides, more in axes]
    x = torch.randn(samples, groups * inputs, *size)
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last_3d)
    weight = torch.randn(groups * outputs, inputs, *kernel)
    check(x, weight, padding=padding, stride=stride, dilation=dilation, groups=groups)


@pytest.mark.parametrize(
    ("size", "weight_shape", "stride"),
    [
        ((2, 70, 530), (1, 1, 2, 5, 3), 1),
        ((40, 5, 17), (1, 1, 5, 3, 3), 1),
        ((1, 61, 1100), (3, 2, 1, 3, 3), 2),
        ((3, 40, 90), (2, 24, 3, 3, 3), 1),
        ((1, 1, 1), (2, 2, 3, 3, 3), 1),
    ],
)
def test_bricks_meet_without_seams(target, size, weight_shape, stride):
    x = torch.randn(1, weight_shape[1], *size)
    check(x, torch.randn(weight_shape), padding=SAME, stride=(stride,) * 3)


def test_every_block_of_registers_is_right(target, monkeypatch):
    monkeypatch.setattr(convolution, "_prepare", convolution._prepare.__wrapped__)
    monkeypatch.setattr(
        convolution, "schedule_correlate", convolution.schedule_correlate.__wrapped__
    )
    for block, grid in zip(blocks_for(target), itertools.cycle(grids_for(target))):
        for lagging in (False, True):
            monkeypatch.setattr(convolution, "_block_cost", lambda _, b, __, own=block: b != own)
            wanted = grid, lagging
            monkeypatch.setattr(
                convolution, "_grid_cost", lambda *a, own=wanted: (a[-2], a[-1] > 1) != own
            )
            weight = torch.randn(5, 3, 2, 2 * block.reach, 3)
            check(torch.randn(1, 3, 3, 33, 37), weight, padding=SAME)


@pytest.mark.parametrize(("outputs", "stride"), [(1, 1), (5, 1), (2, 2)])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_nan_and_infinity_reach_only_what_they_reach_in_torch(target, outputs, stride, value):
    weight, options = torch.randn(outputs, 2, 3, 3, 3), {"stride": (stride,) * 3}
    for place in [(0, 0, 0), (2, 7, 0), (2, 7, 20), (4, 18, 20), (2, 8, 9)]:
        x = torch.randn(1, 2, 5, 19, 21)
        x[0, 1, *place] = value
        check(x, weight, **options)

        x = torch.randn(x.shape)
        leaves = x.double().requires_grad_(), weight.double().requires_grad_()
        result = functional.conv3d(*leaves, **options)
        grad = torch.randn(result.shape)
        grad[0, 0, *(at % size for at, size in zip(place, grad.shape[2:], strict=True))] = value
        expected = torch.autograd.grad(result, leaves, grad.double())
        for found, wanted in zip(ours(x, weight, None, grad, **options)[1:], expected, strict=True):
            assert_close(found, wanted)


def test_a_transposed_convolution_is_torchs(target):
    x, weight, bias = torch.randn(2, 6, 3, 5, 23), torch.randn(6, 2, 3, 2, 3), torch.randn(4)
    expected = functional.conv_transpose3d(x.double(), weight.double(), bias.double(), 2, 1, 1, 2)
    add = torch.randn(expected.shape)
    options = {"padding": SAME, "stride": (2, 2, 2), "groups": 2}
    out = add.clone()
    assert direct.conv_input_grad(x, weight, bias, out=out, add=out, **options) is out
    assert_close(out, expected + add)
    least = direct.conv_input_grad(x, weight, bias, **options)
    assert_close(least, expected[..., :-1, :-1, :-1])


@pytest.mark.parametrize("width", [3, 16, 37])
@pytest.mark.parametrize("step", [1, 2])
def test_only_the_given_views_are_read_and_written(target, width, step):
    inside = (..., slice(1, 4), slice(2, 20), slice(3, 3 + step * width, step))
    source, whole = torch.full((2, 1, 3, 5, 22, 90), math.nan)
    x, out = source[inside].normal_(), whole[inside].normal_()
    weight, bias = torch.randn(3, 3, 3, 3, 3), torch.randn(6)[::2]
    expected = whole.double()
    expected[inside] += in_float64(x, weight, bias, SAME)[1][0]
    direct.conv(x, weight, bias, out=out, add=out, padding=SAME)
    assert_close(whole, expected)


def test_threads_change_no_bit(threads):
    x, weight, bias = torch.randn(2, 2, 40, 70, 90), torch.randn(3, 2, 3, 3, 3), torch.randn(3)
    grad = torch.randn(2, 3, 38, 68, 88)
    threads(1)
    expected = ours(x, weight, bias, grad)
    for count in (2, 5):
        threads(count)
        assert all(map(torch.equal, ours(x, weight, bias, grad), expected))
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: ours(x, weight, bias, grad), range(3)):
            assert all(map(torch.equal, found, expected))


@pytest.fixture
def by_winograd(target, monkeypatch):
    """Lists, for each convolution, whether Winograd's algorithm gave its result."""
    if target.lanes < 8:
        pytest.skip("this processor has only the direct kernel")
    done, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *a: done.append(convolve(*a)) or done[-1])
    return done


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("size", "padding"),
    [
        ((5, 7, 19), SAME),
        ((1, 1, 1), SAME),
        ((6, 9, 101), ((0, 0), (2, -1), (0, 3))),
        ((4, 8, 46), ((3, 0), (0, 5), (-2, 0))),
    ],
)
def test_each_form_of_winograd_matches_float64(by_winograd, monkeypatch, form, size, padding):
    for strip, inputs, outputs in ((48, 9, 8), (96, 19, 21)):
        choice = winograd.Choice(0, form, strip, 16)
        monkeypatch.setattr(winograd, "choose", lambda *_, choice=choice: choice)
        x = torch.randn(2, inputs, *size)
        check(x, torch.randn(outputs, inputs, form.taps, 3, 3), padding=padding)
    assert by_winograd == [True] * 4


@pytest.mark.parametrize(
    ("inputs", "outputs", "stride"), [(32, 32, 1), (320, 72, 1), (400, 220, 2)]
)
def test_wide_layers_are_as_accurate_as_narrow_ones(by_winograd, inputs, outputs, stride):
    size = (8, 8, 22) if stride == 1 else (3, 4, 5)
    x, weight = torch.randn(1, inputs, *size).relu(), torch.randn(outputs, inputs, 3, 3, 3)
    bias, options = torch.randn(outputs), {"padding": SAME, "stride": (stride,) * 3}
    grad, (result, x_grad, weight_grad) = in_float64(x, weight, bias, **options)
    add = torch.randn(result.shape)
    assert_close(direct.conv(x, weight, bias, add=add, **options), result + add)
    assert_close(direct.conv_input_grad(grad, weight, size=size, **options), x_grad)
    assert by_winograd == [stride == 1] * 2
    if stride == 1:
        found = direct.conv_weight_grad(x, grad, weight.shape, otherwise=pytest.fail, **options)
        assert_close(found, weight_grad)


@pytest.mark.parametrize("value", [math.inf, math.nan, 3e38])
def test_winograd_leaves_what_is_not_finite_to_the_direct_kernel(by_winograd, value):
    x, weight = torch.randn(1, 16, 8, 8, 22), torch.rand(16, 16, 3, 3, 3)
    weight[-1, -1] *= -1
    direct.conv(x, weight, padding=SAME)
    x[0, 3, 5, 1:4, 21] = value * torch.tensor([0, 1, 0]) if value < 1e39 else value
    found = direct.conv(x, weight / 2, padding=SAME)
    assert_close(found, functional.conv3d(x.double(), weight.double() / 2, padding=1))
    assert by_winograd == [True, False]
    grad = torch.rand(found.shape) / 2
    expected = torch.nn.grad.conv3d_weight(x.double(), weight.shape, grad.double(), padding=1)
    assert_close(direct.conv_weight_grad(x, grad, weight.shape, padding=SAME), expected)


@pytest.mark.parametrize("value", [1e20, -1e9])
def test_a_fill_value_spoils_no_result_that_does_not_read_it(by_winograd, value):
    x, weight = torch.randn(1, 16, 8, 8, 22), torch.randn(16, 16, 3, 3, 3)
    x[:, :, 0] = value
    expected = functional.conv3d(x.double(), weight.double(), padding=1)
    assert_close(direct.conv(x, weight, padding=SAME)[:, :, 2:], expected[:, :, 2:])
    assert by_winograd == [False]


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_a_filter_that_counts_a_masks_voxels_is_exact(by_winograd, sign):
    mask = (torch.rand(1, 1, 8, 8, 22) > 0.95).float().repeat(1, 16, 1, 1, 1)
    weight = torch.full((16, 16, 3, 3, 3), sign)
    expected = functional.conv3d(mask.double(), weight.double(), padding=1).float()
    assert torch.equal(direct.conv(mask, weight, padding=SAME), expected)
    weight[-1, -1] *= -1
    direct.conv(mask, weight, padding=SAME)
    assert by_winograd == [False, True]


def test_winograd_keeps_to_its_views_and_its_bits(by_winograd, threads):
    inside = (..., slice(1, 12), slice(2, 21), slice(3, 40))
    source, whole = torch.full((2, 2, 16, 13, 22, 44), math.nan)
    x, weight = source[inside].normal_(), torch.randn(16, 16, 3, 3, 3)
    expected = whole.double()
    expected[inside] = functional.conv3d(x.double(), weight.double(), padding=1)
    threads(1)
    first = direct.conv(x, weight, out=whole[inside], padding=SAME)
    assert_close(whole, expected)
    options = {"padding": SAME, "otherwise": pytest.fail}
    weight_grad = direct.conv_weight_grad(x, first, weight.shape, **options)
    expected = torch.nn.grad.conv3d_weight(x.double(), weight.shape, first.double(), padding=1)
    assert_close(weight_grad, expected)
    for count in (2, 5):
        threads(count)
        assert torch.equal(direct.conv_weight_grad(x, first, weight.shape, **options), weight_grad)
        assert torch.equal(direct.conv(x, weight, padding=SAME), first)
    assert by_winograd == [True] * 3


@pytest.mark.parametrize(("channels", "stride", "width"), [(2, 1, 5), (2, 2, 41), (12, 1, 22)])
def test_operands_are_joined_and_activated_as_they_are_read(target, channels, stride, width):
    def activated(size, slope):
        x, factors = torch.randn(2, channels, *size), torch.randn(2, 2, channels, 1, 1, 1)
        slopes = torch.as_tensor(slope).double().view(-1)
        expected = functional.prelu(x.double() * factors[0] + factors[1], slopes)
        return direct.Activated(x, factors, slope), expected

    size, weight = (8, 8, width), torch.randn(channels, 2 * channels, 3, 3, 3)
    parts, wholes = zip(activated(size, 0.0), activated(size, torch.randn(channels)), strict=True)
    expected = functional.conv3d(torch.cat(wholes, 1), weight.double(), None, stride, 1)
    add, added = activated(expected.shape[2:], 0.01)
    found = direct.conv(parts, weight, add=[add], padding=SAME, stride=(stride,) * 3)
    assert_close(found, expected + added)


def test_a_relu_that_is_read_through_treats_infinities_and_nan_as_torchs(target):
    x = torch.tensor([-math.inf, math.inf, math.nan, -1, 2]).repeat(1, 1, 1, 1, 5)
    found = direct.conv([direct.Activated(x, slope=0.0)], torch.ones(1, 1, 1, 1, 1))
    assert_close(found, x.relu().double())


@pytest.mark.parametrize("slope", [0.0, 0.1])
def test_an_activations_gradient_is_torchs(target, slope):
    x, grad = torch.randn(2, 2, 3, 4, 5, 21)
    x[..., ::4], factors = 0, torch.randn(2, 2, 3, 1, 1, 1)
    factors[1, 0] = 0  # So that some values lie on the kink.
    leaves = [one.double().requires_grad_() for one in (x, factors, torch.full((3,), slope))]
    result = functional.prelu(leaves[0] * leaves[1][0] + leaves[1][1], leaves[2])
    expected = torch.autograd.grad(result, leaves, grad.double())
    sums = direct.activation_grad(direct.Activated(x, factors, slope), grad, grad)
    found = grad, sums[:2].reshape(factors.shape), sums[2].sum(0)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)


def test_moments_are_exact_far_from_zero_on_any_number_of_threads(target, threads):
    whole = torch.randn(2, 3, 20, 30, 41) + 1e5
    for x in (whole, whole[:, 1:, 2:, :-1, 3:]):
        threads(1)
        count, mean, squares = found = direct.moments(x)
        variance, expected = torch.var_mean(x.double() - 1e5, (2, 3, 4), correction=0)
        torch.testing.assert_close(
            (mean, squares / count), (expected + 1e5, variance), rtol=1e-11, atol=0
        )
        threads(3)
        assert torch.equal(direct.moments(x), found)


def test_a_weight_gradient_is_accurate_over_billions_of_voxels():
    x = torch.full((512,), 0.1).expand(1, 1, 2**13 + 1, 512, 512)
    found = direct.conv_weight_grad(x, x, (1, 1, 1, 1, 1))
    assert found.item() == pytest.approx(x.numel() * x[0, 0, 0, 0, 0].item() ** 2, rel=1e-5)


def test_offsets_are_64_bit():
    no_reserve, gap = 0x4000, 2**32 + 5
    pages = mmap.mmap(-1, 4 * (2 * gap + 4096), flags=mmap.MAP_PRIVATE | no_reserve)
    memory = torch.frombuffer(pages, dtype=torch.float32)
    weight = torch.randn(3, 3, 3, 3, 3)
    for far in range(4):
        strides = [720, 240, 80, 20, 1]
        strides[far] = gap
        x, out = (memory.as_strided((3, 3, 3, 3, 20), strides, at) for at in (0, 7))
        check(x.normal_(), weight, padding=SAME)
        source = x.clone()
        direct.conv(source, weight, out=out, padding=SAME)
        assert torch.equal(out, direct.conv(source, weight, padding=SAME))


def test_empty_inputs_give_empty_results_and_zero_gradients():
    weight = torch.randn(2, 1, 3, 3, 3)
    x, grad = torch.empty(0, 1, 4, 4, 4), torch.empty(0, 2, 2, 2, 2)
    result, x_grad, weight_grad = ours(x, weight, None, grad)
    assert (result.shape, x_grad.shape) == (grad.shape, x.shape)
    assert torch.equal(weight_grad, torch.zeros_like(weight))


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"x": torch.zeros(1, 2, 4, 4, 4).double()}, "x must be float32 on the CPU"),
        ({"x": torch.zeros(1, 2, 4, 4, 4, device="meta")}, "not torch.float32 on meta"),
        ({"x": torch.zeros(2, 4, 4, 4)}, r"with the shape \(N, C, D, H, W\)"),
        ({"x": torch.zeros(1, 3, 4, 4, 4)}, "does not fit an input of 3 channels"),
        ({"x": torch.zeros(1, 2, 1, 4, 4)}, "the filter does not fit"),
        ({"out": torch.zeros(1, 3, 2, 2, 1)}, r"out must .* \(1, 3, 2, 2, 2\)"),
        ({"add": torch.zeros(1, 1, 2, 2, 2)}, "add must"),
        ({"bias": torch.zeros(2)}, "bias must"),
        ({"groups": 2}, "in 2 groups does not fit"),
        ({"stride": (1, 0, 1)}, "must all be at least 1"),
        ({"dilation": (1, 1)}, "settings for three axes"),
    ],
)
def test_a_mistake_is_refused_before_any_memory_is_touched(change, text):
    given = {"x": torch.zeros(1, 2, 4, 4, 4), "weight": torch.zeros(3, 2, 3, 3, 3)}
    with pytest.raises(ArgumentError, match=text):
        direct.conv(**given | change)


def test_it_wins_with_few_channels_in_float32():
    def wins(inputs, outputs, dilation=ONES, dtype=torch.float32):
        shape = (1, inputs, 64, 64, 64)
        return direct.wins(shape, (outputs, inputs, 3, 3, 3), ONES, dilation, 1, dtype)

    assert all([wins(1, 1), wins(1, 64), wins(64, 2), wins(16, 16)])
    assert not any([wins(64, 64), wins(1, 1, dtype=torch.float64), wins(8, 8, (40, 40, 40))])


@pytest.mark.big
def test_a_first_call_stays_within_the_working_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTSIZE_CACHE", str(tmp_path))
    script = """
import sys, torch
from outsize.kernels.ahead import peak_bytes
from outsize.volumes import direct
x, out = torch.ones(1, 64, 3, 42, 202), torch.ones(1, 8, 1, 40, 200)
weight = torch.ones(8, 64, 3, 3, 3)
before = peak_bytes()
assert direct.conv(x, weight, out=out)[0, 0, 0, 0, 0] == 64 * 27
assert peak_bytes() - before < direct.working_bytes(torch.get_num_threads())
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@torch.no_grad()
def test_an_untiled_models_large_convolutions_run_directly(monkeypatch):
    model = torch.nn.Sequential(
        torch.nn.Conv3d(1, 4, 3, padding=(1, 0, 2), dilation=(1, 1, 2)),
        torch.nn.ConvTranspose3d(4, 4, 4, 2, 1, groups=2),
        torch.nn.Conv3d(4, 2, 3, padding="same"),  # This one and the last two are left to torch.
        torch.nn.Conv3d(2, 2, 2, 2, bias=False),
        torch.nn.ConvTranspose3d(2, 2, 3, 2, output_padding=1),
        torch.nn.AvgPool3d(4),
        torch.nn.Conv3d(2, 2, 1),
    )
    x, calls, run = torch.randn(1, 1, 33, 35, 32), [], direct._run
    monkeypatch.setattr(direct, "_run", lambda *args: calls.append(1) or run(*args))
    with direct.Preferred():
        found = model(x)
        with torch.enable_grad():
            assert model[0](x).requires_grad
    assert len(calls) == 3
    torch.testing.assert_close(found, model(x))
