"""The CPU's cases of each operator, in several tiles on a GPU."""

import runpy
from pathlib import Path

import pytest
import torch

CASES = runpy.run_path(Path(__file__).parents[2] / "volumes/test_operators.py")["CASES"]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_torch(name, check):
    plan = check(CASES[name]().double(), torch.randn(2, 4, 9, 10, 11, dtype=torch.float64))
    assert plan.tiles > plan.passes
