"""How raw columns become a model's inputs and labels, in training, `predict` and `serve` alike."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

import numpy as np
import numpy.typing as npt
import torch

from outsize.errors import ArgumentError, DataError
from outsize.feed.cells import (
    BLANKS,
    HASH,
    CellError,
    Column,
    cast_numbers,
    is_arrow,
    plain_array,
    python_values,
    read_each,
    read_keys,
    read_number,
    read_numbers,
    shown,
)

Task = Literal["regression", "binary"]

_FORMAT = 1

_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_CLASSES = "A binary label is 0/1, -1/1, true/false or yes/no."


@dataclass(frozen=True)
class Encoding:
    """Names the input columns. It holds no vocabulary and no statistics.

    `label`, `task` and `columns` (all of the training file's, in order) do not affect `encode`.
    They let `predict` read a file that has no header.
    """

    categorical: tuple[str, ...]
    numeric: tuple[str, ...] = ()
    label: str | None = None
    task: Task | None = None
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.inputs:
            raise ArgumentError("a model needs at least one categorical or numeric column.")
        if self.label in self.inputs:
            raise ArgumentError(f'column "{self.label}" is the label, so it cannot be an input.')
        for name, count in Counter(self.inputs).items():
            if count > 1:
                raise ArgumentError(f'column "{name}" is named as an input more than once.')
        if self.task is not None and self.task not in get_args(Task):
            raise ArgumentError(f'the task is "regression" or "binary", not "{self.task}".')

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.categorical, *self.numeric)

    def encode(self, columns: Mapping[str, Column]) -> dict[str, torch.Tensor]:
        """The model's keyword arguments, in `forward` order. Other columns are ignored.

        `categorical` is int64 [rows, len(self.categorical)]. `numeric` is float32
        [rows, len(self.numeric)], with NaN for a missing value. A kind without columns is left
        out. Python values and Arrow arrays give the same bits.
        """
        self._check_lengths(columns)
        tensors = {}
        if self.categorical:
            keys = [read_keys(name, columns[name]) for name in self.categorical]
            tensors["categorical"] = torch.from_numpy(np.stack(keys, axis=1))
        if self.numeric:
            numbers = [read_numbers(name, columns[name]) for name in self.numeric]
            tensors["numeric"] = torch.from_numpy(np.stack(numbers, axis=1))
        return tensors

    def _check_lengths(self, columns: Mapping[str, Column]) -> None:
        inputs = self.inputs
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
        return {
            "format": _FORMAT,
            "hash": HASH,
            "categorical": list(self.categorical),
            "numeric": list(self.numeric),
            "label": self.label,
            "task": self.task,
            "columns": list(self.columns),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        if (saved.get("format"), saved.get("hash")) != (_FORMAT, HASH):
            raise DataError(
                f"the encoding has format {saved.get('format')} and hash {saved.get('hash')}, "
                f"but this release reads format {_FORMAT} with {HASH}. Upgrade Outsize."
            )
        try:
            return cls(
                categorical=tuple(saved["categorical"]),
                numeric=tuple(saved["numeric"]),
                label=saved["label"],
                task=saved["task"],
                columns=tuple(saved["columns"]),
            )
        except (KeyError, TypeError) as error:
            raise DataError(f"the encoding is damaged: {error!r}.") from None


def _read_word(value: object) -> float | None:
    return _WORDS.get(value.strip(BLANKS).lower()) if isinstance(value, str) else None


def _refuse_words(name: str, column: Column) -> None:
    """Among ratings, "N" is more likely a missing one than a 0."""
    for row, value in enumerate(column):
        if _read_word(value) is not None:
            raise CellError(name, row, f"{shown(value)} is not a number, as other labels are.")


def _read_label(value: object) -> float:
    if (word := _read_word(value)) is not None:
        return word
    if math.isnan(number := read_number(value)):
        raise ValueError("the label is missing. Fill it in, or remove the row.")
    return number


def read_labels(name: str, column: Column, task: Task | None) -> npt.NDArray[np.float32]:
    """Labels as numbers. For a binary task, those above zero are the positive class."""
    labels = None
    if is_arrow(column):
        array = plain_array(column)
        labels = cast_numbers(array)
        if labels is None or np.isnan(labels).any():
            labels, column = None, python_values(name, array)
    if labels is None:
        labels = np.array(read_each(_read_label, name, column), np.float32)
        if task != "binary" and not np.isin(labels, (-1, 0, 1)).all():
            _refuse_words(name, column)
    if task == "binary" and (wrong := np.flatnonzero(~np.isin(labels, (-1, 0, 1)))).size:
        raise CellError(name, int(wrong[0]), f"{labels[wrong[0]]:g} is not a class. {_CLASSES}")
    return labels


@dataclass
class LabelCensus:
    """Remembers up to three distinct labels, which is enough to tell the task."""

    seen: set[float] = field(default_factory=set)

    def add(self, labels: npt.NDArray[np.float32]) -> None:
        if len(self.seen) < 3:
            self.seen.update(np.unique(labels)[:3].tolist())

    def task(self, asked: Task | None) -> Task:
        if len(self.seen) == 1:
            raise DataError(
                f"every label is {min(self.seen):g}, so there is nothing to learn. "
                "A log of clicks also needs rows that were not clicked."
            )
        two_classes = self.seen in ({0, 1}, {-1, 1})
        if asked == "binary" and not two_classes:
            raise DataError(f"the labels include both -1 and 0. {_CLASSES}")
        return asked or ("binary" if two_classes else "regression")
