"""The datasets that a job names, and the feeds over them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from outsize.devices.choice import HOST
from outsize.errors import ArgumentError
from outsize.feed import CaffeLMDB, Feed, ImageFolder, Records
from outsize.feed.encoding import Encoding
from outsize.feed.order import held_out
from outsize.feed.records.dataset import read_wanted
from outsize.feed.records.kinds import Wanted
from outsize.storage.scratch import scratch_folder
from outsize.train.jobs.keys import Job
from outsize.train.jobs.references import check_arguments, resolve
from outsize.train.progress import Progress

SOURCES: dict[str, Callable[..., Any]] = {
    "records": Records,
    "images": ImageFolder,
    "lmdb": CaffeLMDB,
}
BUILT_IN_FRACTION = 0.1


@dataclass(frozen=True)
class Datasets:
    job: Job
    train: Any
    valid: Any  # None without validation
    collate: Callable[..., Any] | None = None
    device: torch.device = HOST  # where the batches go

    def training_feed(self, batch_size: int) -> Feed:
        keys = self.job.data
        return self._feed(self.train, batch_size, shuffle=keys.shuffle, drop_last=keys.drop_last)

    def validation_feed(self, batch_size: int) -> Feed:
        return self._feed(self.valid, batch_size)

    def describe(self, unit: str) -> str:
        held = 0 if self.valid is None else len(self.valid)
        return f"{len(self.train):,} {unit}, with {held:,} more for validation"

    def _feed(self, dataset: Any, batch_size: int, **order: Any) -> Feed:
        keys = self.job.data
        return Feed(
            dataset,
            batch_size,
            seed=self.job.seed,
            prefetch=keys.prefetch,
            readers=keys.readers,
            collate_fn=self.collate,
            device=self.device,
            **order,
        )


def read_records(job: Job, progress: Progress) -> Records:
    fraction = job.valid.fraction
    if fraction is None and job.model.is_built_in and not job.valid.path:
        fraction = BUILT_IN_FRACTION
    return read_wanted(
        job.data.path,
        wanted_of(job),
        valid=job.valid.path or None,
        valid_fraction=fraction,
        seed=job.seed,
        scratch=scratch_folder(job.out),
        progress=progress,
    )


def wanted_of(job: Job) -> Wanted:
    keys = job.data
    return Wanted(
        label=keys.label,
        categorical=keys.categorical,
        numeric=keys.numeric,
        dates=keys.dates,
        lists=keys.lists,
        ignore=keys.ignore,
        weight=keys.sample_weight,
        columns=keys.columns,
        task=keys.task,
        text_encoding=keys.encoding,
        infers=job.model.is_built_in and not keys.is_plain,
        merges_zeros=keys.is_plain,
        settled=keys.settled,
    )


def blank_example(encoding: Encoding, device: torch.device) -> tuple[Tensor, ...]:
    """Three rows of missing values. Lists are not empty, and no two are equally long."""
    columns: dict[str, Any] = {column: [None] * 3 for column in encoding.inputs}
    columns |= {name: [[0, 1], [], [0] * (4 + at)] for at, name in enumerate(encoding.lists)}
    blank = encoding.encode(columns)
    return tuple(tensor.to(device) for tensor in blank.values())


def open_datasets(job: Job, records: Records | None) -> Datasets:
    if records is not None:
        return Datasets(job, records, records.valid or None)
    data, keys = job.data, job.valid
    train, valid = _open("data", data.source, data.path, data.args, data.transform), None
    if keys.has_own_data:
        source = keys.source or data.source
        inherits = source == data.source
        args = (data.args if inherits else {}) if keys.args is None else keys.args
        if isinstance(train, ImageFolder) and source == "images":
            args = {"classes": train.classes, **args}  # The folder may lack some.
        transform = keys.transform or (data.transform if inherits else None)
        valid = _open("valid", source, keys.path or data.path * inherits, args, transform)
    elif keys.fraction:
        valid = train
        if keys.transform:
            valid = _open("valid", data.source, data.path, data.args, keys.transform)
        held = held_out(job.seed, 0, len(train), keys.fraction)
        train, valid = _Part(train, np.flatnonzero(~held)), _Part(valid, np.flatnonzero(held))
    collate = resolve(data.collate, "data.collate") if data.collate else None
    return Datasets(job, train, valid, collate)


class _Part(Subset[Any]):
    def __init__(self, dataset: Any, indices: Any) -> None:
        super().__init__(dataset, indices.tolist())
        self.fingerprint = getattr(dataset, "fingerprint", None)


def _open(
    section: str, source: str, paths: Sequence[Path], args: Mapping[str, Any], transform: str | None
) -> Any:
    if source in SOURCES and len(paths) > 1:
        raise ArgumentError(f'{section}.path must be one folder for source = "{source}".')
    make = SOURCES.get(source) or resolve(source, f"{section}.source")
    if transform:
        args = {**args, "transform": resolve(transform, f"{section}.transform")}
    first = [paths[0] if len(paths) == 1 else list(paths)] if paths else []
    check_arguments(make, args, f"{section}.args for {source}", after=len(first))
    dataset = make(*first, **args)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise ArgumentError(
            f"{section}.source: {source} gave a {type(dataset).__name__}, not a dataset that has "
            "a length and can be indexed."
        )
    return dataset
