"""Max and average pooling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.volumes.graph import Gradients, Tile, Value, pull_through
from outsize.volumes.operators.calls import Call, Result, rule
from outsize.volumes.operators.statistics import pool_globally
from outsize.volumes.operators.windows import Sliding, Window, reframe, within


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


def _add(call: Call, op: Pooling, spatial: Sequence[int]) -> Value:
    x = call.x
    if not x.dtype.is_floating_point:
        call.refuse(f"pools {x.dtype}")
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


@rule("max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(call: Call) -> Result:
    windows, spatial = _windows(call)
    value = _add(call, MaxPooling("max_pool", windows), spatial)
    return [value, None] if call.name.endswith("indices") else value


@rule("avg_pool2d avg_pool3d")
def average_pool(call: Call) -> Result:
    windows, spatial = _windows(call)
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
    spatial, largest = call.per_axis("output_size"), "max" in call.name
    sizes = [*zip(call.x.spatial, spatial, strict=True)]
    if any(old % new for old, new in sizes):
        call.refuse(f"pools {list(call.x.spatial)} to {list(spatial)}, in windows of unequal size")
    windows = [Window(old // new, old // new, 1, 0) for old, new in sizes]
    if math.prod(spatial) == 1:
        value = pool_globally(call.graph, call.x, largest)
    elif largest:
        value = _add(call, MaxPooling("max_pool", windows), spatial)
    else:
        op = AveragePooling("avg_pool", windows)
        op.shares = [torch.full((new,), new / old, dtype=torch.float64) for old, new in sizes]
        value = _add(call, op, spatial)
    if value.volume:
        value.operator.is_global = True
    return [value, None] if largest else value
