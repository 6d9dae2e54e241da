"""Measure a model on all workers' validation samples, and decide from the losses when to stop."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from outsize.cluster import collectives
from outsize.feed import Feed
from outsize.train.learner import explaining_empty
from outsize.train.means import Weighing, are_even, totals
from outsize.train.metrics import Metric
from outsize.train.placing import Autocast
from outsize.train.snapshots import generators

_GAIN = 5e-4  # a smaller relative improvement does not earn more epochs
_SETBACK = 0.02
_SETBACK_EPOCHS = 2
_FLAT_EPOCHS = 12


@dataclass(frozen=True)
class Validation:
    feed: Feed
    forward: Callable[[Any], tuple[Any, Any]]  # from a batch to the output and the target
    metrics: Callable[[], Sequence[Metric]]
    loss: str = "loss"  # the metric that decides, lower being better
    every: int | None = None  # steps, or else at the end of each epoch
    batches: int | None = None  # at most
    should_stop: Callable[[Sequence[float]], bool] = lambda losses: False
    keep_best: bool = False
    weighing: Weighing | None = None  # which `forward` and the loss's metric report to

    def measure(
        self, runs_empty: bool, between: Callable[[float], None], autocast: Autocast = nullcontext
    ) -> dict[str, float]:
        """Every call sees the same batches, and leaves the random state as it was.

        `between` gets the fraction done before each batch, and may raise.
        """
        if self.weighing is None:
            return self._pass(runs_empty, between, autocast)
        self.weighing.restart()
        found = self._pass(runs_empty, between, autocast)
        reports = collectives.gather_objects(self.weighing.seen, what="weighting the validation")
        seen = [batch for of_worker in reports for batch in of_worker]
        if all(batch.is_lone for batch in seen) or are_even(seen):
            return found
        # Each term needs a weight of its own, which is known only now.
        self.weighing.restart(totals(seen))
        return found | {self.loss: self._pass(runs_empty, between, autocast)[self.loss]}

    def _pass(
        self, runs_empty: bool, between: Callable[[float], None], autocast: Autocast
    ) -> dict[str, float]:
        metrics = self.metrics()
        length = min(len(self.feed), self.batches or len(self.feed))
        self.feed.rewind(0)
        random_state = generators.capture()
        with torch.no_grad():
            try:
                for done, batch in enumerate(islice(self.feed, length)):
                    between(done / length)
                    if self.feed.count:
                        with autocast():
                            output, target = self.forward(batch)
                            for metric in metrics:
                                metric.add(output, target, self.feed.count)
                    elif runs_empty:
                        with explaining_empty(0), autocast():
                            self.forward(batch)
            finally:
                self.feed.close()
                generators.restore(random_state, but=())
        sums = [tensor for metric in metrics for tensor in metric.sums]
        collectives.all_reduce(sums, what="the validation metrics")
        return {name: value for metric in metrics for name, value in metric.result().items()}


def best_epoch(losses: Sequence[float]) -> int:
    """Counted from 1. The earliest wins a tie."""
    return losses.index(min(losses)) + 1


def should_stop(losses: Sequence[float]) -> bool:
    """Stop soon when the loss climbs steeply, which is overfitting, and late when it is flat.

    On sparse data a factor model can stand still for ten epochs, or drift up by a percent as its
    biases settle, before its factors grow.
    """
    best = min(losses)
    recent = losses[-_SETBACK_EPOCHS:]
    if min(recent) > best * (1 + _SETBACK) and list(recent) == sorted(recent):
        return True
    earlier = losses[:-_FLAT_EPOCHS]
    return bool(earlier) and best >= min(earlier) * (1 - _GAIN)


def out_of_patience(losses: Sequence[float], patience: int | None) -> bool:
    return patience is not None and len(losses) - best_epoch(losses) >= patience
