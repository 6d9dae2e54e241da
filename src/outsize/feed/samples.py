"""Make batches from an indexable torch dataset.

Each sample gets its own streams from the global generators of torch, NumPy and Python. A worker
for which no sample is left gets a batch without rows.
"""

import copy
import dataclasses
import os
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from outsize.errors import ArgumentError, DataError, OutsizeError, UnsupportedError
from outsize.feed.order import Span, draws_at
from outsize.feed.sources import (
    BATCH,
    COLLATING,
    Cursor,
    Source,
    Stalled,
    alarm,
    culprit,
    stall_error,
)

Collate = Callable[[Any], Any]
Indices = npt.NDArray[np.int64]
Seeds = list[list[int]]

SAMPLES, COLLATION = 1, 2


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
        with as_in_a_reader():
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
        seeds = seeds_for((span.seed, span.epoch, SAMPLES), indices)
        if self._batched:
            samples = self._get_items(indices.tolist(), seeds, cursor, singly)
        else:
            samples = _one_by_one(self._dataset.__getitem__, indices.tolist(), seeds, cursor)

        cursor.move(COLLATING)
        key = (span.seed, span.epoch, COLLATION)
        seed_all(seeds_for(key, indices[:1])[0])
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
            seed_all(seeds[0])
            try:
                samples = get(indices)
            except Exception as error:
                _one_by_one(lambda index: get([index]), indices, seeds, cursor)  # names the sample
                raise DataError(f"reading {_named(indices)} raised {_told(error)}") from error
            divisible = isinstance(samples, list) and len(samples) == len(indices)
            if not (divisible and used_since(seeds[0])):
                break
        return samples


def _one_by_one(
    get: Callable[[int], Any], indices: list[int], seeds: Seeds, cursor: Cursor
) -> list[Any]:
    samples = []
    for index, own in zip(indices, seeds, strict=True):
        cursor.move(index)
        seed_all(own)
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


def seeds_for(key: tuple[int, ...], indices: npt.NDArray[np.int64]) -> list[list[int]]:
    """Three seeds for each index: the generators are alike, so one seed would make them agree."""
    places = indices.view(np.uint64)[:, None] * np.uint64(3) + np.arange(3, dtype=np.uint64)
    seeds: list[list[int]] = (draws_at(key, places) >> np.uint64(32)).tolist()
    return seeds


def seed_all(seeds: Sequence[int]) -> None:
    torch.default_generator.manual_seed(seeds[0])  # `torch.manual_seed` would visit every device
    np.random.seed(seeds[1])
    random.seed(seeds[2])


def used_since(seeds: Sequence[int]) -> bool:
    """Whether anything has drawn from a generator since `seed_all(seeds)`."""
    found = _draw()
    seed_all(seeds)
    return found != _draw()


def _draw() -> tuple[float, float, float]:
    uniform = torch.rand((), dtype=torch.float64, device="cpu").item()
    return uniform, np.random.random(), random.random()


@contextmanager
def as_in_a_reader() -> Iterator[None]:
    """Run on one thread, since a sum's last bits depend on that, and put the generators back."""
    states = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    threads = torch.get_num_threads()
    try:
        if threads > 1:
            torch.set_num_threads(1)
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


class _OpaqueError(Exception):
    pass


def without_rows(one: Any, two: Any, collate: Callable[[Any], Any]) -> Any:
    """Work back from batches of one and of two copies of a sample to a batch of none.

    Whatever grew is cut back by as much. That finds the rows wherever a `collate_fn` has put
    them: on a later axis, in a list of strings, or end to end with offsets.
    """
    try:
        return _shrink(one, two)
    except _OpaqueError as opaque:
        try:
            return collate([])
        except Exception as error:
            raise DataError(
                f"this worker has no sample in the batch, and a {opaque} cannot be emptied for it. "
                "Let collate_fn take an empty list, or set drop_last=True and a batch size of at "
                "least the number of workers."
            ) from error


def _shrink(one: Any, two: Any) -> Any:
    if isinstance(one, torch.Tensor | np.ndarray):
        cuts = tuple(slice(max(2 * a - b, 0)) for a, b in zip(one.shape, two.shape, strict=True))
        return one[cuts] if cuts else one
    if isinstance(one, Mapping):
        values = {key: _shrink(value, two[key]) for key, value in one.items()}
        if not isinstance(one, MutableMapping):
            return values
        emptied = copy.copy(one)
        emptied.update(values)
        return emptied
    if isinstance(one, list | tuple):
        if len(one) != len(two):
            return one[: max(2 * len(one) - len(two), 0)]
        items = map(_shrink, one, two)
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if dataclasses.is_dataclass(one):
        record = copy.copy(one)
        for name in (field.name for field in dataclasses.fields(one)):
            object.__setattr__(record, name, _shrink(getattr(one, name), getattr(two, name)))
        return record
    if type(one) is int:
        return 2 * one - two
    if one is None or isinstance(one, str | bytes | float | bool):
        return one
    raise _OpaqueError(type(one).__name__)
