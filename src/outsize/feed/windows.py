"""The order of rows that are too many to hold: which blocks to load together, then which rows.

Rows are shuffled twice. They are stored with each stretch of the input permuted, which makes
every block a random sample of its stretch. A window is filled with blocks from all over the file,
and permuted again. In file order, a window is one stretch with its permutation undone.
"""

import functools
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from outsize.feed.order import Tour, permutation
from outsize.feed.plan import Span

BLOCKS = 256  # in a stretch, and at most in a window
_STORING, _TOURING, _READING = range(3)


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
