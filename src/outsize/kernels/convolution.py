"""A convolution's stencil, bricks and schedule, and the launch of its kernels."""

import ctypes
import functools
import itertools
import math
import mmap
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.kernels.blocks import Block, Grid, blocks_for, grids_for
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import (
    CHANNEL_BYTES,
    Bricks,
    Convolve,
    Correlate,
    Deactivate,
    Moments,
    Pack,
    View,
    Window,
    words,
)
from outsize.kernels.launch import launch, load
from outsize.kernels.target import Target, host
from outsize.kernels.threads import current_team

# Describe a convolution, or its transpose, as the taps that each result reads.


class Phase(NamedTuple):
    """The results at `spread * p + remainder`. Each reads the input at `step * p + shift`."""

    remainder: int
    taps: tuple[int, ...]  # places in the filter
    shifts: tuple[int, ...]  # rising


class Axis(NamedTuple):
    size: int  # of the results
    filter: int
    step: int
    phases: tuple[Phase, ...]

    @classmethod
    def forward(cls, size: int, filter: int, stride: int, dilation: int, before: int) -> "Axis":
        shifts = tuple(tap * dilation - before for tap in range(filter))
        return cls(size, filter, stride, (Phase(0, tuple(range(filter)), shifts),))

    @classmethod
    def transposed(cls, size: int, filter: int, stride: int, dilation: int, before: int) -> "Axis":
        phases = []
        for remainder in range(stride):
            gaps = {tap: remainder + before - tap * dilation for tap in reversed(range(filter))}
            shifts = {tap: gap // stride for tap, gap in gaps.items() if gap % stride == 0}
            phases.append(Phase(remainder, tuple(shifts), tuple(shifts.values())))
        return cls(size, filter, 1, tuple(phases))

    @property
    def spread(self) -> int:
        return len(self.phases)

    @property
    def positions(self) -> int:
        return -(-self.size // self.spread)

    @property
    def start(self) -> int:
        return min(shift for phase in self.phases for shift in phase.shifts)

    @property
    def span(self) -> int:
        return max(shift for phase in self.phases for shift in phase.shifts) - self.start + 1

    @property
    def layers(self) -> int:
        """How many of the `step` interleaved subsequences of the input are staged."""
        return min(self.step, self.span)

    @property
    def halo(self) -> int:
        """How much longer each of those is than the results."""
        return (self.span - 1) // self.step

    @property
    def is_dense(self) -> bool:
        """Whether neighbouring results and neighbouring taps both read neighbouring inputs."""
        return self.step == self.spread == 1 and self.span == self.filter


class Stencil(NamedTuple):
    samples: int
    groups: int
    inputs: int  # channels in a group
    outputs: int
    z: Axis
    y: Axis
    x: Axis

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """Of one group."""
        return self.outputs, self.inputs, self.z.filter, self.y.filter, self.x.filter

    @property
    def layers(self) -> int:
        """In one staged plane."""
        return self.inputs * self.y.layers * self.x.layers

    def phases(self) -> list[tuple[Phase, Phase, Phase]]:
        return list(itertools.product(self.z.phases, self.y.phases, self.x.phases))

    def taps(self, phases: tuple[Phase, Phase, Phase], window: Window) -> NDArray[np.int64]:
        """Return each tap's (plane, offset in bytes), by channel and the three axes."""
        z, y, x = (
            np.array(phase.shifts, np.int64) - axis.start
            for phase, axis in zip(phases, (self.z, self.y, self.x), strict=True)
        )
        channel, z, y, x = np.ix_(np.arange(self.inputs), z, y, x)
        layer = (y % self.y.step * self.x.layers + x % self.x.step) * self.inputs + channel
        inside = y // self.y.step * window.pitch + x // self.x.step
        return np.stack(np.broadcast_arrays(z, layer * window.layer_bytes + 4 * inside), axis=-1)


# Cut a convolution into bricks whose staged planes stay in the second-level cache.

LINE_BYTES = 64
_CACHE_BYTES = 448 << 10
_RING_BYTES = 1 << 20  # for so many channels that no brick fits the cache
_MANY = 32  # channels
_LAYER_FLOATS = 12 << 10
_LONGEST_ROW = 512


def cut(
    stencil: Stencil, *, sheets: int, wanted: int, rows: int, units: tuple[int, int] = (1, 1)
) -> Bricks:
    """Leave room for `sheets` planes of results, and make `wanted` bricks if that costs little.

    A brick has at least about `rows` rows, and multiples of `units` rows and columns.
    """
    z, y, x = stencil.z, stencil.y, stencil.x
    area = min(_CACHE_BYTES // (4 * (z.span * stencil.layers + sheets)), _LAYER_FLOATS)
    rows = min(y.positions, max(rows, 8, units[0]))
    longest = min(max(area // (rows + y.halo) - x.halo, 32, 2 * x.halo), _LONGEST_ROW)
    if stencil.inputs >= _MANY:
        most = _RING_BYTES // (4 * z.span * stencil.layers) - 40  # less what pads a layer
        if (rows + y.halo) * (min(longest, x.positions) + x.halo) > most:
            longest = 16
            rows = max(min(most // (min(longest, x.positions) + x.halo) - y.halo, rows), 1)
    columns = _even_share(x.positions, longest, units[1])
    rows = _even_share(y.positions, max(area // (columns + x.halo) - y.halo, rows), units[0])
    down, across = -(-y.positions // rows), -(-x.positions // columns)
    piles = stencil.samples * stencil.groups * down * across
    fewest = 1 if stencil.outputs > _MANY else 4 * z.halo  # Many outputs outweigh the staging.
    planes = _even_share(z.positions, max(-(-z.positions * piles // wanted), fewest), 1)
    deep = -(-z.positions // planes)
    whole = z.positions, y.positions, x.positions
    return Bricks(piles * deep, stencil.groups, *whole, planes, rows, columns, deep, down, across)


def window_of(stencil: Stencil, bricks: Bricks, *, aligned: bool, slack: int) -> Window:
    """`slack` floats after a layer's rows may be read, for results that are thrown away."""
    z, y, x = stencil.z, stencil.y, stencil.x
    columns = bricks.columns + x.halo
    pitch = odd_lines(4 * columns) // 4 if aligned else columns
    layer_bytes = odd_lines(4 * ((bricks.rows + y.halo) * pitch + slack))
    return Window(
        stencil.inputs,
        *(z.start, y.start, x.start),
        *(z.step, y.step, x.step),
        *(z.span, y.layers, x.layers),
        *(y.halo, columns, pitch, layer_bytes, stencil.layers * layer_bytes),
    )


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def odd_lines(size: int) -> int:
    """Round bytes up to an odd number of cache lines: such strides spread over the whole cache."""
    return (-(-size // LINE_BYTES) | 1) * LINE_BYTES


def _even_share(size: int, most: int, unit: int) -> int:
    """Return the multiple of `unit` that cuts `size` most evenly into pieces of about `most`."""
    pieces = -(-size // max(most - most % unit, unit))
    return round_up(-(-size // pieces), unit)


# Decide how a convolution runs: its block of registers, its bricks and its scratch memory.

_RUN = 216  # Longer sums round more, and their weights leave the first-level cache.
_SHARES = 64
_TOTALS_BYTES = 2 << 20


class Schedule(NamedTuple):
    fields: dict[str, Any]  # of the job: all that does not depend on the operands
    order: NDArray[np.int64]  # where each weight that the kernel reads, or writes, is found
    tables: tuple[NDArray[np.int64], ...]  # the memory that `fields` points to


def schedule_convolve(stencil: Stencil, target: Target, threads: int) -> Schedule:
    """`order` indexes one output's weights, as (inputs, *filter)."""
    blocks = blocks_for(target)
    block = min(blocks, key=lambda block: _block_cost(stencil, block, target))
    tall, sheets = block.reach > 1, block.channels * stencil.x.spread
    units = (block.vectors, target.lanes) if tall else (1, 1)
    bricks = cut(stencil, sheets=sheets, wanted=8 * threads, rows=4 * stencil.y.halo, units=units)
    slack = (block.vectors + 1) * target.lanes
    window = window_of(stencil, bricks, aligned=tall, slack=target.lanes)
    phases = stencil.phases()
    pairs = [stencil.taps(phase, window)[:, :, :: block.reach].reshape(-1, 2) for phase in phases]
    taps, bounds = np.concatenate(pairs), np.cumsum([0, *map(len, pairs)])
    sheet_bytes = odd_lines(4 * (bricks.rows * window.pitch + slack))
    fields = {
        "bricks": bricks,
        "window": window,
        "channels": stencil.outputs,
        "taps": taps.ctypes.data,
        "tap_count": len(taps),
        "phases": bounds.ctypes.data,
        "spread_z": stencil.z.spread,
        "spread_y": stencil.y.spread,
        "spread_x": stencil.x.spread,
        "block": blocks.index(block),
        "block_channels": block.channels,
        "block_vectors": block.vectors,
        "block_reach": block.reach,
        "run": len(taps) if tall else _RUN,
        "sheet_bytes": sheet_bytes,
    } | lay_out(
        round_up(window.planes * window.plane_bytes + 4 * slack, LINE_BYTES),
        table_at=8 * len(taps),
        results_at=sheets * sheet_bytes,
    )
    places = tuple(tuple(axis.taps for axis in phase) for phase in phases)
    return Schedule(fields, _packing(stencil.weight_shape[1:], places, block.reach), (taps, bounds))


@functools.lru_cache(maxsize=512)
def schedule_correlate(stencil: Stencil, target: Target) -> Schedule:
    """`order` indexes one group's totals. Threads have no say, since bricks decide the rounding.

    With few channels, the filter's rows become lagging copies of the gradient, so that each vector
    of the input that is loaded serves them all.
    """
    grids, y = grids_for(target), stencil.y
    rows = y.halo * (12 if stencil.layers == 1 else 4)
    bricks = cut(stencil, sheets=stencil.outputs, wanted=_SHARES, rows=rows)
    choices = [(grid, lags) for grid in grids for lags in (1, y.filter if y.step == 1 else 1)]
    grid, lags = min(choices, key=lambda choice: _grid_cost(stencil, bricks.rows, target, *choice))
    window = window_of(stencil, bricks, aligned=False, slack=target.lanes)
    [phase] = stencil.phases()
    taps = _fill_up(stencil.taps(phase, window)[:, :, ::lags].reshape(-1, 2), grid.rights)
    margin, row_bytes = y.halo if lags > 1 else 0, 4 * window.pitch
    sheet_bytes = odd_lines((bricks.rows + 2 * margin) * row_bytes + 4 * target.lanes)
    pairs = [
        (channel * sheet_bytes + margin * row_bytes, (shift - y.start) * row_bytes)
        for channel in range(stencil.outputs)
        for shift in phase[1].shifts[:lags]
    ]
    lefts = _fill_up(np.array(pairs, np.int64), grid.lefts)
    totals_bytes = 8 * stencil.groups * len(lefts) * len(taps)
    folded = round_up(grid.lefts * grid.rights, target.lanes)
    fields = {
        "bricks": bricks,
        "window": window,
        "shares": min(bricks.total, _SHARES, max(_TOTALS_BYTES // totals_bytes, 4)),
        "channels": stencil.outputs,
        "taps": taps.ctypes.data,
        "tap_count": len(taps),
        "lefts": lefts.ctypes.data,
        "left_count": len(lefts),
        "margin": margin,
        "grid": grids.index(grid),
        "grid_lefts": grid.lefts,
        "grid_rights": grid.rights,
        "sheet_bytes": sheet_bytes,
    } | lay_out(
        window.planes * window.plane_bytes,
        table_at=8 * (len(taps) + len(lefts)),
        results_at=4 * folded,
        sums_at=4 * target.lanes * folded,
        sheets_at=stencil.outputs * sheet_bytes,
    )
    return Schedule(fields, _unpacking(stencil.weight_shape, lags, len(taps)), (taps, lefts))


def _block_cost(stencil: Stencil, block: Block, target: Target) -> float:
    """Estimate the cycles per tap and plane."""
    y, x = stencil.y, stencil.x
    if block.reach == 1:
        blocks = -(-y.positions * (x.positions + x.halo) // (block.vectors * target.lanes))
    elif stencil.inputs >= _MANY and stencil.outputs >= 8:  # Tall bricks would be too large.
        return math.inf
    elif y.is_dense and y.filter % block.reach == 0:
        blocks = -(-y.positions // block.vectors) * -(-x.positions // target.lanes)
    else:
        return math.inf
    return -(-stencil.outputs // block.channels) * blocks * block.cycles(target) / block.reach


def _grid_cost(stencil: Stencil, rows: int, target: Target, grid: Grid, lags: int) -> float:
    lefts, rights = stencil.outputs * lags, math.prod(stencil.weight_shape[1:]) // lags
    length = rows + (stencil.y.halo if lags > 1 else 0)
    return -(-lefts // grid.lefts) * -(-rights // grid.rights) * length * grid.cycles(target)


def lay_out(ring_bytes: int, **sizes: int) -> dict[str, int]:
    """Place named areas after the ring, each on a cache line."""
    lengths = (round_up(size, LINE_BYTES) for size in sizes.values())
    starts = itertools.accumulate(lengths, initial=ring_bytes)
    return dict(zip([*sizes, "scratch_bytes"], starts, strict=True))


def _packing(
    shape: tuple[int, ...], phases: tuple[tuple[tuple[int, ...], ...], ...], reach: int
) -> NDArray[np.int64]:
    """Order one output's weights for `Convolve`."""
    places, packed = np.arange(math.prod(shape)).reshape(shape), []
    for z, y, x in phases:
        own = places[:, list(z)][:, :, list(y)][..., list(x)]
        own = own.reshape(shape[0], len(z), len(y) // reach, reach, len(x))
        packed.append(own.swapaxes(3, 4).ravel())
    return np.concatenate(packed)


@functools.cache
def _unpacking(shape: tuple[int, ...], lags: int, tap_count: int) -> NDArray[np.int64]:
    """Find each weight among the totals of `Correlate`."""
    outputs, inputs, planes, rows, columns = shape
    lefts = np.arange(outputs * lags).reshape(outputs, 1, 1, lags, 1)
    taps = np.arange(math.prod(shape[1:]) // lags).reshape(inputs, planes, rows // lags, columns)
    return (lefts * tap_count + taps).ravel()


def _fill_up(rows: NDArray[np.int64], unit: int) -> NDArray[np.int64]:
    """Repeat the last row up to a multiple of `unit`."""
    return rows[np.minimum(np.arange(round_up(len(rows), unit)), len(rows) - 1)]


# Run the convolution kernels on arrays that the caller has checked and keeps alive.

PACKED_BYTES = 8 << 20
"""More weights than this are packed, and used, for some output channels at a time."""
_FEW_TAPS = 1024  # Schedules with more are too large to keep.
_WORTH_SHARING = 1 << 15  # floats
_ENTRY = np.dtype([("address", "i8"), ("strides", "i8", 3), ("factors", "f4", 4)])
assert _ENTRY.itemsize == CHANNEL_BYTES
_kept = threading.local()


class Array(NamedTuple):
    """The memory of a `View`."""

    entries: NDArray[Any]  # by sample and channel
    size: tuple[int, ...]

    @classmethod
    def at(cls, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Array":
        """Of floats that are read as they are. `strides` count floats."""
        entries = _entries(shape[:2], strides).copy()
        entries["address"] += address
        return cls(entries, shape[2:])

    @property
    def has_dense_rows(self) -> bool:
        return bool((self.entries["strides"][..., 2] == 4).all())

    def view(self, channel: int = 0) -> View:
        table = self.entries.ctypes.data + channel * CHANNEL_BYTES
        return View(table, self.entries.shape[1] * CHANNEL_BYTES, *self.size)


@functools.lru_cache(maxsize=64)
def _entries(shape: tuple[int, int], strides: tuple[int, ...]) -> NDArray[Any]:
    entries, (samples, channels) = np.empty(shape, _ENTRY), np.indices(shape, sparse=True)
    entries["address"] = 4 * (samples * strides[0] + channels * strides[1])
    entries["strides"] = [4 * stride for stride in strides[2:]]
    entries["factors"] = 1, -0.0, -np.inf, 1
    return entries


class Operands(NamedTuple):
    source: Array
    weights: NDArray[np.float32]  # with the axes (groups, outputs, inputs, *filter)
    bias: int  # an address, or 0
    add: Array | None
    out: Array

    def portions(self, most: int) -> Iterator[tuple["NDArray[np.float32]", View, View, int]]:
        """The weights, `out`, `add` and bias of `most` output channels at a time."""
        for at in range(0, self.weights.shape[1], most):
            add = View() if self.add is None else self.add.view(at)
            bias = self.bias and self.bias + 4 * at
            yield self.weights[:, at : at + most], self.out.view(at), add, bias


def convolve(stencil: Stencil, operands: Operands) -> None:
    threads, taps = current_team().size, math.prod(stencil.weight_shape[1:])
    most = max(PACKED_BYTES // (4 * taps * 24), 1) * 24 if stencil.groups == 1 else stencil.outputs
    prepare = _prepare if taps <= _FEW_TAPS else _prepare.__wrapped__
    for weights, out, add, bias in operands.portions(most):
        portion = stencil._replace(outputs=weights.shape[1])
        schedule, tables = prepare(portion, host(), threads, weights.strides)
        fields, packed = schedule.fields, pack(weights, *tables)
        parts = min(threads, fields["bricks"].total)
        cursor, area = scratch(parts * fields["scratch_bytes"])
        job = Convolve(operands.source.view(), out, add, packed, bias, area, cursor, **fields)
        run(Kernel("convolve"), job, parts)


@functools.lru_cache(maxsize=256)
def _prepare(
    stencil: Stencil, target: Target, threads: int, strides: tuple[int, ...]
) -> tuple[Schedule, tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]]:
    """The schedule, and what `pack` needs for weights with these strides."""
    fields, order, (_, bounds) = schedule = schedule_convolve(stencil, target, threads)
    rows = _fill_up(np.arange(stencil.outputs), fields["block_channels"]) * strides[1]
    rows = np.arange(stencil.groups)[:, None] * strides[0] + rows
    rows = rows.reshape(stencil.groups, -1, fields["block_channels"])
    places = offsets(stencil.weight_shape[1:], strides[2:]).take(order)
    return schedule, (rows, places, bounds * fields["block_reach"])


def offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[np.int64]:
    """Of each element of an array, in bytes."""
    steps = [np.arange(size) * stride for size, stride in zip(shape, strides, strict=True)]
    return functools.reduce(np.add.outer, steps)


def pack(
    weights: NDArray[np.float32],
    rows: NDArray[np.int64],
    taps: NDArray[np.int64],
    bounds: NDArray[np.int64],
    mix: tuple[NDArray[np.int64], NDArray[np.float32]] | None = None,
) -> int:
    """Return an address that is good until this thread packs again. See `Pack`."""
    points = len(mix[1]) if mix else 1
    size = rows.size * taps.size * points
    parts = min(current_team().size, size // _WORTH_SHARING + 1)
    packed = _reserve("packed", max(4 * size, PACKED_BYTES))
    tables = taps.ctypes.data, bounds.ctypes.data, len(bounds) - 1
    groups, blocks, channels = rows.shape
    job = Pack(
        weights.ctypes.data, packed, rows.ctypes.data, groups, blocks, channels, *tables, points
    )
    if mix:
        places, factors = mix
        area = round_up(4 * places.size * int(np.diff(bounds).max()) * channels, LINE_BYTES)
        job = job._replace(terms=places.size, places=places.ctypes.data)
        job = job._replace(
            factors=factors.ctypes.data, scratch=scratch(parts * area)[1], scratch_bytes=area
        )
    run(Kernel("pack"), job, parts)
    return packed


def moments(source: Array) -> NDArray[np.float64]:
    """Sum each channel's deviations from its first value, and their squares. Rows are dense."""
    sums = np.empty((*source.entries.shape, source.size[0], 2))
    job = Moments(source.view(), source.entries.size, sums.ctypes.data)
    return _summed(Kernel("moments"), job, sums)


def deactivate(source: Array, grad: Array, out: Array) -> NDArray[np.float64]:
    """Return the gradients of each channel's scale, shift and slope. Rows are dense."""
    samples, channels = source.entries.shape
    sums = np.empty((samples, channels, source.size[0], 3))
    job = Deactivate(source.view(), grad.view(), out.view(), samples, channels, sums.ctypes.data)
    return _summed(Kernel("deactivate"), job, sums)


def _summed(kernel: Kernel, job: Moments | Deactivate, sums: NDArray[Any]) -> NDArray[np.float64]:
    floats = math.prod(sums.shape[:3]) * job.source.height * job.source.width
    run(kernel, job, min(floats // _WORTH_SHARING + 1, 4 * current_team().size))
    with np.errstate(invalid="ignore"):
        totals: NDArray[np.float64] = np.moveaxis(sums.sum(axis=2), -1, 0)
    return totals


def correlate(stencil: Stencil, source: Array, grad: Array) -> NDArray[np.float64]:
    """Return the gradient of `convolve`'s weights, with one row per group."""
    schedule = schedule_correlate(stencil, host())
    fields = schedule.fields
    parts = min(current_team().size, fields["shares"])
    totals = np.zeros(
        (fields["shares"], stencil.groups, fields["left_count"] * fields["tap_count"])
    )
    cursor, area = scratch(parts * fields["scratch_bytes"])
    job = Correlate(source.view(), grad.view(), totals.ctypes.data, area, cursor, **fields)
    run(Kernel("correlate"), job, parts)
    with np.errstate(invalid="ignore"):  # Opposite infinities make a NaN, as they do in torch.
        gradient: NDArray[np.float64] = totals.sum(axis=0).take(schedule.order, axis=1)
    return gradient


def scratch_bytes(stencil: Stencil, *, of_weights: bool = False) -> int:
    """What one thread needs for a convolution, or for the gradient of its weights."""
    if of_weights:
        return int(schedule_correlate(stencil, host()).fields["scratch_bytes"])
    return int(schedule_convolve(stencil, host(), 1).fields["scratch_bytes"])


def run(kernel: Kernel, job: tuple[Any, ...], parts: int) -> int:
    """Return the job's flags."""
    load(kernel, apart=True)  # The compiler would not fit in the caller's memory budget.
    return launch(kernel, [(words(job), parts)])[0]


def scratch(size: int) -> tuple[int, int]:
    """Return the addresses of a zero word and of `size` bytes, good until this thread's next."""
    address = _reserve("scratch", size + LINE_BYTES)
    ctypes.c_int64.from_address(address).value = 0
    return address, address + LINE_BYTES


def _reserve(name: str, size: int) -> int:
    """The memory is kept, since fresh pages would cost more than a small tile's convolution."""
    if len(getattr(_kept, name, ())) < size:
        setattr(_kept, name, None)
        setattr(_kept, name, np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8))
    return int(getattr(_kept, name).ctypes.data)
