"""Operators that rearrange: concatenation, constant padding and broadcasting."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.volumes.graph import Gradients, Indices, Operator, Tile, Value
from outsize.volumes.grids import Link
from outsize.volumes.operators.calls import Call, Result, rule, whole
from outsize.volumes.operators.local import add_local, named_dims
from outsize.volumes.regions import Region, crop, overlap


class Concatenation(Operator):
    """Along batch or channels."""

    name = "cat"

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def _parts(self, tile: Tile, joined: Tensor) -> Sequence[Tensor]:
        return joined.split_with_sizes([x.shape[self.dim] for x in tile.inputs], self.dim)

    def run(self, tile: Tile) -> Tensor:
        result = tile.empty()
        for part, x in zip(self._parts(tile, result), tile.inputs, strict=True):
            part.copy_(x)
        return result

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [*self._parts(tile, grad)]


class Mosaic(Operator):
    """Lays each input at an offset, on a constant background if they leave gaps."""

    def __init__(self, name: str, offsets: Sequence[Sequence[int]], fill: float | None) -> None:
        self.name, self._offsets, self._fill = name, offsets, fill

    def footprint(self, at: int, axis: int, start: Indices, stop: Indices) -> tuple[Indices, ...]:
        return start - self._offsets[at][axis], stop - self._offsets[at][axis]

    def link(self, at: int, axis: int) -> Link:
        return Link(1, -self._offsets[at][axis])

    def _placed(self, tile: Tile) -> list[Region]:
        return [
            tuple((start + by, stop + by) for (start, stop), by in zip(region, offset, strict=True))
            for region, offset in zip(tile.regions, self._offsets, strict=True)
        ]

    def run(self, tile: Tile) -> Tensor:
        result, placed = tile.empty(), self._placed(tile)
        if self._fill is not None and placed[0] != tile.region:
            result.fill_(self._fill)
        for x, holds in zip(tile.inputs, placed, strict=True):
            if common := overlap(holds, tile.region):
                crop(result, tile.region, common).copy_(crop(x, holds, common))
        return result

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        # A footprint lies wholly in the tile, unless the input has no part in it.
        return [
            crop(grad, tile.region, holds) if overlap(holds, tile.region) else None
            for holds in self._placed(tile)
        ]


@rule("cat concat concatenate")
def concatenate(call: Call) -> Result:
    graph, parts, rank = call.graph, call.values, len(call.x.shape)
    (dim,) = named_dims(call, rank)
    if any(part.shape == (0,) for part in parts):
        call.mixes("joins an empty tensor")
    if len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) > 1:
        raise call.mismatch([part.shape for part in parts])
    dtype = torch.cat([torch.empty(1, dtype=part.dtype) for part in parts]).dtype
    *starts, total = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    shape = (*call.x.shape[:dim], total, *call.x.shape[dim + 1 :])
    if dim < rank - graph.axes:
        return graph.add(Concatenation(dim), shape, dtype, parts)
    spatial_dims = range(rank - graph.axes, rank)
    offsets = [[start * (each == dim) for each in spatial_dims] for start in starts]
    return graph.add(Mosaic("cat", offsets, None), shape, dtype, parts)


def pad_constant(call: Call, amounts: Sequence[int], fill: float) -> Value:
    """`amounts` are torch's: before and after, from the last axis backwards. They may crop."""
    graph, x, count = call.graph, call.x, 2 * call.graph.axes
    amounts = [*amounts, *[0] * (count - len(amounts))]
    if any(amounts[count:]):
        channels = [0] * count + amounts[count:]
        x = add_local(graph, "pad", lambda t: torch.constant_pad_nd(t, channels, fill), x)
    before, after = amounts[:count:2][::-1], amounts[1:count:2][::-1]
    spatial = [sum(sizes) for sizes in zip(before, x.spatial, after, strict=True)]
    return graph.add(Mosaic("pad", [before], fill), (*x.leading, *spatial), x.dtype, [x])


class Broadcast(Operator):
    name, views = "expand", True

    def run(self, tile: Tile) -> Tensor:
        return tile.inputs[0].expand(tile.value.shape_of(tile.region))


@rule("expand expand_as", also_whole=True)
def expand(call: Call) -> Result:
    x, axes = call.x, call.graph.axes
    size = call["other"].shape if call.name == "expand_as" else call["size"]
    shape = torch.empty(x.shape, device="meta").expand(size).shape
    if shape == x.shape:
        return x
    if not x.volume and (len(shape) < axes + 2 or math.prod(shape[-axes:]) == 1):
        return call.graph.compute("expand", lambda t: t.expand(shape), x)
    if len(x.shape) < axes:
        x = call.graph.compute("view", lambda t: t[(None,) * (axes - t.ndim)], x)
    return call.graph.add(Broadcast(), shape, x.dtype, [x])


@rule("repeat", also_whole=True)
def repeat(call: Call) -> Result:
    x, axes, repeats = call.x, call.graph.axes, call["repeats"]
    times = repeats[-axes:]
    if not x.volume and (len(x.shape) < axes + 2 or math.prod(times) == 1):
        return whole(call)
    if any(count > 1 and size > 1 for count, size in zip(times, x.spatial, strict=True)):
        call.mixes("repeats along a spatial axis")
    x = add_local(call.graph, "repeat", lambda t: t.repeat(*repeats[:-axes], *[1] * axes), x)
    spatial = [count * size for count, size in zip(times, x.spatial, strict=True)]
    return call.graph.add(Broadcast(), (*x.leading, *spatial), x.dtype, [x])
