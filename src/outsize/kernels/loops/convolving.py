"""Direct convolution, and its weight gradient.

A thread takes a brick of results and walks through its planes, keeping the input planes that they
need in a ring. A job's parts are the threads' scratch areas; bricks are claimed from a counter.
"""

from typing import Any

from numpy import float32, float64, int64

from outsize.kernels.blocks import blocks_for, grids_for
from outsize.kernels.jobs import Convolve, Correlate
from outsize.kernels.loops.intrinsics import (
    Layout,
    address_of,
    atomic_add,
    jit,
    pointer_to,
)
from outsize.kernels.loops.registers import block_filter, grid_dot
from outsize.kernels.loops.shares import share
from outsize.kernels.loops.staging import (
    locate,
    point_at_taps,
    ring_filler,
    row_reader,
    row_writer,
)
from outsize.kernels.target import Target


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
        sheets = -(-job.channels // job.block_channels)
        tap_bytes = 4 * job.block_reach * job.block_channels
        while True:
            number = atomic_add(job.cursor, 0, 1)
            if number >= bricks.total:
                return 0
            sample, group, first, y, x = locate(bricks, number)
            origin = source.address + sample * source.sample
            origin += group * window.channels * source.channel
            rows = min(bricks.rows, bricks.height - y)
            columns = min(bricks.columns, bricks.width - x)
            if job.block_reach > 1:
                bands, band_bytes = -(-rows // job.block_vectors), job.block_vectors * pitch
                across = -(-columns // lanes)
            else:
                band_bytes, across = 4 * lanes * job.block_vectors, 1
                bands = -(-((rows - 1) * pitch + 4 * columns) // band_bytes)
            for z in range(first, min(first + bricks.planes, bricks.depth)):
                fill_ring(ring, source, window, origin, (z, y, x), rows, z == first)
                point_at_taps(table, job.taps, job.tap_count, ring, window, z)
                weights = job.weights + group * sheets * job.tap_count * tap_bytes
                for phase in range(job.phase_count):
                    fields = pointer_to(int64, job.phases + 40 * phase)
                    taps, count = table + 8 * fields[0], fields[1]
                    depth = z * job.spread_z + fields[2]
                    top, left = y * job.spread_y + fields[3], x * job.spread_x + fields[4]
                    height = min(rows, -((top - out.height) // job.spread_y))
                    width = min(columns, -((left - out.width) // job.spread_x))
                    if depth >= out.depth or width <= 0:
                        height = 0
                    out_at = out.address + sample * out.sample + depth * out.plane
                    out_at += top * out.row + left * out.column
                    add_at = add.address + sample * add.sample + depth * add.plane
                    add_at += top * add.row + left * add.column
                    for sheet in range(sheets):
                        for band in range(bands if height > 0 else 0):
                            for column in range(across):
                                place = band * band_bytes + 4 * lanes * column
                                run_block(
                                    job.block,
                                    (taps, count, weights, place, pitch, results, job.sheet_bytes),
                                )
                        weights += count * tap_bytes
                        done = sheet * job.block_channels
                        for own in range(min(job.block_channels, job.channels - done)):
                            channel = group * job.channels + done + own
                            bias = job.bias[channel] if address_of(job.bias) else float32(0)
                            for row in range(height):
                                down = row * job.spread_y
                                write_row(
                                    out_at + channel * out.channel + down * out.row,
                                    job.spread_x * out.column,
                                    width,
                                    results + own * job.sheet_bytes + row * pitch,
                                    bias,
                                    add_at + channel * add.channel + down * add.row,
                                    job.spread_x * add.column,
                                )

    return task


@jit
def _dot_inside(left: int, right: int, rows: int, columns: int, pitch: int) -> Any:
    """Leave out the zeros around a staged gradient, which make a NaN of an infinity beside them."""
    total = float64(0)
    for row in range(rows):
        for at in range(row * pitch, row * pitch + columns):
            total += pointer_to(float32, left)[at] * pointer_to(float32, right)[at]
        if total != total:
            break
    return total


def correlate(target: Target) -> Any:
    lanes = target.lanes
    vector = Layout("float32", lanes, lanes)
    fill_ring, read_row = ring_filler(vector), row_reader(vector)
    run_grid = grid_dot(grids_for(target), lanes)

    @jit
    def add_products(job: Correlate, ring: int, totals: int, rows: int, columns: int) -> None:
        table, results, pitch = ring + job.table_at, ring + job.results_at, job.window.pitch
        lefts = table + 8 * job.tap_count
        vectors = -(-((rows + job.margin - 1) * pitch + columns) // lanes)
        for i in range(job.left_count // job.grid_lefts):
            for j in range(job.tap_count // job.grid_rights):
                left, right = i * job.grid_lefts, j * job.grid_rights
                run_grid(job.grid, (lefts + 8 * left, table + 8 * right, vectors, results))
                for a in range(job.grid_lefts):
                    sums = pointer_to(float64, totals + 8 * ((left + a) * job.tap_count + right))
                    for b in range(job.grid_rights):
                        value = float64(pointer_to(float32, results)[a * job.grid_rights + b])
                        if value != value and sums[b] == sums[b]:
                            lag = job.lefts[2 * (left + a) + 1]
                            one = pointer_to(int64, lefts)[left + a] + lag
                            other = pointer_to(int64, table)[right + b] + lag
                            value = _dot_inside(one, other, rows, columns, pitch)
                        sums[b] += value

    @jit
    def task(job: Correlate, part: int, parts: int) -> int:
        bricks, window, source, grad = job.bricks, job.window, job.source, job.grad
        ring = job.scratch + part * job.scratch_bytes
        table, sheets, pitch = ring + job.table_at, ring + job.sheets_at, window.pitch
        for left in range(job.left_count):
            address = sheets + job.lefts[2 * left] - job.lefts[2 * left + 1]
            pointer_to(int64, table)[job.tap_count + left] = address
        while True:
            own = atomic_add(job.cursor, 0, 1)
            if own >= job.shares:
                return 0
            start, stop = share(bricks.total, own, job.shares)
            for number in range(start, stop):
                sample, group, first, y, x = locate(bricks, number)
                origin = source.address + sample * source.sample
                origin += group * window.channels * source.channel
                rows = min(bricks.rows, bricks.height - y)
                columns = min(bricks.columns, bricks.width - x)
                totals = 8 * (own * bricks.groups + group) * job.left_count * job.tap_count
                for channel in range(job.channels):
                    read_row(sheets + channel * job.sheet_bytes, job.sheet_bytes // 4, 0, 4, 0, 0)
                for z in range(first, min(first + bricks.planes, bricks.depth)):
                    fill_ring(ring, source, window, origin, (z, y, x), rows, z == first)
                    point_at_taps(table, job.taps, job.tap_count, ring, window, z)
                    for channel in range(job.channels):
                        sheet = sheets + channel * job.sheet_bytes + 4 * job.margin * pitch
                        at = grad.address + sample * grad.sample + z * grad.plane + x * grad.column
                        at += (group * job.channels + channel) * grad.channel
                        for row in range(rows):
                            line = at + (y + row) * grad.row
                            read_row(sheet + 4 * row * pitch, pitch, line, grad.column, 0, columns)
                    add_products(job, ring, job.totals + totals, rows, columns)

    return task
