"""The innermost loops of convolutions, unrolled so that every sum stays in a register."""

from collections.abc import Sequence
from typing import Any

from outsize.kernels.blocks import Block, Grid
from outsize.kernels.loops.emitter import (
    FLOAT,
    Variable,
    filled,
    fma,
    load,
    opaque,
    pick,
    steps,
    store,
    vector_of,
    when,
    word,
)

Sums = list[list[Variable]]


def zeros(rows: int, columns: int, lanes: int) -> Sums:
    return [[Variable(0, vector_of(lanes)) for _ in range(columns)] for _ in range(rows)]


def broadcast(lanes: int, address: Any, offset: int = 0) -> Any:
    return filled(vector_of(lanes), load(FLOAT, address, offset))


def add_products(sums: Sums, values: Sequence[Any], weights: Any, step: int = 4) -> None:
    """Add `weights[channel] * values` to each channel's sums."""
    for channel, totals in enumerate(sums):
        weight = broadcast(totals[0].kind.count, weights, step * channel)
        for total, value in zip(totals, values, strict=True):
            total.set(fma(weight, value, total))


def put_down(sums: Sums, results: Any, channel_bytes: Any, adds: Any) -> None:
    """Write each channel's vectors side by side. If it `adds`, they go on top of what is there."""
    places = [
        (total, results + channel * channel_bytes, 4 * total.kind.count * number)
        for channel, totals in enumerate(sums)
        for number, total in enumerate(totals)
    ]
    with when(adds):
        for total, *place in places:
            total.add(load(total.kind, *place))
    for total, *place in places:
        store(total, *place)


def filter_block(
    block: Block, lanes: int, taps: Any, count: Any, weights: Any, place: Any, pitch: Any
) -> Sums:
    """Sum `weight * source[place]` over a table of `count` source addresses.

    Weights are ordered by tap, row within its reach, and channel.
    """
    (channels, vectors, reach), vector = block, vector_of(lanes)
    sums = zeros(channels, vectors, lanes)
    for tap in steps(count):
        source, own = word(taps, tap) + place, weights + 4 * reach * channels * tap
        if channels > vectors:  # Whichever are fewer stay in registers while the others pass by.
            add_products(sums, [load(vector, source, 4 * lanes * n) for n in range(vectors)], own)
            continue
        held = [broadcast(lanes, own, 4 * number) for number in range(reach * channels)]
        for row in range(vectors + reach - 1):
            value = load(vector, source, 0 if reach > 1 else 4 * lanes * row)
            source = opaque(source + pitch) if reach > 1 else source
            for lag in range(max(0, row - vectors + 1), min(reach, row + 1)):
                for channel, totals in enumerate(sums):
                    total = totals[row - lag]
                    total.set(fma(held[lag * channels + channel], value, total))
    return sums


def dot_grid(
    grid: Grid, lanes: int, lefts: Any, rights: Any, run: tuple[Any, Any], results: Any
) -> None:
    """Over two tables of addresses, add the products of a `run` of vectors to a row-major grid."""
    vector, size = vector_of(lanes), 4 * lanes
    sums = by_held = zeros(*grid, lanes)
    held, passing = (
        [word(table, number) for number in range(count)]
        for table, count in zip((lefts, rights), grid, strict=True)
    )
    if grid.lefts > grid.rights:
        held, passing, by_held = passing, held, [list(row) for row in zip(*sums, strict=True)]
    for place in steps(size * run[1], size * run[0], size):
        values = [load(vector, address, place) for address in held]
        for number, address in enumerate(passing):
            other = load(vector, address, place)
            for totals, value in zip(by_held, values, strict=True):
                totals[number].set(fma(value, other, totals[number]))
    for number, total in enumerate(total for totals in sums for total in totals):
        store(load(vector, results, size * number) + total, results, size * number)


def fold_lanes(lanes: int, sums: Any, results: Any) -> None:
    """Turn `lanes` vectors into one of their sums, and zeros."""
    vector, offsets = vector_of(lanes), range(0, 4 * lanes**2, 4 * lanes)
    vectors = [load(vector, sums, offset) for offset in offsets]
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [pick(a, b, evens) + pick(a, b, odds) for a, b in pairs]
    for offset in offsets:
        store(filled(vector, 0), sums, offset)
    store(vectors[0], results)


def transposed(vectors: list[Any]) -> list[Any]:
    """Of as many vectors as each has lanes."""
    lanes = len(vectors)
    for bit in (1 << shift for shift in range(lanes.bit_length() - 1)):
        low = [lane + (lanes - bit) * bool(lane & bit) for lane in range(lanes)]
        picks = low, [lane + bit for lane in low]
        vectors = [
            pick(vectors[n & ~bit], vectors[n | bit], picks[bool(n & bit)]) for n in range(lanes)
        ]
    return vectors
