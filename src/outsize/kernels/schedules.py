"""Decide how a convolution runs: its block of registers, its bricks and its scratch memory."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.kernels.blocks import Block, Grid, blocks_for, grids_for
from outsize.kernels.bricks import LINE_BYTES, cut, odd_lines, round_up, window_of
from outsize.kernels.stencils import Stencil
from outsize.kernels.target import Target

_SHARES = 64
_TOTALS_BYTES = 2 << 20


class Schedule(NamedTuple):
    fields: dict[str, Any]  # of the job: all that does not depend on the operands
    order: NDArray[np.int64]  # where each weight that the kernel reads, or writes, is found
    tables: tuple[NDArray[np.int64], ...]  # the memory that `fields` points to


@functools.lru_cache(maxsize=512)
def schedule_convolve(stencil: Stencil, target: Target, threads: int) -> Schedule:
    """`order` indexes one group's weights, as (outputs, inputs, *filter)."""
    blocks = blocks_for(target)
    block = min(blocks, key=lambda block: _block_cost(stencil, block, target))
    tall, sheets = block.reach > 1, block.channels * stencil.x.spread
    units = (block.vectors, target.lanes) if tall else (1, 1)
    bricks = cut(stencil, sheets=sheets, wanted=8 * threads, rows=4 * stencil.y.halo, units=units)
    slack = (block.vectors + 1) * target.lanes
    window = window_of(stencil, bricks, aligned=tall, slack=slack)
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
        "sheet_bytes": sheet_bytes,
    } | _lay_out(
        window.planes * window.plane_bytes, table_at=8 * len(taps), results_at=sheets * sheet_bytes
    )
    places = tuple(tuple(axis.taps for axis in phase) for phase in phases)
    return Schedule(fields, _packing(stencil.weight_shape, places, block), (taps, bounds))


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
    } | _lay_out(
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
    elif y.is_dense and y.filter % block.reach == 0:
        blocks = -(-y.positions // block.vectors) * -(-x.positions // target.lanes)
    else:
        return math.inf
    return -(-stencil.outputs // block.channels) * blocks * block.cycles(target) / block.reach


def _grid_cost(stencil: Stencil, rows: int, target: Target, grid: Grid, lags: int) -> float:
    lefts, rights = stencil.outputs * lags, math.prod(stencil.weight_shape[1:]) // lags
    length = rows + (stencil.y.halo if lags > 1 else 0)
    return -(-lefts // grid.lefts) * -(-rights // grid.rights) * length * grid.cycles(target)


def _lay_out(ring_bytes: int, **sizes: int) -> dict[str, int]:
    """Place named areas after the ring, each on a cache line."""
    lengths = (round_up(size, LINE_BYTES) for size in sizes.values())
    starts = itertools.accumulate(lengths, initial=ring_bytes)
    return dict(zip([*sizes, "scratch_bytes"], starts, strict=True))


@functools.cache
def _packing(
    shape: tuple[int, ...], phases: tuple[tuple[tuple[int, ...], ...], ...], block: Block
) -> NDArray[np.int64]:
    """Order weights for `Convolve`. The last output is repeated to fill its block."""
    places = _fill_up(np.arange(math.prod(shape)).reshape(shape), block.channels)
    packed = []
    for z, y, x in phases:
        own = places[:, :, list(z)][:, :, :, list(y)][..., list(x)]
        outputs, rows = (len(own) // block.channels, block.channels), len(y) // block.reach
        own = own.reshape(*outputs, shape[1], len(z), rows, block.reach, len(x))
        packed.append(own.transpose(0, 2, 3, 4, 6, 5, 1).ravel())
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
