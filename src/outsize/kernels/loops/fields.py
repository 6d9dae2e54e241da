"""The parts of a built-in model's step that torch would take many passes for.

Each sum is made by one thread, in the order of the rows.
"""

from typing import Any

from numpy import float32, uint64

from outsize.kernels.jobs import CURVE_BLOCK, Curves, Distinct, Fields, Pairs
from outsize.kernels.loops.intrinsics import (
    Layout,
    fma,
    jit,
    load,
    rolled,
    splat,
    store,
    stream,
    sum_lanes,
    where_less,
)
from outsize.kernels.loops.shares import AHEAD, share
from outsize.kernels.target import Target

_GOLDEN = uint64(0x9E3779B97F4A7C15)


@jit
def distinct(job: Distinct, column: int, parts: int) -> int:
    slots, first, count = column << job.bits, column * job.rows, 0
    for slot in range(1 << job.bits):
        job.slots[slots + slot] = -1
    for row in range(job.rows):
        key = job.keys[row * job.columns + column]
        slot = int((uint64(key) * _GOLDEN) >> uint64(64 - job.bits)) & 0x7FFFFFFF
        place = job.slots[slots + slot]
        while place >= 0 and job.found[first + place] != key:
            slot = (slot + 1) & ((1 << job.bits) - 1)
            place = job.slots[slots + slot]
        if place < 0:
            place = job.slots[slots + slot] = count
            job.found[first + place], job.times[first + place] = key, 0
            count += 1
        job.places[first + row] = place
        job.times[first + place] += float32(1)
    job.sizes[column] = count
    return 0


def fields(layout: Layout) -> Any:
    width, block = layout.width, layout.block

    @jit
    def task(job: Fields, part: int, parts: int) -> int:
        first, last = share(job.rows, part, parts)
        for row in range(first, last if job.summed else first):
            for at in range(0, width, block):
                store(layout, job.pooled, row, at, splat(layout, 0.0))
        for column in range(job.columns):
            start = job.starts[column]
            for row in range(first, last):
                rolled()
                place = start + job.places[column * job.rows + row]
                ahead = start + job.places[column * job.rows + min(row + AHEAD, last - 1)]
                for at in range(0, width, block):
                    value = stream(layout, job.values, place, at, ahead)
                    if job.summed:
                        store(
                            layout, job.pooled, row, at, load(layout, job.pooled, row, at) + value
                        )
                    else:
                        store(layout, job.pooled, row * job.columns + column, at, value)
        return 0

    return task


def fields_gradient(layout: Layout) -> Any:
    width, block = layout.width, layout.block

    @jit
    def task(job: Fields, column: int, parts: int) -> int:
        for place in range(job.starts[column], job.starts[column + 1]):
            for at in range(0, width, block):
                store(layout, job.values, place, at, splat(layout, 0.0))
        for row in range(job.rows):
            rolled()
            place = job.starts[column] + job.places[column * job.rows + row]
            source = row if job.summed else row * job.columns + column
            ahead = source + AHEAD * (1 if job.summed else job.columns)
            for at in range(0, width, block):
                gradient = stream(layout, job.pooled, source, at, ahead)
                store(layout, job.values, place, at, load(layout, job.values, place, at) + gradient)
        return 0

    return task


def pairs(layout: Layout) -> Any:
    width, block = layout.width, layout.block

    @jit
    def task(job: Pairs, part: int, parts: int) -> int:
        first, last = share(job.rows, part, parts)
        pair = first * (job.size * (job.size - 1) // 2)
        for row in range(first, last):
            stop = (row + 1) * job.size
            for one in range(row * job.size, stop):
                for other in range(one + 1, stop):
                    rolled()
                    total = splat(layout, 0.0)
                    for at in range(0, width, block):
                        left = stream(layout, job.vectors, one, at, one + job.size)
                        total = fma(left, load(layout, job.vectors, other, at), total)
                    job.products[pair] = sum_lanes(total)
                    pair += 1
        return 0

    return task


def pairs_gradient(layout: Layout) -> Any:
    layout = layout.for_sums()
    width, block = layout.width, layout.block

    @jit
    def task(job: Pairs, part: int, parts: int) -> int:
        first, last = share(job.rows, part, parts)
        for row in range(first, last):
            own, start = row * job.size, row * (job.size * (job.size - 1) // 2)
            for at in range(0, width, block):
                for one in range(job.size):
                    before = after = splat(layout, 0.0)
                    pair = start + one - 1
                    for other in range(one):
                        vector = stream(layout, job.vectors, own + other, at, own + job.size + one)
                        before = fma(job.products[pair], vector, before)
                        pair += job.size - other - 2
                    for other in range(one + 1, job.size):
                        pair += 1
                        vector = load(layout, job.vectors, own + other, at)
                        after = fma(job.products[pair], vector, after)
                    store(layout, job.gradient, own + one, at, before + after)
        return 0

    return task


def _filling(layout: Layout) -> Any:
    @jit
    def filled(job: Curves, numbers: Any, at: int) -> Any:
        """As `Bins` has it, before the gains."""
        zero, one = splat(layout, 0.0), splat(layout, 1.0)
        part = (numbers - job.starts[at]) * job.slopes[at]
        part = where_less(one, part, one, where_less(part, zero, zero, part))
        return where_less(zero - one, part, part - job.means[at], zero)  # NaN is never less.

    return filled


def curves(target: Target) -> Any:
    layout = Layout("float32", CURVE_BLOCK, target.lanes, 4)
    filled, width, block = _filling(layout), layout.width, layout.block

    @jit
    def task(job: Curves, part: int, parts: int) -> int:
        first, last = share(job.blocks, part, parts)
        for rows in range(first, last):
            for lane in range(0, width, block):
                total = splat(layout, 0.0)
                for column in range(job.columns):
                    numbers = load(layout, job.numbers, column * job.blocks + rows, lane)
                    for at in range(column * job.bins, (column + 1) * job.bins):
                        total = fma(job.weights[at], filled(job, numbers, at), total)
                store(layout, job.sums, rows, lane, total)
        return 0

    return task


def curves_gradient(target: Target) -> Any:
    layout = Layout("float32", CURVE_BLOCK, target.lanes, 4)
    filled, width, block = _filling(layout), layout.width, layout.block

    @jit
    def task(job: Curves, column: int, parts: int) -> int:
        for at in range(column * job.bins, (column + 1) * job.bins):
            total = splat(layout, 0.0)
            for rows in range(job.blocks):
                for lane in range(0, width, block):
                    numbers = load(layout, job.numbers, column * job.blocks + rows, lane)
                    total = fma(load(layout, job.sums, rows, lane), filled(job, numbers, at), total)
            job.weights[at] = sum_lanes(total)
        return 0

    return task
