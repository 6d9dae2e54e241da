"""The training loop. It knows nothing of files, tasks or the built-in models."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from outsize.errors import OutsizeError
from outsize.feed.spool import Batch
from outsize.train.kept_weights import KeptWeights
from outsize.train.progress import Progress
from outsize.train.stopping import best_epoch, should_stop


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    loss: Callable[[Batch, int], torch.Tensor]  # of a batch, in an epoch counted from 1
    optimizers: Sequence[torch.optim.Optimizer]

    def learn(self, batches: Iterable[Batch], epoch: int) -> None:
        self.model.train()
        for batch in batches:
            loss = self.loss(batch, epoch)
            if not math.isfinite(value := loss.item()):
                raise OutsizeError(f"training diverged in epoch {epoch}: the loss is {value}.")
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()


@dataclass(frozen=True)
class Validation:
    measure: Callable[[], Mapping[str, float]]
    loss: str  # the metric that decides, lower being better
    best: KeptWeights


@dataclass(frozen=True)
class Outcome:
    epochs: int
    kept_epoch: int
    metrics: Mapping[str, float]


def run_epochs(
    learner: Learner,
    batches: Callable[[int], Iterable[Batch]],
    epochs: int,
    validation: Validation | None,
    progress: Progress,
) -> Outcome:
    """Train for at most `epochs`. With validation, stop early and leave the best weights."""
    history: list[Mapping[str, float]] = []
    losses: list[float] = []
    for epoch in range(1, epochs + 1):
        learner.learn(batches(epoch), epoch)
        if validation is None:
            progress.epoch_done(epoch, {})
            continue
        learner.model.eval()
        with torch.no_grad():
            history.append(validation.measure())
        losses.append(history[-1][validation.loss])
        progress.epoch_done(epoch, history[-1])
        if epoch == epochs or should_stop(losses):
            kept = best_epoch(losses)
            if kept < epoch:
                validation.best.restore()
            return Outcome(epoch, kept, history[kept - 1])
        if best_epoch(losses) == epoch:
            validation.best.keep()
    return Outcome(epochs, epochs, {})
