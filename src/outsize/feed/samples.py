"""Make batches from an indexable torch dataset."""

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


def source_for(dataset: Any, collate: Collate | None) -> Source:
    kind = type(dataset).__name__
    if isinstance(dataset, Source):
        if collate:
            raise ArgumentError(f"{kind} makes whole batches, so it takes no collate_fn.")
        return dataset
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise UnsupportedError(
            f"{kind} cannot be indexed. A feed divides samples among workers and resumes by "
            "position, which a stream allows only by replaying it. Give a dataset with `__len__` "
            "and `__getitem__`, or `Records` for files of rows."
        )
    if isinstance(dataset, str | bytes):
        raise ArgumentError(
            f"{dataset!r} is not a dataset. Open a path with Records, ImageFolder or CaffeLMDB."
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
            for singly in (False, True):
                try:
                    with alarm(self._cursor, timeout):
                        return self.read(span, self._cursor, singly=singly)
                except Stalled as stall:
                    if singly or self._cursor.index != BATCH:
                        what = culprit(self._cursor.index, span.describe())
                        raise stall_error(what, timeout) from stall
        raise AssertionError

    def read(self, span: Span, cursor: Cursor, *, singly: bool = False) -> Any:
        if span.start < span.stop:
            return self._batch(span, span.indices(len(self)), cursor, singly)
        index = span._replace(stop=span.start + 1).indices(len(self))
        one, two = (self._batch(span, index.repeat(count), cursor, singly) for count in (1, 2))
        return without_rows(one, two, self._collate)

    def _batch(self, span: Span, indices: Indices, cursor: Cursor, singly: bool) -> Any:
        seeds = randomness.seeds_for((span.seed, span.epoch, randomness.SAMPLES), indices)
        samples = None
        if self._batched and not singly:
            samples = self._together(indices.tolist(), seeds[0], cursor)
        if samples is None:
            samples = self._one_by_one(indices.tolist(), seeds, cursor)

        cursor.move(COLLATING)
        key = (span.seed, span.epoch, randomness.COLLATION)
        randomness.seed_all(randomness.seeds_for(key, indices[:1])[0])
        try:
            return self._collate(samples)
        except Exception as error:
            shown = ", ".join(map(str, indices[:8].tolist())) + ", ..." * (len(indices) > 8)
            raise DataError(f"collating samples {shown} raised {_told(error)}") from error

    def _together(self, indices: list[int], seeds: list[int], cursor: Cursor) -> Any:
        """What `__getitems__` gives, or None if the samples have to be read one by one."""
        cursor.move(BATCH)
        randomness.seed_all(seeds)
        try:
            samples = self._dataset.__getitems__(indices)
        except Exception as error:
            self._one_by_one(indices, [seeds] * len(indices), cursor)  # to name the sample
            raise DataError(f"__getitems__({indices}) raised {_told(error)}") from error
        # One call would draw for all samples from one stream, which depends on how workers split
        # the batch. A result that is collated already cannot be pieced together, so it stands.
        divisible = isinstance(samples, list) and len(samples) == len(indices)
        return None if divisible and randomness.used_since(seeds) else samples

    def _one_by_one(self, indices: list[int], seeds: list[list[int]], cursor: Cursor) -> list[Any]:
        samples = []
        for index, own in zip(indices, seeds, strict=True):
            cursor.move(index)
            randomness.seed_all(own)
            try:
                samples.append(self._dataset[index])
            except Exception as error:
                if isinstance(error, OutsizeError):
                    raise DataError(f"sample {index}: {error}") from error
                raise DataError(f"sample {index} raised {_told(error)}") from error
        return samples


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
