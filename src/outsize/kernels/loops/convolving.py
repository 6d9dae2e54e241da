"""Direct convolution, and its transpose.

A thread takes a brick of results and walks through its planes, keeping the input planes that they
need in a ring. A job's parts are the threads' scratch areas; bricks are claimed from a counter.
"""

from typing import Any

from numpy import float32, int64

from outsize.kernels.blocks import blocks_for
from outsize.kernels.jobs import Convolve
from outsize.kernels.loops.fetching import fetch, rows_ahead, rows_of
from outsize.kernels.loops.intrinsics import Layout, address_of, atomic_add, jit, pointer_to
from outsize.kernels.loops.registers import block_filter
from outsize.kernels.loops.staging import (
    address_in,
    locate,
    point_at_taps,
    ring_filler,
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
