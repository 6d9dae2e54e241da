"""One pass over all rows, which keeps what is needed to tell the columns' kinds.

What it keeps depends on the rows and their order alone, not on their format or their blocks. A file
sorted by any column is thus judged as a shuffled one is.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from outsize.feed.cells import BLANKS, Column, is_arrow, plain_array
from outsize.feed.labels import MAX_CLASSES
from outsize.feed.lists import is_list_type
from outsize.feed.order import draws
from outsize.feed.records.grid import Grid
from outsize.feed.records.rows import Rows

Widths = set[tuple[int, int]]

_SAMPLE_ROWS = 1 << 15
_SAMPLE_CELLS = 1 << 19
_SAMPLE_SEED = 0x5A3F1E  # unlike a job's, so that the sample is not the validation rows


class Survey:
    def __init__(self, label: str | None, numbers: Collection[str] = ()) -> None:
        """Nothing is asked later about the columns that are known to hold `numbers`."""
        self._numbers = set(numbers)
        self.rows = 0
        self.labels: Counter[str] = Counter()  # of the first few thousand distinct ones
        self._label = label
        self._bound, self._sampled = 2**64 - 1, 0
        self._names: list[str] = []
        # The draws of some of the sample's rows, and their cells, row after row.
        self._pieces: list[tuple[npt.NDArray[np.uint64], pa.Array]] = []
        self._firsts: dict[str, pa.Scalar] = {}
        self._varied: set[str] = set()
        self.widths: defaultdict[str, Widths] = defaultdict(set)

    def add(self, rows: Rows) -> None:
        start, self.rows = self.rows, self.rows + len(rows)
        self._names = self._names or [name for name in rows.columns if name not in self._numbers]
        drawn = draws((_SAMPLE_SEED,), start, self.rows)
        new, grid = np.flatnonzero(drawn <= self._bound), rows.columns
        if isinstance(grid, Grid):
            widths = grid.widths(self._names)
            for name in self._names:
                if name in widths and name in self._varied and name != self._label:
                    self.widths[name] |= widths[name]
                else:
                    self._study(name, grid[name])
            cells = as_texts(grid.cells(new, self._names))
        else:
            columns = [as_texts(self._study(n, rows.columns[n]).take(new)) for n in self._names]
            by_rows = np.arange(len(columns) * len(new)).reshape(len(columns), -1).T.ravel()
            cells = pa.concat_arrays(columns).take(by_rows)
        self._keep(drawn[new], cells)

    def _study(self, name: str, column: Column) -> pa.Array:
        array = plain_array(column) if is_arrow(column) else as_texts(column)
        is_text = pa.types.is_large_string(array.type)
        # Spelling out every number would take longer than reading the file.
        texts = as_texts(array if is_text or name == self._label else _telling(array))
        first = self._firsts.setdefault(name, texts[0])
        if name not in self._varied and pc.not_equal(texts, first).true_count:
            self._varied.add(name)
        if name != self._label:
            self.widths[name] |= _widths(texts)
        elif len(self.labels) <= 4 * MAX_CLASSES:
            for text, count in (each.values() for each in texts.value_counts().to_pylist()):
                self.labels[text] += count
        return array

    def _keep(self, drawn: npt.NDArray[np.uint64], cells: pa.Array) -> None:
        if len(drawn) or not self._pieces:
            self._pieces.append((drawn, cells))
        self._sampled += len(drawn)
        while self._sampled > min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // len(self._names), 256)):
            self._bound >>= 1
            drawn, cells = self._joined()
            kept = drawn <= self._bound
            self._pieces = [(drawn[kept], cells.filter(kept.repeat(len(self._names))))]
            self._sampled = int(kept.sum())

    def _joined(self) -> tuple[npt.NDArray[np.uint64], pa.Array]:
        if len(self._pieces) > 1:
            drawn, cells = zip(*self._pieces, strict=True)
            self._pieces = [(np.concatenate(drawn), pa.concat_arrays(cells))]
        return self._pieces[0]

    def sample(self, name: str) -> pa.Array:
        """The column's trimmed text in rows from all over, which are the same for every column."""
        _, cells = self._joined()
        return cells.take(np.arange(self._names.index(name), len(cells), len(self._names)))

    def varies(self, name: str) -> bool:
        return name in self._varied

    def mixes_zeros(self, name: str) -> bool:
        return mixes_zeros(self.widths[name])


def mixes_zeros(widths: Widths) -> bool:
    """Whether numbers of one size come in two widths, as 007 and 7 or 007 and 8 do."""
    return len({digits for digits, _ in widths}) < len(widths)


def _telling(array: pa.Array) -> pa.Array:
    """Of numbers, the least, the greatest, a missing one and one of each number of digits."""
    if not (pa.types.is_integer(array.type) or array.type in (pa.float32(), pa.float64())):
        return array
    sizes = np.abs(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    digits = np.searchsorted(np.append(10.0 ** np.arange(1, 20), np.inf), sizes, side="right")
    ends = pa.array(pc.min_max(array).as_py().values(), array.type)
    return pa.concat_arrays([array.take(np.unique(digits, return_index=True)[1]), ends])


def _widths(texts: pa.Array) -> Widths:
    """Of the values and items that are all digits, the lengths without and with leading zeros."""
    _, offsets, buffer = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    if pc.ascii_is_decimal(texts).true_count < np.count_nonzero(np.diff(bounds)):
        data = bytes(memoryview(buffer)[bounds[0] : bounds[-1]])
        if any(mark in data for mark in b"|;, ["):
            texts = pc.split_pattern_regex(texts, r"""[|;, \[\]{}()"']+""").flatten()
        texts = pc.ascii_ltrim(texts, "+-")
        texts = texts.filter(pc.ascii_is_decimal(texts))
    widths = pc.binary_length(texts).to_numpy()
    digits = np.maximum(pc.binary_length(pc.ascii_ltrim(texts, "0")).to_numpy(), 1)
    pairs = np.bincount((digits.clip(max=63) * 64 + widths.clip(max=63))[widths > 0])
    return {divmod(int(pair), 64) for pair in np.flatnonzero(pairs)}


def as_texts(column: Column) -> pa.Array:
    """As a text file would have the values, trimmed. A missing one is empty, and a list is JSON."""
    if is_arrow(column):
        array = plain_array(column)
        if pa.types.is_floating(array.type):
            array = array.cast(pa.float64())
            array = pc.if_else(pc.is_nan(array), None, array)
            whole = pc.and_(pc.equal(pc.floor(array), array), pc.less(pc.abs(array), 2.0**63))
            as_integers = pc.if_else(whole, array, None).cast(pa.int64(), safe=False)
            array = pc.coalesce(as_integers.cast(pa.large_string()), array.cast(pa.large_string()))
        try:
            if not is_list_type(array.type):
                return pc.utf8_trim(array.cast(pa.large_string()), BLANKS).fill_null("")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass
        column = array.to_pylist()
    texts = [_text(value).encode(errors="backslashreplace") for value in column]
    return pc.utf8_trim(pa.array(texts, pa.large_string()), BLANKS)


def _text(value: object) -> str:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value)
