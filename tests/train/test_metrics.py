import math

import pytest
import torch

from outsize.train.metrics import BinaryMetrics, RegressionMetrics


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


def test_one_class_has_no_auc_and_certainty_has_a_finite_loss():
    result = streamed(BinaryMetrics(), torch.tensor([0.0, 1.0]), torch.ones(2))
    assert list(result) == ["log_loss"]
    assert math.isfinite(result["log_loss"])
