"""Operators that exchange spatial axes with each other, or move voxels to and from channels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.volumes.graph import Gradients, Graph, Indices, Operator, Tile, Value
from outsize.volumes.grids import Link, stretch
from outsize.volumes.operators.local import add_local
from outsize.volumes.regions import crop


class Transposition(Operator):
    name = "permute"

    def __init__(self, order: Sequence[int]) -> None:
        self._order, self._last = order, (*range(-len(order), 0),)
        self._sources = tuple(axis - len(order) for axis in order)

    def input_axis(self, axis: int) -> int:
        return self._order[axis]

    def run(self, tile: Tile) -> Tensor:
        return tile.empty().copy_(tile.inputs[0].movedim(self._sources, self._last))

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [grad.movedim(self._last, self._sources)]


def transpose(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    if [*order] == sorted(order):
        return x
    # A value of its own, which the planner can store if a pass needs `x` both ways round.
    x = add_local(graph, "view", lambda t: t, x)
    shape = (*x.leading, *(x.spatial[axis] for axis in order))
    return graph.add(Transposition(order), shape, x.dtype, [x])


def _interleaved(axes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where a cell's axes lie when they precede the spatial ones, and when each follows its own."""
    return (*range(-2 * axes, -axes),), (*range(1 - 2 * axes, 0, 2),)


class Shuffle(Operator):
    """The input's last leading axes, one for each spatial axis, become cells of finer voxels."""

    name, views = "shuffle", True

    def __init__(self, factors: Sequence[int]) -> None:
        self._factors = factors

    def footprint(self, at: int, axis: int, start: Indices, stop: Indices) -> tuple[Indices, ...]:
        return start // self._factors[axis], (stop - 1) // self._factors[axis] + 1

    def link(self, at: int, axis: int) -> Link:
        return stretch(1 / self._factors[axis])

    def run(self, tile: Tile) -> Tensor:
        spans = zip(tile.regions[0], self._factors, strict=True)
        holds = tuple((start * factor, stop * factor) for (start, stop), factor in spans)
        cells = tile.inputs[0].movedim(*_interleaved(len(holds)))
        return crop(cells.reshape(tile.value.shape_of(holds)), holds, tile.region)


def shuffle(graph: Graph, x: Value) -> Value:
    leading, factors = x.leading[: -graph.axes], x.leading[-graph.axes :]
    op = Shuffle(factors)
    op.workspace = (2 * x.voxel_bytes, 0)
    spatial = [size * factor for size, factor in zip(x.spatial, factors, strict=True)]
    return graph.add(op, (*leading, *spatial), x.dtype, [x])


class Unshuffle(Operator):
    name, views = "unshuffle", True

    def __init__(self, factors: Sequence[int]) -> None:
        self._factors = factors

    def footprint(self, at: int, axis: int, start: Indices, stop: Indices) -> tuple[Indices, ...]:
        return start * self._factors[axis], stop * self._factors[axis]

    def link(self, at: int, axis: int) -> Link:
        return stretch(self._factors[axis])

    def run(self, tile: Tile) -> Tensor:
        x, axes = tile.inputs[0], len(self._factors)
        for axis, factor in enumerate(self._factors):
            x = torch.unflatten(x, axis - axes, (-1, factor))
        return x.movedim(*_interleaved(axes)[::-1])


def unshuffle(graph: Graph, x: Value, factors: Sequence[int]) -> Value:
    spatial = [size // factor for size, factor in zip(x.spatial, factors, strict=True)]
    return graph.add(Unshuffle(factors), (*x.leading, *factors, *spatial), x.dtype, [x])
