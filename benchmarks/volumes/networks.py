"""Whole networks through `volumes.apply` and `volumes.Tiled`."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.volumes.measuring import in_turns, warm_up
from benchmarks.volumes.peers import best_torch, cube, exported, in_onnxruntime, is_restricted
from benchmarks.volumes.rows import Row
from benchmarks.volumes.unets import build
from examples.split_volume import Noise, TwoLayers, write_npy
from outsize import volumes
from outsize.units import format_size

SIDE, UNET_SIDE = 384, 256


@torch.no_grad()
def forward() -> Iterator[Row]:
    model, x, small = TwoLayers(), cube(SIDE), cube(96)
    name, peer = best_torch(model, lambda one, x: one(x), small)
    runs = {"ours": functools.partial(volumes.apply, model), name: peer}
    for run in runs.values():
        run(small)
    if not is_restricted():
        runs["onnxruntime"] = in_onnxruntime(exported(model), SIDE)
        runs["onnxruntime"](x)
    costs = in_turns({name: functools.partial(run, x) for name, run in runs.items()}, rounds=5)
    ours = costs.pop("ours").seconds
    peers = ", ".join(f"{name} {cost.seconds:.2f} s" for name, cost in costs.items())
    yield Row(f"Two layers, {SIDE}³", f"{ours:.3f} s", peers, min(costs.values())[0] / ours, 8)


def training() -> Iterator[Row]:
    def step(model: Callable[[Tensor], Tensor], x: Tensor) -> None:
        model(x).backward(x)

    model, x, small = TwoLayers(), cube(SIDE), cube(96)
    name, peer = best_torch(model, step, small)
    tiled = volumes.Tiled(model)
    step(tiled, small)
    ours, theirs = in_turns({"ours": lambda: step(tiled, x), name: lambda: step(peer, x)}).values()
    case, ratio = f"Two layers and their backward, {SIDE}³", theirs.seconds / ours.seconds
    yield Row(case, f"{ours.seconds:.2f} s", f"{name} {theirs.seconds:.1f} s", ratio, 8)


@torch.no_grad()
def unet() -> Iterator[Row]:
    model, x, small = build("UNet"), cube(UNET_SIDE), cube(96)
    from monai.inferers import sliding_window_inference

    name, peer = best_torch(model, lambda one, x: one(x), small)
    [whole] = in_turns({name: lambda: peer(x)}, patience=6).values()
    result_bytes = 2 * x.nbytes  # `memory` leaves it out, so torch's need does too.
    needed = whole.added_bytes - result_bytes
    volumes.apply(model, small)
    calls = {"ours": lambda: volumes.apply(model, x, memory=needed // 4)}
    for window in (96, 128):
        calls[f"{window}³"] = functools.partial(sliding_window_inference, x, window, 1, peer, 0.25)
    costs = in_turns(calls, patience=6)
    ours = costs.pop("ours")
    window, sliding = min(costs.items(), key=lambda item: item[1])
    case, here = f"UNet in a quarter of torch's memory, {UNET_SIDE}³", f"{ours.seconds:.1f} s"
    used = ours.added_bytes - result_bytes
    yield Row(f"{case}: memory", format_size(used), format_size(needed), used / needed, most=0.25)
    for label, cost, most in ((name, whole, 1.5), (f"windows of {window}", sliding, 1)):
        there, ratio = f"{label} {cost.seconds:.1f} s", ours.seconds / cost.seconds
        yield Row(f"{case}: time", here, there, ratio, most=most)


def scaling() -> Iterator[Row]:
    for name, model, side in (("Two layers", TwoLayers(), 384), ("UNet", build("UNet"), 192)):
        memory = "512MiB"
        warm_up(functools.partial(volumes.apply, model, cube(64)))
        with tempfile.TemporaryDirectory() as folder:
            calls = {}
            for size in (side, 2 * side):
                source, out = Path(folder, f"{size}.npy"), Path(folder, f"out-{size}.npy")
                write_npy(source, Noise(size))
                calls[size] = functools.partial(volumes.apply, model, source, out, memory)
            small, large = in_turns(calls).values()
        cells = [f"{c.seconds:.2f} s, {format_size(c.added_bytes)}" for c in (large, small)]
        case = f"{name}, file to file in {memory}, {2 * side}³"
        yield Row(case, cells[0], f"{side}³: {cells[1]}", large.seconds / small.seconds, most=10)
