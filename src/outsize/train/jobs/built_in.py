"""Train a built-in model on record files."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from outsize import cluster
from outsize.errors import ArgumentError
from outsize.feed import Feed, Records
from outsize.feed.encoding import Encoding
from outsize.feed.names import listed
from outsize.feed.spool import Batch
from outsize.train.archive import Archive
from outsize.train.jobs.optimizers import make_optimizer
from outsize.train.jobs.sources import blank_example, open_datasets
from outsize.train.jobs.table_folder import open_storage
from outsize.train.jobs.training import Report, Trained, Training
from outsize.train.learner import Learner
from outsize.train.loop import Loop
from outsize.train.metrics import metrics_for
from outsize.train.models.recipe import KeyCounts, choose_batch_size, make_learner
from outsize.train.models.record_model import RecordModel
from outsize.train.models.scaling import BinaryHead, NumericScaling, RegressionHead, compress
from outsize.train.pace import Pace
from outsize.train.parallel import parallel
from outsize.train.progress import Progress
from outsize.train.signals import Stopped
from outsize.train.statistics import Moments
from outsize.train.stopping import out_of_patience, should_stop
from outsize.train.validation import Validation

_EPOCHS = 40
_EPOCHS_UNVALIDATED = 5
_SCAN_ROWS = 4096


def train_built_in(training: Training, cleanup: ExitStack) -> Trained:
    """The model can be used until `cleanup` closes."""
    job, progress = training.job, training.progress
    data = open_datasets(job, training.records)
    encoding: Encoding = data.train.encoding
    if not encoding.categorical:
        raise ArgumentError("the built-in models need at least one --categorical column.")
    simple = len(encoding.categorical) <= 2 and not encoding.numeric
    name = job.model.name or ("mf" if simple else "deepfm")
    progress.note(_describe(name, encoding, data.describe("rows")))

    columns, batch_size = encoding.categorical, job.batch_size or choose_batch_size(len(data.train))
    at_once = max(batch_size * job.accumulate, job.valid.batch_size or 0, _SCAN_ROWS)
    storage = open_storage(job, len(columns), at_once, cleanup)
    counts = KeyCounts(len(columns), storage)
    scaling, head = _survey(_counted(data.train, counts, progress), encoding)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(job.seed)
        model = RecordModel(name, columns, job.model.dim, scaling, head, storage)
    parallel(model.to(training.device))
    feed = data.training_feed(batch_size)
    pace = training.pace(feed, _EPOCHS if data.valid else _EPOCHS_UNVALIDATED)
    # The loss includes the priors, so next to a validation it would only confuse.
    pace = replace(pace, shows_epochs=not data.valid)
    learner = make_learner(model, counts, pace.epoch_steps)
    if job.optimizer:
        learner = replace(learner, optimizers=[make_optimizer(job.optimizer, model)])

    validation, baseline = None, {}
    if data.valid:
        valid = data.validation_feed(job.valid.batch_size or _SCAN_ROWS)
        validation = _validation(model, valid, training)
        constant = replace(validation, forward=partial(_mean_label, model))
        baseline = constant.measure(False, partial(progress.advance, "validating"))
    report = training.train(name, learner, feed, pace, validation)
    if data.valid and not job.valid.path:
        for _ in _counted(data.valid, counts, progress):
            pass
        rest = Feed(data.valid, feed.batch_size, shuffle=True, seed=job.seed)
        try:
            _learn_held_out(learner, rest, report, training)
        except Stopped as stop:  # The last snapshot stands, and a resumed run repeats the pass.
            raise Stopped(stop.number, report.steps, training.snapshot) from None
    rows = sum(model.factors[column].row_count for column in model.columns)
    report = replace(report, table_rows=rows, baseline=baseline)
    return Trained(
        model,
        report,
        partial(blank_example, encoding, training.device),
        encoding,
        {"dim": job.model.dim},
    )


def _validation(model: RecordModel, feed: Feed, training: Training) -> Validation:
    def forward(batch: Batch) -> tuple[Any, Any]:
        numeric = batch["numeric"].to(training.device) if "numeric" in batch else None
        return model(batch["categorical"], numeric)["prediction"], batch["label"]

    keys, task = training.job.valid, feed.dataset.encoding.task
    return Validation(
        feed,
        forward,
        lambda: [metrics_for(task)],
        loss=metrics_for(task).loss,
        every=keys.every,
        batches=keys.batches,
        should_stop=partial(out_of_patience, patience=keys.patience)
        if keys.patience
        else should_stop,
        keep_best=keys.keep_best is not False,
    )


def _mean_label(model: RecordModel, batch: Batch) -> tuple[Any, Any]:
    return model.head(torch.zeros(len(batch["label"]))), batch["label"]


def _learn_held_out(learner: Learner, feed: Feed, report: Report, training: Training) -> None:
    """The held-out rows have done their job, and some categories occur nowhere else."""

    class Shown(Progress):
        def advance(self, stage: str, fraction: float) -> None:
            training.progress.advance("held-out rows", fraction)

    job, epoch = training.job, report.kept_epoch
    # The optimizers went back with the weights. This is the rate that Adagrad had slowed to since.
    for group in (group for optimizer in learner.optimizers for group in optimizer.param_groups):
        group["lr"] *= math.sqrt(report.kept_step / report.steps)
    last = replace(training.configured(learner), loss=lambda batch, _: learner.loss(batch, epoch))
    pace = Pace(batches=len(feed), accumulate=job.accumulate, epochs=1)
    Loop(last, feed, pace, None, Archive(), Shown()).run()


def _counted(records: Records, counts: KeyCounts, progress: Progress) -> Iterator[Batch]:
    """Every worker sees all rows, so that the model's constants do not depend on their number."""
    feed = Feed(records, _SCAN_ROWS, sharded=False)
    for batch in feed:
        progress.advance("counting", feed.position / len(feed))
        counts.add(batch["categorical"][cluster.rank() :: cluster.size()])
        yield batch


def _survey(
    batches: Iterator[Mapping[str, torch.Tensor]], encoding: Encoding
) -> tuple[NumericScaling, RegressionHead | BinaryHead]:
    """Find the scale of the numbers and the labels."""
    binary = encoding.task == "binary"
    numeric, labels = Moments(len(encoding.numeric)), Moments(1)
    for batch in batches:
        labels.add((batch["label"] > 0 if binary else batch["label"])[:, None])
        if "numeric" in batch:
            numeric.add(compress(batch["numeric"]))
    return NumericScaling(numeric), BinaryHead(labels) if binary else RegressionHead(labels)


def _describe(name: str, encoding: Encoding, rows: str) -> str:
    lines = [
        f'Training {name} to predict "{encoding.label}" ({encoding.task}) on {rows}.',
        f"  categorical: {listed(encoding.categorical)}",
    ]
    if encoding.numeric:
        lines.append(f"  numeric: {listed(encoding.numeric)}")
    return "\n".join(lines)
