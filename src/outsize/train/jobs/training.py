"""What every job does with its model and data, whether they are built in or the user's own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from outsize.cluster.shared_folder import on_first
from outsize.devices.choice import HOST
from outsize.feed import Feed, Records
from outsize.feed.encoding import Encoding
from outsize.train.archive import Keeping, data_identity
from outsize.train.jobs.keys import Job
from outsize.train.jobs.optimizers import make_schedules, schedule_arguments
from outsize.train.jobs.origin import Origin
from outsize.train.jobs.runs import Run, Start, choose_run
from outsize.train.jobs.weights import load_weights
from outsize.train.learner import Learner
from outsize.train.loop import Pace, run_loop
from outsize.train.placing import autocast
from outsize.train.progress import Progress
from outsize.train.validation import Validation

# A resumed run may differ in these. Data goes by its content, so that it may move.
_FREE: dict[str, Any] = {
    **dict.fromkeys(("out", "epochs", "steps", "workers", "max_restarts"), True),
    **dict.fromkeys(("gpu", "precision", "snapshots", "log"), True),
    "model": {"weights", "strict", "bundle"},
    "data": {"path", "encoding", "prefetch", "readers"},
    "valid": {"path", "patience", "batch_size", "metrics", "at_start"},
}


@dataclass(frozen=True, kw_only=True)
class Report:
    """`metrics` are the kept weights' on the validation rows; `baseline` is the mean label's."""

    model: str
    train_rows: int
    valid_rows: int
    table_rows: int | None = None
    epochs: int
    kept_epoch: int
    steps: int
    kept_step: int
    metrics: dict[str, float]
    baseline: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    report: Report
    example: Callable[[], tuple[Any, ...]]  # of the model's arguments
    encoding: Encoding | None
    metadata: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    exporting: Callable[[], AbstractContextManager[Any]] = nullcontext


@dataclass
class Training:
    job: Job
    start: Start
    progress: Progress
    records: Records | None  # if the job reads record files
    device: torch.device = HOST
    origin: Origin | None = None
    run: Run = field(init=False)
    snapshot: Path | None = None  # the last one

    def pace(self, feed: Feed, default_epochs: int | None = None) -> Pace:
        job = self.job
        return Pace(
            batches=len(feed),
            accumulate=job.accumulate,
            epochs=job.epochs or (None if job.steps else default_epochs),
            steps=job.steps,
            log_every=job.log.every,
            snapshot_every=job.snapshots.every,
            validates_at_start=job.valid.at_start,
        )

    def configured(self, learner: Learner) -> Learner:
        job = self.job
        return replace(
            learner, clip_norm=job.clip_norm, autocast=autocast(job.precision, self.device)
        )

    def train(
        self,
        name: str,
        learner: Learner,
        feed: Feed,
        pace: Pace,
        validation: Validation | None,
        **beside: Any,
    ) -> Report:
        """`beside` goes into the snapshots, for a later run that goes on from one of them."""
        job, start = self.job, self.start
        origin = self.origin.path if self.origin else None
        if self.records is not None:
            beside["encoding"] = self.records.encoding.to_json()
        schedules = make_schedules(job.schedule, learner.optimizers, pace.length)
        learner = replace(self.configured(learner), schedules=schedules)
        self.run = on_first(
            lambda: choose_run(job.out, start), subject=str(job.out), what="choosing a run"
        )
        if self.run.passed_over:
            self.progress.note(
                f"{self.run.passed_over} is unfinished, and stays as it is. To go on with it "
                f"instead, stop this run, delete {self.run.folder}, and add --resume."
            )
        keeping = Keeping(
            folder=self.run.folder,
            resume=start.resume or start.is_restart,
            settings=_settings(job, name, feed, pace, validation),
            keep=job.snapshots.keep,
            tensorboard=job.log.tensorboard,
            rewinds_optimizers=job.model.is_built_in,
            beside=beside,
            before_snapshot=self.run.reopen,
        )

        def begin() -> None:
            step = {"subject": str(self.run.folder), "what": "noting where the run starts"}
            on_first(lambda: self.run.start_from(origin), **step)
            if job.model.weights and not (origin and job.model.is_built_in):
                self._start_from(job.model.weights, learner)

        result, self.snapshot = run_loop(
            learner, feed, pace, validation, keeping, self.progress, begin
        )
        return Report(
            model=name,
            train_rows=len(feed.dataset),
            valid_rows=len(validation.feed.dataset) if validation else 0,
            epochs=result.epochs,
            kept_epoch=pace.epoch_of(result.kept_step),
            steps=result.steps,
            kept_step=result.kept_step,
            metrics=dict(result.metrics),
        )

    def _start_from(self, path: Path, learner: Learner) -> None:
        self.progress.advance("reading the starting weights", 0)
        advice = "To load only what fits, set model.strict = false in a job file."
        left = load_weights(learner.model, path, strict=self.job.model.strict, advice=advice)
        but = f", but for {', '.join(left)}" if left else ""
        self.progress.note(f"Starting from the weights in {path}{but}.")


def _settings(
    job: Job, name: str, feed: Feed, pace: Pace, validation: Validation | None
) -> dict[str, Any]:
    # Without the defaults, so that a key which a later release adds is no difference.
    settings: dict[str, Any] = {"model": {}, "data": {}, "valid": {}, "schedule": {}}
    settings |= job.model_dump(exclude=_FREE, exclude_defaults=True)
    settings["model"]["name"], settings["batch_size"] = name, feed.batch_size  # as they were chosen
    settings["schedule"] |= schedule_arguments(job.schedule, pace.length)
    feeds = {"data": feed, "valid": validation.feed} if validation else {"data": feed}
    for section, each in feeds.items():
        settings[section] |= data_identity(each)
        if not isinstance(each.dataset, Records):  # Only their fingerprint covers every value.
            settings[section]["path"] = [path.name for path in getattr(job, section).path]
    return settings
