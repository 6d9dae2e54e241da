"""The geometry that convolution and pooling share: a window that slides along each axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.volumes.graph import Indices, Operator, Tile
from outsize.volumes.grids import Link
from outsize.volumes.regions import Region, Span, crop, lengths, overlap


@dataclass(frozen=True)
class Window:
    kernel: int
    stride: int
    dilation: int
    before: int
    """Padding. What comes after follows from the size of the result."""

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def covers(self, span: Span) -> Span:
        start, stop = span
        return start * self.stride - self.before, (
            stop - 1
        ) * self.stride - self.before + self.extent

    def count(self, size: int, after: int, ceil: bool = False) -> int:
        """How many places the window takes along an axis of `size`."""
        room = self.before + size + after - self.extent + (self.stride - 1) * ceil
        if room < 0:
            raise ArgumentError(
                f"the input is too small for the model: an axis shrinks to {size}, and then meets "
                f"a window of {self.extent}."
            )
        count = room // self.stride + 1
        return count - (ceil and (count - 1) * self.stride >= size + self.before)


class Sliding(Operator):
    """Links a *fine* grid to a *coarse* one, which has a voxel for each place of the window.

    The result is the coarse one, unless it is `transposed`. The first `windowed` inputs lie on
    the other grid, and further ones on the result's.
    """

    windowed = 1

    def __init__(self, name: str, windows: Sequence[Window], transposed: bool = False) -> None:
        self.name, self.windows, self.transposed = name, windows, transposed
        self.kernel = [window.kernel for window in windows]
        self.stride = [window.stride for window in windows]
        self.dilation = [window.dilation for window in windows]

    def footprint(self, at: int, axis: int, start: Indices, stop: Indices) -> tuple[Indices, ...]:
        if at >= self.windowed:
            return start, stop
        window = self.windows[axis]
        if self.transposed:
            first = (start + window.before - window.extent) // window.stride + 1
            return first, (stop - 1 + window.before) // window.stride + 1
        first = start * window.stride - window.before
        return first, first + (stop - start - 1) * window.stride + window.extent

    def link(self, at: int, axis: int) -> Link:
        if at >= self.windowed:
            return Link()
        window = self.windows[axis]
        reach = (window.extent - 1) / 2
        if self.transposed:
            return Link(*(n / window.stride for n in (1, window.before - reach, reach)))
        return Link(window.stride, reach - window.before, reach)

    def padded(self, x: list[Indices], result: list[Indices]) -> tuple[list[Indices], ...]:
        coarse = zip(self.windows, x if self.transposed else result, strict=True)
        fine = [(length - 1) * window.stride + window.extent for window, length in coarse]
        return (x, [*map(np.maximum, fine, result)]) if self.transposed else (fine, result)

    def covered(self, region: Region) -> Region:
        """The fine voxels under the windows of a coarse region, padding included."""
        return tuple(window.covers(span) for window, span in zip(self.windows, region, strict=True))


def reframe(
    tile: Tile,
    x: Tensor,
    holds: Region,
    wanted: Region,
    fill: float = 0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The region `wanted`, dense and with channels last, with `fill` where `x` has nothing."""
    dtype = dtype or x.dtype
    if holds == wanted and x.movedim(1, -1).is_contiguous() and x.stride(1) == 1:
        return x.to(dtype)
    result = tile.buffers.take((*x.shape[:2], *lengths(wanted)), dtype, channels_last=True)
    common = overlap(holds, wanted)
    if common is None:
        return result.fill_(fill)
    for dim, ((start, stop), (first, last)) in enumerate(zip(wanted, common, strict=True), 2):
        if start < first:
            result.narrow(dim, 0, first - start).fill_(fill)
        if last < stop:
            result.narrow(dim, last - start, stop - last).fill_(fill)
    crop(result, wanted, common).copy_(crop(x, holds, common))
    return result


def within(tile: Tile, x: Tensor, holds: Region, wanted: Region) -> Tensor:
    """As `reframe`, but a view in any layout will do."""
    if overlap(holds, wanted) == wanted:
        return crop(x, holds, wanted)
    return reframe(tile, x, holds, wanted)
