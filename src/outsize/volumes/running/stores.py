"""Where a volume's voxels are: slabs in tensors or files, behind one way to read and write."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from outsize.volumes.buffers import Buffers
from outsize.volumes.files.raw import RawArray
from outsize.volumes.graph import Value
from outsize.volumes.regions import Region, Span, crop, overlap, unwrap, whole


class Slab(NamedTuple):
    span: Span
    """Along the first spatial axis."""
    data: Any
    """A tensor, or a file with `shape`, and `read` or `write`."""


def spill(value: Value, shape: Sequence[int], folder: Path) -> RawArray:
    """Zeros in a file without a name, which goes when the array is closed or dropped."""
    array = RawArray.scratch(folder, shape, value.dtype, order=value.spill_order)
    weakref.finalize(array, array.file.close)
    return array


class Store:
    """Regions are in the whole volume's coordinates, and wrap around where they leave it."""

    def __init__(self, value: Value, *slabs: Slab) -> None:
        self.value, self.slabs = value, slabs
        self._regions = [(slab.span, *whole(value.spatial[1:])) for slab in slabs]

    def view(self, region: Region) -> Tensor | None:
        for slab, holds in zip(self.slabs, self._regions, strict=True):
            if isinstance(slab.data, Tensor) and overlap(holds, region) == region:
                return crop(slab.data, holds, region)
        return None

    def read(self, region: Region, buffers: Buffers) -> Tensor:
        """The result may be a view, and must not be changed."""
        if (tile := self.view(region)) is not None:
            return tile
        tile = self._buffer(self.value.shape_of(region), buffers)
        for data, where, part in self._parts(region, tile):
            if isinstance(data, Tensor):
                part.copy_(data[where])
            else:
                data.read(where, part)
        return tile

    def write(self, region: Region, tile: Tensor) -> None:
        for data, where, part in self._parts(region, tile):
            if isinstance(data, Tensor):
                data[where] = part
            else:
                data.write(
                    where, part.reshape(data.shape[: -len(region)] + part.shape[-len(region) :])
                )

    def add(self, region: Region, tile: Tensor, buffers: Buffers) -> None:
        for data, where, part in self._parts(region, tile):
            if isinstance(data, Tensor):
                data[where].add_(part)
            else:
                total = self._buffer(part.shape, buffers)
                data.read(where, total)
                data.write(where, total.add_(part))

    def _buffer(self, shape: Sequence[int], buffers: Buffers) -> Tensor:
        """A spill's is laid out as its file is, so that the system can fill it directly."""
        if not isinstance(spilled := self.slabs[0].data, RawArray):
            return buffers.take(shape, self.value.dtype, self.value.channels_last)
        tile = buffers.take([shape[axis] for axis in spilled.order], self.value.dtype)
        return tile.movedim(tuple(range(tile.ndim)), spilled.order)

    def _parts(
        self, region: Region, tile: Tensor
    ) -> Iterator[tuple[Any, tuple[slice, ...], Tensor]]:
        """Each piece of the region: its tensor or file, its place there, and its part of `tile`."""
        for pieces in itertools.product(*map(unwrap, region, self.value.spatial)):
            unwrapped, shown = zip(*pieces, strict=True)
            for slab, holds in zip(self.slabs, self._regions, strict=True):
                if common := overlap(shown, holds):
                    leading = [slice(0, size) for size in slab.data.shape[: -len(region)]]
                    spans = zip(common, holds, strict=True)
                    where = (*leading, *(slice(a - at, b - at) for (a, b), (at, _) in spans))
                    yield slab.data, where, crop(crop(tile, region, unwrapped), shown, common)
