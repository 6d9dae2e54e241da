"""Delimited text. Every cell stays text, so no id passes through a float.

A kernel splits plain blocks, where each line is one row. A block that is small, or has quotes,
blank rows or a fault, goes to Python's `csv`, which is slower but strict about quotes and exact
about lines.
"""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outsize.errors import DataError
from outsize.feed.records.grid import Grid
from outsize.feed.records.layout import STAND_IN, Layout, is_blank, split_records
from outsize.feed.records.rows import DecimalMarks, Rows, Skipped
from outsize.feed.records.text import Text

_WORTH_KERNELS = 1 << 17  # bytes. A small file should not wait for kernels to be compiled.


class DelimitedRecords:
    def __init__(self, text: Text, first_block: str, layout: Layout) -> None:
        self.columns = layout.columns
        self.guessed = layout.guessed
        self.skipped = Skipped()
        for line in range(1, layout.title_lines + 1):
            self.skipped.add(line)
        # In a single column, a cell that spells the header may well be data.
        self._may_repeat_header = layout.header_line > 0 and len(self.columns) > 1
        self._text = text
        self._delimiter = layout.delimiter
        self._first_block = first_block.split("\n", layout.header_line)[-1].encode()
        self._first_line = layout.header_line + 1

    def read(self, positions: Mapping[str, int]) -> Iterator[Rows]:
        line, marks = self._first_line, DecimalMarks(self._delimiter)
        block = self._first_block or self._text.utf8_block()
        while block:
            places: Sequence[int] = range(line, self._text.next_line)
            columns: Mapping[str, pa.Array] | None = self._split_plain(
                block, positions, len(places)
            )
            if columns is None:
                columns, places = self._split_strictly(block.decode(), positions, line)
            if places:
                yield Rows(columns, self._text.path, places, marks=marks)
            line = self._text.next_line
            block = self._text.utf8_block()

    def _split_plain(self, block: bytes, positions: Mapping[str, int], lines: int) -> Grid | None:
        delimiter = self._delimiter
        if len(block) < _WORTH_KERNELS or b'"' in block:
            return None
        if delimiter == " " and (block.startswith(b" ") or b"\n " in block or b"  " in block):
            return None  # These spaces align cells, and do not mark empty ones.
        if len(delimiter) > 1:
            block, delimiter = block.replace(delimiter.encode(), STAND_IN.encode()), STAND_IN
        grid = Grid.of(block, delimiter, lines, len(self.columns), positions)
        if grid is None or _may_have_row(grid, dict.fromkeys(positions, "")):
            return None
        header = {name: self.columns[at] for name, at in positions.items()}
        return None if self._may_repeat_header and _may_have_row(grid, header) else grid

    def _split_strictly(
        self, block: str, positions: Mapping[str, int], line: int
    ) -> tuple[dict[str, pa.Array], list[int]]:
        text = ""

        def lines() -> Iterator[str]:
            nonlocal line, text
            # A quoted line break may carry the block's last record past its end.
            for source in (io.StringIO(block), iter(self._text.line, "")):
                for text in source:
                    line += 1
                    yield text

        columns: dict[str, list[str]] = {name: [] for name in positions}
        targets = [(columns[name].append, at) for name, at in positions.items()]
        places = []
        records = split_records(lines(), self._delimiter)
        while (start := line) < self._text.next_line:
            try:
                cells = next(records)
            except csv.Error as error:
                raise self._error(start, _explain(error)) from None
            # A missing value that is alone in its row is written in quotes, to keep the row.
            is_lone = len(self.columns) == 1 and '"' in text
            if (is_blank(cells) and not is_lone) or self._repeats_header(cells):
                self.skipped.add(start)
                continue
            self._check_width(cells, start)
            places.append(start)
            for append, at in targets:
                append(cells[at])
        return {name: pa.array(cells, pa.large_string()) for name, cells in columns.items()}, places

    def _repeats_header(self, cells: Sequence[str]) -> bool:
        return (
            self._may_repeat_header
            and len(cells) == len(self.columns)
            and all(cell.strip() == name for cell, name in zip(cells, self.columns, strict=True))
        )

    def _check_width(self, cells: Sequence[str], line: int) -> None:
        width = len(self.columns)
        if len(cells) > width and not is_blank(cells[width:]):
            cause = f"Put a cell that contains {self._delimiter!r} in double quotes."
        elif len(cells) < width and not is_blank(self.columns[len(cells) :]):
            cause = f'The row ends before column "{self.columns[len(cells)]}".'
        else:
            return
        raise self._error(line, f"expected {width} cells, found {len(cells)}. {cause}")

    def _error(self, line: int, cause: str) -> DataError:
        return DataError(f"{self._text.path}, line {line}: {cause}")


def _may_have_row(grid: Grid, cells: Mapping[str, str]) -> bool:
    """Whether some row equals `cells` in the columns that were read."""
    rows = np.arange(grid.rows)
    for name, cell in cells.items():
        if len(rows := grid.may_be(rows, name, cell)):
            equal = pc.equal(pc.utf8_trim_whitespace(grid.cells(rows, [name])), cell)
            rows = rows[equal.to_numpy(zero_copy_only=False)]
        if not len(rows):
            return False
    return True


def _explain(error: csv.Error) -> str:
    if "limit" in str(error):
        return f"a quote is not closed, or a cell is over {csv.field_size_limit():,} characters."
    return 'a quoted cell is not closed where it ends. Inside one, write a quote as "".'
