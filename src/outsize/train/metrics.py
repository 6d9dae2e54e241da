"""Metrics over a stream of predictions, in memory that does not grow with their number."""

import math

import torch

from outsize.feed.encoding import Task

_LOGIT_LIMIT = 16.0  # a float32 probability is 1 soon after
_BINS = 1 << 18


class RegressionMetrics:
    loss = "rmse"

    def __init__(self) -> None:
        self._rows = 0
        self._squares = 0.0

    def add(self, predictions: torch.Tensor, labels: torch.Tensor) -> None:
        self._rows += len(labels)
        self._squares += float((predictions.double() - labels).square().sum())

    def result(self) -> dict[str, float]:
        return {"rmse": math.sqrt(self._squares / self._rows)}


class BinaryMetrics:
    """Log loss, and AUC from a histogram in which logits within about 0.0001 count as ties."""

    loss = "log_loss"

    def __init__(self) -> None:
        self._total = 0.0
        self._histogram = torch.zeros(2, _BINS, dtype=torch.int64)

    def add(self, predictions: torch.Tensor, labels: torch.Tensor) -> None:
        positive = labels > 0
        logits = predictions.double().logit().clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT)
        self._total += float(torch.nn.functional.softplus(logits.where(~positive, -logits)).sum())
        bins = ((logits.nan_to_num() / _LOGIT_LIMIT + 1) / 2 * (_BINS - 1)).long()
        self._histogram.index_put_((positive.long(), bins), torch.tensor(1), accumulate=True)

    def result(self) -> dict[str, float]:
        """Without "auc" if the labels are all of one class."""
        negative, positive = self._histogram.double()
        result = {"log_loss": self._total / int(self._histogram.sum())}
        if pairs := float(negative.sum() * positive.sum()):
            result["auc"] = float((positive * (negative.cumsum(0) - negative / 2)).sum()) / pairs
        return result


def metrics_for(task: Task | None) -> RegressionMetrics | BinaryMetrics:
    return BinaryMetrics() if task == "binary" else RegressionMetrics()
