"""Convolution by Winograd's algorithm: transform a strip, multiply at each point, transform back.

A transform takes two steps, with a spare area in the first-level cache between them. Along the rows
it works on the piece of one tile, with masks for the borders. Along the planes it works on whole
vectors of the strip.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from outsize.kernels.blocks import FORMS, GRADIENT_STRIP, Form, winograd_block
from outsize.kernels.jobs import CHANNEL_BYTES, Winograd
from outsize.kernels.loops.emitter import (
    FLOAT,
    Variable,
    cases,
    claimed,
    fence,
    fma,
    is_within,
    least,
    load,
    load_masked,
    numbered,
    opaque,
    pieces,
    prefetch,
    repeating,
    steps,
    store,
    sum_lanes,
    to_int32,
    vector_of,
    when,
    where,
    word,
)
from outsize.kernels.loops.registers import add_products, put_down, transposed, zeros
from outsize.kernels.loops.staging import Channel, clear, entry_of, store_part
from outsize.kernels.target import Target

_ROWS = FORMS[0]
_WEIGHTS_AHEAD = 2048  # bytes
_OVERFLOWING = 2.0 ** (128 - 24)


def _to_points(form: Form, d: Sequence[Any]) -> list[Any]:
    if form.results == 1:
        return [*d]
    if form.results == 2:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    (a, b), inner = form.roots, []
    for root, other in ((a, b), (b, a)):
        even, odd = fma(-(other**2), d[2], d[4]), fma(-(other**2), d[1], d[3])
        inner += [fma(root, odd, even), fma(-root, odd, even)]
    ends = [fma((a * b) ** 2, d[n], fma(-(a * a + b * b), d[n + 2], d[n + 4])) for n in (0, 1)]
    return [ends[0], *inner, ends[1]]


def _to_results(form: Form, m: Sequence[Any]) -> list[Any]:
    pairs, results = [*zip(m[1:-1:2], m[2:-1:2], strict=True)], []
    both = [a + b for a, b in pairs], [a - b for a, b in pairs]
    for power in range(form.results):
        total = m[0] if power == 0 else m[-1] if power == form.results - 1 else -0.0
        for root, value in zip(form.roots, both[power % 2], strict=True):
            total = fma(root**power, value, total)
        results.append(total)
    return results


class _Piece(NamedTuple):
    """The part of one tile that lies in a strip."""

    place: Any  # in the strip
    length: Any
    sample: Any
    z: Any  # of its first result
    y: Any
    x: Any


def _cut(job: Winograd, start: Any, table: Any) -> Callable[[], Iterator[_Piece]]:
    """List the pieces of the strip at `start` in a table. Return a way to loop over them."""
    pitch, at, end = job.out.width + 2, Variable(0), Variable(table)
    with repeating(lambda: at < least(job.strip, job.line - start)):
        tile, x = (start + at) // pitch, (start + at) % pitch
        sample, z, y = tile // (job.deep * job.down), tile // job.down % job.deep, tile % job.down
        length = least(pitch - x, job.strip - at)
        for field in _Piece(at, length, sample, z * job.planes, y * _ROWS.results, x):
            store(field, end)
            end.add(8)
        at.add(length)

    def each() -> Iterator[_Piece]:
        for entry in steps(end, table, 8 * len(_Piece._fields)):
            yield _Piece(*(word(entry, number) for number in range(len(_Piece._fields))))

    return each


def _gap_to_next(entry: Any, is_last: Any) -> Any:
    """From a channel's voxels to those of the next, which are prefetched meanwhile."""
    return word(where(is_last, entry, entry + CHANNEL_BYTES)) - word(entry)


def _read_rows(lanes: int, job: Winograd, piece: _Piece, channel: Any, spare: Any) -> None:
    """Transform a piece of the input along the rows, into the spare area."""
    view, entry = job.source, entry_of(job.source, piece.sample, channel)
    source, ahead = Channel(entry), _gap_to_next(entry, channel + 1 == job.inputs)
    x = piece.x + job.start_x
    for plane in steps(job.reach):
        z, rows = piece.z + job.start_z + plane, []
        for y in (piece.y + job.start_y + number for number in range(_ROWS.points)):
            inside = is_within(z, view.depth) & is_within(y, view.height)
            # A masked load is slow at an address that is not mapped.
            start = where(inside, source.address(z, y, x), source.start)
            rows.append((start, to_int32(where(inside, view.width, 0))))
        target = spare + plane * _ROWS.points * job.spare_bytes + 4 * piece.place
        for column in steps(piece.length, 0, lanes):
            columns, values = numbered(lanes, x + column), []
            for start, limit in rows:
                prefetch(start + 4 * column + ahead)
                mask = is_within(columns, limit)
                values.append(
                    where(mask, source.activated(load_masked(start + 4 * column, mask)), 0)
                )
            for point, value in enumerate(_to_points(_ROWS, values)):
                store(value, target + 4 * column, point * job.spare_bytes)


def _across_planes(
    lanes: int,
    job: Winograd,
    transform: Callable[..., list[Any]],
    source: tuple[Any, Any],
    target: tuple[Any, Any],
) -> None:
    """Transform a strip along the planes. Each side is an address, and the step between points."""

    def place(side: tuple[Any, Any], plane: int, row: Any) -> Any:
        return side[0] + (plane * _ROWS.points + row) * side[1]

    for form in cases(job.form, FORMS):
        for row in steps(_ROWS.points):
            for column in steps(4 * job.strip, 0, 4 * lanes):
                values = [
                    load(vector_of(lanes), place(source, n, row), column)
                    for n in range(form.points)
                ]
                for plane, value in enumerate(transform(form, values)):
                    store(value, place(target, plane, row), column)


def _transform_input(
    lanes: int,
    job: Winograd,
    area: Any,
    each_piece: Callable[[], Iterator[_Piece]],
    first: Any,
    count: Any,
) -> None:
    for own in steps(count):
        for piece in each_piece():
            _read_rows(lanes, job, piece, first + own, area)
        points = area + job.source_at + 4 * own * job.strip, job.source_bytes
        _across_planes(lanes, job, _to_points, (area, job.spare_bytes), points)


def _multiply(
    target: Target, job: Winograd, area: Any, weights: Variable, count: Any, adds: Any
) -> None:
    """At each point, sum over `count` input channels. `weights` moves past those that it uses."""
    (channels, vectors, _), lanes, pitch = winograd_block(target), target.lanes, 4 * job.strip
    each = 4 * 3 * channels
    for point in steps(job.reach * _ROWS.points):
        values = area + job.source_at + point * job.source_bytes
        results = area + job.sums_at + point * job.sum_bytes
        for first in steps(job.share, 0, channels):
            for place in steps(pitch, 0, 4 * lanes * vectors):
                sums = zeros(channels, vectors, lanes)
                for channel in steps(count):
                    row, own = values + place + channel * pitch, weights + channel * each
                    for line in range(0, each, 64):
                        prefetch(own + _WEIGHTS_AHEAD + line)
                    for tap in range(3):
                        fence()  # Or LLVM loads ahead, and runs out of registers.
                        offsets = (4 * (tap + lanes * number) for number in range(vectors))
                        loaded = [load(vector_of(lanes), row, offset) for offset in offsets]
                        add_products(sums, loaded, own + 4 * tap * channels)
                put_down(sums, opaque(results + first * pitch + place), opaque(pitch), adds)
            weights.add(count * each)


def _write_rows(
    lanes: int, job: Winograd, piece: _Piece, channel: Any, spare: Any, check: Variable
) -> None:
    """Transform back along the rows, and write. `check` becomes NaN at a result of 2²⁴."""
    entry, has_add, bias = (
        entry_of(job.out, piece.sample, channel),
        job.add.table != 0,
        Variable(0, FLOAT),
    )
    other = where(has_add, entry_of(job.add, piece.sample, channel), entry)
    out, add, length = Channel(entry), Channel(other), piece.length - 2
    ahead, add_ahead = (_gap_to_next(one, channel + 1 == job.outputs) for one in (entry, other))
    with when(job.bias != 0):
        bias.set(load(FLOAT, job.bias, 4 * channel))
    for plane in steps(least(job.planes, job.out.depth - piece.z)):
        first = spare + plane * _ROWS.points * job.spare_bytes + 4 * piece.place
        starts = [one.address(piece.z + plane, piece.y, piece.x) for one in (out, add)]
        for column in steps(length, 0, lanes):
            offsets = (4 * column + point * job.spare_bytes for point in range(_ROWS.points))
            points = [load(vector_of(lanes), first, offset) for offset in offsets]
            mask = numbered(lanes, column) < to_int32(length)
            for row, result in enumerate(_to_results(_ROWS, points)):
                with when(piece.y + row < job.out.height):
                    check.set(fma(0, where(mask, result, 0) * _OVERFLOWING, check))
                    value = Variable(result + bias)
                    with when(has_add):
                        address = starts[1] + row * add.row + 4 * column
                        prefetch(address + add_ahead)
                        value.add(add.activated(load_masked(address, mask)))
                    address = starts[0] + row * out.row + 4 * column
                    prefetch(address + ahead)
                    store_part(value, address, mask, column + lanes <= length)


def winograd(target: Target, job: Winograd, part: Any, parts: Any) -> Any:
    lanes, area, pitch = target.lanes, job.scratch + part * job.scratch_bytes, 4 * job.strip
    spare, total = (area, job.spare_bytes), pieces(job.outputs, job.share) * job.strips
    check = Variable(0, vector_of(lanes))
    clear(lanes, area, area + job.sums_at)  # Denormal floats from another job would be slow.
    for turn in claimed(job.cursor, pieces(total, job.turn)):
        for number in steps(least((turn + 1) * job.turn, total), turn * job.turn):
            first, start = number // job.strips * job.share, number % job.strips * (job.strip - 2)
            each_piece = _cut(job, start, area + job.pieces_at)
            weights = Variable(job.weights + 4 * first * job.reach * _ROWS.points * job.inputs * 3)
            for chunk in steps(job.inputs, 0, job.chunk):
                count = least(job.chunk, job.inputs - chunk)
                _transform_input(lanes, job, area, each_piece, chunk, count)
                _multiply(target, job, area, weights, count, chunk > 0)
            for own in steps(least(job.share, job.outputs - first)):
                sums = area + job.sums_at + own * pitch, job.sum_bytes
                _across_planes(lanes, job, _to_results, sums, spare)
                for piece in each_piece():
                    _write_rows(lanes, job, piece, first + own, area, check)
    return where(sum_lanes(check) != 0, 1, 0)


# The gradient of the weights: at each point, input times gradient, summed over strips.
#
# Here vectors lie along the output channels. A column of the transformed gradient is one vector for
# each block of them, after two columns of zeros for the taps that reach back.

_STRIPS_PER_SUM = 16  # which bounds the rounding error


def _from_results(form: Form, d: Sequence[Any]) -> list[Any]:
    """The transpose of `_to_results`."""
    inner = []
    for root in form.roots:
        even, odd = (fma(root**2, d[n + 2], d[n]) if form.results == 4 else d[n] for n in (0, 1))
        inner += [fma(root, odd, even), fma(-root, odd, even)]
    return [d[0], *inner, d[-1]][: form.points]


def _transform_gradient(
    lanes: int, job: Winograd, each_piece: Callable[[], Iterator[_Piece]], first: Any, sums: Any
) -> None:
    """Transform the block of output channels from `first` on. The last is repeated to fill it."""
    view, size, vector = job.out, 4 * lanes, vector_of(lanes)

    def place(plane: Any, row: Any, column: Any) -> Any:
        return sums + (plane * _ROWS.points + row) * job.sum_bytes + (column + 2) * size

    for piece in each_piece():
        entries = [
            entry_of(view, piece.sample, least(first + n, job.outputs - 1)) for n in range(lanes)
        ]
        grad, starts = Channel(entries[0]), [*map(word, entries)]
        for line in steps(job.planes * _ROWS.results):
            plane, row = line // _ROWS.results, line % _ROWS.results
            inside = (piece.z + plane < view.depth) & (piece.y + row < view.height)
            at = where(
                inside, grad.address(piece.z + plane, piece.y + row, piece.x) - grad.start, 0
            )
            for column in steps(piece.length, 0, lanes):
                mask = numbered(lanes, column) < to_int32(where(inside, piece.length - 2, 0))
                addresses = [start + opaque(at + 4 * column) for start in starts]
                for address in addresses:
                    prefetch(address + _ROWS.results * grad.row, level=2)
                columns = transposed([load_masked(address, mask) for address in addresses])
                for number, value in enumerate(columns):
                    store(value, place(plane, row, piece.place + column), number * size)
    for plane in steps(job.planes):
        for column in steps(job.strip):
            values = [load(vector, place(plane, row, column)) for row in range(_ROWS.results)]
            for row, value in enumerate(_from_results(_ROWS, values)):
                store(value, place(plane, row, column))
    for form in cases(job.form, FORMS):
        for row in steps(_ROWS.points):
            for column in steps(job.strip):
                values = [load(vector, place(plane, row, column)) for plane in range(form.results)]
                for plane, value in enumerate(_from_results(form, values)):
                    store(value, place(plane, row, column))


def _add_totals(lanes: int, job: Winograd, area: Any, totals: Any, counts: tuple[Any, Any]) -> None:
    """Transform the products of so many inputs and outputs back to taps, and add them."""
    size, vector, (inputs, outputs) = 4 * lanes, vector_of(lanes), counts
    terms, blocks = 3 * (job.reach - job.planes + 1), job.share // lanes
    for first in steps(outputs, 0, lanes):
        for channel in steps(inputs):
            products = area + job.products_at + (first // lanes * job.chunk + channel) * 3 * size
            for plane in steps(terms, 0, 3):
                sums = zeros(3, 3, lanes)
                for point in steps(job.reach * _ROWS.points):
                    at = products + point * blocks * job.chunk * 3 * size
                    values = [load(vector, at, tap * size) for tap in range(3)]
                    add_products(sums, values, job.bias + 4 * (point * terms + plane))
                for number, total in enumerate(total for row in sums for total in row):
                    store(total, area, number * size)
                for lane in steps(least(lanes, outputs - first)):
                    at = totals + 12 * (((first + lane) * job.inputs + channel) * terms + plane)
                    for tap in range(9):
                        found = load(FLOAT, area + 4 * lane, tap * size)
                        store(load(FLOAT, at, 4 * tap) + found, at, 4 * tap)


def winograd_gradient(target: Target, job: Winograd, part: Any, parts: Any) -> None:
    lanes, area = target.lanes, job.scratch + part * job.scratch_bytes
    size, channels, pitch = 4 * lanes, winograd_block(target).channels, 4 * GRADIENT_STRIP
    chunks, shares = pieces(job.inputs, job.chunk), pieces(job.outputs, job.share)
    block_bytes, taps = (GRADIENT_STRIP + 2 + lanes) * size, 9 * (job.reach - job.planes + 1)
    clear(lanes, area, area + job.products_at)
    for number in claimed(job.cursor, pieces(job.strips, job.turn) * shares * chunks):
        turn, chunk = number // (shares * chunks), number % chunks * job.chunk
        first = number // chunks % shares * job.share
        inputs, outputs = (
            least(job.chunk, job.inputs - chunk),
            least(job.share, job.outputs - first),
        )
        totals = job.weights + 4 * taps * ((turn * job.outputs + first) * job.inputs + chunk)
        stop = least((turn + 1) * job.turn, job.strips)
        for begin in steps(stop, turn * job.turn, _STRIPS_PER_SUM):
            for strip in steps(least(begin + _STRIPS_PER_SUM, stop), begin):
                start = strip * (job.strip - 2)
                each_piece = _cut(job, start, area + job.pieces_at)
                _transform_input(lanes, job, area, each_piece, chunk, inputs)
                for block in steps(pieces(outputs, lanes)):
                    grads = area + job.sums_at + block * block_bytes
                    _transform_gradient(lanes, job, each_piece, first + block * lanes, grads)
                for point in steps(job.reach * _ROWS.points):
                    for block in steps(pieces(outputs, lanes)):
                        grads = area + job.sums_at + point * job.sum_bytes + block * block_bytes
                        before = (point * (job.share // lanes) + block) * job.chunk
                        for own in steps(inputs, 0, channels):
                            values = area + job.source_at + point * job.source_bytes + own * pitch
                            sums = zeros(channels, 3, lanes)
                            for column in steps(least(job.strip, job.line - start)):
                                at = grads + column * size
                                lagging = [load(vector_of(lanes), at, n * size) for n in (2, 1, 0)]
                                add_products(sums, lagging, values + 4 * column, pitch)
                            products = area + job.products_at + (before + own) * 3 * size
                            put_down(sums, opaque(products), 3 * size, strip > begin)
            _add_totals(lanes, job, area, totals, (inputs, outputs))
