"""Our convolutions alone."""

from collections.abc import Iterator

import torch

from benchmarks.volumes.measuring import best_seconds, warm_up
from benchmarks.volumes.rows import Row
from outsize.volumes import direct

CHANNELS_LAST = torch.channels_last_3d
LAYERS = [  # inputs, outputs, filter, stride, side of the volume
    (1, 1, 5, 1, 96),
    (1, 16, 3, 1, 96),
    (16, 1, 3, 1, 96),
    (2, 2, 3, 1, 96),
    (8, 8, 3, 1, 96),
    (16, 16, 3, 1, 96),
    (32, 32, 3, 1, 64),
    (128, 128, 3, 1, 24),
    (1, 16, 3, 2, 192),
    (2, 32, 3, 2, 128),
    (16, 32, 3, 2, 96),
]
STEPS = ("forward", "input gradient", "weight gradient")


def matmul_peak() -> float:
    """FLOP/s of the best of torch's BLAS, oneDNN and NumPy's BLAS, which differ by over twofold."""
    size = 2048
    matrix = torch.randn(size, size)
    packed, array = matrix.to_mkldnn(), matrix.numpy()
    calls = {
        "torch": lambda: matrix @ matrix,
        "oneDNN": lambda: torch._C._nn.mkldnn_linear(packed, packed),
        "numpy": lambda: array @ array,
    }
    # One after the other, since each library's idle threads spin for a while.
    seconds = []
    for name, call in calls.items():
        warm_up(call)
        seconds.append(best_seconds({name: call}, 5)[name])
    return 2 * size**3 / min(seconds)


def contenders(inputs: int, outputs: int, size: int, stride: int, side: int) -> tuple:
    """Return a step's FLOP, and each step here and in torch."""
    x, weight = torch.randn(1, inputs, *[side] * 3), torch.randn(outputs, inputs, *[size] * 3)
    strides, padding = [stride] * 3, [size // 2] * 3
    options = {"padding": [(size // 2,) * 2] * 3, "stride": strides}
    y, x_grad = direct.conv(x, weight, **options), torch.empty_like(x)
    ours = (
        lambda: direct.conv(x, weight, out=y, **options),
        lambda: direct.conv_input_grad(y, weight, out=x_grad, **options),
        lambda: direct.conv_weight_grad(x, y, weight.shape, **options),
    )
    last = [tensor.to(memory_format=CHANNELS_LAST) for tensor in (y, x, weight)]
    settings = strides, padding, [1] * 3, False, [0] * 3, 1
    theirs = (
        lambda: torch.convolution(*last[1:], None, *settings),
        lambda: torch.ops.aten.convolution_backward(*last, None, *settings, [True, False, False]),
        lambda: torch.ops.aten.convolution_backward(*last, None, *settings, [False, True, False]),
    )
    return 2 * y.numel() * weight[0].numel(), ours, theirs


def kernel() -> Iterator[Row]:
    peak = matmul_peak()
    flop, ours, _ = contenders(1, 1, 5, 1, 384)
    warm_up(ours[0])
    for step, seconds in best_seconds(dict(zip(STEPS, ours, strict=True)), 5).items():
        rate = flop / seconds
        peer = f"matmul {peak / 1e9:.0f} GFLOP/s"
        yield Row(f"Kernel, {step}, 384³", f"{rate / 1e9:.0f} GFLOP/s", peer, rate / peak, 0.7)


def layers() -> Iterator[Row]:
    warm_up(contenders(*LAYERS[0])[1][0])
    for inputs, outputs, size, stride, side in LAYERS:
        flop, ours, theirs = contenders(inputs, outputs, size, stride, side)
        here, there = (
            best_seconds(dict(zip(STEPS, calls, strict=True)), rounds).values()
            for calls, rounds in ((ours, 3), (theirs, 1))
        )
        rates = [", ".join(f"{flop / s / 1e9:.0f}" for s in seconds) for seconds in (here, there)]
        name = f"{inputs}→{outputs}, {size}³ filter, stride {stride}, {side}³"
        yield Row(name, f"{rates[0]} GFLOP/s", f"torch {rates[1]}", sum(there) / sum(here))
