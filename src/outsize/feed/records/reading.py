"""Read record files one after another, all under the encoding that the first of them settles."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from outsize.errors import ArgumentError, DataError
from outsize.feed.encoding import Encoding, Task
from outsize.feed.names import fold, listed
from outsize.feed.records.file import RecordFile
from outsize.feed.records.layout import Expected
from outsize.feed.spool import Batch

# A row index as pandas writes it, or the gap after a last delimiter.
_UNNAMED = re.compile(r"|Unnamed: [0-9]+|__index_level_[0-9]+__")


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def advance(self, stage: str, fraction: float) -> None: ...


@dataclass(frozen=True)
class Wanted:
    label: str
    categorical: tuple[str, ...] | None
    numeric: tuple[str, ...]
    columns: tuple[str, ...]
    task: Task | None
    text_encoding: str | None

    @property
    def named(self) -> tuple[str, ...]:
        return (self.label, *self.numeric, *(self.categorical or ()))


class Reading:
    def __init__(self, wanted: Wanted, listener: Listener | None) -> None:
        self._wanted = wanted
        self._listener = listener
        self.encoding: Encoding | None = None

    def batches(self, paths: Sequence[Path], *, trains: bool) -> Iterator[Batch]:
        """Each holds the model's arguments, and "label". Some of the files may have no rows."""
        label, count = self._wanted.label, 0
        for path in paths:
            with RecordFile(path, self._expected(), self._wanted.text_encoding) as file:
                self.encoding = self.encoding or _choose_encoding(self._wanted, file)
                if trains and self._wanted.categorical is None:
                    self._mind_further_columns(file, self.encoding.columns)
                for rows in file.read((label, *self.encoding.inputs)):
                    yield rows.encode(self.encoding, label)
                    count += len(rows)
                    if self._listener:
                        self._listener.advance(f"reading {path.name}", file.fraction_read)
                if file.skipped and self._listener:
                    self._listener.note(f"{path}: {file.skipped}")
        if paths and not count:
            raise DataError(f"{describe(paths)} has no rows.")

    def _mind_further_columns(self, file: RecordFile, settled: Sequence[str]) -> None:
        """All columns were asked for. A header shows which there are, but JSON keys come and go."""
        file.allow_only(settled)
        known = set(map(fold, settled))
        further = [
            name for name in file.columns if fold(name) not in known and not is_unnamed(name)
        ]
        if further and self._listener:
            self._listener.note(
                f"{file.path}: left out {listed(further)}, which the first file lacks."
            )

    def _expected(self) -> Expected:
        wanted = self._wanted
        if self.encoding is None:
            return Expected(wanted.named, wanted.columns)
        guess = wanted.columns or self.encoding.columns
        return Expected((wanted.label, *self.encoding.inputs), guesses=[guess])


def is_unnamed(column: str) -> bool:
    return bool(_UNNAMED.fullmatch(column))


def describe(paths: Sequence[Path]) -> str:
    others = len(paths) - 1
    return f"{paths[0]} (with {others} more)" if others else str(paths[0])


def _choose_encoding(wanted: Wanted, file: RecordFile) -> Encoding:
    """Columns go by the names that the user typed, which requests to the server then use."""
    typed: dict[int, str] = {}
    positions = file.positions(wanted.named)
    for name in wanted.named:
        if (at := positions[name]) in typed:
            raise ArgumentError(
                f'column "{name}" is named more than once in --label, --categorical and --numeric.'
            )
        typed[at] = name
    categorical = wanted.categorical
    if categorical is None:
        categorical = tuple(
            name for at, name in enumerate(file.columns) if at not in typed and not is_unnamed(name)
        )
    columns = tuple(typed.get(at, name) for at, name in enumerate(file.columns))
    return Encoding(categorical, wanted.numeric, wanted.label, wanted.task, columns)
