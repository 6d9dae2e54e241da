import math

import pytest
import torch

from outsize.errors import ArgumentError
from outsize.train.metrics import METRICS, BinaryMetrics, RegressionMetrics


def streamed(metrics, predictions, labels):
    for part in zip(predictions.split(301), labels.split(301), strict=True):
        metrics.add(*part)
    return metrics.result()


def auc_over_all_pairs(predictions, labels):
    difference = predictions[labels > 0, None] - predictions[labels <= 0]
    return float(difference.sign().double().mean() + 1) / 2


def test_rmse():
    predictions, labels = torch.randn(2, 1000)
    expected = torch.nn.functional.mse_loss(predictions, labels).sqrt().item()
    assert streamed(RegressionMetrics(), predictions, labels) == pytest.approx({"rmse": expected})


@pytest.mark.parametrize("shift", [0, -9])
def test_auc_and_log_loss_match_their_definitions_even_for_tiny_probabilities(shift):
    logits = torch.randn(3000)
    labels = torch.bernoulli(logits.sigmoid())
    predictions = (logits + shift).sigmoid()
    result = streamed(BinaryMetrics(), predictions, labels)
    assert result["auc"] == pytest.approx(auc_over_all_pairs(predictions, labels), abs=1e-5)
    log_loss = torch.nn.functional.binary_cross_entropy(predictions, labels).item()
    assert result["log_loss"] == pytest.approx(log_loss, rel=1e-5)


def test_ties_count_half_and_minus_one_is_negative():
    predictions, labels = torch.tensor([[0.2, 0.2, 0.7, 0.7, 0.7], [-1, 1, -1, 1, 1]])
    result = streamed(BinaryMetrics(), predictions, labels)
    assert result["auc"] == pytest.approx(auc_over_all_pairs(predictions, labels))


def test_accuracy_is_over_the_pixels_that_have_a_class():
    scores, labels = torch.randn(700, 3, 5), torch.randint(3, (700, 5))
    labels[:301], labels[400:, 1] = -100, 255
    expected = (scores.argmax(1) == labels)[(labels != -100) & (labels != 255)].double().mean()
    assert streamed(METRICS["accuracy"](), scores, labels) == {"accuracy": expected.item()}


def test_accuracy_of_one_logit():
    logits, labels = torch.tensor([[2.0], [-1], [0], [3]]), torch.tensor([1, -1, 0, 0])
    assert streamed(METRICS["accuracy"](), logits, labels) == {"accuracy": 0.75}


@pytest.mark.parametrize("name", METRICS)
def test_an_output_that_does_not_fit_the_target_is_explained(name):
    with pytest.raises(ArgumentError, match=rf"{name} needs .* \(4, 2\) and the target \(4, 3\)"):
        METRICS[name]().add(torch.ones(4, 2), torch.ones(4, 3), 4)


def test_one_class_has_no_auc_and_certainty_has_a_finite_loss():
    result = streamed(BinaryMetrics(), torch.tensor([0.0, 1.0]), torch.ones(2))
    assert list(result) == ["log_loss"]
    assert math.isfinite(result["log_loss"])
