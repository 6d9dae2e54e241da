"""Direct convolution, its transpose, and the gradient of its weights."""

from typing import Any

from numpy import float32, float64, int64

from outsize.kernels.blocks import blocks_for, grids_for
from outsize.kernels.jobs import Convolve, Correlate
from outsize.kernels.loops.intrinsics import Layout, address_of, atomic_add, jit, pointer_to, rolled
from outsize.kernels.loops.registers import block_filter, grid_dot, lane_folder
from outsize.kernels.loops.shares import share
from outsize.kernels.loops.staging import (
    address_in,
    fetch,
    locate,
    point_at_taps,
    ring_filler,
    row_reader,
    row_writer,
    rows_ahead,
    rows_of,
)
from outsize.kernels.target import Target

# Direct convolution, and its transpose.
#
# A thread takes a brick of results and walks through its planes, keeping the input planes that they
# need in a ring. A job's parts are the threads' scratch areas; bricks are claimed from a counter.


def convolve(target: Target) -> Any:
    lanes = target.lanes
    vector = Layout("float32", lanes, lanes)
    fill_ring, write_row = ring_filler(vector), row_writer(vector)
    run_block = block_filter(blocks_for(target), lanes)

    @jit
    def task(job: Convolve, part: int, parts: int) -> int:
        bricks, window, source, out, add = job.bricks, job.window, job.source, job.out, job.add
        ring = job.scratch + part * job.scratch_bytes
        table, results, pitch = ring + job.table_at, ring + job.results_at, 4 * window.pitch
        sheets, ways = -(-job.channels // job.block_channels), job.spread_x
        tap_bytes = 4 * job.block_reach * job.block_channels
        way_bytes = job.block_channels * job.sheet_bytes
        lines = job.spread_z * job.spread_y
        while True:
            number = atomic_add(job.cursor, 0, 1)
            if number >= bricks.total:
                return 0
            sample, group, first, y, x = locate(bricks, number)
            origin = address_in(source, sample, group * window.channels, (0, 0, 0))
            rows = min(bricks.rows, bricks.height - y)
            columns = min(bricks.columns, bricks.width - x)
            width = min(columns * ways, out.width - x * ways)
            if job.block_reach > 1:
                bands, band_bytes = -(-rows // job.block_vectors), job.block_vectors * pitch
                across = -(-columns // lanes)
            else:
                band_bytes, across = 4 * lanes * job.block_vectors, 1
                bands = -(-((rows - 1) * pitch + 4 * columns) // band_bytes)
            turns = ways * bands * across
            for z in range(first, min(first + bricks.planes, bricks.depth)):
                fill_ring(ring, source, window, origin, (z, y, x), rows, z == first)
                point_at_taps(table, job.taps, job.tap_count, ring, window, z)
                ahead = rows_ahead(source, window, origin, (z, y, x), rows, lines * sheets * turns)
                at_ahead = 0, 0, 0
                for step in range(lines * sheets):
                    line, sheet = step // sheets, step % sheets
                    depth = z * job.spread_z + line // job.spread_y
                    top = y * job.spread_y + line % job.spread_y
                    height = min(rows, -((top - out.height) // job.spread_y))
                    if depth >= out.depth or height <= 0:
                        continue
                    channel = group * job.channels + sheet * job.block_channels
                    live = min(job.block_channels, job.channels - sheet * job.block_channels)
                    corner, extent = (depth, top, x * ways), (live, 1, height, width)
                    outs = rows_of(
                        out, address_in(out, sample, channel, corner), extent, job.spread_y, turns
                    )
                    adds = rows_of(
                        add, address_in(add, sample, channel, corner), extent, job.spread_y, turns
                    )
                    at_outs = at_adds = 0, 0, 0
                    for way in range(ways):
                        bounds = pointer_to(int64, job.phases + 8 * (line * ways + way))
                        taps, count = table + 8 * bounds[0], bounds[1] - bounds[0]
                        before = (group * job.tap_count + bounds[0]) * sheets + sheet * count
                        weights, sums = job.weights + before * tap_bytes, results + way * way_bytes
                        for band in range(bands):
                            for column in range(across):
                                at_ahead = fetch(ahead, at_ahead)
                                at_outs, at_adds = fetch(outs, at_outs), fetch(adds, at_adds)
                                place = band * band_bytes + 4 * lanes * column
                                run_block(
                                    job.block,
                                    (taps, count, weights, place, pitch, sums, job.sheet_bytes),
                                )
                    for own in range(live):
                        bias = job.bias[channel + own] if address_of(job.bias) else float32(0)
                        for row in range(height):
                            write_row(
                                (outs.address + own * out.channel + row * outs.row, out.column),
                                (adds.address + own * add.channel + row * adds.row, add.column),
                                results + own * job.sheet_bytes + row * pitch,
                                ways,
                                way_bytes,
                                width,
                                bias,
                            )

    return task


# The gradient of a convolution's weights: dot products of shifted inputs and result gradients.
#
# A plane of a brick is summed in float32, by lane and in short runs, and all else in float64.

_FLOATS_PER_TURN = 768  # A processor drops prefetches when it has too many under way.
_LONGEST_RUN = 128  # vectors, which bounds the rounding error of a sum


@jit
def _dot_inside(left: int, right: int, rows: int, columns: int, pitch: int) -> Any:
    """Leave out the zeros around a staged gradient, which make a NaN of an infinity beside them."""
    total = float64(0)
    for row in range(rows):
        for at in range(row * pitch, row * pitch + columns):
            rolled()
            total += pointer_to(float32, left)[at] * pointer_to(float32, right)[at]
        if total != total:
            break
    return total


@jit
def _add_grid(
    job: Correlate, ring: int, totals: int, left: int, right: int, rows: int, columns: int
) -> None:
    addresses = pointer_to(int64, ring + job.table_at)
    for own in range(left, left + job.grid_lefts):
        sums = pointer_to(float64, totals + 8 * (own * job.tap_count + right))
        found = pointer_to(float32, ring + job.results_at + 4 * (own - left) * job.grid_rights)
        for tap in range(job.grid_rights):
            rolled()
            value = float64(found[tap])
            if value != value and sums[tap] == sums[tap]:
                lag = job.lefts[2 * own + 1]
                one, other = addresses[job.tap_count + own] + lag, addresses[right + tap] + lag
                value = _dot_inside(one, other, rows, columns, job.window.pitch)
            sums[tap] += value


def correlate(target: Target) -> Any:
    lanes = target.lanes
    vector = Layout("float32", lanes, lanes)
    fill_ring, read_row = ring_filler(vector), row_reader(vector)
    run_grid, fold = grid_dot(grids_for(target), lanes), lane_folder(lanes)

    @jit
    def task(job: Correlate, part: int, parts: int) -> int:
        bricks, window, source, grad = job.bricks, job.window, job.source, job.grad
        ring = job.scratch + part * job.scratch_bytes
        rights, sheets, pitch = ring + job.table_at, ring + job.sheets_at, window.pitch
        lefts, results = rights + 8 * job.tap_count, ring + job.results_at
        downs, acrosses = job.left_count // job.grid_lefts, job.tap_count // job.grid_rights
        sums, grid_size = ring + job.sums_at, job.grid_lefts * job.grid_rights
        for left in range(job.left_count):
            pointer_to(int64, lefts)[left] = sheets + job.lefts[2 * left] - job.lefts[2 * left + 1]
        while True:
            own = atomic_add(job.cursor, 0, 1)
            if own >= job.shares:
                return 0
            start, stop = share(bricks.total, own, job.shares)
            for number in range(start, stop):
                sample, group, first, y, x = locate(bricks, number)
                origin = address_in(source, sample, group * window.channels, (0, 0, 0))
                rows = min(bricks.rows, bricks.height - y)
                columns = min(bricks.columns, bricks.width - x)
                vectors = -(-((rows + job.margin - 1) * pitch + columns) // lanes)
                floats = rows * columns * (job.channels + window.channels)
                runs = (
                    max(floats // (_FLOATS_PER_TURN * downs * acrosses), vectors // _LONGEST_RUN)
                    + 1
                )
                turns = runs * downs * acrosses
                totals = (
                    job.totals + 8 * (own * bricks.groups + group) * job.left_count * job.tap_count
                )
                read_row(sums, (job.scratch_bytes - job.sums_at) // 4, 0, 4, 0, 0)
                for z in range(first, min(first + bricks.planes, bricks.depth)):
                    fill_ring(ring, source, window, origin, (z, y, x), rows, z == first)
                    point_at_taps(rights, job.taps, job.tap_count, ring, window, z)
                    at = address_in(grad, sample, group * job.channels, (z, y, x))
                    for channel in range(job.channels):
                        sheet = sheets + channel * job.sheet_bytes + 4 * job.margin * pitch
                        for row in range(rows):
                            line = at + channel * grad.channel + row * grad.row
                            read_row(
                                sheet + 4 * row * pitch, columns, line, grad.column, 0, columns
                            )
                    ahead = rows_ahead(source, window, origin, (z, y, x), rows, turns)
                    grads = rows_of(
                        grad, at + grad.plane, (job.channels, 1, rows, columns), 1, turns
                    )
                    at_ahead = at_grads = 0, 0, 0
                    for down in range(downs):
                        for across in range(acrosses):
                            left, right = down * job.grid_lefts, across * job.grid_rights
                            for turn in range(runs):
                                at_ahead, at_grads = fetch(ahead, at_ahead), fetch(grads, at_grads)
                                begin, end = share(vectors, turn, runs)
                                run_grid(
                                    job.grid,
                                    (lefts + 8 * left, rights + 8 * right, begin, end, sums),
                                )
                            for done in range(0, grid_size, lanes):
                                fold(sums + 4 * lanes * done, results + 4 * done)
                            _add_grid(job, ring, totals, left, right, rows, columns)

    return task
