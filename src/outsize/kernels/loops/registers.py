"""The innermost loops of convolutions, unrolled in LLVM so that every sum stays in a register."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from outsize.kernels.blocks import Block, Grid
from outsize.kernels.loops.intrinsics import keep_rolled

_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class Code:
    """Emits operations on whole registers of floats. Addresses are integers."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self.vector = ir.VectorType(_FLOAT, lanes)

    def at(self, address: Any, offset: int | Any, kind: Any) -> Any:
        offset = _I64(offset) if isinstance(offset, int) else offset
        start = self.builder.inttoptr(address, ir.IntType(8).as_pointer())
        return self.builder.bitcast(self.builder.gep(start, [offset]), kind.as_pointer())

    def load(self, address: Any, offset: int | Any, kind: Any = None) -> Any:
        return self.builder.load(self.at(address, offset, kind or self.vector), align=4)

    def store(self, address: Any, offset: int | Any, value: Any) -> None:
        self.builder.store(value, self.at(address, offset, self.vector), align=4)

    def times(self, number: Any, factor: int) -> Any:
        return self.builder.mul(number, _I64(factor))

    def pick(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        picks = ir.VectorType(_I32, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(first, second, picks)

    def broadcast(self, address: Any, offset: int) -> Any:
        return self.splat(self.load(address, offset, _FLOAT))

    def splat(self, value: Any) -> Any:
        one = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0))
        return self.pick(one, one, [0] * self.lanes)

    def advance(self, address: Any, step: Any) -> Any:
        """Add, in a way that stops LLVM from keeping every multiple of `step` on the stack."""
        moved = self.builder.add(address, step)
        return self.builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [moved], False)

    def sums(self, rows: int, columns: int) -> list[list[Any]]:
        return [
            [cgutils.alloca_once_value(self.builder, self.vector(None)) for _ in range(columns)]
            for _ in range(rows)
        ]

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        """`a` may be a Python float."""
        builder, name = self.builder, f"llvm.fmuladd.v{self.lanes}f32"
        signature = ir.FunctionType(self.vector, [self.vector] * 3)
        fma = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.call(fma, [self.vector(a) if isinstance(a, float) else a, b, c])

    def accumulate(self, total: Any, a: Any, b: Any) -> None:
        self.builder.store(self.fma(a, b, self.builder.load(total)), total)


def _filter(code: Code, block: Block, *arguments: Any) -> None:
    taps, count, weights, place, pitch, results, channel_bytes, done = arguments
    builder, (channels, vectors, reach) = code.builder, block
    step = pitch if reach > 1 else _I64(4 * code.lanes)
    sums = code.sums(channels, vectors)
    with cgutils.for_range(builder, count) as loop:
        keep_rolled(builder)
        source = builder.add(code.load(taps, code.times(loop.index, 8), _I64), place)
        own = builder.add(weights, code.times(loop.index, 4 * reach * channels))
        if channels > vectors:  # Whichever are fewer stay in registers while the others pass by.
            values = [code.load(source, code.times(step, number)) for number in range(vectors)]
            for channel in range(channels):
                weight = code.broadcast(own, 4 * channel)
                for total, value in zip(sums[channel], values, strict=True):
                    code.accumulate(total, weight, value)
        else:
            held = [code.broadcast(own, 4 * number) for number in range(reach * channels)]
            for row in range(vectors + reach - 1):
                value = code.load(source, 0)
                source = (code.advance if reach > 1 else builder.add)(source, step)
                for tap in range(max(0, row - vectors + 1), min(reach, row + 1)):
                    for channel in range(channels):
                        weight = held[tap * channels + channel]
                        code.accumulate(sums[channel][row - tap], weight, value)
    if reach == 1:
        with builder.if_then(builder.icmp_signed("!=", done, _I64(0))):
            for channel, totals in enumerate(sums):
                address = builder.add(
                    results, builder.add(place, code.times(channel_bytes, channel))
                )
                for number, total in enumerate(totals):
                    before = code.load(address, code.times(step, number))
                    builder.store(builder.fadd(builder.load(total), before), total)
    for channel, totals in enumerate(sums):
        address = builder.add(builder.add(results, place), code.times(channel_bytes, channel))
        for total in totals:
            code.store(address, 0, builder.load(total))
            address = (code.advance if reach > 1 else builder.add)(address, step)


def _dot(code: Code, grid: Grid, *arguments: Any) -> None:
    lefts, rights, start, stop, results = arguments
    builder, size = code.builder, 4 * code.lanes
    sums = code.sums(*grid)
    held, passing = (
        [code.load(table, 8 * number, _I64) for number in range(count)]
        for table, count in zip((lefts, rights), grid, strict=True)
    )
    by_held = sums
    if grid.lefts > grid.rights:
        held, passing, by_held = passing, held, [list(row) for row in zip(*sums, strict=True)]
    with cgutils.for_range(builder, stop, start) as loop:
        keep_rolled(builder)
        place = code.times(loop.index, size)
        values = [code.load(address, place) for address in held]
        for number, address in enumerate(passing):
            other = code.load(address, place)
            for totals, value in zip(by_held, values, strict=True):
                code.accumulate(totals[number], value, other)
    for number, total in enumerate(total for totals in sums for total in totals):
        both = builder.fadd(code.load(results, size * number), builder.load(total))
        code.store(results, size * number, both)


def _fold(code: Code, sums: Any, results: Any) -> None:
    offsets = range(0, 4 * code.lanes**2, 4 * code.lanes)
    vectors = [code.load(sums, offset) for offset in offsets]
    evens, odds = range(0, 2 * code.lanes, 2), range(1, 2 * code.lanes, 2)
    while len(vectors) > 1:
        vectors = [
            code.builder.fadd(code.pick(a, b, evens), code.pick(a, b, odds))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    for offset in offsets:
        code.store(sums, offset, code.vector(None))
    code.store(results, 0, vectors[0])


def one_of(emit: Callable[..., None], shapes: Sequence[Any], lanes: int, count: int) -> Any:
    """Make `function(number, arguments)`, which runs the code for `shapes[number]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = cgutils.unpack_tuple(builder, values[1], count)
        done = builder.append_basic_block()
        switch = builder.switch(values[0], done)
        for number, shape in enumerate(shapes):
            switch.add_case(_I64(number), case := builder.append_basic_block())
            builder.position_at_end(case)
            emit(Code(builder, lanes), shape, *arguments)
            builder.branch(done)
        builder.position_at_end(done)

    signature = types.void(types.int64, types.UniTuple(types.int64, count))
    return extending.intrinsic(lambda _, number, arguments: (signature, generate))


def block_filter(blocks: Sequence[Block], lanes: int) -> Any:
    """Make `filter(number, (taps, count, weights, place, pitch, results, channel_bytes, done))`.

    It sums `weight * source[place]` over a table of `count` source addresses, and writes the block
    to `results[place]`. Weights are ordered by tap, row within its reach, and channel. If some
    taps are `done`, a block with a reach of 1 is added to the results instead.
    """
    return one_of(_filter, blocks, lanes, 8)


def grid_dot(grids: Sequence[Grid], lanes: int) -> Any:
    """Make `dot(number, (lefts, rights, start, stop, sums))`, over two tables of addresses.

    It adds the products of vectors `start` to `stop` to a row-major grid of vectors at `sums`.
    """
    return one_of(_dot, grids, lanes, 5)


def lane_folder(lanes: int) -> Any:
    """Make `fold(sums, results)`, which turns `lanes` vectors into one of their sums, and zeros."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _fold(Code(builder, lanes), *values)

    signature = types.void(types.int64, types.int64)
    return extending.intrinsic(lambda _, sums, results: (signature, generate))
