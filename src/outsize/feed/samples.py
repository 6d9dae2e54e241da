"""Make batches from an indexable torch dataset."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from outsize.errors import ArgumentError, DataError, OutsizeError, UnsupportedError
from outsize.feed import randomness
from outsize.feed.empty import without_rows
from outsize.feed.plan import Span
from outsize.feed.sources import Source
from outsize.feed.stalls import BATCH, COLLATING, Cursor, Stalled, alarm, culprit, stall_error

Collate = Callable[[Any], Any]
Indices = npt.NDArray[np.int64]
Seeds = list[list[int]]


def source_for(dataset: Any, collate: Collate | None) -> Source:
    kind = type(dataset).__name__
    if isinstance(source := getattr(dataset, "_feed_source", None), Source):
        if collate:
            raise ArgumentError(f"{kind} makes whole batches, so it takes no collate_fn.")
        return source
    if isinstance(dataset, str | os.PathLike):
        raise ArgumentError(
            f"{dataset} is not a dataset. Open a path with Records, ImageFolder or CaffeLMDB."
        )
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise UnsupportedError(
            f"{kind} cannot be indexed. A feed divides samples among workers and resumes by "
            "position, which a stream allows only by replaying it. Give a dataset with `__len__` "
            "and `__getitem__`, or `Records` for files of rows."
        )
    *subsets, base = _layers(dataset)
    if collate is None and type(base) is TensorDataset:
        return TensorRows(base.tensors, subsets)
    return Samples(dataset, collate, batched=callable(getattr(base, "__getitems__", None)))


def _layers(dataset: Any) -> list[Any]:
    """A dataset, and those that `random_split` and its like have wrapped."""
    return [dataset, *_layers(dataset.dataset)] if type(dataset) is Subset else [dataset]


class TensorRows(Source):
    """A `TensorDataset`, gathered a tensor at a time. The batches are `default_collate`'s."""

    def __init__(self, tensors: Sequence[torch.Tensor], subsets: Sequence[Subset[Any]]) -> None:
        self._tensors = tensors
        self.is_on_gpu = not all(tensor.is_cpu for tensor in tensors)
        self._rows: Indices | None = None
        for subset in reversed(subsets):
            rows = np.arange(len(tensors[0])) if self._rows is None else self._rows
            self._rows = rows[np.asarray(subset.indices, np.int64)]

    def __len__(self) -> int:
        return len(self._tensors[0] if self._rows is None else self._rows)

    def read(self, span: Span, cursor: Cursor, *, singly: bool = False) -> list[torch.Tensor]:
        indices = span.indices(len(self))
        rows = torch.from_numpy(indices if self._rows is None else self._rows[indices])
        return [tensor.index_select(0, rows.to(tensor.device)) for tensor in self._tensors]


class Samples(Source):
    def __init__(self, dataset: Any, collate: Collate | None, *, batched: bool) -> None:
        self._dataset = dataset
        self._collate = collate or default_collate
        self._batched = batched
        self._cursor = Cursor()

    def __len__(self) -> int:
        return len(self._dataset)

    def read_here(self, span: Span, timeout: float) -> Any:
        with randomness.as_in_a_reader():
            return self._read_in_time(span, timeout, singly=False)

    def _read_in_time(self, span: Span, timeout: float, *, singly: bool) -> Any:
        try:
            with alarm(self._cursor, timeout):
                return self.read(span, self._cursor, singly=singly)
        except Stalled as stall:
            if singly or self._cursor.index != BATCH:
                raise stall_error(culprit(self._cursor.index, span.describe()), timeout) from stall
        return self._read_in_time(span, timeout, singly=True)  # to find which sample it is

    def read(self, span: Span, cursor: Cursor, *, singly: bool = False) -> Any:
        if span.start < span.stop:
            return self._batch(span, span.indices(len(self)), cursor, singly)
        index = span._replace(stop=span.start + 1).indices(len(self))
        one, two = (self._batch(span, index.repeat(count), cursor, singly) for count in (1, 2))
        return without_rows(one, two, self._collate)

    def _batch(self, span: Span, indices: Indices, cursor: Cursor, singly: bool) -> Any:
        seeds = randomness.seeds_for((span.seed, span.epoch, randomness.SAMPLES), indices)
        if self._batched:
            samples = self._get_items(indices.tolist(), seeds, cursor, singly)
        else:
            samples = _one_by_one(self._dataset.__getitem__, indices.tolist(), seeds, cursor)

        cursor.move(COLLATING)
        key = (span.seed, span.epoch, randomness.COLLATION)
        randomness.seed_all(randomness.seeds_for(key, indices[:1])[0])
        try:
            return self._collate(samples)
        except Exception as error:
            raise DataError(f"collating {_named(indices)} raised {_told(error)}") from error

    def _get_items(self, indices: list[int], seeds: Seeds, cursor: Cursor, singly: bool) -> Any:
        """One call of `__getitems__` if that serves, and else one for each sample.

        A single call draws for all samples from one stream, which depends on how workers split
        the batch. But what it has collated by itself cannot be pieced together, so that stands.
        """
        get = self._dataset.__getitems__
        for together in (False, True) if singly else (True, False):
            if not together:
                parts = _one_by_one(lambda index: get([index]), indices, seeds, cursor)
                if all(isinstance(part, list) and len(part) == 1 for part in parts):
                    return [part[0] for part in parts]
                continue
            cursor.move(BATCH)
            randomness.seed_all(seeds[0])
            try:
                samples = get(indices)
            except Exception as error:
                _one_by_one(lambda index: get([index]), indices, seeds, cursor)  # names the sample
                raise DataError(f"reading {_named(indices)} raised {_told(error)}") from error
            divisible = isinstance(samples, list) and len(samples) == len(indices)
            if not (divisible and randomness.used_since(seeds[0])):
                break
        return samples


def _one_by_one(
    get: Callable[[int], Any], indices: list[int], seeds: Seeds, cursor: Cursor
) -> list[Any]:
    samples = []
    for index, own in zip(indices, seeds, strict=True):
        cursor.move(index)
        randomness.seed_all(own)
        try:
            samples.append(get(index))
        except OutsizeError as error:
            raise DataError(f"sample {index}: {error}") from error
        except Exception as error:
            raise DataError(f"sample {index} raised {_told(error)}") from error
    return samples


def _named(indices: Indices | list[int]) -> str:
    return "samples " + ", ".join(map(str, indices[:8])) + ", ..." * (len(indices) > 8)


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
