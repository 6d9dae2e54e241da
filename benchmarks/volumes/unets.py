"""Three of MONAI's networks against the fastest of OpenVINO, onnxruntime and torch."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.volumes import peers
from benchmarks.volumes.measuring import in_turns, measure
from benchmarks.volumes.rows import Row
from outsize import volumes
from outsize.units import format_size
from outsize.volumes import precision


class Network(NamedTuple):
    arguments: tuple
    options: dict
    side: int
    training_side: int


NETWORKS = {
    "UNet": Network((3, 1, 2, (16, 32, 64, 128, 256), [2] * 4), {"num_res_units": 2}, 192, 128),
    "DynUNet": Network(
        (3, 1, 14, [3] * 5, [1, 2, 2, 2, 2], [2] * 4), {"filters": (32, 64, 128, 256, 320)}, 96, 64
    ),
    "SegResNet": Network((3, 16, 1, 14), {}, 128, 96),
}

FIRST_CALL = """
import time, torch
from benchmarks.volumes.unets import build
from outsize import volumes
model, x = build("UNet"), torch.randn(1, 1, 96, 96, 96)
start = time.perf_counter()
volumes.apply(model, x)
print(time.perf_counter() - start)
"""


def build(name: str) -> nn.Module:
    sys.modules["tensorflow"] = None  # MONAI would load it, slowly and noisily, for its logs.
    from monai.networks import nets

    return getattr(nets, name)(*NETWORKS[name].arguments, **NETWORKS[name].options).eval()


def check(found: Tensor, expected: Tensor) -> None:
    if (error := (found - expected).abs().max() / expected.abs().max()) > 1e-4:
        sys.exit(f"the results differ by {error:.1e} of the largest.")


@torch.no_grad()
def fastest(name: str) -> Iterator[Row]:
    model, side = build(name), NETWORKS[name].side
    x, onnx = peers.cube(side), peers.exported(model)
    label, in_torch = peers.best_torch(model, lambda one, x: one(x), peers.cube(48))
    makers = {"OpenVINO": lambda: peers.in_openvino(onnx, side), label: lambda: in_torch}
    if not peers.is_restricted():
        makers["onnxruntime"] = lambda: peers.in_onnxruntime(onnx, side)
    calls = {}

    def start(label: str) -> object:
        calls[label] = functools.partial(makers[label](), x)
        return calls[label]()

    # Like `memory`, this counts all that a first use adds.
    added = {label: measure(functools.partial(start, label)).added_bytes for label in makers}
    seconds = {label: measure(call).seconds for label, call in calls.items()}
    best = min(seconds, key=seconds.__getitem__)
    result = volumes.apply(model, x)
    check(result, model(x))  # Channels-last, torch's group norm is off by 3e-4.
    needed = added[best] - result.nbytes  # `memory` leaves the result out.
    ours = {
        "fits": functools.partial(volumes.apply, model, x),
        "quarter": functools.partial(volumes.apply, model, x, memory=needed // 4),
    }
    check(ours["quarter"](), result)
    fits, quarter, peer = in_turns(ours | {best: calls[best]}, rounds=5, patience=10).values()
    if quarter.added_bytes - result.nbytes > needed // 4:
        sys.exit(f"{name} took {format_size(quarter.added_bytes)}, which is over its budget.")
    seconds[best] = peer.seconds
    there = ", ".join(
        f"{label} {seconds[label]:.2f} s" for label in sorted(seconds, key=seconds.get)
    )
    case = f"{name}, {side}³"
    yield Row(case, f"{fits.seconds:.2f} s", there, peer.seconds / fits.seconds, 1.3)
    yield Row(
        f"{case}, in a quarter of the memory",
        f"{quarter.seconds:.2f} s in {format_size(needed // 4)}",
        f"{best} {peer.seconds:.2f} s in {format_size(needed)}",
        peer.seconds / quarter.seconds,
        1,
    )


def learning(name: str) -> Iterator[Row]:
    def step(model: Callable[[Tensor], Tensor], x: Tensor) -> None:
        model(x).square().mean().backward()

    model, side = build(name), NETWORKS[name].training_side
    label, peer = peers.best_torch(model, step, peers.cube(48))
    x, tiled = peers.cube(side), volumes.Tiled(model)
    step(tiled, x)
    calls = {"ours": lambda: step(tiled, x), label: lambda: step(peer, x)}
    ours, theirs = (cost.seconds for cost in in_turns(calls, patience=10).values())
    case = f"{name} and its backward, {side}³"
    yield Row(case, f"{ours:.2f} s", f"{label} {theirs:.2f} s", theirs / ours, 1.3)


def bfloat16(name: str) -> Iterator[Row]:
    model, side = build(name), NETWORKS[name].side
    case = f"{name}, {side}³, in bfloat16"
    if precision.instructions() is None:
        print(f"| {case} | This processor has no instructions for it. | | | |")
        return
    x, peer = peers.cube(side), peers.in_openvino(peers.exported(model), side, "bf16")
    calls = {"ours": lambda: volumes.apply(model, x, precision="bfloat16"), "peer": lambda: peer(x)}
    in_turns(calls, rounds=1)
    ours, theirs = (cost.seconds for cost in in_turns(calls, rounds=5).values())
    yield Row(case, f"{ours:.2f} s", f"OpenVINO {theirs:.2f} s", theirs / ours, 0.9)


def first_call() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-W", "ignore", "-c", FIRST_CALL]
        environment, root = os.environ | {"OUTSIZE_CACHE": cache}, Path(__file__).parents[2]
        empty, filled = (
            float(subprocess.check_output(command, env=environment, cwd=root)) for _ in range(2)
        )
    case = "UNet, 96³, a process's first call on an empty cache"
    yield Row(case, f"{empty:.1f} s", f"on a filled one {filled:.1f} s", empty / filled)
