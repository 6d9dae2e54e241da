import pytest
import torch
from torch.nn import functional

from outsize.errors import ArgumentError
from outsize.train.jobs.losses import LOSSES

cross_entropy = LOSSES["cross_entropy"]


def test_cross_entropy_is_torchs_but_is_zero_if_every_target_is_ignored():
    scores, target = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 255, 2, 255])
    expected = functional.cross_entropy(scores, target, ignore_index=255)
    assert cross_entropy(scores, target, ignore_index=255) == expected
    loss = cross_entropy(scores[1::2], target[1::2], ignore_index=255)
    loss.backward()
    assert (loss, scores.grad.abs().sum()) == (0, 0)


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (torch.ones(2, 3), {}, "a target is 7, but the model scores the classes 0 to 2"),
        (torch.ones(2, 9), {"weight": [1, 2]}, "2 values for 9 classes"),
        (torch.ones(2), {}, "use binary_cross_entropy"),
        ({"logits": torch.ones(2, 9)}, {}, "the model gave dict"),
    ],
)
def test_scores_that_do_not_fit_are_explained(scores, options, message):
    with pytest.raises(ArgumentError, match=message):
        cross_entropy(scores, torch.tensor([0, 7]), **options)


def test_under_autocast_a_target_is_not_rounded_like_the_output():
    with torch.autocast("cpu", torch.bfloat16):
        loss = LOSSES["mse"](torch.tensor([1000.0]).bfloat16(), torch.tensor([1001.0]))
    assert loss == 1
