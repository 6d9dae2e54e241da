"""The training loop. It knows nothing of job files, tasks or the built-in models."""

import math
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from signal import SIGINT, SIGTERM
from typing import Any, NoReturn

import torch

from outsize import cluster
from outsize.cluster import collectives
from outsize.cluster.shared_folder import together
from outsize.errors import OutsizeError
from outsize.feed import Feed
from outsize.modes import evaluating
from outsize.train.archive import Archive, Standing
from outsize.train.divergence import WeightCheck
from outsize.train.learner import Learner, Share
from outsize.train.pace import Pace
from outsize.train.progress import Progress
from outsize.train.signals import Stopped, StopRequest
from outsize.train.stopping import best_epoch
from outsize.train.validation import Validation

_SNAPSHOT_SECONDS = 600
_SHOW_SECONDS = 30


@dataclass(frozen=True)
class Result:
    """What a run came to. `metrics` are the validation's of `kept_step`, whose weights are kept."""

    steps: int
    epochs: int
    kept_step: int
    metrics: Mapping[str, float]
    history: Sequence[Mapping[str, Any]]
    """Every validation, as in `metrics.jsonl`."""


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
            record = {"step": at.step, "epoch": epoch, "train": at.close_interval(rate)}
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
