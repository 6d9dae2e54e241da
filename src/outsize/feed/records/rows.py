"""What every record format yields: blocks of raw rows that know where they came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from outsize.errors import DataError
from outsize.feed.cells import CellError, Column
from outsize.feed.encoding import Encoding
from outsize.feed.labels import read_labels
from outsize.feed.records.decimals import DecimalMarks

_LINES_NAMED = 5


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
        """The model's arguments, and then the column `label`, if any, as "label"."""
        columns = dict(self.columns)
        if self.marks:
            numbers = encoding.numeric if label is None else (label, *encoding.numeric)
            columns |= self.marks.with_points({n: columns[n] for n in numbers}, self._located)
        try:
            batch = encoding.encode(columns)
            if label is not None:
                batch["label"] = torch.from_numpy(read_labels(label, columns[label], encoding.task))
        except CellError as error:
            raise self._located(error) from None
        return batch

    def _located(self, error: CellError) -> DataError:
        place = f"{self.path}, {self.unit} {self.places[error.row]}"
        return DataError(f'{place}, column "{error.column}": {error.cause}')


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
