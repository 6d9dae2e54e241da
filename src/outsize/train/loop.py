"""The training loop, what is due after which step, and the check that weights stay finite.

It knows nothing of job files, tasks or the built-in models. Steps and epochs count from 1.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from signal import SIGINT, SIGTERM
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from outsize import cluster
from outsize.cluster import collectives
from outsize.cluster.shared_folder import together
from outsize.errors import ArgumentError, OutsizeError
from outsize.feed import Feed
from outsize.modes import evaluating
from outsize.tables.interface import is_table, key_counts, store_of
from outsize.train.archive import Archive, Keeping, Standing, open_archive
from outsize.train.learner import Learner, Share
from outsize.train.progress import Progress
from outsize.train.signals import Stopped, StopRequest
from outsize.train.validation import Validation, best_epoch

_LOG_STEPS = 100

_SNAPSHOT_SECONDS = 600
_SHOW_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Pace:
    """A step takes `accumulate` batches, or fewer at the end of an epoch."""

    batches: int  # in an epoch
    accumulate: int = 1
    epochs: int | None = None
    steps: int | None = None
    log_every: int | None = None
    snapshot_every: int | None = None
    validates_at_start: bool = False
    shows_epochs: bool = True  # whether the training loss of each epoch is of interest

    def __post_init__(self) -> None:
        if not self.batches:
            raise ArgumentError(
                "there is no batch to train on: the data is empty, or drop_last drops all of it."
            )
        if self.epochs is None and self.steps is None:
            raise ArgumentError("say how long to train: give epochs, steps, or both.")

    @property
    def epoch_steps(self) -> int:
        return -(-self.batches // self.accumulate)

    @property
    def length(self) -> int:
        """In steps. Of two limits, the earlier counts."""
        return min(filter(None, (self.steps, (self.epochs or 0) * self.epoch_steps)))

    def epoch_of(self, step: int) -> int:
        return -(-step // self.epoch_steps)

    def batches_after(self, step: int) -> int:
        return min(self.accumulate, self.batches - step % self.epoch_steps * self.accumulate)

    def stage(self, done: int) -> tuple[str, float]:
        """What a progress bar shows: the whole run if it is set in steps, else the epoch."""
        if self.steps:
            return "training", done / self.length
        return f"epoch {self.epoch_of(done + 1)}", done % self.epoch_steps / self.epoch_steps

    def logs_at(self, step: int) -> bool:
        return self._due(step, self.log_every) or (not self.log_every and step % _LOG_STEPS == 0)

    def shows_at(self, step: int) -> bool:
        return bool(self.log_every or self.shows_epochs) and self._due(step, self.log_every)

    def validates_at(self, step: int, every: int | None) -> bool:
        return self._due(step, every) if step else self.validates_at_start

    def snapshots_at(self, step: int) -> bool:
        return self.snapshot_every is not None and step % self.snapshot_every == 0

    def _due(self, step: int, every: int | None) -> bool:
        return step % (every or self.epoch_steps) == 0 or step == self.length


@dataclass(frozen=True)
class Result:
    """What a run came to. `metrics` are the validation's of `kept_step`, whose weights are kept."""

    steps: int
    epochs: int
    kept_step: int
    metrics: Mapping[str, float]
    history: Sequence[Mapping[str, Any]]
    """Every validation, as in `metrics.jsonl`."""


def run_loop(
    learner: Learner,
    feed: Feed,
    pace: Pace,
    validation: Validation | None,
    keeping: Keeping | None,
    progress: Progress,
    at_start: Callable[[], None] = lambda: None,
) -> tuple[Result, Path | None]:
    """Open or resume the run's folder, and train. Return the result, and the last snapshot.

    `at_start` is called only if the run is at its very beginning.
    """
    opened = open_archive(keeping, learner, feed, progress.note) if keeping else None
    with opened or nullcontext(Archive()) as archive:
        if not archive.standing.step:
            at_start()
        return Loop(learner, feed, pace, validation, archive, progress).run(), archive.newest


@dataclass
class Loop:
    """Every worker runs one. All decide from numbers that they share, so they decide alike."""

    learner: Learner
    feed: Feed
    pace: Pace
    validation: Validation | None
    archive: Archive
    progress: Progress

    def run(self) -> Result:
        """Train from where the archive stands. On a signal, raise `Stopped`."""
        self._at: Standing = self.archive.standing
        self._saved = self._shown = self._clock = time.monotonic()
        self._number, self._overdue = 0, False
        if not self._at.step:
            self.feed.close()
            self.feed.rewind()  # Someone may have taken a batch to look at it.
        self.learner.forget_gradients()
        self._weights = WeightCheck(self.learner.model)
        if not self.learner.model.training:  # Else the layers that are in eval mode stay so.
            self.learner.model.train()
        shares = self._shares()
        with StopRequest() as self._request:
            try:
                # A run can be stopped between a step and its validation.
                self._validate_if_due()
                while not self._finished():
                    self._step(list(islice(shares, self.pace.batches_after(self._at.step))))
                    self._stop_if_asked()
                    self._validate_if_due()
                    if self._overdue or self.pace.snapshots_at(self._at.step):
                        self._snapshot()
                self._snapshot()
                self._agree()
                self._stop_if_asked()
            finally:
                shares.close()
        return self._conclude()

    def _shares(self) -> Generator[Share, None, None]:
        feed, waited = self.feed, self.feed.waited
        while True:
            for batch in feed:
                self._at.waited += feed.waited - waited
                waited = feed.waited
                yield Share(batch, feed.count, feed.total, feed.weight)

    def _step(self, shares: list[Share]) -> None:
        at = self._at
        epoch = self.pace.epoch_of(at.step + 1)
        self.progress.advance(*self.pace.stage(at.step))
        loss = self._agree(self.learner.differentiate(shares, epoch))
        if not math.isfinite(loss):
            self._diverged(at.step + 1, f"the loss is {loss}")
        rate = self.learner.rate
        self.learner.update()
        now = time.monotonic()
        at.step += 1
        at.loss += loss
        at.samples += sum(share.total for share in shares)
        at.seconds, self._clock = at.seconds + now - self._clock, now
        if self.pace.logs_at(at.step):
            record = {
                "step": at.step,
                "epoch": epoch,
                "train": at.close_interval(rate) | key_counts(self.learner.model.parameters()),
            }
            self.archive.record(record)
            if self.pace.shows_at(at.step) or now - self._shown > _SHOW_SECONDS:
                self._show(record)

    def _agree(self, loss: float = 0.0) -> float:
        """Sum the loss, and learn with it whether any worker wants to stop or to snapshot."""
        overdue = (
            not self.pace.snapshot_every and time.monotonic() - self._saved > _SNAPSHOT_SECONDS
        )
        number = self._request.number
        if cluster.size() > 1:
            votes = [loss, overdue, number == SIGINT, number == SIGTERM]
            sums = torch.tensor(votes, dtype=torch.float64)
            collectives.all_reduce([sums], what="the end of a step")
            loss, overdue, interrupted, terminated = sums.tolist()
            number = SIGTERM if terminated else SIGINT if interrupted else 0
        self._number, self._overdue = number, self._overdue or bool(overdue)
        return loss

    def _stop_if_asked(self) -> None:
        if self._number:
            self._snapshot()
            raise Stopped(self._number, self._at.step, self.archive.newest)

    def _snapshot(self) -> None:
        if self.archive.is_behind():
            self.progress.advance("saving a snapshot", 0)
            self._check_weights()
            self.archive.snapshot()
        self._saved = self._clock = time.monotonic()
        self._overdue = False

    def _check_weights(self) -> None:
        faults = together(self._weights.fault, subject="the model", what="checking weights")
        for fault in filter(None, faults):
            self._diverged(self._at.step, fault)

    def _validate_if_due(self) -> None:
        at, validation = self._at, self.validation
        if not validation or not self.pace.validates_at(at.step, validation.every):
            return
        if at.history and at.history[-1]["step"] == at.step:
            return

        def between(fraction: float) -> None:
            self.progress.advance("validating", fraction)
            self._agree()
            if self._number:
                raise _Cut

        try:
            with evaluating(self.learner.model):
                runs_empty = self.learner.must_run_empty_shares()
                metrics = validation.measure(runs_empty, between, self.learner.autocast)
        except _Cut:
            self._stop_if_asked()  # out here, where the random state is training's again
        if not math.isfinite(loss := metrics[validation.loss]):
            self._diverged(at.step, f"the validation loss is {loss}")
        at.history.append({"step": at.step, "epoch": self.pace.epoch_of(at.step), "valid": metrics})
        self.archive.record(at.history[-1])
        self._show(at.history[-1])
        if at.step:  # One before the first step decides nothing.
            self.learner.validated(loss)
            if validation.keep_best and best_epoch(losses := self._losses()) == len(losses):
                self.archive.keep_as_best()
        self._clock = time.monotonic()

    def _losses(self) -> list[float]:
        name = self.validation.loss if self.validation else ""
        return [record["valid"][name] for record in self._at.history if record["step"]]

    def _finished(self) -> bool:
        at = self._at
        if self.validation and at.history and at.history[-1]["step"] == at.step > 0:
            return at.step >= self.pace.length or self.validation.should_stop(self._losses())
        return at.step >= self.pace.length

    def _conclude(self) -> Result:
        at = self._at
        kept = self.archive.restore_best()
        self._check_weights()
        self.learner.model.eval()
        metrics = {record["step"]: record["valid"] for record in at.history}.get(kept, {})
        return Result(at.step, self.pace.epoch_of(at.step), kept, metrics, at.history)

    def _show(self, record: Mapping[str, Any]) -> None:
        self.progress.measured(record)
        self._shown = time.monotonic()

    def _diverged(self, step: int, sign: str) -> NoReturn:
        if not step:
            raise OutsizeError(f"before the first step, {sign}. Look for NaN in the data.")
        newest = self.archive.newest
        way_on = f" A new run can start from the weights in {newest}." if newest else ""
        raise OutsizeError(
            f"training diverged in epoch {self.pace.epoch_of(step)}, at step {step:,}: {sign}. "
            f"Lower the rate, clip the gradients, or look for NaN in the data.{way_on}"
        )


class _Cut(Exception):
    """Leaves a validation half way."""


class WeightCheck:
    """Each worker checks the rows that it holds. A row on disk is read once until it changes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen: defaultdict[str, set[str]] = defaultdict(set)

    def fault(self) -> str | None:
        for name, weight in self._model.named_parameters():
            for values in self._values(name, weight):
                if not values.is_floating_point() or not values.numel():
                    continue
                ends = [float(end) for end in values.aminmax()]
                if any(map(math.isnan, ends)):
                    return f'"{name}" holds NaN'
                if weight.requires_grad and any(map(math.isinf, ends)):  # Else it may be a mask.
                    return f'"{name}" holds infinity'
        return None

    def _values(self, name: str, weight: Tensor) -> Iterator[Tensor]:
        if is_table(weight):
            yield from store_of(weight).values(self._seen[name])
        elif type(weight) is nn.Parameter:
            yield weight.detach()
