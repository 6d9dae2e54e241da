"""Metrics over a stream of predictions, in memory that does not grow with their number.

A metric keeps only `sums`, so adding up the workers' gives the metric of all their samples.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from outsize.feed.encoding import Task

_LOGIT_LIMIT = 16.0  # a float32 probability is 1 soon after
_BINS = 1 << 18


class Metric(Protocol):
    sums: list[Tensor]

    def add(self, output: Any, target: Any, count: int, /) -> None:
        """Take in a batch of `count` samples, at least one."""

    def result(self) -> dict[str, float]: ...


class Mean:
    """Of a function that gives a batch's mean, or with `summed` its sum."""

    def __init__(self, name: str, function: Callable[[Any, Any], Any], summed: bool = False):
        self._name, self._function, self._summed = name, function, summed
        self.sums = [torch.zeros(2, dtype=torch.float64)]

    def add(self, output: Any, target: Any, count: int) -> None:
        self.sums[0][0] += float(self._function(output, target)) * (1 if self._summed else count)
        self.sums[0][1] += count

    def result(self) -> dict[str, float]:
        return {self._name: float(self.sums[0][0] / self.sums[0][1])}


class RegressionMetrics:
    loss = "rmse"

    def __init__(self) -> None:
        self.sums = [torch.zeros(2, dtype=torch.float64)]

    def add(self, predictions: Tensor, labels: Tensor, count: int = 0) -> None:
        self.sums[0][0] += (predictions.double().flatten() - labels.flatten()).square().sum()
        self.sums[0][1] += labels.numel()

    def result(self) -> dict[str, float]:
        return {"rmse": math.sqrt(self.sums[0][0] / self.sums[0][1])}


class BinaryMetrics:
    """Log loss, and AUC from a histogram in which logits within about 0.0001 count as ties."""

    loss = "log_loss"

    def __init__(self, *, logits: bool = False) -> None:
        self._logits = logits
        self.sums = [torch.zeros(1, dtype=torch.float64), torch.zeros(2, _BINS, dtype=torch.int64)]

    def add(self, predictions: Tensor, labels: Tensor, count: int = 0) -> None:
        total, histogram = self.sums
        positive, values = labels.flatten() > 0, predictions.double().flatten()
        logits = (values if self._logits else values.logit()).clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT)
        total += torch.nn.functional.softplus(logits.where(~positive, -logits)).sum()
        bins = ((logits.nan_to_num() / _LOGIT_LIMIT + 1) / 2 * (_BINS - 1)).long()
        histogram.index_put_((positive.long(), bins), torch.tensor(1), accumulate=True)

    def result(self) -> dict[str, float]:
        """Without "auc" if the labels are all of one class."""
        total, histogram = self.sums
        negative, positive = histogram.double()
        result = {"log_loss": float(total) / int(histogram.sum())}
        if pairs := float(negative.sum() * positive.sum()):
            result["auc"] = float((positive * (negative.cumsum(0) - negative / 2)).sum()) / pairs
        return result


def metrics_for(task: Task | None) -> RegressionMetrics | BinaryMetrics:
    return BinaryMetrics() if task == "binary" else RegressionMetrics()


def _accuracy(scores: Tensor, labels: Tensor) -> Tensor:
    if scores.numel() == labels.numel() and (scores.ndim == 1 or scores.shape[1] == 1):
        return ((scores.flatten() > 0) == (labels.flatten() > 0)).double().mean()
    classes = labels.argmax(1) if labels.shape == scores.shape else labels
    return (scores.argmax(1).flatten() == classes.flatten()).double().mean()


def _top5(scores: Tensor, labels: Tensor) -> Tensor:
    best = scores.topk(min(5, scores.shape[1]), dim=1).indices
    return (best == labels.unsqueeze(1)).any(1).double().mean()


METRICS: dict[str, Callable[[], Metric]] = {
    "accuracy": lambda: Mean("accuracy", _accuracy),
    "top5": lambda: Mean("top5", _top5),
    "rmse": RegressionMetrics,
    "auc": lambda: BinaryMetrics(logits=True),
}
