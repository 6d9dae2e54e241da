"""Operators that take each voxel from one or two places per axis: crops, borders and resizing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.devices.choice import HOST, is_gpu
from outsize.errors import ArgumentError
from outsize.torch_private import schema_of
from outsize.volumes import direct
from outsize.volumes.buffers import is_channels_last
from outsize.volumes.graph import Gradients, Indices, Operator, Tile, Value
from outsize.volumes.grids import Link, stretch
from outsize.volumes.operators.calls import Call, Result, rule
from outsize.volumes.operators.layouts import layout, look_up
from outsize.volumes.operators.local import local, named_dims
from outsize.volumes.operators.shapes import pad_constant
from outsize.volumes.regions import lengths

_Tap = tuple[Indices, Tensor | None]


class Taps(NamedTuple):
    """For each position along an axis of the result, the positions in the input that it blends."""

    first: Indices
    second: Indices
    link: Link
    weight: Tensor | None = None
    """Of `second`."""


def _from(positions: Indices, link: Link | None = None) -> Taps:
    """`link` is needed unless the positions are evenly spaced."""
    step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
    return Taps(positions, positions, link or Link(step, int(positions[:1].sum())))


class Sampling(Operator):
    """Taps are worked out once for the whole axis, so no tile can round differently."""

    views = True

    def __init__(self, name: str, taps: Sequence[Taps], x: Value) -> None:
        self.name, self._taps = name, taps
        if not all(tap.weight is None and _is_range(tap.first) for tap in taps):
            self.workspace = (0, 3 * x.voxel_bytes)
            self.time_per_voxel, self.time_per_call = 0.8 * x.voxel_bytes, 250_000

    def padded(self, x: list[Indices], result: list[Indices]) -> tuple[list[Indices], ...]:
        return x, [*map(np.maximum, x, result)]

    def footprint(self, at: int, axis: int, start: Indices, stop: Indices) -> tuple[Indices, ...]:
        first, second, *_ = self._taps[axis]
        edges = np.stack([start, stop], axis=1).ravel()
        lowest = np.minimum.reduceat(np.append(first, 0), edges)[::2]
        return lowest, np.maximum.reduceat(np.append(second, 0), edges)[::2] + 1

    def link(self, at: int, axis: int) -> Link:
        return self._taps[axis].link

    def _local_taps(self, tile: Tile, axis: int, like: Tensor, dim: int) -> list[_Tap]:
        first, second, _, weight = self._taps[axis]
        span, origin = slice(*tile.region[axis]), tile.regions[0][axis][0]
        if weight is None:
            return [(first[span] - origin, None)]
        blend = tile.near(weight[span]).to(like.dtype).view(-1, *[1] * (like.ndim - dim - 1))
        return [(first[span] - origin, 1 - blend), (second[span] - origin, blend)]

    def _in_memory_order(self, x: Tensor) -> tuple[Tensor, bool]:
        moved = x.ndim == len(self._taps) + 2 and is_channels_last(x)
        return x.movedim(1, -1) if moved else x, moved

    def run(self, tile: Tile) -> Tensor:
        (x, moved), axes = self._in_memory_order(tile.inputs[0]), len(self._taps)
        for axis in reversed(range(axes)):  # The slowest to gather goes while there is least.
            dim = x.ndim - axes - moved + axis
            (first, share), *others = self._local_taps(tile, axis, x, dim)
            if not others and _is_range(first):
                x = x.narrow(dim, int(first[0]), len(first))
                continue
            result = _gather(tile, x, dim, first)
            if share is not None:
                result.mul_(share).addcmul_(_gather(tile, x, dim, others[0][0]), 1 - share)
            x = result
        return x.movedim(-1, 1) if moved else x

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        (grad, moved), axes = self._in_memory_order(grad), len(self._taps)
        for axis, length in enumerate(lengths(tile.regions[0])):
            dim = grad.ndim - axes - moved + axis
            taps = self._local_taps(tile, axis, grad, dim)
            if len(taps) == 1 and _is_range(taps[0][0]) and length == grad.shape[dim]:
                continue
            total = _resized(tile, grad, dim, length).zero_()
            for positions, share in taps:
                part = grad
                if share is not None:
                    part = torch.mul(grad, share, out=tile.buffers.take(grad.shape, grad.dtype))
                total.index_add_(dim, tile.near(torch.from_numpy(positions)), part)
            grad = total
        return [grad.movedim(-1, 1) if moved else grad]


class Doubling(Sampling):
    """Trilinear resizing to twice the size: a transposed convolution that repeats the border."""

    views, fills_target = False, True

    def __init__(self, name: str, taps: Sequence[Taps], x: Value) -> None:
        super().__init__(name, taps, x)
        self.workspace, self.time_per_voxel = (4 * x.voxel_bytes, 0), 0.2 * x.voxel_bytes
        self.time_per_call = 700_000
        line = torch.tensor([0.25, 0.75, 0.75, 0.25], dtype=x.dtype, device=HOST)
        self._weight = (line[:, None, None] * line[:, None] * line).expand(x.shape[1], 1, 4, 4, 4)

    def _settings(self, tile: Tile) -> tuple[list[tuple[int, int]], dict[str, Any]]:
        """How often the input's border is repeated on each side, and the convolution's options."""
        repeats, padding = [], []
        for (a, b), (first, last), size in zip(
            tile.region, tile.regions[0], tile.value.spatial, strict=True
        ):
            repeats.append((int(a == 0), int(b == size)))
            padding.append((a + 1 - 2 * (first - (a == 0)), 2 * (last + (b == size)) + 1 - b))
        return repeats, {"padding": padding, "stride": (2, 2, 2), "groups": len(self._weight)}

    def run(self, tile: Tile) -> Tensor:
        (x,), (repeats, options) = tile.inputs, self._settings(tile)
        if any(amounts := [side for sides in repeats[::-1] for side in sides]):
            x = torch.nn.functional.pad(x, amounts, "replicate")
        return direct.conv_input_grad(x, self._weight, out=tile.empty(), **options)

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        repeats, options = self._settings(tile)
        total = direct.conv(grad, self._weight, **options)
        for dim, (before, after) in enumerate(repeats, 2):
            if before:
                total.select(dim, 1).add_(total.select(dim, 0))
            if after:
                total.select(dim, -2).add_(total.select(dim, -1))
            total = total.narrow(dim, before, total.shape[dim] - before - after)
        return [total]


def _is_range(positions: Indices) -> bool:
    return bool((np.diff(positions) == 1).all())


def _resized(tile: Tile, x: Tensor, dim: int, length: int) -> Tensor:
    return tile.buffers.take((*x.shape[:dim], length, *x.shape[dim + 1 :]), x.dtype)


def _gather(tile: Tile, x: Tensor, dim: int, positions: Indices) -> Tensor:
    result = _resized(tile, x, dim, len(positions))
    return torch.index_select(x, dim, tile.near(torch.from_numpy(positions)), out=result)


def _sample(call: Call, taps: Sequence[Taps], wraps: bool = False) -> Value:
    op, x = Sampling(call.name, taps, call.x), call.x
    op.wraps = wraps
    return call.graph.add(op, (*x.leading, *(len(tap.first) for tap in taps)), x.dtype, [x])


@rule("slice narrow flip roll repeat_interleave")
def along_one_axis(call: Call) -> Result:
    """Each of the axes that the call names is rearranged by itself."""
    x, names = call.x, call.named.keys() & {"dim", "dims"}
    if len(call.values) > 1 or not any(call[name] not in (None, []) for name in names):
        call.mixes()
    axes = [dim - len(x.leading) for dim in named_dims(call, len(x.shape))]
    if axes[-1] < 0:
        return local(call)
    if axes[0] < 0:
        call.mixes("moves channels and positions in one call")
    taps = [_from(np.arange(size)) for size in x.spatial]
    for axis in axes:
        taps[axis] = _rearranged(call, axis, x.spatial[axis])
    return _sample(call, taps, wraps=call.name == "roll")


def _rearranged(call: Call, axis: int, size: int) -> Taps:
    positions = np.arange(size)
    if call.name == "flip":
        return _from(positions[::-1])
    if call.name == "slice":
        return _from(positions[call["start"] : call["end"] : call["step"]])
    if call.name == "repeat_interleave":
        return _from(positions.repeat(call["repeats"]), stretch(1 / max(call["repeats"], 1)))
    if call.name == "roll":
        rank, moves = len(call.x.shape), zip(call["shifts"], call["dims"], strict=True)
        shift = sum(by for by, dim in moves if dim % rank == len(call.x.leading) + axis)
        return _from(positions - ((shift + size // 2) % size - size // 2))
    start = call["start"] % size
    if start + call["length"] > size:
        raise call.mismatch([[start + call["length"]], call.x.spatial])
    return _from(positions[start : start + call["length"]])


@rule("index index_select", also_views=True)
def index(call: Call) -> Result:
    x, *keys = call.values
    before = call["dim"] % len(x.shape) if call.name == "index_select" else None
    if x.volume and not any(layout(key)[0].volume for key in keys):
        if before is None:  # A mask takes up an axis for each of its own.
            masks = [key for key in keys if key.dtype in (torch.bool, torch.uint8)]
            before = len(call["indices"]) - 1 + sum(len(mask.shape) - 1 for mask in masks)
        if before < len(x.leading):
            return local(call)
    elif len(keys) == 1 and layout(keys[0])[0].volume and before == 0:
        schema = schema_of(torch.ops.aten.index.Tensor)
        return look_up(Call(call.graph, "index", schema, (x, keys), {}), keys[0])
    elif layout(keys[0])[0].volume and call.named.get("indices") == keys[:1]:
        return look_up(call, keys[0])
    return call.mixes("picks along a spatial axis")


@rule("pad constant_pad_nd reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d")
def pad(call: Call) -> Result:
    implied = {"con": "constant", "ref": "reflect", "rep": "replicate"}
    mode, amounts = call.named.get("mode") or implied[call.name[:3]], call.args[1]
    if mode == "constant":
        return pad_constant(call, amounts, call["value"] or 0)
    if len(amounts) > 2 * call.graph.axes:
        call.mixes(f"pads channels in {mode} mode")
    amounts = [*amounts, *[0] * (2 * call.graph.axes - len(amounts))]
    taps = []
    for size, before, after in zip(call.x.spatial, amounts[-2::-2], amounts[::-2], strict=True):
        if max(before, after) > {"reflect": size - 1, "circular": size}.get(mode, math.inf):
            raise ArgumentError(f"{mode} padding of {before, after} is too wide for {size} voxels.")
        positions = np.arange(-before, size + after)
        if mode == "reflect":
            positions = size - 1 - abs(size - 1 - abs(positions))
        elif mode == "replicate":
            positions = positions.clip(0, size - 1)
        elif min(before, after) < 0 < max(before, after):
            call.mixes("both crops and wraps one axis")
        taps.append(_from(positions, Link(1, -before)))
    return _sample(call, taps, wraps=mode == "circular")


@rule(
    """upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_bilinear2d upsample_trilinear3d""",
    also_whole=True,
)
def resize(call: Call) -> Result:
    axes, x = int(call.name[-2]), call.x
    call.expect_layer(axes)
    if "scale_factors" in call.named:
        scales = call["scale_factors"] or [None] * axes
    else:
        scales = [call[f"scales_{axis}"] for axis in "dhw"[-axes:]]
    sizes = call["output_size"] or [int(n * by) for n, by in zip(x.spatial, scales, strict=True)]
    if "nearest" in call.name:
        taps = [_nearest(call, axis, sizes, scale) for axis, scale in enumerate(scales)]
    elif not x.dtype.is_floating_point:
        call.refuse(f"blends {x.dtype}; convert the volume to floats first")
    else:
        real = np.float64 if x.dtype == torch.float64 else np.float32
        corners = call["align_corners"]
        taps = [
            _linear(*axis, corners, real) for axis in zip(x.spatial, sizes, scales, strict=True)
        ]
        doubles = [*sizes] == [2 * n for n in x.spatial] and {*scales} <= {None, 2} and not corners
        is_ours = x.dtype == torch.float32 and not (is_gpu(call.graph.device) or x.channels_last)
        if doubles and axes == 3 and is_ours:
            return call.graph.add(Doubling(call.name, taps, x), (*x.leading, *sizes), x.dtype, [x])
    return _sample(call, taps)


def _nearest(call: Call, axis: int, sizes: Sequence[int], scale: float | None) -> Taps:
    """Torch's rounding has special cases, so ask it where a ramp's voxels go.

    They depend on the dtype, and on whether an image's height and width add up to more than 128.
    """
    old, new = call.x.spatial[axis], sizes[axis]
    others = [min(sizes[1 - axis], 128)] if len(sizes) == 2 else [1, 1]
    dtype = torch.float64 if call.x.dtype == torch.float64 else torch.float32
    ramp = torch.arange(old, dtype=dtype).view(1, 1, old, *[1] * len(others))
    moved = getattr(torch.ops.aten, call.name).default(ramp, [new, *others], scale)
    positions = moved.view(new, math.prod(others))[:, 0].long().numpy()
    steps = np.unique(np.diff(positions))
    is_even = len(steps) == 1 and steps[0] > 0
    return _from(positions, None if is_even else stretch(1 / scale if scale else old / new))


def _linear(old: int, new: int, scale: float | None, corners: bool, real: Any) -> Taps:
    if old == new:
        return _from(np.arange(old))
    link = stretch(1 / scale if scale else old / new)
    if corners:
        link = Link((old - 1) / (new - 1)) if min(old, new) > 1 else link
        source = real(old - 1) / real(max(new - 1, 1)) * np.arange(new, dtype=real)
    else:
        step = real(1 / scale) if scale else real(old) / real(new)
        source = (float(step) * (np.arange(new) + 0.5) - 0.5).astype(real).clip(min=0)
    first = source.astype(np.int64).clip(max=old - 1)
    weight = torch.from_numpy((source - first).clip(0, 1))
    return Taps(first, (first + 1).clip(max=old - 1), link, weight)
