"""What every record format yields: blocks of raw rows that know where they came from."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch

from outsize.errors import DataError
from outsize.feed.cells import CellError, Column
from outsize.feed.encoding import Encoding, Task
from outsize.feed.labels import read_labels
from outsize.feed.records.decimals import with_decimal_points


@dataclass(frozen=True)
class Rows:
    """At least one row. `places` holds each one's line, or its row number, counted from 1."""

    columns: Mapping[str, Column]
    path: Path
    places: Sequence[int]
    unit: str = "line"
    delimiter: str | None = None

    def __len__(self) -> int:
        return len(self.places)

    def inputs(self, encoding: Encoding) -> dict[str, torch.Tensor]:
        with self._locating_errors():
            return encoding.encode({**self.columns, **self._numbers(encoding.numeric)})

    def labels(self, name: str, task: Task | None) -> npt.NDArray[np.float32]:
        with self._locating_errors():
            return read_labels(name, self._numbers([name])[name], task)

    def _numbers(self, names: Sequence[str]) -> Mapping[str, Column]:
        columns = {name: self.columns[name] for name in names}
        return with_decimal_points(columns, self.delimiter) if self.delimiter else columns

    @contextmanager
    def _locating_errors(self) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            place = f"{self.path}, {self.unit} {self.places[error.row]}"
            raise DataError(f'{place}, column "{error.column}": {error.cause}') from None


class OpenRecords(Protocol):
    """An open file, good for one pass."""

    columns: tuple[str, ...]
    guessed: bool  # whether `columns` rests on nothing but the number of cells
    skipped: int  # lines passed over so far, as they hold no record

    def read(self, positions: Mapping[str, int]) -> Iterator[Rows]:
        """The columns at `positions`, under the names given there, in the file's row order."""
