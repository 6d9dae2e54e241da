"""Open a record file by what it holds, whatever its name."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from outsize.errors import DataError
from outsize.feed.names import check_width, find_columns, fold
from outsize.feed.records.delimited import DelimitedRecords
from outsize.feed.records.json_lines import JsonRecords, is_json
from outsize.feed.records.layout import Expected, find_layout
from outsize.feed.records.parquet import MAGIC, ParquetRecords
from outsize.feed.records.rows import OpenRecords, Rows, Skipped
from outsize.feed.records.text import Text, check_encoding, open_file

_SAMPLE_LINES = 1000


class RecordFile:
    """One pass over a file's rows, in order. Use it in a `with` statement."""

    def __init__(
        self, path: Path, expected: Expected, encoding: str | None = None, copy: Path | None = None
    ) -> None:
        """With a `copy`, that is read, and `path` only names it."""
        check_encoding(encoding)
        self.path, self._encoding = path, encoding
        self._file = open_file(copy or path)
        try:
            self._records = self._open(self._file, expected)
            with self._naming_the_file():
                check_width(len(self.columns))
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
    def skipped(self) -> Skipped:
        """Lines passed over so far: blank ones, titles, comments and repeats of the header."""
        return self._records.skipped

    @property
    def fraction_read(self) -> float:
        """A rough measure for a progress bar. It stays 0 for a pipe."""
        if not self._file.seekable():
            return 0.0
        return self._file.tell() / max(os.fstat(self._file.fileno()).st_size, 1)

    def positions(self, names: Iterable[str]) -> dict[str, int]:
        with self._naming_the_file():
            return find_columns(names, self.columns)

    def allow_only(self, keys: Iterable[str]) -> None:
        """Refuse a JSON record with any other key, for a caller that means to drop none."""
        if isinstance(self._records, JsonRecords):
            self._records.allowed = set(map(fold, keys))

    def read(self, names: Iterable[str]) -> Iterator[Rows]:
        return self._records.read(self.positions(names))

    def _open(self, file: io.BufferedReader, expected: Expected) -> OpenRecords:
        if file.peek(len(MAGIC)).startswith(MAGIC):
            return ParquetRecords(self.path, file)
        text = Text(self.path, file, self._encoding)
        block = text.block()
        if not block.strip():
            raise DataError(f"{self.path} is empty.")
        lines = [line + "\n" for line in block.split("\n", _SAMPLE_LINES)[:-1]]
        if is_json(lines):
            return JsonRecords(text, block, expected)
        with self._naming_the_file():
            return DelimitedRecords(text, block, find_layout(lines, expected))

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(f"{self.path}: {error}") from None
