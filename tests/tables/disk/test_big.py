import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
BUDGET = 256 << 20


@pytest.mark.big
def test_a_table_of_ten_times_its_budget_trains_within_it(tmp_path):
    """The program checks the rows that it trained."""
    program = [sys.executable, "-m", "benchmarks.disk.beyond_memory", tmp_path / "table"]
    try:
        command = [*program, "--memory", str(BUDGET), "--steps", "84"]
        ended = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=900)
    finally:
        shutil.rmtree(tmp_path / "table", ignore_errors=True)
    found = json.loads(ended.stdout)
    assert found["touched_bytes"] > 10 * BUDGET
    assert found["added_bytes"] < BUDGET
    assert found["disk_bytes"] < 1.1 * found["touched_bytes"]
