"""Read the column to predict, as numbers or as classes, and the column of sample weights."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import numpy.typing as npt

from outsize.errors import DataError
from outsize.feed.cells import (
    BLANKS,
    MISSING,
    CellError,
    Column,
    canonical_text,
    cast_numbers,
    is_arrow,
    is_numeral,
    plain_array,
    python_values,
    read_each,
    read_number,
    read_numbers,
    shown,
)
from outsize.feed.names import fold, listed

Task = Literal["regression", "binary", "multiclass"]

MAX_CLASSES = 1000

_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_CLASSES = "A binary label is 0/1, -1/1 or two words. For other classes, give --task multiclass."
_NO_CLASS = (MISSING | {"n.a"}) - {"none", "nil", "missing", "-"}
_IS_MISSING = "the label is missing. Fill it in, or remove the row."


def find_classes(counts: Mapping[str, int], asked: Task | None) -> tuple[str, ...]:
    """From how often each text occurs, the classes in order. There are none if labels are numbers.

    `counts` may stop after `MAX_CLASSES` texts.
    """
    if asked == "regression":
        return ()
    spellings: dict[str, str] = {}
    numerals = words = 0
    for text in sorted(counts):
        if (key := _gist(text)) not in _NO_CLASS:
            spellings.setdefault(key, text)
            numerals += counts[text] * is_numeral(text)
            words += counts[text] * (not is_numeral(text))
    meanings = {(_WORDS | {"true": 1, "false": 0}).get(key) for key in spellings}
    if asked != "multiclass" and (numerals >= words or meanings == {0, 1}):
        return ()
    if asked != "multiclass" and numerals and spellings.keys() <= {*_WORDS, "true", "false", *"01"}:
        return ()
    classes = tuple(spellings[key] for key in sorted(spellings, key=_by_value))
    if len(classes) > MAX_CLASSES:
        raise DataError(f"there are over {MAX_CLASSES:,} classes, which is the limit.")
    if asked == "binary" and len(classes) > 2:
        raise DataError(f"--task is binary, but there are {len(classes)}: {listed(classes)}.")
    return classes


def _gist(text: str) -> str:
    """Letter case, full-width letters and a final full stop do not make another class."""
    return fold(unicodedata.normalize("NFKC", text)).removesuffix(".")


def _by_value(text: str) -> tuple[float, str]:
    try:
        return float(text), text
    except ValueError:
        return math.inf, text


def _read_classes(name: str, column: Column, classes: Sequence[str]) -> npt.NDArray[np.float32]:
    numbers = {_gist(text): number for number, text in enumerate(classes)}

    def read(value: object) -> int:
        if (key := _gist(canonical_text(value))) in numbers:
            return numbers[key]
        if key in _NO_CLASS:
            raise ValueError(_IS_MISSING)
        raise ValueError(f"{shown(value)} is not among the model's classes, {listed(classes)}.")

    if not is_arrow(column):
        return np.array(read_each(read, name, column), np.float32)
    distinct = plain_array(column).dictionary_encode("encode")
    places = distinct.indices.to_numpy()
    try:
        found = read_each(read, name, python_values(name, distinct.dictionary))
    except CellError as error:
        raise CellError(name, int(np.argmax(places == error.row)), error.cause) from None
    return np.asarray(np.array(found, np.float32)[places])


def read_sample_weights(name: str, column: Column) -> npt.NDArray[np.float32]:
    weights = read_numbers(name, column)
    if (wrong := np.flatnonzero(~(weights >= 0))).size:
        found = "missing" if np.isnan(weights[wrong[0]]) else f"{weights[wrong[0]]:g}"
        raise CellError(name, int(wrong[0]), f"the weight is {found}. It must be 0 or more.")
    return weights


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
        raise ValueError(_IS_MISSING)
    return number


def read_labels(
    name: str, column: Column, task: Task | None, classes: Sequence[str] = ()
) -> npt.NDArray[np.float32]:
    """Labels as numbers, or as places in `classes`. In a binary task, above zero is positive."""
    if classes:
        return _read_classes(name, column, classes)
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

    def task(self, asked: Task | None, classes: Sequence[str] = ()) -> Task:
        if len(self.seen) == 1:
            only = classes[int(min(self.seen))] if classes else f"{min(self.seen):g}"
            raise DataError(
                f"every label is {only}, so there is nothing to learn. "
                "A log of clicks also needs rows that were not clicked."
            )
        two_classes = self.seen in ({0, 1}, {-1, 1})
        if asked == "binary" and not two_classes:
            raise DataError(f"the labels include both -1 and 0. {_CLASSES}")
        return asked or ("binary" if two_classes else "regression")
