"""`memory` bounds the growth of the peak resident size, from a process's very first call on."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, sys
from pathlib import Path
import numpy as np, torch
from torch import nn
from outsize import volumes
from outsize.kernels.ahead import peak_bytes

def added(run):
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    run()
    return peak_bytes() - before

folder, size, memory = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
model = nn.Sequential(
    nn.Conv3d(1, 16, 3, padding=1), nn.InstanceNorm3d(16), nn.PReLU(), nn.Dropout(0.1),
    nn.MaxPool3d(2), nn.Conv3d(16, 48, 3, 2, 1), nn.GroupNorm(4, 48), nn.GELU(),
    nn.Conv3d(48, 48, 3, padding=1), nn.BatchNorm3d(48), nn.ConvTranspose3d(48, 32, 2, 2),
    nn.Upsample(scale_factor=2, mode="trilinear"), nn.Conv3d(32, 1, 1),
)
x = torch.randn(1, 1, size, size, size)
np.save(folder / "in.npy", x[0, 0].numpy())
tiled = volumes.Tiled(model, memory, scratch=folder)
print(json.dumps({
    "training": added(lambda: tiled(x).sum().backward()) - x.nbytes,
    "files": added(lambda: volumes.apply(model, folder / "in.npy", folder / "out.npy", memory)),
}))
"""
ATTENDING = (
    SCRIPT[: SCRIPT.index("folder, size")]
    + """
class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.linear = nn.Conv3d(1, 24, 3, padding=1), nn.Linear(24, 48)
        self.down, self.last = nn.Conv3d(48, 16, 6, 6), nn.Conv3d(16, 1, 1)
        self.attention = nn.MultiheadAttention(16, 1, batch_first=True)

    def forward(self, x):
        y = self.linear(self.first(x).permute(0, 4, 3, 2, 1)).movedim(-1, 1)
        low = self.down(y * nn.functional.adaptive_avg_pool3d(y, 5).mean())
        rows = low.flatten(2).mT
        rows = self.attention(rows, rows, rows)[0]
        rows = self.attention(rows, rows, rows, need_weights=False)[0]
        return self.last(nn.functional.interpolate(rows.mT.view(low.shape), scale_factor=6))

model, x = Network(), torch.randn(1, 1, 84, 84, 84)

def beyond_the_least(call):
    try:
        call(1 << 20)
    except MemoryError as error:
        memory = int(str(error).split("at least ")[1].split()[0]) + 32 << 20
    return added(lambda: call(memory)) - x.nbytes - memory

print(json.dumps({
    "first": added(lambda: volumes.apply(model, x, memory="360MiB")) - x.nbytes - (360 << 20),
    "apply": beyond_the_least(lambda memory: volumes.apply(model, x, memory=memory)),
    "training": beyond_the_least(lambda memory: volumes.Tiled(model, memory)(x).sum().backward()),
}))
"""
)


@pytest.mark.parametrize(
    ("size", "memory"), [(112, 112 << 20), pytest.param(320, 512 << 20, marks=pytest.mark.big)]
)
def test_the_resident_size_stays_within_the_budget(size, memory, tmp_path):
    assert 32 * 4 * size**3 > memory  # One layer's result alone would not fit.
    command = [sys.executable, "-c", SCRIPT, str(tmp_path), str(size), str(memory)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stderr
    added = json.loads(child.stdout)
    assert max(added.values()) <= memory, added


def test_the_budget_holds_with_moved_axes_and_attention_on_whole_tensors():
    child = subprocess.run(
        [sys.executable, "-c", ATTENDING], capture_output=True, text=True, timeout=900
    )
    assert child.returncode == 0, child.stderr
    beyond = json.loads(child.stdout)
    assert max(beyond.values()) <= 0, beyond
