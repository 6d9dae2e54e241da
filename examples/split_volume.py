"""Run `a = conv1(x); b = conv2(a); a + b` on a 1024³ volume, in three ways, and check each.

file    `outsize apply` from file to file, with 1 GiB. Needs 8 GiB of disk in $TMPDIR.
slabs   Each of 2 workers holds half of the volume. Needs 9 GiB of memory.
layers  900³, with `conv1` on worker 0 and `conv2` on worker 1. Needs 17 GiB of memory.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from outsize import cluster, volumes

Box = tuple[slice, slice, slice]
TOLERANCE = 1e-5


class TwoLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = self.conv2 = nn.Conv3d(1, 1, 5, padding=2, bias=False)
        nn.init.normal_(self.conv1.weight, std=125**-0.5, generator=torch.manual_seed(0))

    def forward(self, x: Tensor) -> Tensor:
        a = self.conv1(x)
        b = self.conv2(a)
        return a + b


class Noise:
    """A random cube, any part of which can be made without the rest."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.faces = torch.rand(3, size, size, generator=torch.Generator().manual_seed(size))

    def __getitem__(self, box: Box) -> Tensor:
        z, y, x = box
        part = self.faces[0, z, y][:, :, None] + self.faces[1, y, x]
        return part.add_(self.faces[2, z, x][:, None]).frac_().sub_(0.5)

    def planes(self, start: int, stop: int) -> Tensor:
        return self[slice(start, stop), slice(None), slice(None)][None, None]


class Outcome(NamedTuple):
    seconds: float
    peak_bytes: int  # of the whole process
    error: float


def boxes(size: int) -> list[Box]:
    """The corners, random blocks, and rods that cross every seam between tiles or workers."""
    draw, side = random.Random(0), 8
    starts = [*itertools.product((0, size - side), repeat=3)]
    starts += [[draw.randrange(size - side + 1) for _ in range(3)] for _ in range(16)]
    blocks = [tuple(slice(at, at + side) for at in start) for start in starts]
    rods = [(*box[:n], slice(0, size), *box[n + 1 :]) for box in blocks[7:9] for n in range(3)]
    return blocks + rods


def largest_error(result: Tensor | np.ndarray, noise: Noise, first: int = 0) -> float:
    """Compare the planes from `first` on with torch in float64."""
    model, errors = TwoLayers().double(), []
    for z, y, x in boxes(noise.size):
        box = slice(max(z.start, first), min(z.stop, first + len(result))), y, x
        if box[0].start >= box[0].stop:
            continue
        # Where the margin is cut short by the volume's edge, the model's own padding is right.
        wide = tuple(slice(max(axis.start - 4, 0), axis.stop + 4) for axis in box)
        inner = [slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, wide, strict=True)]
        with torch.no_grad():
            expected = model(noise[wide].double()[None, None])[0, 0, *inner]
        found = result[box[0].start - first : box[0].stop - first, y, x]
        errors.append((torch.asarray(found, copy=True) - expected).abs().max())
    return torch.stack(errors).max().item()


def own_peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def write_npy(path: Path, noise: Noise) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": (noise.size,) * 3}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for z in range(noise.size):
            file.write(noise.planes(z, z + 1).numpy())


def from_file_to_file(size: int, memory: str) -> list[Outcome]:
    noise, free = Noise(size), dict.fromkeys((2, 3, 4), torch.export.Dim.DYNAMIC)
    with tempfile.TemporaryDirectory() as folder:
        model, source, out = (Path(folder, name) for name in ("model.pt2", "in.npy", "out.npy"))
        example = (torch.zeros(1, 1, 8, 8, 8),)
        torch.export.save(torch.export.export(TwoLayers(), example, dynamic_shapes=[free]), model)
        write_npy(source, noise)
        command = [sys.executable, "-m", "outsize", "apply", model, source, out, "--memory", memory]
        start = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit("outsize apply failed.")
        error = largest_error(np.load(out, mmap_mode="r"), noise)
    return [Outcome(seconds, 1024 * usage.ru_maxrss, error)]


def run_slab(size: int, memory: str) -> Outcome:
    first, last = (size * rank // cluster.size() for rank in (cluster.rank(), cluster.rank() + 1))
    noise = Noise(size)
    slab = noise.planes(first, last)
    start = time.perf_counter()
    result = volumes.apply(TwoLayers(), slab, memory=memory, sharded=True)
    seconds = time.perf_counter() - start
    return Outcome(seconds, own_peak(), largest_error(result[0, 0], noise, first))


def run_layer(size: int, memory: str) -> Outcome:
    model, noise = TwoLayers(), Noise(size)
    model.conv1, model.conv2 = (volumes.Tiled(c, memory) for c in (model.conv1, model.conv2))
    model = cluster.split(model, {"conv1": 0, "conv2": 1}, output=0)
    is_first = cluster.rank() == 0
    x = noise.planes(0, size) if is_first else torch.empty(1, 1, size, size, size, device="meta")
    start = time.perf_counter()
    with torch.no_grad():
        result = model(x)
    seconds = time.perf_counter() - start
    return Outcome(seconds, own_peak(), largest_error(result[0, 0], noise) if is_first else 0.0)


WAYS = {
    "file": (1024, from_file_to_file),
    "slabs": (1024, lambda *settings: cluster.run(run_slab, *settings, workers=2)),
    "layers": (900, lambda *settings: cluster.run(run_layer, *settings, workers=2)),
}


def main(arguments: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("ways", nargs="*", help=f"any of {', '.join(WAYS)}; all by default")
    parser.add_argument("--size", type=int, help="the cube's side, at least 8")
    parser.add_argument("--memory", default="1GiB", help="what a run may add to each process")
    options = parser.parse_args(arguments)
    if unknown := set(options.ways) - set(WAYS):
        parser.error(f"unknown ways: {', '.join(sorted(unknown))}")
    if options.size is not None and options.size < 8:
        parser.error("--size must be at least 8")
    for name in options.ways or WAYS:
        reported_size, run = WAYS[name]
        size = options.size or reported_size
        seconds, peaks, errors = zip(*run(size, options.memory), strict=True)
        resident, error = " + ".join(f"{peak / 2**30:.2f}" for peak in peaks), np.max(errors)
        took = f"{size}³ in {max(seconds):.1f} s"
        print(f"{name}: {took}, {resident} GiB resident, error {error:.1e}", flush=True)
        if not error < TOLERANCE:
            sys.exit(f"{name}: the result differs from float64 by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
