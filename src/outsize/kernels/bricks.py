"""Plan a convolution: its block of registers, its bricks and its scratch memory. All is pure."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.kernels.blocks import Block, Grid, blocks_for, grids_for
from outsize.kernels.jobs import Bricks, Window
from outsize.kernels.stencils import Stencil
from outsize.kernels.target import Target

_RING_BYTES = 320 << 10  # Stay in the second-level cache.
_LAYER_FLOATS = 12 << 10
_LONGEST_ROW = 512
_LINE = 64
_SHARES = 64
_TOTALS_BYTES = 2 << 20


class Plan(NamedTuple):
    fields: dict[str, Any]  # of the job: all that does not depend on the operands
    order: NDArray[np.int64]  # where each weight that the kernel reads, or writes, is found
    tables: tuple[NDArray[np.int64], ...]  # the memory that `fields` points to


@functools.lru_cache(maxsize=256)
def plan_convolve(stencil: Stencil, target: Target, threads: int) -> Plan:
    """`order` indexes one group's weights, as (outputs, inputs, *filter)."""
    blocks = blocks_for(target)
    block = min(blocks, key=lambda block: _block_cost(stencil, block, target))
    tall = block.reach > 1
    bricks = _cut(stencil, 8 * threads, block.vectors if tall else 1, target.lanes if tall else 1)
    window = _window(stencil, bricks, target.lanes if tall else 1, block.vectors * target.lanes)
    sheets = -(-stencil.outputs // block.channels)
    channels = np.minimum(np.arange(sheets * block.channels), stencil.outputs - 1)
    starts = channels.reshape(sheets, 1, -1) * stencil.inputs * stencil.filter_size
    taps, order, phases, count = [], [], [], 0
    for phase in stencil.phases():
        pairs, places = stencil.taps(phase, window.pitch, window.layer_bytes)
        if tall:
            places = places.reshape(*places.shape[:2], -1, block.reach, places.shape[3])
            pairs, places = pairs[:, :, :: block.reach], places.swapaxes(3, 4)
        taps.append(pairs.reshape(-1, 2))
        order.append((starts + places.reshape(1, -1, 1)).ravel())
        phases.append((count, len(taps[-1]), *(axis.remainder for axis in phase)))
        count += len(taps[-1])
    tables = np.concatenate(taps), np.array(phases, np.int64)
    sheet_bytes = _odd_lines(4 * (bricks.rows * window.pitch + (block.vectors + 1) * target.lanes))
    table_at = window.planes * window.plane_bytes
    results_at = table_at + _round_up(8 * count, _LINE)
    fields = {
        "bricks": bricks,
        "window": window,
        "channels": stencil.outputs,
        "taps": tables[0].ctypes.data,
        "tap_count": count,
        "phases": tables[1].ctypes.data,
        "phase_count": len(phases),
        "spread_z": stencil.z.spread,
        "spread_y": stencil.y.spread,
        "spread_x": stencil.x.spread,
        "block": blocks.index(block),
        "block_channels": block.channels,
        "block_vectors": block.vectors,
        "block_reach": block.reach,
        "sheet_bytes": sheet_bytes,
        "table_at": table_at,
        "results_at": results_at,
        "scratch_bytes": results_at + block.channels * sheet_bytes,
    }
    return Plan(fields, np.concatenate(order), tables)


@functools.lru_cache(maxsize=256)
def plan_correlate(stencil: Stencil, target: Target) -> Plan:
    """`order` indexes one group's totals. Threads have no say, since bricks decide the rounding.

    With few channels, the filter's rows become lagging copies of the gradient, so that each vector
    of the input that is loaded serves them all.
    """
    grids, y = grids_for(target), stencil.y
    bricks = _cut(stencil, _SHARES, 1, 1)
    choices = [(grid, lags) for grid in grids for lags in ({1, y.filter} if y.step == 1 else {1})]
    grid, lags = min(choices, key=lambda choice: _grid_cost(stencil, *choice, bricks.rows, target))
    window = _window(stencil, bricks, 1, target.lanes)
    [phase] = stencil.phases()
    pairs, _ = stencil.taps(phase, window.pitch, window.layer_bytes)
    pairs = pairs[:, :, ::lags]
    margin = y.halo if lags > 1 else 0
    sheet_bytes = _odd_lines(4 * ((bricks.rows + 2 * margin) * window.pitch + target.lanes))
    lefts = [
        (channel * sheet_bytes + 4 * margin * window.pitch, 4 * (shift - y.start) * window.pitch)
        for channel in range(stencil.outputs)
        for shift in phase[1].shifts[:lags]
    ]
    tables = _fill_up(pairs.reshape(-1, 2), grid.rights), _fill_up(np.array(lefts), grid.lefts)
    tap_count, left_count = map(len, tables)
    places = np.arange(left_count * tap_count).reshape(left_count, tap_count)
    places = places[: len(lefts), : pairs.size // 2].reshape(-1, lags, *pairs.shape[:4])
    totals_bytes = 8 * stencil.groups * left_count * tap_count
    table_at = window.planes * window.plane_bytes
    results_at = table_at + _round_up(8 * (tap_count + left_count), _LINE)
    sheets_at = results_at + _round_up(4 * grid.lefts * grid.rights, _LINE)
    fields = {
        "bricks": bricks,
        "window": window,
        "shares": min(bricks.total, _SHARES, max(_TOTALS_BYTES // totals_bytes, 4)),
        "channels": stencil.outputs,
        "taps": tables[0].ctypes.data,
        "tap_count": tap_count,
        "lefts": tables[1].ctypes.data,
        "left_count": left_count,
        "margin": margin,
        "grid": grids.index(grid),
        "grid_lefts": grid.lefts,
        "grid_rights": grid.rights,
        "sheet_bytes": sheet_bytes,
        "table_at": table_at,
        "results_at": results_at,
        "sheets_at": sheets_at,
        "scratch_bytes": sheets_at + stencil.outputs * sheet_bytes,
    }
    return Plan(fields, np.moveaxis(places, 1, 3).ravel(), tables)


def _block_cost(stencil: Stencil, block: Block, target: Target) -> float:
    """Estimate the cycles per tap and plane."""
    height, width = stencil.y.positions, stencil.x.positions
    if block.reach == 1:
        blocks = -(-height * (width + stencil.x.halo) // (block.vectors * target.lanes))
    elif (
        stencil.y.is_dense
        and stencil.y.filter % block.reach == 0
        and stencil.x.spread == 1 == stencil.z.spread
    ):
        blocks = -(-height // block.vectors) * -(-width // target.lanes)
    else:
        return float("inf")
    return -(-stencil.outputs // block.channels) * blocks * block.cycles(target) / block.reach


def _grid_cost(stencil: Stencil, grid: Grid, lags: int, rows: int, target: Target) -> float:
    lefts, rights = stencil.outputs * lags, stencil.inputs * stencil.filter_size // lags
    length = rows + (stencil.y.halo if lags > 1 else 0)
    return -(-lefts // grid.lefts) * -(-rights // grid.rights) * length * grid.cycles(target)


def _cut(stencil: Stencil, wanted: int, row_unit: int, column_unit: int) -> Bricks:
    """Cut into bricks whose ring fits the cache, and into `wanted` of them if that costs little."""
    z, y, x = stencil.z, stencil.y, stencil.x
    area = min(_RING_BYTES // (4 * z.span * stencil.layers), _LAYER_FLOATS)
    fewest_rows = min(y.positions, max(8, 4 * y.halo, row_unit))
    longest = min(max(area // (fewest_rows + y.halo) - x.halo, 32, 2 * x.halo), _LONGEST_ROW)
    columns = _even_share(x.positions, longest, column_unit)
    rows = _even_share(y.positions, max(area // (columns + x.halo) - y.halo, fewest_rows), row_unit)
    down, across = -(-y.positions // rows), -(-x.positions // columns)
    piles = stencil.samples * stencil.groups * down * across
    planes = _even_share(z.positions, max(-(-z.positions * piles // wanted), 4 * z.halo), 1)
    deep = -(-z.positions // planes)
    whole = z.positions, y.positions, x.positions
    return Bricks(piles * deep, stencil.groups, *whole, planes, rows, columns, deep, down, across)


def _window(stencil: Stencil, bricks: Bricks, column_unit: int, slack: int) -> Window:
    """`slack` floats after a layer's rows may be read, for results that are thrown away."""
    z, y, x = stencil.z, stencil.y, stencil.x
    pitch = bricks.columns + x.halo
    if column_unit > 1:
        pitch = _odd_lines(4 * pitch) // 4
    layer_bytes = _odd_lines(4 * ((bricks.rows + y.halo) * pitch + slack))
    return Window(
        stencil.inputs,
        *(z.start, y.start, x.start),
        *(z.step, y.step, x.step),
        *(z.span, y.layers, x.layers),
        *(y.halo, pitch, layer_bytes, stencil.layers * layer_bytes),
    )


def _even_share(size: int, most: int, unit: int) -> int:
    """Return the multiple of `unit` that cuts `size` most evenly into pieces of about `most`."""
    pieces = -(-size // max(most - most % unit, unit))
    return _round_up(-(-size // pieces), unit)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _odd_lines(size: int) -> int:
    """Round bytes up to an odd number of cache lines: such strides spread over the whole cache."""
    return (-(-size // _LINE) | 1) * _LINE


def _fill_up(pairs: NDArray[np.int64], unit: int) -> NDArray[np.int64]:
    """Repeat the last pair up to a multiple of `unit`."""
    return pairs[np.minimum(np.arange(_round_up(len(pairs), unit)), len(pairs) - 1)]
