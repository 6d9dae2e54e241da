import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]
BUDGET = 256 << 20


def run(folder, steps):
    program = [sys.executable, "-m", "benchmarks.disk.beyond_memory", "--folder", folder]
    command = [*program, "--memory", str(BUDGET), "--steps", str(steps)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)


@pytest.mark.big
def test_a_table_of_ten_times_its_budget_trains_and_serves_within_it(tmp_path):
    """The program checks the rows that it trained, and the bundle's answers."""
    ended = run(tmp_path, 84)
    assert ended.returncode == 0, ended.stderr
    found = json.loads(ended.stdout)
    assert found["touched_bytes"] > 10 * BUDGET
    assert found["added_bytes"] < BUDGET
    assert found["bundle_added_bytes"] < BUDGET
    assert found["disk_bytes"] < 1.1 * found["touched_bytes"]
    assert found["peak_disk_bytes"] < 2.1 * found["touched_bytes"]
