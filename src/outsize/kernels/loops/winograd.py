"""Convolution by Winograd's algorithm: transform a strip, multiply at each point, transform back.

A transform takes two steps, with a spare area in the first-level cache between them. Along the rows
it works on the piece of one tile, with masks for the borders. Along the planes it works on whole
vectors of the strip.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numpy import float32, int64

from outsize.kernels.blocks import FORMS, Block, Form, winograd_block
from outsize.kernels.jobs import CHANNEL_BYTES, Winograd
from outsize.kernels.loops.intrinsics import (
    address_of,
    atomic_add,
    emit_activation,
    emit_prefetch,
    jit,
    keep_rolled,
    pointer_to,
)
from outsize.kernels.loops.registers import Code, one_of
from outsize.kernels.loops.staging import clear
from outsize.kernels.target import Target

_ROWS = FORMS[0]
_RESULTS, _POINTS = _ROWS.results, _ROWS.points
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WEIGHTS_AHEAD = 2048  # bytes


def _to_points(code: Code, form: Form, d: Sequence[Any]) -> list[Any]:
    fma, builder = code.fma, code.builder
    if form.results == 1:
        return [*d]
    if form.results == 2:
        add, sub = builder.fadd, builder.fsub
        return [sub(d[2], d[0]), add(d[2], d[1]), sub(d[2], d[1]), sub(d[3], d[1])]
    (a, b), inner = form.roots, []
    for root, other in ((a, b), (b, a)):
        even, odd = fma(-(other**2), d[2], d[4]), fma(-(other**2), d[1], d[3])
        inner += [fma(root, odd, even), fma(-root, odd, even)]
    ends = [fma((a * b) ** 2, d[n], fma(-(a * a + b * b), d[n + 2], d[n + 4])) for n in (0, 1)]
    return [ends[0], *inner, ends[1]]


def _to_results(code: Code, form: Form, m: Sequence[Any]) -> list[Any]:
    builder, results = code.builder, []
    pairs = [*zip(m[1:-1:2], m[2:-1:2], strict=True)]
    both = [[combine(*pair) for pair in pairs] for combine in (builder.fadd, builder.fsub)]
    for power in range(form.results):
        total = m[0] if power == 0 else m[-1] if power == form.results - 1 else code.vector(-0.0)
        for root, value in zip(form.roots, both[power % 2], strict=True):
            total = code.fma(root**power, value, total)
        results.append(total)
    return results


@contextlib.contextmanager
def _loop(code: Code, stop: Any, step: int = 1) -> Iterator[Any]:
    with cgutils.for_range_slice(code.builder, _I64(0), stop, _I64(step)) as (index, _):
        keep_rolled(code.builder)
        yield index


def _sum(code: Code, start: Any, *products: tuple[Any, Any]) -> Any:
    for pair in products:
        factors = (_I64(one) if isinstance(one, int) else one for one in pair)
        start = code.builder.add(start, code.builder.mul(*factors))
    return start


def _columns(code: Code, first: Any) -> Any:
    numbers = ir.VectorType(_I32, code.lanes)([*range(code.lanes)])
    return code.builder.add(code.splat(code.builder.trunc(first, _I32)), numbers)


def _masked(code: Code, address: Any, mask: Any, value: Any = None) -> Any:
    """Load, with zeros outside the mask, or store `value`."""
    operands = [code.at(address, 0, code.vector), _I32(4), mask]
    operands = [*operands, code.vector(None)] if value is None else [value, *operands]
    kind, verb = (code.vector, "load") if value is None else (ir.VoidType(), "store")
    signature = ir.FunctionType(kind, [operand.type for operand in operands])
    name = f"llvm.masked.{verb}.v{code.lanes}f32.p0"
    function = cgutils.get_or_insert_function(code.builder.module, signature, name)
    return code.builder.call(function, operands)


class _Channel:
    """An entry of a `View` whose rows are dense."""

    def __init__(self, code: Code, entry: Any) -> None:
        self._code = code
        self._start, self._plane, self.row = (code.load(entry, at, _I64) for at in (0, 8, 16))
        self._factors = [code.broadcast(entry, at) for at in range(32, CHANNEL_BYTES, 4)]

    def address(self, z: Any, y: Any, x: Any) -> Any:
        return _sum(self._code, self._start, (z, self._plane), (y, self.row), (x, 4))

    def read(self, address: Any, mask: Any) -> Any:
        code = self._code
        value = emit_activation(code.builder, _masked(code, address, mask), *self._factors)
        return code.builder.select(mask, value, code.vector(None))


def _read_rows(code: Code, _: None, *arguments: Any) -> None:
    """Transform `length` columns of a tile's input along the rows, into the spare area."""
    entry, following, z, y, x, length, depth, height, width, planes, spare, step = arguments
    builder, source, zero = code.builder, _Channel(code, entry), _I64(0)
    ahead = builder.sub(code.load(following, 0, _I64), code.load(entry, 0, _I64))
    with _loop(code, planes) as plane:
        own, rows = builder.add(z, plane), []
        for row in (builder.add(y, _I64(number)) for number in range(_POINTS)):
            inside = builder.and_(
                builder.icmp_unsigned("<", own, depth), builder.icmp_unsigned("<", row, height)
            )
            # A masked load is slow at an address that is not mapped.
            address = source.address(*(builder.select(inside, n, zero) for n in (own, row)), x)
            limit = builder.trunc(builder.select(inside, width, zero), _I32)
            rows.append((address, code.splat(limit)))
        with _loop(code, length, code.lanes) as column:
            columns, values = _columns(code, builder.add(x, column)), []
            for start, limit in rows:
                address = _sum(code, start, (column, 4))
                emit_prefetch(builder, builder.add(address, ahead))
                values.append(source.read(address, builder.icmp_unsigned("<", columns, limit)))
            target = _sum(code, spare, (builder.mul(plane, step), _POINTS), (column, 4))
            for point, value in enumerate(_to_points(code, _ROWS, values)):
                code.store(target, code.times(step, point), value)


def _across_planes(code: Code, shape: tuple[Form, bool], *arguments: Any) -> None:
    """Transform a strip along the planes, forth or back. Each side has a step between points."""
    source, source_step, target, target_step, strip = arguments
    form, back = shape
    with _loop(code, _I64(_POINTS)) as row, _loop(code, strip, code.lanes) as column:
        first = _sum(code, source, (row, source_step), (column, 4))
        values = [
            code.load(first, code.times(source_step, _POINTS * n)) for n in range(form.points)
        ]
        first = _sum(code, target, (row, target_step), (column, 4))
        for n, value in enumerate((_to_results if back else _to_points)(code, form, values)):
            code.store(first, code.times(target_step, _POINTS * n), value)


def _multiply(code: Code, block: Block, *arguments: Any) -> None:
    """Sum a block over `count` input channels, and add that to the sums unless they are `fresh`."""
    source, weights, count, sums, pitch, fresh = arguments
    builder, size, each = code.builder, 4 * code.lanes, 4 * 3 * block.channels
    totals = code.sums(block.channels, block.vectors)
    with _loop(code, count) as channel:
        row, own = _sum(code, source, (channel, pitch)), _sum(code, weights, (channel, each))
        for line in range(0, each, 64):
            emit_prefetch(builder, builder.add(own, _I64(_WEIGHTS_AHEAD + line)))
        for tap in range(3):
            keep_rolled(builder)  # Or LLVM loads ahead, and runs out of registers.
            values = [code.load(row, 4 * tap + size * n) for n in range(block.vectors)]
            for number, of_output in enumerate(totals):
                weight = code.broadcast(own, 4 * (tap * block.channels + number))
                for total, value in zip(of_output, values, strict=True):
                    code.accumulate(total, weight, value)
    places = [
        (total, _sum(code, sums, (pitch, number)), size * n)
        for number, of_output in enumerate(totals)
        for n, total in enumerate(of_output)
    ]
    with builder.if_then(builder.icmp_signed("==", fresh, _I64(0))):
        for total, *place in places:
            builder.store(builder.fadd(builder.load(total), code.load(*place)), total)
    for total, address, offset in places:
        code.store(address, offset, builder.load(total))


def _write_rows(code: Code, _: None, *arguments: Any) -> None:
    """Transform back along the rows, and write. `check` becomes NaN if a result is not finite."""
    entry, following, other, bias, z, y, x, length, planes, rows, spare, step, check = arguments
    builder, out = code.builder, _Channel(code, entry)
    ahead = builder.sub(code.load(following, 0, _I64), code.load(entry, 0, _I64))
    has_add = builder.icmp_signed("!=", other, _I64(0))
    add, bias = _Channel(code, builder.select(has_add, other, entry)), code.broadcast(bias, 0)
    seen = cgutils.alloca_once(builder, code.vector)
    builder.store(code.load(check, 0), seen)
    with _loop(code, planes) as plane, _loop(code, length, code.lanes) as column:
        first = _sum(code, spare, (builder.mul(plane, step), _POINTS), (column, 4))
        points = [code.load(first, code.times(step, point)) for point in range(_POINTS)]
        mask = builder.icmp_signed(
            "<", _columns(code, column), code.splat(builder.trunc(length, _I32))
        )
        corner = builder.add(z, plane), y, builder.add(x, column)
        starts = out.address(*corner), add.address(*corner)
        for row, result in enumerate(_to_results(code, _ROWS, points)):
            with builder.if_then(builder.icmp_signed("<", _I64(row), rows), likely=True):
                code.accumulate(seen, 0.0, builder.select(mask, result, code.vector(None)))
                value = cgutils.alloca_once(builder, code.vector)
                builder.store(builder.fadd(result, bias), value)
                with builder.if_then(has_add):
                    address = _sum(code, starts[1], (add.row, row))
                    emit_prefetch(builder, builder.add(address, ahead))
                    builder.store(builder.fadd(builder.load(value), add.read(address, mask)), value)
                address = _sum(code, starts[0], (out.row, row))
                emit_prefetch(builder, builder.add(address, ahead))
                is_full = builder.icmp_signed("<=", builder.add(column, _I64(code.lanes)), length)
                with builder.if_else(is_full) as (full, partial):  # Masked stores may be slow.
                    with full:
                        code.store(address, 0, builder.load(value))
                    with partial:
                        _masked(code, address, mask, builder.load(value))
    code.store(check, 0, builder.load(seen))


_PIECE_WORDS = 6


@jit
def _cut(job: Winograd, start: int, pieces: Any) -> int:
    """List the strip's pieces of tiles: place in it, length, sample, plane, row and column."""
    pitch, at, count = job.out.width + 2, 0, 0
    while at < min(job.strip, job.line - start):
        tile, x = (start + at) // pitch, (start + at) % pitch
        sample, z, y = tile // (job.deep * job.down), tile // job.down % job.deep, tile % job.down
        length = min(pitch - x, job.strip - at)
        pieces[count], pieces[count + 1], pieces[count + 2] = at, length, sample
        pieces[count + 3], pieces[count + 4], pieces[count + 5] = z * job.planes, y * _RESULTS, x
        at, count = at + length, count + _PIECE_WORDS
    return count


def winograd(target: Target) -> Any:
    lanes, block = target.lanes, winograd_block(target)
    read_rows, write_rows = (
        one_of(_read_rows, [None], lanes, 12),
        one_of(_write_rows, [None], lanes, 13),
    )
    across = one_of(_across_planes, [(f, back) for f in FORMS for back in (False, True)], lanes, 5)
    multiply = one_of(_multiply, [block], lanes, 6)
    channels, band = block.channels, 4 * lanes * block.vectors

    @jit
    def task(job: Winograd, part: int, parts: int) -> int:
        source, out, add, strip = job.source, job.out, job.add, job.strip
        spare = job.scratch + part * job.scratch_bytes
        points, sums, pitch = spare + job.source_at, spare + job.sums_at, 4 * strip
        check, pieces = spare + job.check_at, pointer_to(int64, spare + job.pieces_at)
        total = (job.outputs + job.share - 1) // job.share * job.strips
        clear(spare, sums)
        clear(check, check + 128)  # Its second half is a bias of zero.
        number = stop = 0
        while True:
            if number == stop:
                number = atomic_add(job.cursor, 0, job.turn)
                stop = number + job.turn
            if number >= total:
                break
            first, start = number // job.strips * job.share, number % job.strips * (strip - 2)
            count, number = _cut(job, start, pieces), number + 1
            weights = job.weights + 4 * first * job.reach * _POINTS * job.inputs * 3
            for turn in range((job.inputs + job.chunk - 1) // job.chunk):
                chunk = turn * job.chunk
                size = min(job.chunk, job.inputs - chunk)
                for own in range(size):
                    step = CHANNEL_BYTES if chunk + own + 1 < job.inputs else 0
                    for at in range(0, count, _PIECE_WORDS):
                        entry = source.table + pieces[at + 2] * source.sample
                        entry += (chunk + own) * CHANNEL_BYTES
                        read_rows(
                            0,
                            (
                                entry,
                                entry + step,
                                pieces[at + 3] + job.start_z,
                                pieces[at + 4] + job.start_y,
                                pieces[at + 5] + job.start_x,
                                pieces[at + 1],
                                source.depth,
                                source.height,
                                source.width,
                                job.reach,
                                spare + 4 * pieces[at],
                                job.spare_bytes,
                            ),
                        )
                    to = points + own * pitch
                    across(2 * job.form, (spare, job.spare_bytes, to, job.source_bytes, strip))
                for point in range(job.reach * _POINTS):
                    for own in range(0, job.share, channels):
                        for place in range(0, pitch, band):
                            values = points + point * job.source_bytes + place
                            to = sums + point * job.sum_bytes + own * pitch + place
                            multiply(0, (values, weights, size, to, pitch, int64(chunk == 0)))
                        weights += 4 * size * 3 * channels
            for channel in range(first, min(first + job.share, job.outputs)):
                values = sums + (channel - first) * pitch
                across(2 * job.form + 1, (values, job.sum_bytes, spare, job.spare_bytes, strip))
                step = CHANNEL_BYTES if channel + 1 < job.outputs else 0
                bias = address_of(job.bias)
                for at in range(0, count, _PIECE_WORDS):
                    sample, z, y = pieces[at + 2], pieces[at + 3], pieces[at + 4]
                    entry = out.table + sample * out.sample + channel * CHANNEL_BYTES
                    other = add.table + sample * add.sample + channel * CHANNEL_BYTES
                    write_rows(
                        0,
                        (
                            entry,
                            entry + step,
                            other if add.table else 0,
                            bias + 4 * channel if bias else check + 64,
                            z,
                            y,
                            pieces[at + 5],
                            pieces[at + 1] - 2,
                            min(job.planes, out.depth - z),
                            out.height - y,
                            spare + 4 * pieces[at],
                            job.spare_bytes,
                            check,
                        ),
                    )
        flags = 0
        for lane in range(lanes):
            flags |= pointer_to(float32, check)[lane] != 0
        return flags

    return task
