"""Encoded rows in a scratch file, so that text is parsed once and shuffled in bounded memory.

Rows are shuffled twice. On the way in, each window's worth is permuted, which makes every block
of the file a random sample of its stretch of the input. On the way out, a window is filled with
blocks from all over the file and permuted again.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from outsize.feed.order import permutation, spread
from outsize.feed.scratch import ScratchFile

Batch = dict[str, torch.Tensor]

_WINDOW_BYTES = 1 << 25
_WINDOW_BLOCKS = 1024
_WRITING, _TOURING, _READING = range(3)


class Spool:
    """Append rows, then read them in batches any number of times.

    The order depends on the seed, the epoch and the rows alone: neither on the pieces that they
    were appended in, nor on the batch size.
    """

    def __init__(self, file: ScratchFile, seed: int, window_bytes: int = _WINDOW_BYTES) -> None:
        self._file = file
        self._seed = seed
        self._window_bytes = window_bytes
        self._written = 0
        self._waiting = 0
        self._window: npt.NDArray[Any] = np.empty(0)

    def __len__(self) -> int:
        return self._written + self._waiting

    def append(self, batch: Mapping[str, torch.Tensor]) -> None:
        arrays = {name: tensor.numpy() for name, tensor in batch.items()}
        if not len(self._window):
            fields = [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
            row = np.dtype(fields, align=True)
            block = max(self._window_bytes // _WINDOW_BLOCKS // row.itemsize, 1)
            self._window = np.zeros(block * _WINDOW_BLOCKS, row)
        done, count = 0, len(next(iter(arrays.values())))
        while done < count:
            taken = min(count - done, len(self._window) - self._waiting)
            for name, array in arrays.items():
                self._window[name][self._waiting :][:taken] = array[done : done + taken]
            done += taken
            self._waiting += taken
            if self._waiting == len(self._window):
                self._flush()

    def batches(self, size: int, epoch: int = 0) -> Iterator[Batch]:
        """Every row once, in batches of `size` rows but for the last."""
        self._flush()
        rest = self._window[:0]
        for rows, order in self._windows(epoch):
            done = 0
            while len(order) - done >= (wanted := size - len(rest)):
                yield _tensors(np.concatenate([rest, rows.take(order[done : done + wanted])]))
                done, rest = done + wanted, rest[:0].copy()
            rest = np.concatenate([rest, rows.take(order[done:])])
        if len(rest):
            yield _tensors(rest)

    def _flush(self) -> None:
        if self._waiting:
            order = permutation((self._seed, _WRITING, self._written), self._waiting)
            self._file.write(self._written * self._window.itemsize, self._window.take(order))
            self._written, self._waiting = len(self), 0

    def _windows(self, epoch: int) -> Iterator[tuple[npt.NDArray[Any], npt.NDArray[np.int64]]]:
        if not self._written:
            return
        block = len(self._window) // _WINDOW_BLOCKS
        blocks = -(-self._written // block)
        window = np.empty_like(self._window)
        for start in range(0, blocks, _WINDOW_BLOCKS):
            filled = 0
            tour = spread((self._seed, _TOURING, epoch), blocks, start, start + _WINDOW_BLOCKS)
            for first in sorted(at * block for at in tour):
                count = min(block, self._written - first)
                self._file.read(first * window.itemsize, window[filled : filled + count])
                filled += count
            yield window, permutation((self._seed, _READING, epoch, start), filled)


def _tensors(rows: npt.NDArray[Any]) -> Batch:
    return {name: torch.from_numpy(rows[name].copy()) for name in rows.dtype.names or ()}
