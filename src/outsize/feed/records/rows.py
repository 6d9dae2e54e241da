"""What every record format yields: blocks of raw rows that know their lines and decimal marks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from outsize.errors import DataError
from outsize.feed.cells import CellError, Column, shown
from outsize.feed.encoding import Encoding
from outsize.feed.labels import read_labels, read_sample_weights
from outsize.feed.records.grid import Grid

_OTHER = {".": ",", ",": "."}
_DECIMAL = r"^(\s*[+\-\x{2212}]?[0-9]*)[%s]([0-9]+(?:[eE][+-]?[0-9]+)?\s*)$"
_OR_THOUSANDS = r"^\s*[+\-\x{2212}]?[1-9][0-9]?[0-9]?[%s][0-9]{3}\s*$"

_LINES_NAMED = 5


class DecimalMarks:
    """What one file's numbers have shown so far, which decides whether "1,234" can be read.

    Its mark is decimal if another number of its column, such as "3,5", proves that. Otherwise no
    column may prove the other mark, and the mark must be proven in some column, or be the usual
    one: a comma between semicolons, and a point elsewhere.
    """

    def __init__(self, delimiter: str) -> None:
        self._usual = "," if delimiter == ";" else "."
        self._proven: dict[str, set[str]] = {".": set(), ",": set()}  # columns, by mark
        self._doubts: dict[tuple[str, str], DataError] = {}  # the first of a column and a mark

    def with_points(
        self, columns: Mapping[str, pa.Array], locate: Callable[[CellError], DataError]
    ) -> dict[str, pa.Array]:
        """The columns that have commas, with "3,5" as "3.5". An error may be of an earlier call."""
        rewritten = {}
        for name, column in columns.items():
            text = bytes(column.buffers()[2] or b"")
            for mark, proven in self._proven.items():
                if name not in proven and mark.encode() in text:
                    self._study(name, column, mark, locate)
            if b"," in text:
                rewritten[name] = pc.replace_substring_regex(column, _DECIMAL % ",", r"\1.\2")
        for (_, mark), doubt in self._doubts.items():
            if self._proven[_OTHER[mark]] or not (self._proven[mark] or mark == self._usual):
                raise doubt
        return rewritten

    def _study(
        self, name: str, column: pa.Array, mark: str, locate: Callable[[CellError], DataError]
    ) -> None:
        doubtful = pc.match_substring_regex(column, _OR_THOUSANDS % mark)
        if pc.match_substring_regex(column, _DECIMAL % mark).true_count > doubtful.true_count:
            self._proven[mark].add(name)
            self._doubts.pop((name, mark), None)
        elif doubtful.true_count and (name, mark) not in self._doubts:
            row = pc.index(doubtful, True).as_py()
            value = column[row].as_py().strip()
            cause = (
                f'in {shown(value)}, "{mark}" may mark decimals or thousands. Write '
                f"{value.replace(mark, '')} for thousands, or {value}0 for decimals."
            )
            self._doubts[name, mark] = locate(CellError(name, row, cause))


@dataclass(frozen=True)
class Rows:
    """At least one row. `places` holds each one's line, or its row number, counted from 1."""

    columns: Mapping[str, Column]
    path: Path
    places: Sequence[int]
    unit: str = "line"
    marks: DecimalMarks | None = None

    def __len__(self) -> int:
        return len(self.places)

    def encode(self, encoding: Encoding, label: str | None = None) -> dict[str, torch.Tensor]:
        """The model's arguments. With the encoding's `label`, then "label" and any "weight"."""
        columns, is_labelled = self.columns, label == encoding.label
        weight = encoding.weight if is_labelled and encoding.weight in columns else None
        if self.marks and (not isinstance(columns, Grid) or columns.has_marks()):
            numbers = filter(None, (None if encoding.classes else label, weight, *encoding.numeric))
            if rewritten := self.marks.with_points({n: columns[n] for n in numbers}, self.located):
                columns = {**columns, **rewritten}
        try:
            batch = encoding.encode(columns)
            if label is not None:
                labels = read_labels(
                    label, _labels(columns, label, encoding), encoding.task, encoding.classes
                )
                batch["label"] = torch.from_numpy(labels)
            if weight:
                batch["weight"] = torch.from_numpy(read_sample_weights(weight, columns[weight]))
        except CellError as error:
            raise self.located(error) from None
        return batch

    def located(self, error: CellError) -> DataError:
        place = f"{self.path}, {self.unit} {self.places[error.row]}"
        return DataError(f'{place}, column "{error.column}": {error.cause}')


def _labels(columns: Mapping[str, Column], name: str, encoding: Encoding) -> Column:
    """As numbers already, where that is quick and none is missing."""
    if isinstance(columns, Grid) and not encoding.classes:
        numbers = columns.read_numbers([name])
        if numbers is not None and not np.isnan(numbers).any():
            return pa.array(numbers[:, 0])
    return columns[name]


@dataclass
class Skipped:
    """The lines that were passed over, as they hold no record."""

    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first) < _LINES_NAMED:
            self.first.append(line)

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        lines = ", ".join(map(str, self.first))
        if self.count == 1:
            return f"passed over line {lines}, which is blank, a title or a comment."
        more = " and so on" if self.count > len(self.first) else ""
        return f"passed over {self.count:,} blank, title or comment lines: {lines}{more}."


class OpenRecords(Protocol):
    """An open file, good for one pass."""

    columns: tuple[str, ...]
    guessed: bool  # whether `columns` rests on nothing but the number of cells
    skipped: Skipped

    def read(self, positions: Mapping[str, int]) -> Iterator[Rows]:
        """The columns at `positions`, under the names given there, in the file's row order."""
