"""`outsize apply` by patches against a script around MONAI's inferer, from start to exit."""

import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import torch

from benchmarks.volumes.rows import Row
from outsize.units import format_size

SCAN = (197, 233, 189)  # a head in voxels of 1 mm
TRIAL = (168, 168, 96)  # four patches, on which the peer's settings are chosen
PATCH, ROUNDS, PATIENCE = 96, 3, 60  # No further round starts after that many seconds.
DEFAULT_MEMORY, MEMORY = 2 << 30, 512 << 20

NETWORKS = """
import sys
sys.modules["tensorflow"] = None  # MONAI would load it, for its logs.
from monai.networks import nets
del sys.modules["tensorflow"]

def UNet():
    return nets.UNet(3, 1, 14, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)

def DynUNet():
    return nets.DynUNet(3, 1, 14, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, (32, 64, 128, 256, 320))

def SegResNet():
    return nets.SegResNet(3, 16, 1, 14)

def SwinUNETR():
    return nets.SwinUNETR(1, 14, feature_size=24)
"""

PEER = """
import sys
import networks, nibabel, numpy, torch
from monai.inferers import SlidingWindowInferer

name, patch, batch, layout, source, out = sys.argv[1:]
model = getattr(networks, name)().eval()
model.load_state_dict(torch.load(f"{name}.pt"))
model.to(memory_format=getattr(torch, layout))
image = nibabel.load(source)
x = torch.from_numpy(image.get_fdata(dtype="f4")).contiguous()[None, None]
with torch.inference_mode():
    x = (x - x.mean()) / x.std(correction=0)
    scores = SlidingWindowInferer((int(patch),) * 3, int(batch), 0.25, "gaussian")(x, model)
    labels = scores[0].max(0).indices.byte()
nibabel.save(nibabel.Nifti1Image(labels.numpy(), image.affine), out)
"""

# A process starts with the peak of its parent, so that parent must be small.
STARTER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    peak: int


def run(arguments: list[object], folder: Path) -> Cost:
    command = [sys.executable, "-W", "ignore", *map(str, arguments)]
    starter = [sys.executable, "-S", "-c", STARTER, *command]
    done = subprocess.run(starter, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    seconds, kibibytes = done.stdout.split()[-2:]
    return Cost(float(seconds), int(kibibytes) << 10)


def write_scan(path: Path, shape: tuple[int, ...]) -> None:
    """Smooth, so that it and its labels compress as real ones do."""
    coarse = torch.rand(1, 1, 12, 12, 12) * 255
    values = torch.nn.functional.interpolate(coarse, shape, mode="trilinear")[0, 0]
    nibabel.save(nibabel.Nifti1Image(values.short().numpy(), np.eye(4)), path)


def ours(name: str, source: str, memory: int) -> list[object]:
    return [
        *("-m", "outsize", "apply", f"networks.py:{name}", source, "ours.nii.gz"),
        *(f"--weights={name}.pt", f"--patch={PATCH}", f"--memory={memory}"),
        *("--normalize", "--argmax"),
    ]


def differing(folder: Path) -> float:
    found, expected = (
        nibabel.load(folder / f"{who}.nii.gz").dataobj[...] for who in ("ours", "peer")
    )
    return float(np.mean(found != expected))


def compare(name: str, shape: tuple[int, ...], memory: int, folder: Path) -> Iterator[Row]:
    save_weights(name, folder)
    write_scan(folder / "scan.nii.gz", tuple(map(min, shape, TRIAL)))
    peers = [
        ["peer.py", name, PATCH, batch, layout, "scan.nii.gz", "peer.nii.gz"]
        for batch, layout in itertools.product((1, 4), ("contiguous_format", "channels_last_3d"))
    ]
    peer = min(peers, key=lambda arguments: run(arguments, folder).seconds)
    commands = ours(name, "scan.nii.gz", memory), peer
    run(commands[0], folder)  # Kernels compile once on a machine.
    write_scan(folder / "scan.nii.gz", shape)
    turns: list[list[Cost]] = []
    while len(turns) < ROUNDS and sum(cost.seconds for turn in turns for cost in turn) < PATIENCE:
        turns.append([run(command, folder) for command in commands])
    here, there = (
        Cost(*map(statistics.median_high, zip(*costs, strict=True)))
        for costs in zip(*turns, strict=True)
    )
    if differing(folder) > 1e-4:  # Channels-last, torch's group norm is off by 3e-4.
        run(peers[0], folder)
    if (share := differing(folder)) > 1e-4:
        sys.exit(f"{share:.2%} of the labels differ from MONAI's.")
    cells = [f"{cost.seconds:.1f} s, {format_size(cost.peak)}" for cost in (here, there)]
    case = f"{name}, {'×'.join(map(str, shape))}, in {format_size(memory)}"
    yield Row(case, cells[0], f"MONAI {cells[1]}", there.seconds / here.seconds, 1.5)


@contextlib.contextmanager
def scripts() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "networks.py").write_text(NETWORKS)
        (folder / "peer.py").write_text(PEER)
        yield folder


def save_weights(name: str, folder: Path) -> None:
    code = f"import networks, torch; torch.save(networks.{name}().state_dict(), '{name}.pt')"
    run(["-c", code], folder)


def segmenting(name: str) -> Iterator[Row]:
    with scripts() as folder:
        yield from compare(name, SCAN, DEFAULT_MEMORY, folder)


def untiled() -> Iterator[Row]:
    with scripts() as folder:
        yield from compare("SwinUNETR", (160, 96, 96), DEFAULT_MEMORY, folder)


def tenfold() -> Iterator[Row]:
    with scripts() as folder:
        save_weights("UNet", folder)
        large = tuple(round(side * 10 ** (1 / 3)) for side in SCAN)
        write_scan(folder / "large.nii.gz", large)
        imports = "import networks, nibabel, outsize.cli.applying; networks.UNet()"
        idle, cost = run(["-c", imports], folder), run(ours("UNet", "large.nii.gz", MEMORY), folder)
        added = cost.peak - idle.peak
        case = f"UNet, ten times the voxels: memory added in {cost.seconds:.0f} s"
        yield Row(case, format_size(added), format_size(MEMORY), added / MEMORY, most=1)
