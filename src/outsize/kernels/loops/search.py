"""The rows that have the largest dot products with each of some queries.

Queries lie across the lanes, and each product is summed column by column. So a score has the same
bits whatever the other queries, the rows' order or the number of threads.
"""

import dataclasses
from typing import Any

from numpy import float32, inf

from outsize.kernels.catalog import INT8, ITEM_BYTES
from outsize.kernels.jobs import SEARCH_TILE, Search
from outsize.kernels.loops.intrinsics import (
    Layout,
    address_of,
    fma,
    jit,
    load,
    pointer_to,
    prefetch,
    splat,
    store,
    sum_lanes,
    where_less,
)
from outsize.kernels.loops.shares import key_of, share

_AT_ONCE = 6  # rows, whose sums fill twelve registers


@jit
def _is_worse(score: float, key: int, other: float, other_key: int) -> bool:
    return score < other or (score == other and key > other_key)


@jit
def _admit(job: Search, first: int, score: float, key: int) -> None:
    """Put a candidate in place of the worst, which is the root of the heap at `first`."""
    scores, keys, at = job.scores, job.ids, first
    last = first + job.k - 1
    for _ in range(job.k):
        child = 2 * at - first + 1
        if child > last:
            break
        other = min(child + 1, last)
        worse = (
            other if _is_worse(scores[other], keys[other], scores[child], keys[child]) else child
        )
        if not _is_worse(scores[worse], keys[worse], score, key):
            break
        scores[at], keys[at] = scores[worse], keys[worse]
        at = worse
    scores[at], keys[at] = score, key


def search(layout: Layout) -> Any:
    width, block, floats = layout.width, layout.block, layout.of("float32")
    across = dataclasses.replace(floats, width=2 * layout.lanes)
    lanes = across.width
    row_bytes = width + 4 if layout.dtype == INT8 else width * ITEM_BYTES[layout.dtype]
    stride = -(-_AT_ONCE * row_bytes // width)

    @jit
    def offer(job: Search, part: int, group: int, row: int, count: int, found: int) -> None:
        """Go through the scores of `count` rows, of which some may be among the best so far."""
        scores = pointer_to(float32, found)
        for own in range(count):
            key = key_of(job, row + own)
            if (job.padded and key == job.padding) or (
                address_of(job.skipped) and job.skipped[row + own]
            ):
                continue
            for query in range(group * lanes, min(group * lanes + lanes, job.asked)):
                score = scores[own * lanes + query % lanes]
                score = score if score == score else float32(-inf)
                first = (part * job.asked + query) * job.k
                if _is_worse(job.scores[first], job.ids[first], score, key):
                    _admit(job, first, score, key)
                    job.floors[part * job.groups * lanes + query] = job.scores[first]

    @jit
    def task(job: Search, part: int, parts: int) -> int:
        first, last = share(job.size, part, parts)
        tile = job.scratch + 4 * part * SEARCH_TILE * (width + lanes)
        found, values = tile + 4 * SEARCH_TILE * width, pointer_to(float32, tile)
        zero, one = splat(across, 0.0), splat(across, 1.0)
        for start in range(first, last, SEARCH_TILE):
            count = min(SEARCH_TILE, last - start)
            for row in range(count):
                for column in range(0, width, block):
                    store(floats, tile, row, column, load(layout, job.table, start + row, column))
            for group in range(job.groups):
                for row in range(0, count, _AT_ONCE):
                    a = b = c = d = e = f = zero
                    ahead = job.table + (start + SEARCH_TILE + row) * row_bytes
                    for column in range(width):
                        # The next tile arrives bit by bit, while this one is multiplied.
                        prefetch(ahead + column * stride)
                        queries = load(across, job.queries, group * width + column, 0)
                        at = row * width + column
                        a = fma(values[at], queries, a)
                        b = fma(values[at + width], queries, b)
                        c = fma(values[at + 2 * width], queries, c)
                        d = fma(values[at + 3 * width], queries, d)
                        e = fma(values[at + 4 * width], queries, e)
                        f = fma(values[at + 5 * width], queries, f)
                    floor = load(across, address_of(job.floors), part * job.groups + group, 0)
                    hits = where_less(a, floor, zero, one)
                    hits = where_less(b, floor, hits, one)
                    hits = where_less(c, floor, hits, one)
                    hits = where_less(d, floor, hits, one)
                    hits = where_less(e, floor, hits, one)
                    hits = where_less(f, floor, hits, one)
                    if sum_lanes(hits):
                        store(across, found, 0, 0, a)
                        store(across, found, 1, 0, b)
                        store(across, found, 2, 0, c)
                        store(across, found, 3, 0, d)
                        store(across, found, 4, 0, e)
                        store(across, found, 5, 0, f)
                        offer(job, part, group, start + row, min(_AT_ONCE, count - row), found)
        return 0

    return task
