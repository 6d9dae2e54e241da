"""Direct convolution, its transpose, the gradient of its weights, and a result's moments."""

from typing import Any

from numpy import float32, float64, int64

from outsize.kernels.blocks import blocks_for, grids_for
from outsize.kernels.jobs import CHANNEL_BYTES, Convolve, Correlate, Moments, Pack
from outsize.kernels.loops.intrinsics import (
    Layout,
    address_of,
    atomic_add,
    fma,
    jit,
    jit_in_any_order,
    load,
    pointer_to,
    rolled,
    splat,
    store,
)
from outsize.kernels.loops.registers import block_filter, grid_dot, lane_folder
from outsize.kernels.loops.shares import share
from outsize.kernels.loops.staging import (
    address_in,
    clear,
    entry_of,
    factors_of,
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
        clear(ring, table)
        while True:
            number = atomic_add(job.cursor, 0, 1)
            if number >= bricks.total:
                return 0
            sample, group, first, y, x = locate(bricks, number)
            origin = entry_of(source, sample, group * window.channels)
            rows = min(bricks.rows, bricks.height - y)
            columns = min(bricks.columns, bricks.width - x)
            width = min(columns * ways, out.width - x * ways)
            if job.block_reach > 1:
                bands, band_bytes = -(-rows // job.block_vectors), job.block_vectors * pitch
                across = -(-columns // lanes)
            else:
                band_bytes, across = 4 * lanes * job.block_vectors, 1
                bands = -(-((rows - 1) * pitch + 4 * columns) // band_bytes)
            turns = ways * bands * across * max(job.tap_count // (lines * ways * job.run), 1)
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
                    target, other = entry_of(out, sample, channel), entry_of(add, sample, channel)
                    corner, extent = (depth, top, x * ways), (live, 1, height, width)
                    outs = rows_of(target, corner, extent, job.spread_y, turns)
                    extent = live, 1 if add.table else 0, height, width
                    adds = rows_of(other, corner, extent, job.spread_y, turns)
                    at_outs = at_adds = 0, 0, 0
                    for way in range(ways):
                        bounds = pointer_to(int64, job.phases + 8 * (line * ways + way))
                        taps, count = table + 8 * bounds[0], bounds[1] - bounds[0]
                        before = (group * job.tap_count + bounds[0]) * sheets + sheet * count
                        weights, sums = job.weights + before * tap_bytes, results + way * way_bytes
                        done = band = column = 0
                        while not done or done < count:  # A phase without taps still gives zeros.
                            at_ahead = fetch(ahead, at_ahead)
                            at_outs, at_adds = fetch(outs, at_outs), fetch(adds, at_adds)
                            run_block(
                                job.block,
                                (
                                    taps + 8 * done,
                                    min(count - done, job.run),
                                    weights + done * tap_bytes,
                                    band * band_bytes + 4 * lanes * column,
                                    pitch,
                                    sums,
                                    job.sheet_bytes,
                                    done,
                                ),
                            )
                            column += 1
                            if column == across:
                                band, column = band + 1, 0
                                if band == bands:
                                    done, band = done + job.run, 0
                    for own in range(live):
                        bias = job.bias[channel + own] if address_of(job.bias) else float32(0)
                        to, to_row, to_column = address_in(target, depth, top, x * ways)
                        on, on_row, on_column, factors = 0, 0, 4, factors_of(target)
                        if add.table:
                            on, on_row, on_column = address_in(other, depth, top, x * ways)
                            factors = factors_of(other)
                        for row in range(height):
                            write_row(
                                (to + row * job.spread_y * to_row, to_column),
                                (on + row * job.spread_y * on_row, on_column),
                                factors,
                                results + own * job.sheet_bytes + row * pitch,
                                ways,
                                way_bytes,
                                width,
                                bias,
                            )
                        target, other = target + CHANNEL_BYTES, other + CHANNEL_BYTES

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
        clear(ring, rights)
        for left in range(job.left_count):
            pointer_to(int64, lefts)[left] = sheets + job.lefts[2 * left] - job.lefts[2 * left + 1]
        while True:
            own = atomic_add(job.cursor, 0, 1)
            if own >= job.shares:
                return 0
            start, stop = share(bricks.total, own, job.shares)
            for number in range(start, stop):
                sample, group, first, y, x = locate(bricks, number)
                origin = entry_of(source, sample, group * window.channels)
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
                clear(sums, ring + job.scratch_bytes)
                for z in range(first, min(first + bricks.planes, bricks.depth)):
                    fill_ring(ring, source, window, origin, (z, y, x), rows, z == first)
                    point_at_taps(rights, job.taps, job.tap_count, ring, window, z)
                    for channel in range(job.channels):
                        entry = entry_of(grad, sample, group * job.channels + channel)
                        line, to_row, to_column = address_in(entry, z, y, x)
                        sheet = sheets + channel * job.sheet_bytes + 4 * job.margin * pitch
                        factors = factors_of(entry)
                        for _ in range(rows):
                            read_row(sheet, columns, line, to_column, 0, columns, factors)
                            sheet, line = sheet + 4 * pitch, line + to_row
                    ahead = rows_ahead(source, window, origin, (z, y, x), rows, turns)
                    entry = entry_of(grad, sample, group * job.channels)
                    extent = job.channels, 1, rows, columns
                    grads = rows_of(entry, (z + 1, y, x), extent, 1, turns)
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


# Put weights into the order in which a convolution reads them.


def pack(target: Target) -> Any:
    lanes = target.lanes
    vector = Layout("float32", lanes, lanes)

    @jit
    def task(job: Pack, part: int, parts: int) -> int:
        spare, channels = job.scratch + part * job.scratch_bytes, job.block_channels
        start, stop = share(job.groups * job.blocks, part, parts)
        for number in range(start * job.runs, stop * job.runs):
            row, run = number // job.runs, number % job.runs
            first, size = job.bounds[run], (job.bounds[run + 1] - job.bounds[run]) * channels
            before = (row // job.blocks * job.bounds[job.runs] + first) * job.points * job.blocks
            packed = job.packed + 4 * (before * channels + row % job.blocks * size)
            for term in range(max(job.terms, 1)):
                into = pointer_to(float32, spare + 4 * term * size if job.terms else packed)
                weights = job.weights + (job.places[term] if job.terms else 0)
                for channel in range(channels):
                    own, at = weights + job.rows[row * channels + channel], channel
                    for tap in range(first, job.bounds[run + 1]):
                        rolled()
                        into[at] = pointer_to(float32, own + job.taps[tap])[0]
                        at += channels
            for point in range(job.points if job.terms else 0):
                for column in range(0, size, lanes):
                    place, total = min(column, size - lanes), splat(vector, 0.0)
                    for term in range(job.terms):
                        value = load(vector, spare + 4 * term * size, 0, place)
                        total = fma(job.factors[point * job.terms + term], value, total)
                    store(vector, packed + 4 * point * job.blocks * size, 0, place, total)
        return 0

    return task


# The statistics of a norm, in one pass and in float64.


@jit_in_any_order
def moments(job: Moments, part: int, parts: int) -> int:
    source, sums = job.source, pointer_to(float64, job.sums)
    start, stop = share(job.channels * source.depth, part, parts)
    for plane in range(start, stop):
        entry = entry_of(source, 0, plane // source.depth)
        pivot = float64(pointer_to(float32, address_in(entry, 0, 0, 0)[0])[0])
        total = squares = 0.0
        for row in range(source.height):
            values = pointer_to(float32, address_in(entry, plane % source.depth, row, 0)[0])
            for at in range(source.width):
                deviation = values[at] - pivot
                total += deviation
                squares += deviation * deviation
        sums[2 * plane], sums[2 * plane + 1] = total, squares
    return 0
