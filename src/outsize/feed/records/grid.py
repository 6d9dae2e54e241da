"""A block of plain delimited text, whose cells are read where they lie, many columns at a time.

Kernels read what is plainly written, and leave every other cell to `feed.cells`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from outsize.feed.cells import CellError, Table, cast_numbers, read_keys
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import ReadCells, Split
from outsize.kernels.launch import launch

_CELLS_PER_PART = 32768
_PADDING = bytes(128)


class Grid(Table):
    """As a mapping, it gives a column as Arrow's text."""

    def __init__(
        self, data: bytes, bounds: npt.NDArray[np.int32], positions: Mapping[str, int]
    ) -> None:
        self._data, self._bounds, self._positions = np.frombuffer(data, np.uint8), bounds, positions
        self.rows, self._width, _ = bounds.shape
        # Every second text is a cell, and the others are the marks between them.
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
        self._texts = pa.Array.from_buffers(pa.string(), bounds.size - 1, buffers)
        self._columns: dict[str, pa.Array] = {}

    @classmethod
    def of(
        cls, data: bytes, delimiter: str, rows: int, width: int, positions: Mapping[str, int]
    ) -> "Grid | None":
        """None unless each of the `rows` lines in `data` has `width` cells."""
        if not 0 < rows * width <= len(data):
            return None
        padded, bounds = data + _PADDING, np.empty((rows, width, 2), np.int32)
        address = np.frombuffer(padded, np.uint8).ctypes.data
        job = Split(address, len(data), ord(delimiter), rows, width, bounds.ctypes.data)
        [is_ragged] = launch(Kernel("split"), [(job, 1)])
        return None if is_ragged else cls(padded, bounds, positions)

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._columns:
            self._columns[name] = self.cells(np.arange(self.rows), [name])
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def cells(self, rows: npt.NDArray[np.intp], names: Sequence[str]) -> pa.Array:
        """Row after row."""
        return self._take((rows[:, None] * self._width + self._places(names)).ravel())

    def may_be(self, rows: npt.NDArray[np.intp], name: str, text: str) -> npt.NDArray[np.intp]:
        """Those of `rows` whose cell, once trimmed, may be `text`, going by its first byte."""
        starts, stops = self._bounds[:, self._positions[name]][rows].T
        first, own = self._data[starts].view(np.int8), ord(text[:1] or " ")
        return rows.compress((first <= ord(" ")) | (first == min(own, 127)) | (starts == stops))

    def has_marks(self) -> bool:
        """False only if no cell has a point or a comma."""
        data: Any = self._data.base
        return b"." in data or b"," in data

    def read_keys(
        self, names: Sequence[str], zeros: Sequence[bool]
    ) -> npt.NDArray[np.int64] | None:
        keys = np.empty((self.rows, len(names)), np.int64)
        odd = self._read("cell_keys", names, keys)
        for keeps in set(zeros) if len(odd) else ():
            own = odd[np.asarray(zeros)[odd % len(names)] == keeps]
            try:
                keys.ravel()[own] = read_keys("", self._odd_cells(own, names), zeros=keeps)
            except CellError:
                return None
        return keys

    def read_numbers(self, names: Sequence[str]) -> npt.NDArray[np.float32] | None:
        numbers = np.empty((self.rows, len(names)), np.float32)
        if len(odd := self._read("cell_numbers", names, numbers)):
            if (others := cast_numbers(self._odd_cells(odd, names))) is None:
                return None
            numbers.ravel()[odd] = others
        return numbers

    def widths(self, names: Sequence[str]) -> dict[str, set[tuple[int, int]]]:
        """Of each column's whole numbers, the lengths without and with leading zeros.

        A column is left out if it has blanks, long cells, or what may be lists.
        """
        seen = np.zeros((len(names), 64), np.uint64)
        self._read("cell_widths", names, seen)
        is_plain = (seen[:, 0] == 0).tolist()
        found: list[set[tuple[int, int]]] = [set() for _ in names]
        for at, digits in np.argwhere(seen).tolist():
            bits = int(seen[at, digits])
            found[at] |= {(digits, n) for n in range(digits, bits.bit_length()) if bits >> n & 1}
        return {name: found[at] for at, name in enumerate(names) if is_plain[at]}

    def _places(self, names: Sequence[str]) -> npt.NDArray[np.int64]:
        return np.array([self._positions[name] for name in names], np.int64)

    def _take(self, cells: npt.NDArray[np.int64]) -> pa.Array:
        return self._texts.take(2 * cells).cast(pa.large_string())

    def _odd_cells(self, odd: npt.NDArray[np.intp], names: Sequence[str]) -> pa.Array:
        rows, columns = np.divmod(odd, len(names))
        return self._take(rows * self._width + self._places(names)[columns])

    def _read(
        self, operation: str, names: Sequence[str], out: npt.NDArray[Any]
    ) -> npt.NDArray[np.intp]:
        """Return the places, in [rows, names], of the cells that the kernel could not read."""
        places, odd = self._places(names), np.zeros(self.rows * len(names), bool)
        text = self._data.ctypes.data, self._bounds.ctypes.data, self.rows, self._width
        job = ReadCells(*text, places.ctypes.data, len(names), out.ctypes.data, odd.ctypes.data)
        [has_odd] = launch(Kernel(operation), [(job, len(odd) // _CELLS_PER_PART + 1)])
        return np.flatnonzero(odd if has_odd else ())
