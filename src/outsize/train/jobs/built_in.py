"""Train a built-in model on record files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from outsize import cluster
from outsize.bundles.manifest import is_bundle
from outsize.cluster.shared_folder import on_first
from outsize.errors import ArgumentError, DataError
from outsize.feed import Feed, Records
from outsize.feed.encoding import Encoding
from outsize.feed.names import listed
from outsize.feed.records.dataset import scan
from outsize.feed.spool import Batch
from outsize.storage.commits import draft_folder
from outsize.train.archive import Archive
from outsize.train.jobs.keys import Job
from outsize.train.jobs.optimizers import make_optimizer
from outsize.train.jobs.origin import Learnt, Origin
from outsize.train.jobs.sources import blank_example, open_datasets
from outsize.train.jobs.training import Report, Trained, Training
from outsize.train.learner import Learner
from outsize.train.loop import Loop, Pace
from outsize.train.metrics import metrics_for, target_of
from outsize.train.models.bins import Bins, choose_bins
from outsize.train.models.cells import NO_KEY, Cells, table_names
from outsize.train.models.interactions import Ensemble, choose_members
from outsize.train.models.memory import Categories, Memory, row_layout
from outsize.train.models.recipe import (
    Anchors,
    choose_batch_size,
    decay_to_start,
    keep_averaging,
    make_loss,
    make_optimizers,
    set_trust,
)
from outsize.train.models.record_model import (
    AT_ONCE,
    DiskStorage,
    Footprint,
    RecordModel,
    TableStorage,
    count_outputs,
    model_class,
)
from outsize.train.models.scaling import (
    BinaryHead,
    ClassHead,
    Head,
    Moments,
    NumericScaling,
    RegressionHead,
    compress,
)
from outsize.train.parallel import parallel
from outsize.train.progress import Progress
from outsize.train.signals import Stopped
from outsize.train.validation import Validation, out_of_patience, should_stop
from outsize.units import format_size

_EPOCHS = 40
_EPOCHS_UNVALIDATED = 5
_SMALL = 50_000  # rows
_COUNTED_ROWS = 1 << 15  # at a time. The more they are, the more of their keys repeat.
_SAMPLE_CELLS = 1 << 20  # numbers, from which the bins are cut
_HEADS: dict[str, type[Head]] = {"binary": BinaryHead, "multiclass": ClassHead}
_MIB = 1 << 20
_COUNTING_BUDGET = 512 * _MIB


def train_built_in(training: Training, cleanup: ExitStack) -> Trained:
    """The model can be used until `cleanup` closes."""
    job, progress = training.job, training.progress
    data = open_datasets(job, training.records)
    encoding: Encoding = data.train.encoding
    origin = training.origin
    past = origin.learnt if origin else None
    name = job.model.name or choose_model(encoding, job.data.is_plain)
    progress.note(describe(name, encoding, data.describe("rows")))

    batch_size = job.batch_size or choose_batch_size(len(data.train))
    scales = measure(data.train, progress)
    at_once = max(batch_size * job.accumulate, job.valid.batch_size or 0, AT_ONCE)
    storage = open_storage(job, encoding, at_once, scales.widest, cleanup, continues=bool(past))
    bins = past.bins if past else 0 if job.data.is_plain else choose_bins(len(data.train))
    members = past.members if past else choose_members(len(data.train))
    shape = past or Learnt(
        model=name, dim=job.model.dim, bins=bins, members=members, head={}, rows=0, prior_epoch=0
    )
    model = build_model(job, encoding, scales, storage, shape)
    parallel(model.to(training.device))
    feed = data.training_feed(batch_size)
    pace = training.pace(feed, _EPOCHS if data.valid else _EPOCHS_UNVALIDATED)
    # The loss includes the priors, so next to a validation it would only confuse.
    pace = replace(pace, shows_epochs=not data.valid)
    rows = len(data.train) + (past.rows if past else 0)
    if job.optimizer:
        optimizers = [make_optimizer(job.optimizer, model)]
    else:
        prior_epoch = (past.prior_epoch or 1) if past else None
        optimizers = make_optimizers(model, pace.epoch_steps, len(data.train) / rows, prior_epoch)
    learnt = Learnt(
        model=name,
        dim=job.model.dim,
        bins=bins,
        members=members,
        head=model.head.constants(),
        rows=rows,
        prior_epoch=past.prior_epoch if past else 0,
        optimizer=job.optimizer.name.lower() if job.optimizer else None,
        row_layout=(layout := row_layout(model, optimizers)),
    )
    memory, anchors = Memory(layout, storage), None
    held_out = [data.valid] if data.valid and not job.valid.path else []
    if origin:
        today = [data.train, *held_out]
        anchors = _go_on(origin, learnt, model, memory, optimizers, storage, today, progress)
        model.admit(scales.numbers)
        if not job.optimizer:
            decay_to_start(model, optimizers[-1], pace.epoch_steps)
        pace = replace(pace, validates_at_start=True)
    keep_averaging(model, optimizers[-1], pace.epoch_steps)
    counters = [memory, *([anchors.categories] if anchors else [])]
    count_categories(data.train, counters, progress)
    if not origin and name == "ensemble":
        with Feed(data.train, AT_ONCE, shuffle=True, sharded=False) as sample:
            set_trust(model, memory, next(iter(sample)))
    epoch, least = learnt.prior_epoch or 1, job.model.min_count
    loss = make_loss(model, memory, anchors, epoch, len(data.train), scales.weight, least)
    learner = Learner(model, loss, optimizers, summed=True)

    validation, baseline = None, {}
    if data.valid:
        valid = data.validation_feed(job.valid.batch_size or AT_ONCE)
        validation = _validation(model, valid, training)
        constant = replace(validation, forward=partial(_mean_label, model))
        baseline = constant.measure(False, partial(progress.advance, "validating"))
    report = training.train(
        name, learner, feed, pace, validation, learnt=learnt.model_dump(), memory=memory
    )
    if held_out:
        count_categories(data.valid, counters, progress)
        parts = [data.valid]
        if name == "ensemble" and not origin and len(data.train) <= _SMALL:
            # A running mean hardly notices one short pass, and each row of a small file counts.
            parts += [data.train, data.valid] * (report.kept_epoch // 4)
        rest = [Feed(p, batch_size, shuffle=True, seed=job.seed + n) for n, p in enumerate(parts)]
        try:
            _learn_held_out(learner, rest, report, training)
        except Stopped as stop:  # The last snapshot stands, and a resumed run repeats the pass.
            raise Stopped(stop.number, report.steps, training.snapshot) from None
    keys = _cells([data.train, *held_out], progress, "noting the optimizer's state")
    if job.model.is_bounded:
        memory, keys = memory.kept_for(model, layout, storage), model.held_cells()
    elif not origin and cluster.size() == 1:  # The same categories, each only once.
        keys = model.held_cells(AT_ONCE if job.model.table_memory else _COUNTED_ROWS)
    ending = {
        "table_steps": memory.note_state(model, optimizers, keys),
        "rows": rows + sum(map(len, held_out)),
        "prior_epoch": learnt.prior_epoch or report.kept_epoch,
    }
    model.memory = memory
    table_rows = sum(model.factors[column].row_count for column in model.columns)
    return Trained(
        model,
        replace(report, table_rows=table_rows, baseline=baseline),
        partial(blank_example, encoding, training.device),
        encoding,
        {"dim": job.model.dim, "learnt": learnt.model_dump() | ending},
    )


def build_model(
    job: Job, encoding: Encoding, scales: "Scales", storage: TableStorage, shape: Learnt
) -> RecordModel:
    head = _HEADS.get(str(encoding.task), RegressionHead)(scales.labels, shape.head)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(job.seed)
        bins = Bins(scales.sample, shape.bins) if shape.bins and encoding.numeric_width else None
        scaling = NumericScaling(scales.numbers)
        return model_class(encoding)(
            shape.model, encoding, shape.dim, scaling, bins, head, shape.members, storage
        )


def _go_on(
    origin: Origin,
    now: Learnt,
    model: RecordModel,
    memory: Memory,
    optimizers: Sequence[torch.optim.Optimizer],
    storage: TableStorage,
    today: Sequence[Records],
    progress: Progress,
) -> Anchors:
    """Give the model, `memory` and the optimizers all that `origin` has."""
    past, stage = origin.learnt, "reading the saved model"
    assert past
    progress.advance(stage, 0)
    progress.note(f"Going on from {origin.path}, which has learnt from {past.rows:,} rows.")
    keeps = (past.optimizer, past.row_layout) == (now.optimizer, now.row_layout)
    origin.load(model, memory, storage, keeps)
    anchors = Anchors(model, storage, past.rows / len(today[0]))
    if keeps:
        memory.give_state(model, optimizers, _cells(today, progress, stage), past.table_steps)
        if not is_bundle(origin.path):
            origin.load_optimizers(model, optimizers)
    elif past.row_layout is None:
        progress.note("It has no counts, so they are estimated, and the optimizer starts anew.")
        count_categories(today[0], [anchors.categories], progress)
        origin.estimate_counts(model, memory, anchors.categories, len(today[0]))
    else:
        progress.note("It was trained by another optimizer, so this one starts anew.")
    anchors.drop(memory, (batch for part in today for batch in _scan(part, progress, stage)))
    return anchors


def _validation(model: RecordModel, feed: Feed, training: Training) -> Validation:
    def forward(batch: Batch) -> tuple[Any, Any]:
        numeric = batch["numeric"].to(training.device) if "numeric" in batch else None
        cells = model.cells(batch)
        return model.head(model.score(*cells.pool(*model.look_up(cells)), numeric)), target_of(
            batch
        )

    def has_converged(losses: Sequence[float]) -> bool:
        # On few rows, an early rise is often chance.
        is_noisy = isinstance(model.interaction, Ensemble) and len(feed.dataset) < 500
        return should_stop(losses) and not (is_noisy and len(losses) < 12)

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
        else has_converged,
        keep_best=keys.keep_best is not False,
    )


def _mean_label(model: RecordModel, batch: Batch) -> tuple[Any, Any]:
    return model.head(
        model.slopes.new_zeros(len(batch["label"]), model.outputs).squeeze(1)
    ), target_of(batch)


def _learn_held_out(
    learner: Learner, feeds: Sequence[Feed], report: Report, training: Training
) -> None:
    """The held-out rows have done their job, and some categories occur nowhere else."""

    class Shown(Progress):
        def advance(self, stage: str, fraction: float) -> None:
            training.progress.advance("held-out rows", fraction)

    job, epoch = training.job, report.kept_epoch
    # The optimizers went back with the weights. This is the rate that Adagrad had slowed to since.
    for group in (group for optimizer in learner.optimizers for group in optimizer.param_groups):
        group["lr"] *= math.sqrt(report.kept_step / report.steps)
    last = replace(training.configured(learner), loss=lambda batch, _: learner.loss(batch, epoch))
    for feed in feeds:
        pace = Pace(batches=len(feed), accumulate=job.accumulate, epochs=1)
        Loop(last, feed, pace, None, Archive(), Shown()).run()


def _scan(
    records: Records, progress: Progress, stage: str, rows: int = 0, without: Sequence[str] = ()
) -> Iterator[Batch]:
    """Every worker sees all rows, so that the model's constants do not depend on their number."""
    done = 0
    for batch in scan(records, rows or AT_ONCE, without):
        progress.advance(stage, (done := done + len(batch["label"])) / len(records))
        yield batch


def _cells(
    parts: Sequence[Records], progress: Progress, stage: str, rows: int = 0
) -> Iterator[Cells]:
    batches = (b for part in parts for b in _scan(part, progress, stage, rows, ["numeric"]))
    return (Cells.distinct(batch, parts[0].encoding) for batch in batches)


def count_categories(records: Records, counters: Sequence[Categories], progress: Progress) -> None:
    rows = AT_ONCE if records.encoding.lists else _COUNTED_ROWS
    own = slice(cluster.rank(), None, cluster.size())
    for cells in _cells([records], progress, "counting", rows):
        most = AT_ONCE * max(len(cells.keys), 1)
        for keys, times in zip(cells.tagged.split(most), cells.times.split(most), strict=True):
            for counter in counters:
                counter.count(keys[own], times[own])


class Scales(NamedTuple):
    numbers: Moments  # compressed
    sample: torch.Tensor  # of the numbers
    labels: Moments
    weight: float  # the mean
    widest: float  # the most keys for each row that a batch had in one table


def measure(records: Records, progress: Progress) -> Scales:
    encoding, width = records.encoding, records.encoding.numeric_width
    numbers, labels = Moments(width), Moments(count_outputs(encoding))
    share = max(_SAMPLE_CELLS // max(width, 1), 4096) / len(records)
    random, sample = torch.Generator().manual_seed(0), [torch.empty(0, width)]
    weight, weighted, widest = 0.0, torch.zeros_like(labels.mean), 1.0
    rows, unread = (AT_ONCE, []) if encoding.lists else (_COUNTED_ROWS, ["categorical"])
    for batch in _scan(records, progress, "measuring", rows, unread):
        values = (batch["label"] > 0 if encoding.task == "binary" else batch["label"])[:, None]
        if encoding.task == "multiclass":
            values = values == torch.arange(len(encoding.classes))
        labels.add(values)
        if "weight" in batch:
            weight += float(batch["weight"].double().sum())
            weighted += batch["weight"].double() @ values.double()
        if width:
            # Torch sums far faster along a column that is contiguous.
            numbers.add(compress(batch["numeric"]).T.contiguous().T)
            sample.append(batch["numeric"][torch.rand(len(values), generator=random) < share])
        if encoding.lists:
            widest = max(widest, max(Cells.of(batch, encoding).sizes) / len(values))
    if encoding.weight:
        if not weight:
            raise DataError(f'every training row has a weight of 0 in "{encoding.weight}".')
        labels.mean = weighted / weight
    return Scales(numbers, torch.cat(sample), labels, weight / len(records) or 1.0, widest)


def choose_model(encoding: Encoding, is_plain: bool) -> str:
    if len(encoding.inputs) <= 2 and encoding.inputs == encoding.categorical:
        return "mf"
    return "deepfm" if is_plain else "ensemble"


def describe(name: str, encoding: Encoding, rows: str) -> str:
    task = str(encoding.task)
    if encoding.classes:
        is_binary = encoding.task == "binary"
        task += f': the chance of "{encoding.classes[1]}"' if is_binary else ""
        task += "" if is_binary else f": {listed(encoding.classes)}"
    lines = [f'Training {name} to predict "{encoding.label}" ({task}) on {rows}.']
    for kind in ("categorical", "numeric", "dates", "lists"):
        if names := getattr(encoding, kind):
            lines.append(f"  {kind}: {listed(names)}")
    return "\n".join(lines)


def open_storage(
    job: Job, encoding: Encoding, rows: int, widest: float, cleanup: ExitStack, *, continues: bool
) -> TableStorage:
    """`rows` is the most that are looked up at once, by all workers together, and `widest` the
    keys that a row brings to one table.

    The folder of on-disk tables lasts as long as the attempt. Snapshots hold whatever is to be
    kept, by hard links. So every attempt starts from an empty folder, and the next one removes
    what a killed one left.

    A run over files counts all their categories first. If the model is bounded, that is on disk.
    """
    columns, budget, limits = len(table_names(encoding)), job.model.table_memory, _limits(job)
    if not columns or (budget is None and (job.follow or not limits)):
        return TableStorage(limits=limits)
    footprint = Footprint.of(
        job.model.dim,
        count_outputs(encoding),
        is_rowwise=job.optimizer is None,
        continues=continues,
    )
    # All the keys of a batch may belong to one worker.
    least = footprint.least_budget(math.ceil(rows * widest) * columns) * cluster.size()
    in_memory = () if budget else ("biases", "factors", "kept")
    if (budget := budget or max(least, _COUNTING_BUDGET)) < least:
        raise ArgumentError(
            f"a table memory of {format_size(budget)} cannot hold {rows:,} rows of {columns} "
            f"columns at once. Set --table-memory or model.table_memory to {-(-least // _MIB)}MiB "
            "or more."
        )
    folder = on_first(
        lambda: cleanup.enter_context(draft_folder(job.out / "runs")),
        subject=str(job.out),
        what="making a folder for the tables",
    )
    return DiskStorage(
        folder, budget // cluster.size(), footprint, cleanup, in_memory, limits=limits
    )


def _limits(job: Job) -> dict[str, Any]:
    if not (keys := job.model).is_bounded:
        return {}
    # Only a table with a limit of its own tells how many keys it has admitted.
    limits = {"max_rows": keys.max_rows or 2**62, "max_age": keys.max_age}
    if job.follow:
        return limits | {"min_count": keys.min_count}
    # A table would count a key again in every epoch, so the loss leaves the rare ones out.
    return limits | ({"padding_idx": NO_KEY} if keys.min_count > 1 else {})
