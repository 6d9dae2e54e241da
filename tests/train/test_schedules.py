import pytest
import torch
from torch.optim import lr_scheduler

from outsize.train.jobs.keys import Schedule
from outsize.train.jobs.optimizers import make_schedules

STEPS = 12


def rates(make):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule, found = make(optimizer), []
    for _ in range(STEPS):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return found


def ours(**keys):
    return rates(lambda optimizer: make_schedules(Schedule(**keys), [optimizer], STEPS)[0])


@pytest.mark.parametrize(
    ("keys", "torchs", "arguments"),
    [
        ({"name": "step", "every": 5}, lr_scheduler.StepLR, (5,)),
        (
            {"name": "multistep", "at": [7, 2], "gamma": 0.3},
            lr_scheduler.MultiStepLR,
            ([2, 7], 0.3),
        ),
        ({"name": "exp", "gamma": 0.9}, lr_scheduler.ExponentialLR, (0.9,)),
        ({"name": "poly", "power": 2}, lr_scheduler.PolynomialLR, (STEPS, 2)),
        ({"name": "poly", "steps": 5}, lr_scheduler.PolynomialLR, (5,)),
        ({"name": "cosine", "floor": 0.1}, lr_scheduler.CosineAnnealingLR, (STEPS, 0.05)),
        ({"warmup": 4}, lr_scheduler.LinearLR, (1 / 4, 1, 3)),
    ],
)
def test_schedules_match_torchs(keys, torchs, arguments):
    assert ours(**keys) == pytest.approx(rates(lambda optimizer: torchs(optimizer, *arguments)))


def test_those_that_torch_lacks_match_caffes_formulas():
    steps = torch.arange(STEPS, dtype=torch.float64)
    inverse = 0.5 * (1 + 0.1 * steps) ** -0.75
    assert ours(name="inv", gamma=0.1, power=0.75) == pytest.approx(inverse.tolist())
    for gamma in (0.5, -0.5, -1000):
        sigmoid = 0.5 / (1 + torch.exp(-gamma * (steps - 5)))
        assert ours(name="sigmoid", gamma=gamma, midpoint=5) == pytest.approx(sigmoid.tolist())
