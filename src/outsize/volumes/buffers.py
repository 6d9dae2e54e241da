"""Memory for tiles: reused from one tile to the next, and given back when it runs over."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outsize.storage.memory import zeros

_WORTH_MAPPING = 128 << 10
_STATM = Path("/proc/self/statm")


def allocate(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """Zeros that are resident at once, and that go back to the system when they are dropped."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _WORTH_MAPPING:
        return _arrange(torch.zeros(math.prod(shape), dtype=dtype), shape, channels_last)
    flat = zeros((math.prod(shape),), dtype, "a volume")
    # Enough elements for torch to share the page faults among its threads.
    flat[:: max(min(mmap.PAGESIZE, nbytes >> 16) // dtype.itemsize, 1)].zero_()
    return _arrange(flat, shape, channels_last)


def _arrange(flat: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if channels_last:
        return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return flat.view(tuple(shape))


def resident_bytes() -> int:
    """Zero where the system does not say."""
    try:
        return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


class Buffers:
    """Lends blocks of memory. A block comes back by itself when its last view is dropped."""

    def __init__(self) -> None:
        self._free: list[npt.NDArray[np.uint8]] = []
        self._ceiling = math.inf

    @contextlib.contextmanager
    def allowing(self, nbytes: int) -> Iterator[None]:
        """Let `make_room` keep the process within `nbytes` of its present resident size."""
        self._ceiling = resident_bytes() + nbytes
        try:
            yield
        finally:
            self._free.clear()

    def take(self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        """A tensor with arbitrary contents."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _WORTH_MAPPING:
            return _arrange(torch.empty(math.prod(shape), dtype=dtype), shape, channels_last)
        sizes = [(len(block), at) for at, block in enumerate(self._free) if len(block) >= nbytes]
        if sizes and min(sizes)[0] <= nbytes * 3 // 2:
            block = self._free.pop(min(sizes)[1])
        else:  # With some room to spare, since the next tile may have one more halo.
            block = zeros((nbytes + nbytes // 8,), torch.uint8, "a tile").numpy()
        lent = block[:nbytes]
        weakref.finalize(lent, self._free.append, block)
        return _arrange(torch.from_numpy(lent).view(dtype), shape, channels_last)

    def like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.take(tensor.shape, dtype or tensor.dtype, is_channels_last(tensor))

    def make_room(self, nbytes: int) -> None:
        """If `nbytes` more would pass the ceiling, give back what we and malloc hold idle.

        Torch's aligned allocations fragment malloc's heap, which left alone keeps several times
        what is in use.
        """
        if resident_bytes() + nbytes > self._ceiling:
            self._free.clear()
            with contextlib.suppress(AttributeError):  # Only glibc has it.
                ctypes.CDLL(None).malloc_trim(0)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.shape[1] > 1 and tensor.stride(1) == 1
