"""How a user's model meets a batch, a loss and metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from outsize.errors import ArgumentError
from outsize.feed import Feed
from outsize.suggestions import unknown
from outsize.train.learner import Learner
from outsize.train.means import Means, Weighing
from outsize.train.metrics import METRICS, Mean, Metric
from outsize.train.validation import Validation, out_of_patience

Forward = Callable[[nn.Module, Any], tuple[Any, Any]]
WantedMetrics = Sequence[str | Callable[[Any, Any], Any]]


def forward_batch(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and "label" in batch:
        return model(**{name: batch[name] for name in batch if name != "label"}), batch["label"]
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return model(*batch[:-1]), batch[-1]
    raise ArgumentError(
        'a sample must be (*inputs, target), or a mapping with a "label". For any other, give '
        "`forward`, a function from the model and a batch to the output and the target."
    )


@dataclass(frozen=True)
class Objective:
    model: nn.Module
    loss: Callable[[Any, Any], Tensor]
    forward: Forward
    metrics: WantedMetrics
    _means: Means = field(default_factory=Means, init=False)

    def learner(
        self,
        optimizers: Sequence[Optimizer],
        schedules: Sequence[LRScheduler],
        clip_norm: float | None,
    ) -> Learner:
        def loss(batch: Any, epoch: int) -> Tensor:
            return self._loss(*self._outcome(batch))

        return Learner(
            self.model, loss, optimizers, schedules, self._summed, clip_norm, means=self._means
        )

    def validation(
        self,
        feed: Feed,
        every: int | None,
        batches: int | None,
        patience: int | None,
        keep_best: bool,
    ) -> Validation:
        if not len(feed):
            raise ArgumentError("there is no batch to validate on.")
        weighing = Weighing(self._means)
        self._new_metrics(weighing)  # A wrong name is better found now than after an epoch.

        def outcome(batch: Any) -> tuple[Any, Any]:
            weighing.begin_batch()
            return self._outcome(batch)

        return Validation(
            feed,
            outcome,
            partial(self._new_metrics, weighing),
            every=every,
            batches=batches,
            should_stop=partial(out_of_patience, patience=patience),
            keep_best=keep_best,
            weighing=weighing,
        )

    @property
    def _summed(self) -> bool:
        keywords = self.loss.keywords if isinstance(self.loss, partial) else {}
        return getattr(self.loss, "reduction", keywords.get("reduction")) == "sum"

    def _loss(self, output: Any, target: Any) -> Tensor:
        with self._means.in_loss():
            return self.loss(output, target)

    def _outcome(self, batch: Any) -> tuple[Any, Any]:
        with self._means.in_forward():
            outcome = self.forward(self.model, batch)
        if not isinstance(outcome, tuple | list) or len(outcome) != 2:
            raise ArgumentError(
                f"forward must return (output, target), not a {type(outcome).__name__}."
            )
        return outcome

    def _new_metrics(self, weighing: Weighing) -> list[Metric]:
        wanted = [self.metrics] if isinstance(self.metrics, str) else self.metrics
        names = {"loss", *(metric for metric in wanted if isinstance(metric, str))}
        made: list[Metric] = [Mean("loss", self._loss, self._summed, weighing.weight)]
        for metric in wanted:
            if callable(metric):
                name = getattr(metric, "__name__", type(metric).__name__)
                if name in names:
                    raise ArgumentError(f'two measures are called "{name}". Rename one.')
                names.add(name)
                made.append(Mean(name, metric))
            elif metric in METRICS:
                made.append(METRICS[metric]())
            else:
                raise ArgumentError(unknown("metric", metric, METRICS))
        return made
