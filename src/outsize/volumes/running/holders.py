"""Where a volume's voxels are: slabs in tensors or files, behind one way to read and write."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.kernels.transfer import Way, transfer
from outsize.volumes.buffers import Buffers
from outsize.volumes.files import runs
from outsize.volumes.files.raw import RawArray
from outsize.volumes.graph import Value
from outsize.volumes.planning.costs import CALL_LIMIT
from outsize.volumes.regions import Region, Span, crop, overlap, unwrap, whole
from outsize.volumes.running.staging import Staging, Where

_LONG_RUN, _LARGE_TILE = 16 << 10, 256 << 10  # bytes


class Slab(NamedTuple):
    span: Span
    """Along the first spatial axis."""
    data: Any
    """A tensor, or a file with `shape`, `order`, and `read` or `write`."""


class _CpuSpill(RawArray):
    """A kernel moves the large tiles that lie as it does. If that fails, the usual way says why."""

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        if not self._moved("pread", region, out):
            super().read(region, out)

    def write(self, region: Sequence[slice], tensor: Tensor) -> None:
        if not self._moved("pwrite", region, tensor):
            super().write(region, tensor)

    def _moved(self, way: Way, region: Sequence[slice], tensor: Tensor) -> bool:
        (box, tile), size = self._in_file_order(region, tensor), self.dtype.itemsize
        length = runs.run_length(box, self._stored) * size
        if not self._is_as_stored(tile) or length < _LONG_RUN or tile.nbytes < _LARGE_TILE:
            return False
        starts = size * np.array(runs.run_starts(box, self._stored), np.int64)
        return transfer(way, self.file.fileno(), starts, length, tile.data_ptr())


def spill(value: Value, shape: Sequence[int], folder: Path, *, for_cpu: bool) -> RawArray:
    """Zeros in a file without a name, which goes when the array is closed or dropped."""
    array = (_CpuSpill if for_cpu else RawArray).scratch(
        folder, shape, value.dtype, order=value.spill_order
    )
    weakref.finalize(array, array.file.close)
    return array


class Holder:
    """Regions are in the whole volume's coordinates, and wrap around where they leave it."""

    def __init__(self, value: Value, *slabs: Slab) -> None:
        self.value, self.slabs = value, slabs
        self._regions = [(slab.span, *whole(value.spatial[1:])) for slab in slabs]

    @classmethod
    def of_all(cls, value: Value, data: Any) -> "Holder":
        """`data` holds the whole volume, on whichever worker."""
        return cls(value, Slab((0, value.spatial[0]), data))

    def view(self, region: Region, device: torch.device) -> Tensor | None:
        """On a GPU, not of a tensor so large that the view's offsets could overflow 32 bits."""
        for (_, data), holds in zip(self.slabs, self._regions, strict=True):
            is_usable = _lies_on(data, device) and (data.is_cpu or data.numel() < CALL_LIMIT)
            if is_usable and overlap(holds, region) == region:
                return crop(data, holds, region)
        return None

    def room_for(self, region: Region, buffers: Buffers) -> Tensor | None:
        """A tensor that can be written to a spill without another copy."""
        if isinstance(self.slabs[0].data, _CpuSpill):
            return self._buffer(self.value.shape_of(region), buffers)
        return None

    def read(self, region: Region, buffers: Buffers) -> Tensor:
        """The result may be a view, and must not be changed."""
        if (tile := self.view(region, buffers.device)) is not None:
            return tile
        tile = self._buffer(self.value.shape_of(region), buffers)
        for data, where, part in self._parts(region, tile):
            if isinstance(buffers, Staging) and not _lies_on(data, buffers.device):
                buffers.fetch(functools.partial(_read, data), where, _order(data), part)
            else:
                _read(data, where, part)
        return tile

    def write(self, region: Region, tile: Tensor, buffers: Buffers) -> None:
        self._put(_write, region, tile, buffers)

    def add(self, region: Region, tile: Tensor, buffers: Buffers) -> None:
        self._put(functools.partial(_add, buffers.host), region, tile, buffers)

    def _put(
        self,
        put: Callable[[Any, Where, Tensor], None],
        region: Region,
        tile: Tensor,
        buffers: Buffers,
    ) -> None:
        for data, where, part in self._parts(region, tile):
            # A file has a batch and channels even where the result has none.
            part = part.reshape([one.stop - one.start for one in where])
            if isinstance(buffers, Staging) and not _lies_on(data, buffers.device):
                buffers.send(functools.partial(put, data), where, _order(data), part)
            else:
                put(data, where, part)

    def _buffer(self, shape: Sequence[int], buffers: Buffers) -> Tensor:
        if isinstance(data := self.slabs[0].data, RawArray) and not isinstance(buffers, Staging):
            return data.laid_out(shape, buffers.take)
        return buffers.take(shape, self.value.dtype, self.value.channels_last)

    def _parts(self, region: Region, tile: Tensor) -> Iterator[tuple[Any, Where, Tensor]]:
        """Each piece of the region: its tensor or file, its place there, and its part of `tile`."""
        for pieces in itertools.product(*map(unwrap, region, self.value.spatial)):
            unwrapped, shown = zip(*pieces, strict=True)
            for slab, holds in zip(self.slabs, self._regions, strict=True):
                if common := overlap(shown, holds):
                    leading = [slice(0, size) for size in slab.data.shape[: -len(region)]]
                    spans = zip(common, holds, strict=True)
                    where = (*leading, *(slice(a - at, b - at) for (a, b), (at, _) in spans))
                    yield slab.data, where, crop(crop(tile, region, unwrapped), shown, common)


def _lies_on(data: Any, device: torch.device) -> bool:
    return isinstance(data, Tensor) and data.device == device


def _order(data: Any) -> Sequence[int]:
    if isinstance(data, Tensor):
        return sorted(range(data.ndim), key=data.stride().__getitem__, reverse=True)
    return tuple(data.order)


def _read(data: Any, where: Where, part: Tensor) -> None:
    if isinstance(data, Tensor):
        part.copy_(data[where])
    else:
        data.read(where, part)


def _write(data: Any, where: Where, part: Tensor) -> None:
    if isinstance(data, Tensor):
        data[where].copy_(part)
    else:
        data.write(where, part)


def _add(host: Buffers, data: Any, where: Where, part: Tensor) -> None:
    if isinstance(data, Tensor):
        data[where].add_(part.to(data.device))
    else:
        total = data.laid_out(part.shape, host.take)
        data.read(where, total)
        data.write(where, total.add_(part))
