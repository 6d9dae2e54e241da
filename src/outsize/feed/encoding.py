"""How raw columns become a model's inputs, in training, `predict` and `serve` alike."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
import torch

from outsize.errors import ArgumentError, DataError
from outsize.feed.categories import HASH, read_keys
from outsize.feed.cells import Column
from outsize.feed.numbers import read_numbers

Task = Literal["regression", "binary"]

_FORMAT = 1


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
