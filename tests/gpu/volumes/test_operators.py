"""The CPU's cases of each operator, in several tiles on a GPU."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from outsize import volumes

CASES = runpy.run_path(str(Path(__file__).parents[2] / "volumes/test_operators.py"))["CASES"]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_torch(name, check, gpu):
    x = torch.randn(2, 4, 9, 10, 11, dtype=torch.float64)
    # CUDA's hardswish multiplies by a sixth in float32, whatever the dtype.
    plan = check(CASES[name]().double(), x, judge=gpu if name == "activations" else "cpu")
    assert plan.tiles > plan.passes


@pytest.mark.first
def test_a_2d_network_runs_over_slices(gpu):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.InstanceNorm2d(2), nn.Softmax(-1))
    x = torch.randn(2, 1, 3, 20, 21)
    expected = torch.stack([model(one) for one in x.unbind(2)], 2)
    torch.testing.assert_close(volumes.apply(model, x, device=gpu), expected)
    torch.testing.assert_close(volumes.apply(model.to(gpu), x.to(gpu)).cpu(), expected)
