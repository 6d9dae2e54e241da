"""Open a record file by what it holds, whatever its name."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from outsize.errors import DataError
from outsize.feed.names import MAX_COLUMNS, find_column
from outsize.feed.records.delimited import DelimitedRecords
from outsize.feed.records.json_lines import JsonRecords, is_json
from outsize.feed.records.layout import Expected, find_layout
from outsize.feed.records.parquet import MAGIC, ParquetRecords
from outsize.feed.records.rows import OpenRecords, Rows
from outsize.feed.records.text import Text

_SAMPLE_LINES = 1000


class RecordFile:
    """One pass over a file's rows, in order. Use it in a `with` statement."""

    def __init__(self, path: Path, expected: Expected) -> None:
        self.path = path
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise DataError(f"{path} cannot be opened: {error.strerror}.") from None
        try:
            self._records = self._open(self._file, expected)
            if len(self.columns) > MAX_COLUMNS:
                raise DataError(
                    f"{path} has {len(self.columns):,} columns. The limit is {MAX_COLUMNS:,}."
                )
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def columns(self) -> tuple[str, ...]:
        return self._records.columns

    @property
    def guessed(self) -> bool:
        """Whether `columns` is one of the caller's guesses, picked by the number of cells."""
        return self._records.guessed

    @property
    def skipped(self) -> int:
        """Lines passed over so far: blank ones, titles, comments and repeats of the header."""
        return self._records.skipped

    @property
    def fraction_read(self) -> float:
        """A rough measure for a progress bar. It stays 0 for a pipe."""
        if not self._file.seekable():
            return 0.0
        return self._file.tell() / max(self.path.stat().st_size, 1)

    def position(self, name: str) -> int:
        with self._naming_the_file():
            return find_column(name, self.columns)

    def read(self, names: Iterable[str]) -> Iterator[Rows]:
        return self._records.read({name: self.position(name) for name in names})

    def _open(self, file: io.BufferedReader, expected: Expected) -> OpenRecords:
        if file.peek(len(MAGIC)).startswith(MAGIC):
            return ParquetRecords(self.path, file)
        text = Text(self.path, file)
        block = text.block()
        if not block.strip():
            raise DataError(f"{self.path} is empty.")
        lines = [line + "\n" for line in block.split("\n", _SAMPLE_LINES)[:-1]]
        if is_json(lines):
            return JsonRecords(text, block)
        with self._naming_the_file():
            return DelimitedRecords(text, block, find_layout(lines, expected))

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(f"{self.path}: {error}") from None
