"""Whole networks on a volume that starts and ends on the host, against torch and MONAI."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.volumes.peers import FORMATS, cube, in_format
from outsize import volumes
from outsize.devices.choice import runtime
from outsize.devices.state import exact_float32, release, synchronize
from outsize.units import format_size

ROUNDS = 3
WINDOW, WINDOWS_AT_ONCE = 128, 4


@torch.no_grad()
def report(device: torch.device, model: nn.Module, side: int) -> Iterator[str]:
    """Yield the lines of a Markdown table. An error is the largest, against torch's float32."""
    from monai.inferers import sliding_window_inference

    x, model = cube(side), model.to(device)
    peers = {name: in_format(model, name) for name in FORMATS}

    def whole(peer: Callable[[Tensor], Tensor]) -> Tensor:
        return peer(x.to(device)).cpu()

    def windows(peer: Callable[[Tensor], Tensor]) -> Tensor:
        size = min(WINDOW, side)
        return sliding_window_inference(x.to(device), size, WINDOWS_AT_ONCE, peer, 0.25).cpu()

    def best(way: Callable[[Callable[[Tensor], Tensor]], Tensor]) -> tuple[float, int, Tensor]:
        runs = (_measure(functools.partial(way, peer), device) for peer in peers.values())
        return min(runs, key=lambda run: run[0])

    def ours(budget: int | None) -> tuple[float, int, Tensor]:
        return _measure(lambda: volumes.apply(model, x, device_memory=budget), device)

    def line(name: str, seconds: float, peak: int, result: Tensor) -> str:
        error = float((result - expected).abs().max())
        return f"| {name} | {seconds:.3f} s | {format_size(peak)} | {error:.0e} |"

    yield f"| {type(model).__name__}, {side}³ | Time | GPU memory | Error |\n|---|---|---|---|"
    default = ours(None)  # First, or it might find the algorithms that torch has tuned.
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    with exact_float32():
        _, needed, expected = exact = best(whole)
        yield line("torch", *exact)
        yield line(f"MONAI's windows of {WINDOW}³", *best(windows))
    yield line("torch with TF32, its default", *best(whole))
    torch.backends.cudnn.benchmark = before
    yield line("Outsize", *default)
    yield line("Outsize in a quarter of torch's memory", *ours(max(needed // 4, 128 << 20)))


def _measure(call: Callable[[], Tensor], device: torch.device) -> tuple[float, int, Tensor]:
    """The median seconds, the peak of allocated bytes and the result, after a call to warm up."""
    release(device)
    call()
    runtime().reset_peak_memory_stats(device)
    before, seconds = runtime().memory_allocated(device), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        result = call()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), runtime().max_memory_allocated(device) - before, result
