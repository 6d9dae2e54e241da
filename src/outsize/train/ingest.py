"""Read the record files once, into encoded training and validation rows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from outsize.errors import ArgumentError, DataError
from outsize.feed.encoding import Encoding
from outsize.feed.labels import LabelCensus
from outsize.feed.order import held_out
from outsize.feed.records.file import RecordFile
from outsize.feed.records.layout import Expected
from outsize.feed.spool import Batch, Spool
from outsize.train.progress import Progress
from outsize.train.settings import Settings

_VALID_FRACTION = 0.1
# A row index as pandas writes it, or the gap after a last delimiter.
_UNNAMED = re.compile(r"|Unnamed: [0-9]+|__index_level_[0-9]+__")


@dataclass(frozen=True)
class Dataset:
    """Each batch of `train` and `valid` holds the model's arguments, and "label"."""

    encoding: Encoding
    train: Spool
    valid: Spool


def ingest(settings: Settings, train: Spool, valid: Spool, progress: Progress) -> Dataset:
    fraction = _VALID_FRACTION if settings.valid_fraction is None else settings.valid_fraction
    named = (settings.label, *(settings.categorical or ()), *settings.numeric)
    if settings.valid:
        fraction = 0
        if not settings.valid.exists():  # better now than after an hour of reading
            raise DataError(f"{settings.valid} does not exist.")

    census = LabelCensus()
    with RecordFile(settings.file, Expected(named, settings.columns)) as file:
        encoding = _choose_encoding(settings, file)
        for batch in _encoded(file, encoding, settings.label, progress):
            census.add(batch["label"].numpy())
            start = len(train) + len(valid)
            stop = start + len(batch["label"])
            held = torch.from_numpy(held_out(settings.seed, start, stop, fraction))
            train.append({name: values[~held] for name, values in batch.items()})
            valid.append({name: values[held] for name, values in batch.items()})
    if not len(train):
        raise DataError(f"every row of {file.path} was held out. Lower --valid-fraction.")
    try:
        encoding = replace(encoding, task=census.task(settings.task))
    except DataError as error:
        raise DataError(f'{file.path}, column "{settings.label}": {error}') from None

    if settings.valid:
        expected = Expected((settings.label, *encoding.inputs), guesses=[encoding.columns])
        with RecordFile(settings.valid, expected) as file:
            for batch in _encoded(file, encoding, settings.label, progress):
                valid.append(batch)
    return Dataset(encoding, train, valid)


def _choose_encoding(settings: Settings, file: RecordFile) -> Encoding:
    """Columns go by the names that the user typed, which requests to the server then use."""
    typed: dict[int, str] = {}
    for name in (settings.label, *settings.numeric, *(settings.categorical or ())):
        if (at := file.position(name)) in typed:
            raise ArgumentError(
                f'column "{name}" is named more than once in --label, --categorical and --numeric.'
            )
        typed[at] = name
    categorical = settings.categorical
    if categorical is None:
        categorical = tuple(
            name
            for at, name in enumerate(file.columns)
            if at not in typed and not _UNNAMED.fullmatch(name)
        )
    if not categorical:
        raise ArgumentError("the built-in models need at least one --categorical column.")
    columns = tuple(typed.get(at, name) for at, name in enumerate(file.columns))
    return Encoding(categorical, settings.numeric, settings.label, settings.task, columns)


def _encoded(
    file: RecordFile, encoding: Encoding, label: str, progress: Progress
) -> Iterator[Batch]:
    count = 0
    for rows in file.read((label, *encoding.inputs)):
        labels = torch.from_numpy(rows.labels(label, encoding.task))
        yield {**rows.inputs(encoding), "label": labels}
        count += len(rows)
        progress.advance(f"reading {file.path.name}", file.fraction_read)
    if not count:
        raise DataError(f"{file.path} has no rows.")
    if file.skipped:
        progress.note(f"{file.path}: passed over {file.skipped:,} blank, title or comment lines.")
