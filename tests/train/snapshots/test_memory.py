import shutil
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, sys, torch
from pathlib import Path
from outsize import optim
from outsize.kernels.ahead import peak_bytes
from outsize.tables import Embedding
from outsize.train.snapshots import load, save

def build(scale):
    tables = [Embedding(scale * 1000, 128), Embedding(None, 16), torch.nn.Linear(scale, 100_000)]
    model = torch.nn.ModuleList(tables)
    return {"model": model, "optimizer": optim.Adagrad(model.parameters())}

def step(parts, ids):
    numbered, keyed, _ = parts["model"]
    (numbered(ids[::16] % len(numbered.weight)).sum() + keyed(ids * -7919).sum()).backward()
    parts["optimizer"].step()
    parts["optimizer"].zero_grad()

def added(action):
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is free but resident would hide new use.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    action()
    return peak_bytes() - before

for scale in (1, 1000):  # The first turn compiles the kernels.
    folder, parts = Path(sys.argv[1]) / str(scale), build(scale)
    for ids in torch.arange(scale * 5000).split(500_000):
        step(parts, ids)
    found = [added(lambda: save(folder, **parts))]
    step(parts, ids[::2])
    found += [added(lambda: save(folder, **parts)), added(lambda: load(folder, **parts))]
print(max(found))
"""


@pytest.mark.big
def test_saving_and_loading_2_gb_add_under_256_mb(tmp_path):
    try:
        command = [sys.executable, "-c", SCRIPT, tmp_path]
        added = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout
    finally:
        shutil.rmtree(tmp_path)
    assert int(added) < 256e6
