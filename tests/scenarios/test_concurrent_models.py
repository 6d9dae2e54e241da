import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "concurrent_models.py"


@pytest.mark.parametrize(
    ("requests", "swaps"), [(4000, 3), pytest.param(100_000, 20, marks=pytest.mark.big)]
)
def test_every_answer_belongs_to_its_request_model_and_version(requests, swaps):
    command = [sys.executable, EXAMPLE, f"--requests={requests}", f"--swaps={swaps}"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stdout + run.stderr
    summary = rf"(\S+) requests from 64 clients through {swaps} swaps in \d+ s: 0 wrong, 0 failed\n"
    assert int(re.fullmatch(summary, run.stdout)[1].replace(",", "")) >= requests
    assert run.stderr.count("is available") == swaps + 3
