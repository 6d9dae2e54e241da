"""Whole networks through `volumes.apply` and `volumes.Tiled`."""

import copy
import functools
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.volumes.measuring import fastest, in_turns, warm_up
from benchmarks.volumes.rows import Row
from examples.split_volume import Noise, TwoLayers, write_npy
from outsize import volumes
from outsize.units import format_size

SIDE, UNET_SIDE = 384, 256
FORMATS = {"channels-last": torch.channels_last_3d, "contiguous": torch.contiguous_format}


def cube(side: int) -> Tensor:
    return torch.randn(1, 1, side, side, side)


def in_format(model: nn.Module, name: str) -> Callable[[Tensor], Tensor]:
    model = copy.deepcopy(model).to(memory_format=FORMATS[name])

    def run(x: Tensor) -> Tensor:
        # With one channel the two formats differ only in their strides, so this copies nothing.
        return model(x.movedim(1, -1).view(*x[:, 0].shape, 1).movedim(-1, 1))

    return run if name == "channels-last" else model


def best_torch(model: nn.Module, use: Callable, small: Tensor) -> tuple[str, Callable]:
    models = {name: in_format(model, name) for name in FORMATS}
    warm_up(functools.partial(use, model, small))
    name = fastest({name: functools.partial(use, one, small) for name, one in models.items()})
    return f"torch {name}", models[name]


def onnx_session(model: nn.Module) -> Callable[[Tensor], object]:
    import onnxruntime

    file, free = io.BytesIO(), {"x": {2: "d", 3: "h", 4: "w"}}
    torch.onnx.export(model, cube(8), file, input_names=["x"], dynamic_axes=free, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda x: session.run(None, {"x": x.numpy()})


def unet_model() -> nn.Module:
    sys.modules["tensorflow"] = None  # MONAI would load it, slowly and noisily, for its logs.
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2).eval()


@torch.no_grad()
def forward() -> Iterator[Row]:
    model, x, small = TwoLayers(), cube(SIDE), cube(96)
    name, peer = best_torch(model, lambda one, x: one(x), small)
    runs = {"ours": functools.partial(volumes.apply, model), name: peer}
    runs["onnxruntime"] = onnx_session(model)
    for run in runs.values():
        run(small)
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
    model, x, small = unet_model(), cube(UNET_SIDE), cube(96)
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
    for name, model, side in (("Two layers", TwoLayers(), 384), ("UNet", unet_model(), 192)):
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
