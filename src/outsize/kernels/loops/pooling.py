"""Lookups: gather rows and reduce each bag, in float32."""

from typing import Any

from numpy import float32

from outsize.kernels.catalog import ITEM_BYTES
from outsize.kernels.jobs import Pool
from outsize.kernels.loops.intrinsics import (
    Layout,
    address_of,
    fma,
    jit,
    load,
    prefetch,
    splat,
    store,
    stream,
    sum_lanes,
    where_less,
)
from outsize.kernels.loops.shares import AHEAD, bag_start, share


def pool_wide(layout: Layout) -> Any:
    """As `pool`, with float32 results."""
    return pool(layout, "float32")


def pool_max_wide(layout: Layout) -> Any:
    return pool_max(layout, "float32")


def pool(layout: Layout, dtype: str | None = None) -> Any:
    layout = layout.for_sums()
    results = layout.of(dtype or layout.dtype)
    width, block = layout.width, layout.block
    result_bytes = width * ITEM_BYTES[results.dtype]

    @jit
    def task(job: Pool, part: int, parts: int) -> int:
        first, last = share(job.bags, part, parts)
        final = bag_start(job, last) - 1
        if job.length == 1 and not address_of(job.bounds) and not address_of(job.weights):
            # Bags of one. A shorter loop lets the processor wait for more rows at once.
            for bag in range(first, last):
                row, ahead = job.rows[bag], job.rows[min(bag + AHEAD, final)]
                for line in range(0, result_bytes, 64):  # A store waits for its line, too.
                    prefetch(job.pooled + (bag + AHEAD // 2) * result_bytes + line)
                for column in range(0, width, block):
                    if row >= 0:
                        value = stream(layout, job.table, row, column, ahead)
                        store(results, job.pooled, bag, column, value)
                    else:
                        store(results, job.pooled, bag, column, splat(layout, 0.0))
            return 0
        for bag in range(first, last):
            start, stop = bag_start(job, bag), bag_start(job, bag + 1)
            for column in range(0, width, block):
                total = splat(
                    layout, -0.0
                )  # Adding to it changes no value, not even a zero's sign.
                members = 0
                for position in range(start, stop):
                    row, ahead = job.rows[position], job.rows[min(position + AHEAD, final)]
                    if row >= 0:
                        weight = job.weights[position] if address_of(job.weights) else float32(1)
                        total = fma(weight, stream(layout, job.table, row, column, ahead), total)
                        members += 1
                if members == 0:
                    total = splat(layout, 0.0)
                elif job.mean:
                    total = total / members
                store(results, job.pooled, bag, column, total)
        return 0

    return task


def pool_max(layout: Layout, dtype: str | None = None) -> Any:
    results = layout.of(dtype or layout.dtype)
    width, block, places = layout.width, layout.block, layout.of("int32")

    @jit
    def task(job: Pool, part: int, parts: int) -> int:
        first, last = share(job.bags, part, parts)
        final = bag_start(job, last) - 1
        for bag in range(first, last):
            start, stop = bag_start(job, bag), bag_start(job, bag + 1)
            for column in range(0, width, block):
                best, winners = splat(layout, 0.0), splat(places, -1)
                empty = True
                for position in range(start, stop):
                    row, ahead = job.rows[position], job.rows[min(position + AHEAD, final)]
                    if row >= 0:
                        value = stream(layout, job.table, row, column, ahead)
                        place = splat(places, position - start)
                        winners = place if empty else where_less(best, value, place, winners)
                        best = value if empty else where_less(best, value, value, best)
                        empty = False
                store(results, job.pooled, bag, column, best)
                if job.winners:
                    store(places, job.winners, bag, column, winners)
        return 0

    return task


def weight_gradient(layout: Layout) -> Any:
    """Each id's weight gets the dot product of its row and its bag's float32 gradient."""
    width, block, gradients = layout.width, layout.block, layout.of("float32")

    @jit
    def task(job: Pool, part: int, parts: int) -> int:
        first, last = share(job.bags, part, parts)
        final = bag_start(job, last) - 1
        for bag in range(first, last):
            for position in range(bag_start(job, bag), bag_start(job, bag + 1)):
                row, ahead = job.rows[position], job.rows[min(position + AHEAD, final)]
                if row >= 0:
                    total = splat(layout, 0.0)
                    for column in range(0, width, block):
                        value = stream(layout, job.table, row, column, ahead)
                        total = fma(load(gradients, job.pooled, bag, column), value, total)
                    job.weights[position] = sum_lanes(total)
        return 0

    return task
