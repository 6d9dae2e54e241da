import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from outsize.cli.demo import serving

ROOT = Path(__file__).parents[2]
BUDGET, STEPS = 256 << 20, 84
TRAIN = f"""
import json, shutil, sys
from pathlib import Path
from benchmarks.disk.beyond_memory import NEW, OLD, WIDTH, measure

found = measure(Path(sys.argv[1]), "{BUDGET}", {STEPS})
shutil.rmtree(sys.argv[1] + "/bundle")
print(json.dumps(found | dict(touched_bytes=(OLD + {STEPS} * NEW) * WIDTH * 4)))
"""
SAVE = f"""
import sys, torch
from benchmarks.disk.beyond_memory import ROWS, WIDTH, expected, peak_bytes, restart_peak
from outsize import bundles
from outsize.tables import Embedding

ids, rows = expected({STEPS})
folder = sys.argv[1]
torch.save((ids, rows), folder + "/expected.pt")
small = Embedding(ROWS, WIDTH, path=folder + "/small")  # The first save imports a great deal.
small.add(ids, rows)
bundles.save(small, (ids[:2],), folder + "/small model")
table = Embedding(ROWS, WIDTH, path=folder + "/table", memory={BUDGET})
before = restart_peak()
for _ in range(2):
    bundles.save(table, (ids[:2],), folder + "/model")
print(peak_bytes() - before)
"""


def holder_of(folder):
    """The process that has the bundle's rows open."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if any(link.readlink().is_relative_to(folder) for link in (process / "fd").iterdir()):
                return process
        except OSError:
            continue
    raise AssertionError(f"no process holds {folder}")


def peak_bytes(process):
    return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024


@pytest.mark.big
def test_a_table_of_ten_times_its_budget_trains_within_it_and_then_serves(tmp_path):
    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return json.loads(subprocess.check_output(command, cwd=ROOT, timeout=900))

    try:
        trained = run("-c", TRAIN, tmp_path)
        assert trained["touched_bytes"] > 10 * BUDGET
        assert trained["added_bytes"] < BUDGET
        assert trained["disk_bytes"] < 1.1 * trained["touched_bytes"]
        assert run("-c", SAVE, tmp_path) < 128 << 20
        for gone in ("table", "model/1"):
            shutil.rmtree(tmp_path / gone)

        ids, rows = torch.load(tmp_path / "expected.pt")
        with serving("m", tmp_path / "model") as server:
            server.wait_for(2)
            answers = [server.predict(some.tolist()) for some in ids.split(500)]
            peak = peak_bytes(holder_of(tmp_path / "model"))
        assert torch.equal(torch.cat([torch.tensor(answer) for answer in answers]), rows)
        assert peak < 2 * BUDGET  # Most of it is torch.
    finally:
        shutil.rmtree(tmp_path)
