"""Sums, moments and extremes over all positions of a volume. Tiles are merged in float64."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from outsize.volumes import direct
from outsize.volumes.buffers import Buffers, is_channels_last
from outsize.volumes.graph import Graph, Indices, Operator, Reduction, Tile, Value
from outsize.volumes.grids import Link, stretch
from outsize.volumes.operators.calls import Call, Result, each_of, each_result, rule
from outsize.volumes.operators.layouts import dropped
from outsize.volumes.operators.local import local, named_dims, pointwise
from outsize.volumes.regions import Region


def channel_sums(x: Tensor, axes: int) -> Tensor:
    """Sums over the spatial axes, which remain with size 1."""
    dtype = torch.float32 if x.dtype.is_floating_point and x.dtype.itemsize <= 4 else torch.float64
    if x.ndim == axes + 2 and is_channels_last(x):  # Whole rows are added, not short vectors.
        sums = x.movedim(1, -1).sum([*range(1, axes)], dtype=dtype).double().sum(1)
    else:
        sums = x.sum([*range(1 - axes, 0)], dtype=dtype).double().sum(-1)
    return sums.view(*x.shape[:-axes], *[1] * axes)


def along_rows(factors: Tensor, x: Tensor) -> Tensor:
    """One factor per channel, in the form that torch broadcasts fastest over `x`."""
    factors = factors.to(x.device, x.dtype, non_blocking=not x.is_cpu)
    if not is_channels_last(x):
        return factors
    row = factors.expand(*factors.shape[:-1], x.shape[-1])
    return row.movedim(1, -1).contiguous().movedim(-1, 1)


class Total(Reduction):
    name = "sum"

    def partial(self, x: Tensor, region: Region, buffers: Buffers) -> Tensor:
        return channel_sums(x, len(region))

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second

    def pull(
        self, x: Tensor, region: Region, result: Tensor, grad: Tensor, buffers: Buffers
    ) -> Tensor:
        return along_rows(grad, x).expand_as(x)


class Moments(Reduction):
    """Stacks each channel's count, mean and sum of squared deviations."""

    name, is_lean = "moments", True

    def partial(self, x: Tensor, region: Region, buffers: Buffers) -> Tensor:
        axes = len(region)
        if x.is_cpu and x.dtype == torch.float32 and x.ndim == axes + 2 and x.stride(-1) == 1:
            found = direct.moments(x if axes == 3 else x.unsqueeze(2))
            return found.view(*found.shape, *[1] * axes)
        if x.dtype.itemsize < 4:
            x = buffers.like(x, torch.float32).copy_(x)
        count = math.prod(x.shape[-axes:])
        mean = channel_sums(x, axes) / count
        deviations = torch.sub(x, along_rows(mean, x), out=buffers.like(x))
        squares = channel_sums(deviations.mul_(deviations), axes)
        return torch.stack([torch.full_like(mean, count), mean, squares])

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        count, gap = first[0] + second[0], second[1] - first[1]
        share = second[0] / count
        squares = first[2] + second[2] + gap * gap * first[0] * share
        return torch.stack([count, first[1] + gap * share, squares])

    def pull(
        self, x: Tensor, region: Region, result: Tensor, grad: Tensor, buffers: Buffers
    ) -> Tensor:
        deviations = torch.sub(x, along_rows(result[1], x), out=buffers.like(x))
        constant, slope = along_rows(grad[1] / result[0], x), along_rows(2 * grad[2], x)
        return torch.addcmul(constant, deviations, slope, out=deviations)


def mean_and_variance(moments: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Pool the moments of equally large channels along `dims`. The variance is biased."""
    count, means, squares = moments
    if not dims:
        return means, squares / count
    mean = means.mean(dims, keepdim=True)
    return mean, (squares / count + (means - mean) ** 2).mean(dims, keepdim=True)


def moments_of(graph: Graph, x: Value) -> Value:
    shape = (3, *x.leading, *[1] * graph.axes)
    return graph.add(Moments(), shape, torch.float64, [x])


class Extreme(Reduction):
    """Stacks the extreme along `dims`, how many voxels reach it, and the place of the first.

    In torch, `amax` shares its gradient among ties, and max pooling gives it to the first.
    """

    def __init__(self, x: Value, dims: Sequence[int], sign: int, shared: bool) -> None:
        self.name = "max" if sign > 0 else "min"
        self._spatial, self._dims, self._sign, self._shared = x.spatial, [*dims], sign, shared
        self.needs_same_bits = shared  # Its ties are found again by their value.

    def _places(self, region: Region, device: torch.device) -> Tensor:
        places = torch.zeros((), dtype=torch.float64, device=device)
        for size, span in zip(self._spatial, region, strict=True):
            places = places[..., None] * size + torch.arange(*span, device=device)
        return places

    def partial(self, x: Tensor, region: Region, buffers: Buffers) -> Tensor:
        best = (torch.amax if self._sign > 0 else torch.amin)(x, self._dims, keepdim=True)
        ties = x == best
        places = self._places(region, x.device)
        first = torch.where(ties, places, math.inf).amin(self._dims, keepdim=True)
        return torch.stack([best.double(), ties.sum(self._dims, keepdim=True).double(), first])

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        best = (torch.maximum if self._sign > 0 else torch.minimum)(first[0], second[0])
        both = torch.stack([first, second], 1)
        wins = both[0] == best
        place = torch.where(wins, both[2], math.inf).amin(0)
        return torch.stack([best, (both[1] * wins).sum(0), place])

    def pull(
        self, x: Tensor, region: Region, result: Tensor, grad: Tensor, buffers: Buffers
    ) -> Tensor:
        if self._shared:
            return (x == result[0].to(x.dtype)) * (grad[0] / result[1]).to(x.dtype)
        return (self._places(region, x.device) == result[2]) * grad[0].to(x.dtype)


def _extreme(graph: Graph, x: Value, dims: Sequence[int], sign: int, shared: bool) -> Value:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return graph.add(Extreme(x, dims, sign, shared), (3, *shape), torch.float64, [x])


def total_of(graph: Graph, x: Value) -> Value:
    return graph.add(Total(), (*x.leading, *[1] * graph.axes), torch.float64, [x])


def pool_globally(graph: Graph, x: Value, largest: bool) -> Value:
    if largest:
        extreme = _extreme(graph, x, range(len(x.leading), len(x.shape)), 1, shared=False)
        return graph.compute("max", lambda found: found[0].to(x.dtype), extreme)
    count = math.prod(x.spatial)
    return graph.compute("mean", lambda total: (total / count).to(x.dtype), total_of(graph, x))


class Projection(Operator):
    """Reduces along some of the spatial axes, which each tile spans from end to end."""

    def __init__(self, name: str, function: Callable[..., Tensor], sizes: dict[int, int]) -> None:
        self.name, self._function, self._sizes = name, function, sizes

    def footprint(self, at: int, axis: int, start: Indices, stop: Indices) -> tuple[Indices, ...]:
        if axis in self._sizes:
            return np.zeros_like(start), np.full_like(stop, self._sizes[axis])
        return start, stop

    def link(self, at: int, axis: int) -> Link:
        return stretch(self._sizes.get(axis, 1))

    def run(self, tile: Tile) -> Tensor:
        return self._function(tile.inputs[0])


def _project(call: Call, dims: Sequence[int]) -> Result:
    graph, x, first = call.graph, call.x, len(call.x.leading)
    sizes = {dim - first: x.shape[dim] for dim in dims if dim >= first}
    function = call.replaced(keepdim=True).function([x])

    def add(part: Callable[..., Tensor], trial: Tensor) -> Value:
        op = Projection(call.name, part, sizes)
        op.is_global, op.workspace = True, (2 * x.voxel_bytes, 16 * math.prod(x.leading))
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
        return graph.add(op, shape, trial.dtype, [x])

    trial = function(torch.ones(*x.leading, *[2] * graph.axes, dtype=x.dtype))
    result = each_result(function, trial, add)
    return result if call["keepdim"] else each_of(result, lambda v: dropped(call, v, dims))


@rule("sum mean var std amax amin max min")
def reduce(call: Call) -> Result:
    graph, x, name = call.graph, call.x, call.name
    if "other" in call.named:
        return pointwise(call)
    dims = named_dims(call, len(x.shape))
    across = [dim for dim in dims if dim < len(x.leading)]
    if across == dims:
        return local(call)
    if len(dims) - len(across) < graph.axes or (name in ("max", "min") and "dim" in call.named):
        return _project(call, dims)
    trial = call.function([x])(torch.ones(*x.leading, *[2] * graph.axes, dtype=x.dtype))
    count = math.prod(x.shape[dim] for dim in dims)
    correction = call.named.get("unbiased", call.named.get("correction"))

    def finish(found: Tensor) -> Tensor:
        if name in ("sum", "mean"):
            found = found.sum(dims) / (count if name == "mean" else 1)
        elif name in ("var", "std"):
            freedom = count - (1 if correction is None else correction)
            found = mean_and_variance(found, across)[1] * count / freedom
            if name == "std":  # As in torch, a constant volume gets a gradient of zero.
                found = found.where(found != 0, 1).sqrt() * (found != 0)
        else:
            found = found[0]
        return found.reshape(trial.shape).to(trial.dtype)

    if name in ("sum", "mean"):
        return graph.compute(name, finish, total_of(graph, x))
    if name in ("var", "std"):
        return graph.compute(name, finish, moments_of(graph, x))
    return graph.compute(name, finish, _extreme(graph, x, dims, 1 if "max" in name else -1, True))
