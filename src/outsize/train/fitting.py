"""Fit a built-in model to encoded rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from outsize.feed.scratch import ScratchFile
from outsize.feed.spool import Batch, Spool
from outsize.train.ingest import Dataset
from outsize.train.kept_weights import KeptWeights
from outsize.train.loop import Validation, run_epochs
from outsize.train.metrics import metrics_for
from outsize.train.models.recipe import KeyCounts, choose_batch_size, make_learner
from outsize.train.models.record_model import RecordModel
from outsize.train.models.scaling import BinaryHead, NumericScaling, RegressionHead, compress
from outsize.train.progress import Progress
from outsize.train.settings import ModelName, Settings
from outsize.train.statistics import Moments

_EPOCHS = 40
_EPOCHS_UNVALIDATED = 5
_SCAN_ROWS = 4096


@dataclass(frozen=True)
class Report:
    """`metrics` are the kept epoch's on the validation rows; `baseline` is the mean label's."""

    model: ModelName
    train_rows: int
    valid_rows: int
    table_rows: int
    epochs: int
    kept_epoch: int
    metrics: Mapping[str, float]
    baseline: Mapping[str, float]


def fit_model(
    name: ModelName, data: Dataset, settings: Settings, scratch: ScratchFile, progress: Progress
) -> tuple[RecordModel, Report]:
    def shown(spool: Spool, size: int, epoch: int, stage: str) -> Iterator[Batch]:
        for step, batch in enumerate(spool.batches(size, epoch)):
            progress.advance(stage, step * size / len(spool))
            yield batch

    def measure(predict: Callable[[Batch], torch.Tensor]) -> Mapping[str, float]:
        metrics = metrics_for(data.encoding.task)
        for batch in shown(data.valid, _SCAN_ROWS, 0, "validating"):
            labels = batch.pop("label")
            metrics.add(predict(batch), labels)
        return metrics.result()

    counts = KeyCounts(len(data.encoding.categorical))
    scaling, head = _survey(shown(data.train, _SCAN_ROWS, 0, "counting"), data, counts)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        model = RecordModel(name, data.encoding.categorical, settings.dim, scaling, head)
    size = settings.batch_size or choose_batch_size(len(data.train))
    learner = make_learner(model, counts, steps=-(-len(data.train) // size))

    validation, baseline = None, {}
    if len(data.valid):
        baseline = dict(measure(lambda batch: head(torch.zeros(len(batch["categorical"])))))
        validation = Validation(
            lambda: measure(lambda batch: model(**batch)["prediction"]),
            metrics_for(data.encoding.task).loss,
            KeptWeights(model, scratch),
        )
    outcome = run_epochs(
        learner,
        lambda epoch: shown(data.train, size, epoch, f"epoch {epoch}"),
        settings.epochs or (_EPOCHS if validation else _EPOCHS_UNVALIDATED),
        validation,
        progress,
    )

    if validation and not settings.valid:
        # The held-out rows have done their job, and some categories occur nowhere else.
        for batch in data.valid.batches(_SCAN_ROWS):
            counts.add(batch["categorical"])
        learner.learn(shown(data.valid, size, 0, "held-out rows"), outcome.kept_epoch)

    return model.eval(), Report(
        model=name,
        train_rows=len(data.train),
        valid_rows=len(data.valid),
        table_rows=sum(model.factors[column].row_count for column in model.columns),
        epochs=outcome.epochs,
        kept_epoch=outcome.kept_epoch,
        metrics=outcome.metrics,
        baseline=baseline,
    )


def _survey(
    batches: Iterator[Batch], data: Dataset, counts: KeyCounts
) -> tuple[NumericScaling, RegressionHead | BinaryHead]:
    """One pass to fill `counts` and to find the scale of the numbers and the labels."""
    binary = data.encoding.task == "binary"
    numeric, labels = Moments(len(data.encoding.numeric)), Moments(1)
    for batch in batches:
        counts.add(batch["categorical"])
        labels.add((batch["label"] > 0 if binary else batch["label"])[:, None])
        if "numeric" in batch:
            numeric.add(compress(batch["numeric"]))
    return NumericScaling(numeric), BinaryHead(labels) if binary else RegressionHead(labels)
