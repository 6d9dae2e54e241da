"""Direct convolution, its transpose, the gradient of its weights, and their packing."""

from typing import Any

from outsize.kernels.blocks import blocks_for, grids_for
from outsize.kernels.jobs import CHANNEL_BYTES, Convolve, Correlate, Pack
from outsize.kernels.loops.emitter import (
    DOUBLE,
    FLOAT,
    Variable,
    cases,
    claimed,
    fma,
    greatest,
    least,
    load,
    opaque,
    pieces,
    repeating,
    share,
    steps,
    store,
    to_double,
    vector_of,
    when,
    where,
    word,
)
from outsize.kernels.loops.registers import dot_grid, filter_block, fold_lanes, put_down
from outsize.kernels.loops.staging import (
    Channel,
    Corner,
    Fetcher,
    clear,
    entry_of,
    fill_ring,
    locate,
    point_at_taps,
    read_row,
    rows_ahead,
    write_row,
)
from outsize.kernels.target import Target

# Direct convolution, and its transpose.
#
# A thread takes a brick of results and walks through its planes, keeping the input planes that they
# need in a ring. A job's parts are the threads' scratch areas; bricks are claimed from a counter.


def convolve(target: Target, job: Convolve, part: Any, parts: Any) -> None:
    lanes, bricks, window, source = target.lanes, job.bricks, job.window, job.source
    ring, out = job.scratch + part * job.scratch_bytes, job.out
    table, results, pitch = ring + job.table_at, ring + job.results_at, 4 * window.pitch
    sheets, ways = pieces(job.channels, job.block_channels), job.spread_x
    tap_bytes, lines = 4 * job.block_reach * job.block_channels, job.spread_z * job.spread_y
    is_tall = job.block_reach > 1
    band_bytes = job.block_vectors * where(is_tall, pitch, 4 * lanes)
    clear(
        lanes, ring, table
    )  # What another job left may look like denormal floats, which are slow.
    for number in claimed(job.cursor, bricks.total):
        sample, group, first, y, x, rows, columns = locate(bricks, number)
        origin = entry_of(source, sample, group * window.channels)
        width = least(columns * ways, out.width - x * ways)
        band_stop = where(is_tall, rows * pitch, (rows - 1) * pitch + 4 * columns)
        across = where(is_tall, pieces(columns, lanes), 1)
        turns = pieces(band_stop, band_bytes) * across
        turns *= ways * greatest(job.tap_count // (lines * ways * job.run), 1)
        for z in steps(least(first + bricks.planes, bricks.depth), first):
            fill_ring(lanes, ring, source, window, origin, (z, y, x), rows, z == first)
            point_at_taps(table, job.taps, job.tap_count, ring, window, z)
            ahead = rows_ahead(source, window, origin, (z, y, x), rows, lines * sheets * turns)
            for step in steps(lines * sheets):
                line, sheet = step // sheets, step % sheets
                depth = z * job.spread_z + line // job.spread_y
                top = y * job.spread_y + line % job.spread_y
                height = least(rows, pieces(out.height - top, job.spread_y))
                channel = group * job.channels + sheet * job.block_channels
                live = least(job.block_channels, job.channels - sheet * job.block_channels)
                corner, fetchers = (depth, top, x * ways), [ahead]
                for view in (out, job.add):
                    extent = live, where(view.table != 0, 1, 0), height, width
                    entry = entry_of(view, sample, channel)
                    fetchers.append(Fetcher(entry, corner, extent, job.spread_y, turns))
                with when((depth < out.depth) & (height > 0)):
                    for way in steps(ways):
                        start, stop = (word(job.phases, line * ways + way + n) for n in (0, 1))
                        before = (group * job.tap_count + start) * sheets + sheet * (stop - start)
                        phase = table + 8 * start, stop - start, job.weights + before * tap_bytes
                        sums = results + way * job.block_channels * job.sheet_bytes
                        _sum_sheet(
                            target, job, phase, sums, (band_stop, band_bytes, across), fetchers
                        )
                    _write_sheet(
                        lanes, job, results, sample, channel, corner, (live, height, width)
                    )


def _sum_sheet(
    target: Target,
    job: Convolve,
    phase: tuple[Any, ...],
    results: Any,
    bands: tuple[Any, ...],
    fetchers: list[Fetcher],
) -> None:
    """Sum one phase of a block of channels. Without taps, it still gives zeros."""
    (taps, count, weights), (stop, band_bytes, across) = phase, bands
    lanes, pitch = target.lanes, 4 * job.window.pitch
    for done in steps(greatest(count, 1), 0, job.run):
        own = weights + done * 4 * job.block_reach * job.block_channels
        run = taps + 8 * done, least(count - done, job.run), own
        for band in steps(stop, 0, band_bytes):
            for place in steps(band + 4 * lanes * across, band, 4 * lanes):
                for fetcher in fetchers:
                    fetcher.fetch()
                for block in cases(job.block, blocks_for(target)):
                    sums = filter_block(block, lanes, *run, place, pitch)
                    if block.reach == 1:
                        put_down(sums, opaque(results + place), opaque(job.sheet_bytes), done > 0)
                        continue
                    for channel, totals in enumerate(sums):
                        address = results + place + channel * job.sheet_bytes
                        for total in totals:
                            store(total, address)
                            address = opaque(address + pitch)


def _write_sheet(
    lanes: int,
    job: Convolve,
    results: Any,
    sample: Any,
    first: Any,
    corner: Corner,
    extent: tuple[Any, ...],
) -> None:
    (z, y, x), (channels, height, width), has_add = corner, extent, job.add.table != 0
    gap = job.block_channels * job.sheet_bytes
    for own in steps(channels):
        bias, entry = Variable(0, FLOAT), entry_of(job.out, sample, first + own)
        with when(job.bias != 0):
            bias.set(load(FLOAT, job.bias, 4 * (first + own)))
        both = (
            Channel(entry),
            Channel(where(has_add, entry_of(job.add, sample, first + own), entry)),
        )
        for row in steps(height):
            target, other = (one.address(z, y + row * job.spread_y, x) for one in both)
            sums = results + own * job.sheet_bytes + 4 * row * job.window.pitch
            addresses = target, where(has_add, other, 0)
            write_row(lanes, both, addresses, sums, job.spread_x, gap, width, bias)


# The gradient of a convolution's weights: dot products of shifted inputs and result gradients.
#
# A plane of a brick is summed in float32, by lane and in short runs, and all else in float64.

_FLOATS_PER_TURN = 768  # A processor drops prefetches when it has too many under way.
_LONGEST_RUN = 128  # vectors, which bounds the rounding error of a sum


def correlate(target: Target, job: Correlate, part: Any, parts: Any) -> None:
    lanes, bricks, window, source = target.lanes, job.bricks, job.window, job.source
    ring, pitch = job.scratch + part * job.scratch_bytes, window.pitch
    rights, sheets, sums = ring + job.table_at, ring + job.sheets_at, ring + job.sums_at
    lefts = rights + 8 * job.tap_count
    grids = job.left_count // job.grid_lefts * (job.tap_count // job.grid_rights)
    clear(lanes, ring, rights)
    for left in steps(job.left_count):
        store(sheets + word(job.lefts, 2 * left) - word(job.lefts, 2 * left + 1), lefts, 8 * left)
    for own in claimed(job.cursor, job.shares):
        for number in share(bricks.total, own, job.shares):
            sample, group, first, y, x, rows, columns = locate(bricks, number)
            origin = entry_of(source, sample, group * window.channels)
            grads = entry_of(job.grad, sample, group * job.channels)
            vectors = pieces((rows + job.margin - 1) * pitch + columns, lanes)
            floats = rows * columns * (job.channels + window.channels)
            runs = greatest(floats // (_FLOATS_PER_TURN * grids), vectors // _LONGEST_RUN) + 1
            totals = job.totals + 8 * (own * bricks.groups + group) * job.left_count * job.tap_count
            clear(lanes, sums, ring + job.scratch_bytes)
            for z in steps(least(first + bricks.planes, bricks.depth), first):
                fill_ring(lanes, ring, source, window, origin, (z, y, x), rows, z == first)
                point_at_taps(rights, job.taps, job.tap_count, ring, window, z)
                for at in steps(job.channels):
                    channel = Channel(grads + at * CHANNEL_BYTES)
                    for row in steps(rows):
                        line = sheets + at * job.sheet_bytes + 4 * (job.margin + row) * pitch
                        start = channel.address(z, y + row, x)
                        read_row(lanes, line, channel, start, channel.column, 0, columns)
                fetchers = (
                    rows_ahead(source, window, origin, (z, y, x), rows, runs * grids),
                    Fetcher(
                        grads, (z + 1, y, x), (job.channels, 1, rows, columns), 1, runs * grids
                    ),
                )
                length = pieces(vectors, runs)
                for left in steps(job.left_count, 0, job.grid_lefts):
                    for right in steps(job.tap_count, 0, job.grid_rights):
                        for start in steps(vectors, 0, length):
                            for fetcher in fetchers:
                                fetcher.fetch()
                            run = start, least(start + length, vectors)
                            for grid in cases(job.grid, grids_for(target)):
                                dot_grid(
                                    grid, lanes, lefts + 8 * left, rights + 8 * right, run, sums
                                )
                        for done in steps(job.grid_lefts * job.grid_rights, 0, lanes):
                            fold_lanes(
                                lanes, sums + 4 * lanes * done, ring + job.results_at + 4 * done
                            )
                        _add_grid(job, ring, totals, (left, right), rows, columns)


def _add_grid(
    job: Correlate, ring: Any, totals: Any, corner: tuple[Any, Any], rows: Any, columns: Any
) -> None:
    addresses, (left, right) = ring + job.table_at, corner
    for own in steps(left + job.grid_lefts, left):
        sums = totals + 8 * (own * job.tap_count + right)
        found = ring + job.results_at + 4 * (own - left) * job.grid_rights
        for tap in steps(job.grid_rights):
            value, total = (
                Variable(to_double(load(FLOAT, found, 4 * tap))),
                load(DOUBLE, sums, 8 * tap),
            )
            with when((value != value) & (total == total)):
                lag = word(job.lefts, 2 * own + 1)
                one, other = (
                    word(addresses, at) + lag for at in (job.tap_count + own, right + tap)
                )
                value.set(_dot_inside(one, other, rows, columns, job.window.pitch))
            store(total + value, sums, 8 * tap)


def _dot_inside(left: Any, right: Any, rows: Any, columns: Any, pitch: Any) -> Any:
    """Leave out the zeros around a staged gradient, which make a NaN of an infinity beside them."""
    total, row = Variable(0, DOUBLE), Variable(0)
    with repeating(lambda: (row < rows) & (total == total)):
        for at in steps(row * pitch + columns, row * pitch):
            total.add(to_double(load(FLOAT, left, 4 * at) * load(FLOAT, right, 4 * at)))
        row.add(1)
    return total


# Put weights into the order in which a convolution reads them.


def pack(target: Target, job: Pack, part: Any, parts: Any) -> None:
    spare, channels = job.scratch + part * job.scratch_bytes, job.block_channels
    vector, is_mixed = vector_of(target.lanes), job.terms > 0
    for row in share(job.groups * job.blocks, part, parts):
        for run in steps(job.runs):
            first, stop = word(job.bounds, run), word(job.bounds, run + 1)
            size = 4 * (stop - first) * channels
            before = row // job.blocks * word(job.bounds, job.runs) + first
            packed = job.packed + 4 * before * job.points * job.blocks * channels
            packed += row % job.blocks * size
            for term in steps(greatest(job.terms, 1)):
                into, weights = where(is_mixed, spare + term * size, packed), Variable(job.weights)
                with when(is_mixed):
                    weights.add(word(job.places, term))
                for channel in steps(channels):
                    own = weights + word(job.rows, row * channels + channel)
                    for tap in steps(stop, first):
                        weight = load(FLOAT, own, word(job.taps, tap))
                        store(weight, into, 4 * ((tap - first) * channels + channel))
            for point in steps(where(is_mixed, job.points, 0)):
                for column in steps(size, 0, 4 * target.lanes):
                    place, total = least(column, size - 4 * target.lanes), Variable(0, vector)
                    for term in steps(job.terms):
                        factor = load(FLOAT, job.factors, 4 * (point * job.terms + term))
                        total.set(fma(factor, load(vector, spare + term * size, place), total))
                    store(total, packed + point * job.blocks * size, place)
