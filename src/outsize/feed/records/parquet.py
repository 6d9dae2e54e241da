"""Parquet, read a few pages at a time however large its row groups are."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from outsize.errors import DataError
from outsize.feed.records.rows import Rows, Skipped

MAGIC = b"PAR1\x15"  # then a page header or the footer, either of which starts with this byte

_BLOCK_CELLS = 1 << 19


class ParquetRecords:
    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.skipped = Skipped()
        self.guessed = False
        self._path = path
        with self._explaining_damage():
            self._file = pyarrow.parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
        self.columns = tuple(self._file.schema_arrow.names)

    def read(self, positions: Mapping[str, int]) -> Iterator[Rows]:
        stored = {name: self.columns[at] for name, at in positions.items()}
        first = 1
        with self._explaining_damage():
            for batch in self._file.iter_batches(
                _BLOCK_CELLS // len(stored), columns=sorted({*stored.values()}), use_threads=False
            ):
                if batch.num_rows:
                    columns = {name: batch.column(column) for name, column in stored.items()}
                    yield Rows(columns, self._path, range(first, first + batch.num_rows), "row")
                first += batch.num_rows

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            cause = " ".join(str(error).split())
            raise DataError(f"{self._path} cannot be read as Parquet: {cause}") from None
