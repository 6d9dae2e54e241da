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

from outsize.devices.choice import HOST, is_gpu
from outsize.storage.memory import zeros

_WORTH_MAPPING = 128 << 10
_WORTH_TRIMMING = 4 << 20
_STATM = Path("/proc/self/statm")


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros for the caller to keep."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _WORTH_MAPPING or is_gpu(device):
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    return _touched(zeros(tuple(shape), dtype, "a result", inherited=True))


def _touched(fresh: Tensor) -> Tensor:
    """Make zeros resident now, so that the resident size shows them before they are written."""
    # Enough elements for torch to share the page faults among its threads.
    step = min(mmap.PAGESIZE, fresh.nbytes >> 16) // fresh.dtype.itemsize
    fresh.view(-1)[:: max(step, 1)].zero_()
    return fresh


def arrange(flat: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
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

    device = HOST

    def __init__(self, allowance: int) -> None:
        """The resident size may grow by `allowance`, over all the times that this is `open`."""
        self._free: list[npt.NDArray[np.uint8]] = []
        self._allowance, self._ceiling, self._lent = allowance, 0, 0

    @property
    def host(self) -> "Buffers":
        """For what must lie on the host, wherever the tiles do."""
        return self

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        start = resident_bytes()
        self._ceiling = start + self._allowance
        try:
            yield
        finally:
            self._free.clear()
            if resident_bytes() > start + _WORTH_TRIMMING:  # Or it would pile up from call to call.
                _trim()
            self._allowance = self._ceiling - resident_bytes()

    def take(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        channels_last: bool = False,
        *,
        lasting: bool = False,
    ) -> Tensor:
        """A tensor with arbitrary contents. A `lasting` one takes no more room than it needs."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _WORTH_MAPPING:
            return arrange(torch.empty(math.prod(shape), dtype=dtype), shape, channels_last)
        sizes = [(len(block), at) for at, block in enumerate(self._free) if len(block) >= nbytes]
        if sizes and min(sizes)[0] <= (nbytes if lasting else nbytes * 3 // 2):
            block = self._free.pop(min(sizes)[1])
        elif lasting:
            self.make_room(nbytes)
            block = _touched(zeros((nbytes,), torch.uint8, "a volume")).numpy()
        else:  # With some room to spare, since the next tile may have one more halo.
            block = zeros((nbytes + nbytes // 8,), torch.uint8, "a tile").numpy()
        lent, counted = block[:nbytes], 0 if lasting else nbytes
        self._lent += counted
        weakref.finalize(lent, self._give_back, block, counted)
        return arrange(torch.from_numpy(lent).view(dtype), shape, channels_last)

    def _give_back(self, block: npt.NDArray[np.uint8], counted: int) -> None:
        self._free.append(block)
        self._lent -= counted

    def like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.take(tensor.shape, dtype or tensor.dtype, is_channels_last(tensor))

    def make_room(self, nbytes: int) -> None:
        """Give back what we and malloc hold idle, unless `nbytes` in all can be in use without.

        Torch's aligned allocations fragment malloc's heap, which left alone keeps several times
        what is in use.
        """
        if resident_bytes() + max(nbytes - self._lent, nbytes // 3) > self._ceiling:
            self._free.clear()
            _trim()

    def end_tile(self) -> None:
        """All of a tile's work has been asked for."""

    def end_pass(self) -> None:
        """Wait until every tile is computed and in its place."""


def _trim() -> None:
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.shape[1] > 1 and tensor.stride(1) == 1
