import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrained.py"


@pytest.mark.big
@pytest.mark.parametrize(
    ("kind", "line"), [("text", "NEGATIVE: I want"), ("image", "grey fractal")]
)
def test_a_pretrained_model_answers_under_batching_as_it_does_itself(kind, line):
    run = subprocess.run(
        [sys.executable, EXAMPLE, kind], capture_output=True, text=True, timeout=900
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert line in run.stdout
    answers, batches = re.search(r"(\d+) answers in (\d+) batches", run.stdout).groups()
    assert int(batches) < int(answers) / 2
    assert "no longer joined" not in run.stderr
