"""Metrics over a stream of predictions, in memory that does not grow with their number.

A metric keeps only `sums`, on the host. Adding up the workers' gives that of all their samples.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.feed.labels import Task
from outsize.feed.records.interactions import Ints, Pairs

_LOGIT_LIMIT = 16.0  # a float32 probability is 1 soon after
_BINS = 1 << 18
_MOST_CLASSES = 1 << 12


class Metric(Protocol):
    sums: list[Tensor]

    def add(self, output: Any, target: Any, count: int, /) -> None:
        """Take in a batch of `count` samples, at least one."""

    def result(self) -> dict[str, float]: ...


class Mean:
    """Of a function that gives a batch's mean, or with `summed` its sum.

    `weight` says what a batch counts for, from the function's result and the number of samples.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Any, Any], Any],
        summed: bool = False,
        weight: Callable[[Any, int], float] = lambda _, count: count,
    ) -> None:
        self._name, self._function, self._summed, self._weight = name, function, summed, weight
        self.sums = [torch.zeros(2, dtype=torch.float64)]

    def add(self, output: Any, target: Any, count: int) -> None:
        weight = self._weight(value := self._function(output, target), count)
        self.sums[0][0] += float(value) * (1 if self._summed else weight)
        self.sums[0][1] += weight

    def result(self) -> dict[str, float]:
        return {self._name: float(self.sums[0][0] / self.sums[0][1])}


class Weighted(NamedTuple):
    """A target whose rows count unequally."""

    labels: Tensor
    weights: Tensor


def _weighted(target: Tensor | Weighted) -> Weighted:
    labels, weights = target if isinstance(target, Weighted) else (target, torch.ones(()))
    return Weighted(labels, weights.cpu().double().expand(labels.shape).flatten())


class RegressionMetrics:
    loss = "rmse"

    def __init__(self) -> None:
        self.sums = [torch.zeros(2, dtype=torch.float64)]

    def add(self, predictions: Tensor, target: Tensor | Weighted, count: int = 0) -> None:
        labels, weights = _weighted(target)
        if predictions.numel() != labels.numel():
            raise _unlike("rmse", "one value for each target", predictions, labels)
        errors = predictions.double().flatten() - labels.flatten().to(predictions.device)
        self.sums[0][0] += (errors.square().cpu() * weights).sum()
        self.sums[0][1] += weights.sum()

    def result(self) -> dict[str, float]:
        return {"rmse": math.sqrt(self.sums[0][0] / self.sums[0][1])}


class BinaryMetrics:
    """Log loss, and AUC from a histogram in which logits within about 0.0001 count as ties."""

    loss = "log_loss"

    def __init__(self, *, logits: bool = False) -> None:
        self._logits = logits
        self.sums = [torch.zeros(size, dtype=torch.float64) for size in ((1,), (2, _BINS))]

    def add(self, predictions: Tensor, target: Tensor | Weighted, count: int = 0) -> None:
        labels, weights = _weighted(target)
        if predictions.numel() != labels.numel():
            raise _unlike("auc", "one logit for each target", predictions, labels)
        total, histogram = self.sums
        positive, values = labels.flatten().cpu() > 0, predictions.flatten().cpu().double()
        logits = (values if self._logits else values.logit()).clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT)
        total += (torch.nn.functional.softplus(logits.where(~positive, -logits)) * weights).sum()
        bins = ((logits.nan_to_num() / _LOGIT_LIMIT + 1) / 2 * (_BINS - 1)).long()
        histogram.index_put_((positive.long(), bins), weights, accumulate=True)

    def result(self) -> dict[str, float]:
        """Without "auc" if the labels are all of one class."""
        total, histogram = self.sums
        negative, positive = histogram
        result = {"log_loss": float(total / histogram.sum())}
        if pairs := float(negative.sum() * positive.sum()):
            result["auc"] = float((positive * (negative.cumsum(0) - negative / 2)).sum()) / pairs
        return result


class ClassMetrics:
    """Of probabilities [rows, classes]."""

    loss = "log_loss"

    def __init__(self) -> None:
        self.sums = [torch.zeros(3, dtype=torch.float64)]

    def add(self, predictions: Tensor, target: Tensor | Weighted, count: int = 0) -> None:
        labels, weights = _weighted(target)
        chances, labels = predictions.cpu().double(), labels.cpu().long()
        losses = -chances.gather(1, labels[:, None])[:, 0].log().clamp(min=-_LOGIT_LIMIT)
        hits = chances.argmax(1) == labels
        self.sums[0] += torch.stack([losses * weights, hits * weights, weights]).sum(1)

    def result(self) -> dict[str, float]:
        loss, accuracy, _ = (self.sums[0] / self.sums[0][2]).tolist()
        return {"log_loss": loss, "accuracy": accuracy}


def metrics_for(task: Task | None) -> RegressionMetrics | BinaryMetrics | ClassMetrics:
    if task == "multiclass":
        return ClassMetrics()
    return BinaryMetrics() if task == "binary" else RegressionMetrics()


def target_of(batch: Mapping[str, Tensor]) -> Tensor | Weighted:
    """Of a batch of records."""
    return Weighted(batch["label"], batch["weight"]) if "weight" in batch else batch["label"]


def ranking(users: Ints, lists: Ints, wanted: Pairs, k: int) -> tuple[float, float]:
    """Mean recall and NDCG of the first `k` items in each user's list, where -1 is no item.

    Every user has at least one pair in `wanted`.
    """
    codes, known = users[:, None] << 32 | lists[:, :k], wanted.codes
    hits = known[np.searchsorted(known, codes).clip(max=len(known) - 1)] == codes
    counts, gains = np.bincount(wanted.rows)[users], 1 / np.log2(np.arange(k) + 2)
    ideal = gains.cumsum()[counts.clip(max=k) - 1]
    return float(np.mean(hits.sum(1) / counts)), float(
        np.mean(hits @ gains[: hits.shape[1]] / ideal)
    )


def ranking_metrics(users: Ints, lists: Ints, wanted: Pairs) -> dict[str, float]:
    return dict(zip(("recall@10", "ndcg@10"), ranking(users, lists, wanted, 10), strict=True))


class Hits:
    """How often the class is among the `best` scores. A target that is no class is left out."""

    def __init__(self, name: str, best: int) -> None:
        self._name, self._best = name, best
        self.sums = [torch.zeros(2, dtype=torch.float64)]

    def add(self, scores: Tensor, labels: Tensor, count: int = 0) -> None:
        labels = labels.to(scores.device)
        if scores.numel() == labels.numel() and (scores.ndim == 1 or scores.shape[1] == 1):
            logits = scores.flatten()
            scores, labels = torch.stack([-logits, logits], 1), (labels.flatten() > 0).long()
        elif labels.shape == scores.shape:
            labels = labels.argmax(1)
        if labels.numel() * scores.shape[1] != scores.numel():
            raise _unlike(self._name, "scores of the classes along axis 1", scores, labels)
        classes = scores.shape[1]
        if self._best == 1:
            best = scores.argmax(1, keepdim=True)
        else:
            best = scores.topk(min(self._best, classes), dim=1).indices
        self.sums[0][0] += (best == labels.reshape(best[:, :1].shape)).sum().cpu()
        self.sums[0][1] += ((labels >= 0) & (labels < classes)).sum().cpu()

    def result(self) -> dict[str, float]:
        return {self._name: float(self.sums[0][0] / self.sums[0][1])}


class Dice:
    """Over all voxels, for each class but 0 that is wanted or found; then the mean of those.

    A target that is no class is left out.
    """

    def __init__(self) -> None:
        self.sums = [torch.zeros(3, _MOST_CLASSES, dtype=torch.int64)]  # common, found, wanted

    def add(self, scores: Tensor, labels: Tensor, count: int = 0) -> None:
        classes = scores.shape[1] if scores.ndim > 1 else 0
        if not 0 < classes <= _MOST_CLASSES or labels.numel() * classes != scores.numel():
            needs = f"scores of up to {_MOST_CLASSES:,} classes along axis 1"
            raise _unlike("dice", needs, scores, labels)
        found = (scores > 0 if classes == 1 else scores.max(1).indices).flatten().long()
        wanted = labels.to(scores.device).flatten().long()
        counted = (wanted >= 0) & (wanted < max(classes, 2))
        found, wanted = found[counted], wanted[counted]
        for total, voxels in zip(
            self.sums[0], (found[found == wanted], found, wanted), strict=True
        ):
            total += voxels.bincount(minlength=_MOST_CLASSES).cpu()

    def result(self) -> dict[str, float]:
        """Without "dice" if there was only background, and rightly so."""
        common, found, wanted = self.sums[0][:, 1:].double()
        scores = (2 * common / (found + wanted))[found + wanted > 0]
        return {"dice": float(scores.mean())} if len(scores) else {}


def _unlike(metric: str, needs: str, output: Tensor, target: Tensor) -> ArgumentError:
    return ArgumentError(
        f"{metric} needs {needs}, but the output has shape {tuple(output.shape)} and the target "
        f"{tuple(target.shape)}."
    )


METRICS: dict[str, Callable[[], Metric]] = {
    "accuracy": lambda: Hits("accuracy", 1),
    "top5": lambda: Hits("top5", 5),
    "dice": Dice,
    "rmse": RegressionMetrics,
    "auc": lambda: BinaryMetrics(logits=True),
}
