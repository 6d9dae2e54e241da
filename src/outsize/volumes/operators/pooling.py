"""Max and average pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from outsize.volumes.buffers import Buffers
from outsize.volumes.graph import (
    Function,
    Gradients,
    Indices,
    Operator,
    Reduction,
    Tile,
    Value,
    pull_through,
)
from outsize.volumes.grids import Link, stretch
from outsize.volumes.operators.calls import Call, Result, rule
from outsize.volumes.operators.statistics import channel_sums, pool_globally
from outsize.volumes.operators.wholes import Scattering, gathered
from outsize.volumes.operators.windows import Sliding, Window, reframe, within
from outsize.volumes.regions import Region, crop, lengths, overlap, whole

_FEW_BINS = 512


class Pooling(Sliding):
    """Pads each tile itself, so that torch's operator never sees a border."""

    fill = 0.0

    def pool(self, tile: Tile, padded: Tensor) -> Tensor:
        raise NotImplementedError

    def _padded(self, tile: Tile) -> Tensor:
        return reframe(tile, tile.inputs[0], tile.regions[0], self.covered(tile.region), self.fill)

    def run(self, tile: Tile) -> Tensor:
        return self.pool(tile, self._padded(tile))

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        (padded,) = pull_through(lambda x: self.pool(tile, x), [self._padded(tile)], grad, wanted)
        assert padded is not None
        return [within(tile, padded, self.covered(tile.region), tile.regions[0])]


class MaxPooling(Pooling):
    fill = -math.inf

    def pool(self, tile: Tile, padded: Tensor) -> Tensor:
        pool = torch.max_pool3d if len(self.windows) == 3 else torch.max_pool2d
        return pool(padded, self.kernel, self.stride, 0, self.dilation)


class AveragePooling(Pooling):
    shares: Sequence[Tensor]
    """For each axis and place, one over the number of voxels that count there."""

    def pool(self, tile: Tile, padded: Tensor) -> Tensor:
        pool = getattr(torch.ops.aten, f"avg_pool{len(self.windows)}d")
        share = padded.new_ones((), dtype=torch.float64)
        for shares, (start, stop) in zip(self.shares, tile.region, strict=True):
            share = share[..., None] * tile.near(shares[start:stop])
        total: Tensor = pool(padded, self.kernel, self.stride, divisor_override=1)
        return total.mul_(share.to(total.dtype))


class Bins(Operator):
    """Adaptive pooling, one axis after another. Its windows may differ in size, and overlap."""

    is_global = True

    def __init__(self, old: Sequence[int], new: Sequence[int], largest: bool) -> None:
        self.name, self._largest = "max_pool" if largest else "avg_pool", largest
        self._sizes = [*zip(old, new, strict=True)]

    def footprint(self, at: int, axis: int, start: Indices, stop: Indices) -> tuple[Indices, ...]:
        old, new = self._sizes[axis]
        return start * old // new, -(-stop * old // new)

    def link(self, at: int, axis: int) -> Link:
        return stretch(self._sizes[axis][0] / self._sizes[axis][1])

    def padded(self, x: list[Indices], result: list[Indices]) -> tuple[list[Indices], ...]:
        widest = [-(-old // new) + bool(old % new) for old, new in self._sizes]
        return [*map(np.multiply, result, widest)], result

    def run(self, tile: Tile) -> Tensor:
        x, axes = tile.inputs[0], len(self._sizes)
        for axis in reversed(range(axes)):  # So that, as in torch, the first of equals is largest.
            bins, dim = np.arange(*tile.region[axis]), axis - axes
            starts, stops = (torch.from_numpy(e) for e in self.footprint(0, axis, bins, bins + 1))
            places = starts[:, None] + torch.arange(int((stops - starts).max()))
            taken = places.minimum(stops[:, None] - 1) - tile.regions[0][axis][0]
            x = torch.unflatten(x.index_select(dim, tile.near(taken.flatten())), dim, places.shape)
            if self._largest:
                x = x.max(dim).values
            else:
                inside = tile.near(places < stops[:, None]).view(*places.shape, *[1] * (-dim - 1))
                x = (x / inside.sum(dim, keepdim=True)).where(inside, 0).sum(dim)
        return x


class BinMeans(Reduction):
    """Adaptive average pooling to a few bins, each of which may be larger than any tile."""

    name = "avg_pool"

    def __init__(self, x: Value, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._spans = [
            [(at * old // new, -(-(at + 1) * old // new)) for at in range(new)]
            for old, new in zip(x.spatial, sizes, strict=True)
        ]

    def _parts(self, region: Region) -> Iterator[tuple[Region, Region, int]]:
        """Each bin that meets a tile: its place in the result, its part of the tile, its size."""
        for chosen in itertools.product(*map(enumerate, self._spans)):
            spans = tuple(span for _, span in chosen)
            if common := overlap(spans, region):
                yield tuple((at, at + 1) for at, _ in chosen), common, math.prod(lengths(spans))

    def partial(self, x: Tensor, region: Region, buffers: Buffers) -> Tensor:
        means = x.new_zeros(*x.shape[:2], *self._sizes, dtype=torch.float64)
        for place, common, count in self._parts(region):
            total = channel_sums(crop(x, region, common), len(region))
            crop(means, whole(self._sizes), place).copy_(total / count)
        return means

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second

    def pull(
        self, x: Tensor, region: Region, result: Tensor, grad: Tensor, buffers: Buffers
    ) -> Tensor:
        total = buffers.like(x).zero_()
        for place, common, count in self._parts(region):
            share = crop(grad, whole(self._sizes), place) / count
            crop(total, region, common).add_(share.to(x.dtype))
        return total


def _indices(call: Call, pooled: Value) -> Value | None:
    """They count positions in the whole volume, which is gathered if they are ever used."""
    if not call.graph.may_gather:
        return None
    x = gathered(call.graph, call.x, f"{call.name} cannot be tiled: its indices are used.")
    function = call.function([call.x])
    op = Function(call.name, lambda t: function(t)[1], x.nbytes + 5 * pooled.nbytes)
    return call.graph.add(op, pooled.shape, torch.int64, wholes=[x])


def _add(call: Call, op: Pooling, spatial: Sequence[int]) -> Value:
    x = call.x
    if not x.dtype.is_floating_point:
        call.mixes(f"pools {x.dtype}")
    indices = 8 * math.prod(x.leading)
    op.workspace = (2 * x.voxel_bytes, x.voxel_bytes + indices + 12)
    op.time_per_voxel = 0.5 * math.prod(op.kernel) * max(math.prod(x.leading), 8)
    value = call.graph.add(op, (*x.leading, *spatial), x.dtype, [x])
    value.channels_last = x.shape[1] > 1
    return value


def _windows(call: Call) -> tuple[list[Window], list[int]]:
    call.expect_layer(3 if "3d" in call.name else 2)
    kernel = call.per_axis("kernel_size")
    options = call.per_axis("stride", kernel), call.per_axis("dilation", [1])
    windows = [*map(Window, kernel, *options, call.per_axis("padding", [0]))]
    sizes = zip(windows, call.x.spatial, strict=True)
    return windows, [window.count(size, window.before, call["ceil_mode"]) for window, size in sizes]


def _spans_all(x: Value, windows: Sequence[Window]) -> bool:
    """Whether the window is the volume. A small one may be so by chance, deep in a U-Net."""
    sizes = zip(windows, x.spatial, strict=True)
    covers = all((one.kernel, one.extent, one.before) == (size, size, 0) for one, size in sizes)
    return covers and x.volume and x.dtype.is_floating_point and max(x.spatial) > 4


@rule("max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(call: Call) -> Result:
    windows, spatial = _windows(call)
    if _spans_all(call.x, windows):
        value = pool_globally(call.graph, call.x, largest=True)
    else:
        value = _add(call, MaxPooling("max_pool", windows), spatial)
    return [value, _indices(call, value)] if call.name.endswith("indices") else value


@rule("avg_pool2d avg_pool3d")
def average_pool(call: Call) -> Result:
    windows, spatial = _windows(call)
    if _spans_all(call.x, windows) and not call["divisor_override"]:
        return pool_globally(call.graph, call.x, largest=False)
    op, shares = AveragePooling("avg_pool", windows), []
    for window, size, count in zip(windows, call.x.spatial, spatial, strict=True):
        starts = torch.arange(count, dtype=torch.float64) * window.stride - window.before
        margin = window.before if call["count_include_pad"] else 0
        counted = (starts + window.kernel).clamp(max=size + margin) - starts.clamp(min=-margin)
        shares.append(torch.ones_like(counted) if call["divisor_override"] else 1 / counted)
    shares[0] /= call["divisor_override"] or 1
    op.shares = shares
    return _add(call, op, spatial)


@rule("""adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    adaptive_max_pool2d adaptive_max_pool3d""")
def adaptive_pool(call: Call) -> Result:
    call.expect_layer(int(call.name[-2]))
    graph, x = call.graph, call.x
    spatial, largest = call.per_axis("output_size"), "max" in call.name
    if not x.dtype.is_floating_point:
        call.mixes(f"pools {x.dtype}")
    if math.prod(spatial) == 1:
        value = pool_globally(graph, x, largest)
    elif math.prod(spatial) <= _FEW_BINS and not largest:
        means = graph.add(BinMeans(x, spatial), (*x.leading, *spatial), torch.float64, [x])
        means = graph.compute("mean", lambda t: t.to(x.dtype), means)
        value = graph.add(Scattering(x), means.shape, x.dtype, [means])
    else:
        op = Bins(x.spatial, spatial, largest)
        op.workspace = (3 * x.voxel_bytes + 8 * math.prod(x.leading) * largest, 0)
        op.time_per_voxel = x.nbytes / math.prod(spatial)
        value = graph.add(op, (*x.leading, *spatial), x.dtype, [x])
    return [value, _indices(call, value)] if largest else value
