"""Encoded rows in a scratch file, so that text is parsed once and shuffled in bounded memory.

Rows are shuffled twice. They are stored with each stretch of the input permuted, which makes
every block a random sample of its stretch. A window is filled with blocks from all over the file,
and permuted again. In file order, a window is one stretch with its permutation undone.
"""

import functools
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import xxhash

from outsize.feed.order import Span, Tour, permutation
from outsize.feed.scratch import ScratchFile

BLOCKS = 256  # in a stretch, and at most in a window
_STORING, _TOURING, _READING = range(3)

Batch = dict[str, torch.Tensor]
Arrays = dict[str, npt.NDArray[Any]]

_WINDOW_BYTES = 1 << 25
_CACHED_BYTES_PER_SECOND = 5e9


@dataclass(frozen=True)
class Window:
    """Positions `start` to `stop` of an epoch. Key None means file order."""

    start: int
    stop: int
    blocks: tuple[int, ...]  # rising, so that the file's last, short block comes last
    key: tuple[int, ...] | None

    def order(self) -> npt.NDArray[np.int64]:
        """The row of the loaded blocks that comes at each position."""
        count = self.stop - self.start
        if self.key is not None:
            return permutation(self.key, count)
        undone = np.empty(count, np.int64)
        undone[stored_order(self.start, count)] = np.arange(count)
        return undone


def stored_order(start: int, count: int) -> npt.NDArray[np.int64]:
    return permutation((_STORING, start), count)


def window_at(span: Span, rows: int, block_rows: int) -> Window:
    """The window that holds `span.start`."""
    if not span.shuffle:
        first = span.start // block_rows // BLOCKS * BLOCKS
        stop = min((first + BLOCKS) * block_rows, rows)
        return Window(first * block_rows, stop, tuple(range(first, -(-stop // block_rows))), None)
    blocks = -(-rows // block_rows)
    windows = -(-blocks // BLOCKS)
    # The short block moves all later positions forward, by less than one block.
    number = ((span.start // block_rows + 1) * windows - 1) // blocks
    window = _shuffled_window(span.seed, span.epoch, number, rows, block_rows)
    if span.start < window.stop:
        return window
    return _shuffled_window(span.seed, span.epoch, number + 1, rows, block_rows)


@functools.lru_cache(maxsize=2)
def _shuffled_window(seed: int, epoch: int, number: int, rows: int, block_rows: int) -> Window:
    """Windows are of even size: a last one of few blocks would hold few parts of the file."""
    blocks = -(-rows // block_rows)
    windows = -(-blocks // BLOCKS)
    first, last = (blocks * at // windows for at in (number, number + 1))
    tour = Tour((seed, _TOURING, epoch), blocks)
    short, lacking = tour.place_of(blocks - 1), -rows % block_rows
    start, stop = (at * block_rows - lacking * (short < at) for at in (first, last))
    return Window(
        start, stop, tuple(sorted(tour.visits(first, last))), (seed, _READING, epoch, number)
    )


class Spool:
    """Append rows, `finish`, then read any positions of any epoch.

    The file is a run of equal blocks, each holding its rows of one field after another. The order
    depends on the span and the rows alone, not on the pieces that they were appended in.
    """

    def __init__(self, file: ScratchFile, window_bytes: int = _WINDOW_BYTES) -> None:
        self._file = file
        self._window_bytes = window_bytes
        self._fields: Arrays = {}  # without rows
        self._row_bytes = self._block_rows = 0
        self._written = self._waiting = 0
        self._checksum = 0
        self._arrays: Arrays = {}  # the stretch being written, or the window being read
        self._window: Window | None = None
        self._order = np.empty(0, np.int64)

    def __len__(self) -> int:
        return self._written + self._waiting

    def __getstate__(self) -> dict[str, Any]:
        """Without the loaded window."""
        return {**vars(self), "_arrays": {}, "_window": None, "_order": np.empty(0, np.int64)}

    @property
    def fingerprint(self) -> str:
        return f"{self._checksum:016x}"

    def append(
        self, batch: Mapping[str, torch.Tensor], picks: npt.NDArray[np.intp] | None = None
    ) -> None:
        """All of its rows, or those at `picks`."""
        arrays = {name: tensor.numpy() for name, tensor in batch.items()}
        if not self._fields:
            self._fields = {name: array[:0].copy() for name, array in arrays.items()}
            self._row_bytes = sum(a.itemsize * int(np.prod(a.shape[1:])) for a in arrays.values())
            self._block_rows = max(self._window_bytes // BLOCKS // self._row_bytes, 1)
            self._arrays = self._new(self._block_rows * BLOCKS)
        picks = np.arange(len(next(iter(arrays.values())))) if picks is None else picks
        done, count = 0, len(picks)
        while done < count:
            taken = min(count - done, self._block_rows * BLOCKS - self._waiting)
            for name, array in arrays.items():
                room = self._arrays[name][self._waiting :][:taken]
                array.take(picks[done : done + taken], 0, room, "clip")  # which needs no buffer
            done += taken
            self._waiting += taken
            if self._waiting == self._block_rows * BLOCKS:
                self._flush()

    def finish(self) -> None:
        if self._waiting:
            self._flush()
        self._forget()

    def close(self) -> None:
        self._forget()
        self._file.close()

    def read(self, span: Span) -> Batch:
        pieces = []
        while span.start < span.stop:
            window = self._load(span)
            rows = self._order[span.start - window.start : span.stop - window.start]
            pieces.append(_gather(self._arrays, rows))
            span = span._replace(start=span.start + len(rows))
        if len(pieces) > 1:
            return {name: torch.cat([piece[name] for piece in pieces]) for name in self._fields}
        return pieces[0] if pieces else _gather(self._fields, self._order[:0])

    def scan(self, rows: int, without: Collection[str]) -> Iterator[Batch]:
        """As they are stored, up to `rows` at a time. The fields `without` are not even read."""
        each = self._block_rows
        step = max(min(rows // max(each, 1), BLOCKS), 1) * each
        for start in range(0, len(self), step or 1):
            count = min(step, len(self) - start)
            offsets = np.arange(start, start + count, each) * self._row_bytes
            arrays = self._new(len(offsets) * each)
            for name, array in arrays.items():
                if name not in without:
                    self._file.read_blocks(offsets.tolist(), [array])
                offsets += array[:each].nbytes
            for first in range(0, count, rows):
                part = slice(first, min(first + rows, count))
                yield {n: torch.from_numpy(a[part]) for n, a in arrays.items() if n not in without}

    def _new(self, rows: int) -> Arrays:
        return {name: np.empty((rows, *a.shape[1:]), a.dtype) for name, a in self._fields.items()}

    def _forget(self) -> None:
        self._arrays, self._window, self._order = {}, None, np.empty(0, np.int64)

    def _flush(self) -> None:
        order = stored_order(self._written, self._waiting)
        # The last block is filled up with copies of a row, which no position refers to.
        blocks = np.pad(order, (0, -len(order) % self._block_rows)).reshape(-1, self._block_rows)
        offset = self._written * self._row_bytes
        for first in range(0, len(blocks), 16):
            rows = blocks[first : first + 16]
            fields = [a.take(rows, 0).reshape(len(rows), -1) for a in self._arrays.values()]
            data = np.concatenate([field.view(np.uint8) for field in fields], axis=1)
            self._file.write(offset, data)
            self._checksum = xxhash.xxh3_64_intdigest(data.data, self._checksum)
            offset += data.nbytes
        self._written, self._waiting = len(self), 0

    def _load(self, span: Span) -> Window:
        """Have the window of `span.start` in memory."""
        window = window_at(span, len(self), self._block_rows)
        loaded, self._window = self._window, None  # an interrupted load must not pass for a whole
        if loaded != window:
            if loaded is None or loaded.blocks != window.blocks:
                self._fetch(window, span._replace(start=window.stop))
            self._order = window.order()
        self._window = window
        return window

    def _fetch(self, window: Window, following: Span) -> None:
        rows, size = self._block_rows, self._block_rows * self._row_bytes
        self._arrays = self._arrays or self._new(min(len(self) + rows, rows * BLOCKS))
        started = time.monotonic()
        self._file.read_blocks(
            [block * size for block in window.blocks],
            [array[: len(window.blocks) * rows] for array in self._arrays.values()],
        )
        # A slow read came from the disk, which can fetch the next window while this one is used.
        cold = (time.monotonic() - started) * _CACHED_BYTES_PER_SECOND > len(window.blocks) * size
        if cold and following.start < len(self):
            blocks = window_at(following, len(self), rows).blocks
            self._file.expect([block * size for block in blocks], size)


def _gather(arrays: Arrays, rows: npt.NDArray[np.int64]) -> Batch:
    """Random rows wait on memory, so torch's threads beat NumPy's one."""
    index = torch.from_numpy(rows)
    return {name: torch.from_numpy(array).index_select(0, index) for name, array in arrays.items()}
