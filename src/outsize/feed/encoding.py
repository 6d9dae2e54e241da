"""How raw columns become a model's inputs and labels, in training, `predict` and `serve` alike."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self, get_args

import numpy as np
import numpy.typing as npt
import torch

from outsize.errors import ArgumentError, DataError
from outsize.feed.cells import (
    HASH,
    Column,
    Table,
    read_keys,
    read_numbers,
    read_plain_keys,
    read_plain_numbers,
)
from outsize.feed.dates import FEATURES, Order, calendar, read_moments
from outsize.feed.labels import Task
from outsize.feed.lists import SEPARATORS, read_lists

Kind = Literal["categorical", "numeric", "date", "list"]

_FORMAT = 2


@dataclass(frozen=True)
class Encoding:
    """Names the input columns, and says how each is read. It holds no vocabulary.

    `label`, `task`, `classes`, `weight` and `columns` (all of the training file's, in order) do not
    affect `encode`. They let `predict` and `evaluate` read a file, even one that has no header.
    """

    categorical: tuple[str, ...]
    numeric: tuple[str, ...] = ()
    label: str | None = None
    task: Task | None = None
    columns: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    """What the labels 0, 1 and so on stand for, unless the file has them as numbers."""
    weight: str | None = None
    """The column of sample weights."""
    zeros: tuple[str, ...] = ()
    """The categorical and list columns in which 007 is not 7."""
    orders: Mapping[str, Order] = field(default_factory=dict)
    """Of the date columns that were written like 31/12/2024 or 12/31/2024."""
    separators: Mapping[str, str] = field(default_factory=dict)
    """Of the list columns whose text is split at other characters than `SEPARATORS`."""
    shared: Mapping[str, str] = field(default_factory=dict)
    """For a list column, the categorical column whose values it holds."""

    def __post_init__(self) -> None:
        if not self.inputs:
            raise ArgumentError("a model needs at least one input column.")
        if self.label in self.inputs:
            raise ArgumentError(f'column "{self.label}" is the label, so it cannot be an input.')
        for name, count in Counter(self.inputs).items():
            if count > 1:
                raise ArgumentError(f'column "{name}" is named as an input more than once.')
        if self.task is not None and self.task not in get_args(Task):
            raise ArgumentError(f'the task is {" or ".join(get_args(Task))}, not "{self.task}".')

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.categorical, *self.numeric, *self.dates, *self.lists)

    @property
    def kinds(self) -> dict[str, Kind]:
        """The raw inputs, in order. A date is text or a time since 1970; a list may be text."""
        named = zip(get_args(Kind), (self.categorical, self.numeric, self.dates, self.lists))  # noqa: B905
        return {name: kind for kind, names in named for name in names}

    @property
    def numeric_width(self) -> int:
        return len(self.numeric) + len(self.dates) * len(FEATURES)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of what `encode` returns."""
        plain = {"categorical": self.categorical, "numeric": self.numeric_width}
        ragged = (name for at in range(len(self.lists)) for name in list_arguments(at))
        return (*(name for name in plain if plain[name]), *ragged)

    def encode(self, columns: Mapping[str, Column]) -> dict[str, torch.Tensor]:
        """The model's keyword arguments, in `forward` order. Other columns are ignored.

        `categorical` is int64 [rows, len(self.categorical)]. `numeric` is float32
        [rows, self.numeric_width]: the numbers, then each date's features, with NaN for a missing
        value. A kind without columns is left out. The first list column gives `ids_0` and
        `offsets_0`, as for an `EmbeddingBag`, and so on. Python values and Arrow arrays give the
        same bits.
        """
        self._check_lengths(columns)
        arrays: dict[str, Any] = {}
        if self.categorical:
            arrays["categorical"] = np.ascontiguousarray(self._keys(columns).T)
        if self.numeric or self.dates:
            arrays["numeric"] = np.ascontiguousarray(self._numbers(columns).T)
        for at, name in enumerate(self.lists):
            separators = self.separators.get(name, SEPARATORS)
            ragged = read_lists(name, columns[name], separators, zeros=name in self.zeros)
            arrays.update(zip(list_arguments(at), ragged, strict=True))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _keys(self, columns: Mapping[str, Column]) -> npt.NDArray[np.int64]:
        names = self.categorical
        zeros = [name in self.zeros for name in names] if self.zeros else [False] * len(names)
        if isinstance(columns, Table) and (keys := columns.read_keys(names, zeros)) is not None:
            return keys.T
        if (keys := read_plain_keys([*map(columns.__getitem__, names)], zeros)) is not None:
            return keys
        return np.stack(
            [read_keys(name, columns[name], zeros=name in self.zeros) for name in names]
        )

    def _numbers(self, columns: Mapping[str, Column]) -> npt.NDArray[np.float32]:
        if isinstance(columns, Table):
            numbers = None if (found := columns.read_numbers(self.numeric)) is None else found.T
        else:
            numbers = read_plain_numbers([*map(columns.__getitem__, self.numeric)])
        if numbers is not None and not self.dates:
            return numbers
        rows = (
            [read_numbers(n, columns[n]) for n in self.numeric] if numbers is None else [*numbers]
        )
        for name in self.dates:
            rows += list(calendar(read_moments(name, columns[name], self.orders.get(name))).T)
        return np.stack(rows)

    def _check_lengths(self, columns: Mapping[str, Column]) -> None:
        inputs = self.inputs
        if isinstance(columns, Table) and all(name in columns for name in inputs):
            return
        given: Any = [*map(columns.get, inputs)] if type(columns) is dict else [None]
        if set(map(type, given)) == {list} and len(set(map(len, given))) == 1:
            return
        for name in inputs:
            if name not in columns:
                raise DataError(f'column "{name}" is missing. The model takes {", ".join(inputs)}.')
            column = columns[name]
            if isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__"):
                raise DataError(f'column "{name}" must be a list with one value for each row.')
            if len(column) != len(columns[inputs[0]]):
                raise DataError(
                    f'column "{name}" has {len(column)} values, '
                    f'but "{inputs[0]}" has {len(columns[inputs[0]])}.'
                )

    def to_json(self) -> dict[str, Any]:
        """Without the fields that are at their defaults."""
        saved = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if value or name == "categorical"
        }
        return {"format": _FORMAT, "hash": HASH, **saved}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        if saved.get("format") not in range(1, _FORMAT + 1) or saved.get("hash") != HASH:
            raise DataError(
                f"the encoding has format {saved.get('format')} and hash {saved.get('hash')}, "
                f"but this release reads up to format {_FORMAT} with {HASH}. Upgrade Outsize."
            )
        try:
            given = {each.name: saved[each.name] for each in fields(cls) if each.name in saved}
            given |= {k: tuple(v) for k, v in given.items() if isinstance(v, list)}
            return cls(**given)
        except TypeError as error:
            raise DataError(f"the encoding is damaged: {error!r}.") from None


def rows_of(batch: Mapping[str, torch.Tensor], start: int, stop: int) -> dict[str, torch.Tensor]:
    """Some rows of an encoded batch, with their lists."""
    part = {name: values[start:stop] for name, values in batch.items()}
    for ids, offsets in map(list_arguments, range(len(batch))):
        if ids in batch:
            starts = batch[offsets]
            first, end = starts[start], starts[stop] if stop < len(starts) else None
            part[ids], part[offsets] = batch[ids][first:end], part[offsets] - first
    return part


def list_arguments(position: int) -> tuple[str, str]:
    """The names of the ids and the offsets of the list column at `position`."""
    return f"ids_{position}", f"offsets_{position}"
