"""Read labels, and tell a binary task from regression."""

import math
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from outsize.errors import DataError
from outsize.feed.cells import (
    BLANKS,
    CellError,
    Column,
    is_arrow,
    plain_array,
    python_values,
    read_each,
    shown,
)
from outsize.feed.encoding import Task
from outsize.feed.numbers import cast_numbers, read_number

_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_CLASSES = "A binary label is 0/1, -1/1, true/false or yes/no."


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
