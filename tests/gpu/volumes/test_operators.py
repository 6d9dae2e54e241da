"""The CPU's cases of each operator, in several tiles on a GPU."""

import runpy
from pathlib import Path

import pytest
import torch

CASES = runpy.run_path(Path(__file__).parents[2] / "volumes/test_operators.py")["CASES"]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_torch(name, check, gpu):
    x = torch.randn(2, 4, 9, 10, 11, dtype=torch.float64)
    # CUDA's hardswish multiplies by a sixth in float32, whatever the dtype.
    plan = check(CASES[name]().double(), x, judge=gpu if name == "activations" else "cpu")
    assert plan.tiles > plan.passes
