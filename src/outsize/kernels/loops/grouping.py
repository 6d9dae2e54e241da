"""Group the pending ids of a table by row. `kernels.workspace` describes the scheme."""

from typing import Any, NamedTuple

from numpy import float32, int32, int64

from outsize.kernels.jobs import Floats, Group, Int64s, Scatter
from outsize.kernels.loops.intrinsics import address_of, jit, pointer_to
from outsize.kernels.loops.shares import bag_scale, bag_start, share
from outsize.kernels.workspace import HEADER_WORDS

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FREE = 2**31 - 1


class Space(NamedTuple):
    partitions: int
    chunks: int
    # For each partition: its number of groups, its first group, and a row of float32 for sums.
    counts: Int64s
    firsts: Int64s
    sums: int
    # For each chunk, where each partition's entries start, and where the last one's end.
    cuts: Int64s
    # For each entry.
    rows: Int64s
    sources: Int64s
    links: Int64s  # the next entry of the same row, or -1
    scales: Floats
    # For each group.
    group_rows: Int64s
    heads: Int64s
    # Four int32 per entry, for the partitions' hash tables.
    slots: Any


@jit
def open_space(words: Int64s) -> Space:
    entries, partitions, chunks, width = words[0], words[1], words[2], words[3]
    counts = address_of(words) + 8 * HEADER_WORDS
    cuts = counts + 8 * partitions * (2 + width)
    rows = cuts + 8 * chunks * (partitions + 1)
    return Space(
        partitions,
        chunks,
        pointer_to(int64, counts),
        pointer_to(int64, counts + 8 * partitions),
        counts + 16 * partitions,
        pointer_to(int64, cuts),
        pointer_to(int64, rows),
        pointer_to(int64, rows + 8 * entries),
        pointer_to(int64, rows + 16 * entries),
        pointer_to(float32, rows + 24 * entries),
        pointer_to(int64, rows + 32 * entries),
        pointer_to(int64, rows + 40 * entries),
        pointer_to(int32, rows + 48 * entries),
    )


@jit
def _partition(row: int, partitions: int) -> int:
    """Use the hash's top 16 bits; a partition's hash table uses those below them."""
    return (((row * _GOLDEN >> 48) & 0xFFFF) * partitions) >> 16


@jit
def scatter(job: Scatter, part: int, parts: int) -> int:
    space = open_space(job.space)
    partitions = space.partitions
    first, last = share(job.bags, part, parts)
    cuts = pointer_to(
        int64, address_of(space.cuts) + 8 * (job.first_chunk + part) * (partitions + 1)
    )

    # A counting sort: `cuts[p + 1]` is p's size, then its start, and ends as its end.
    for partition in range(partitions + 1):
        cuts[partition] = 0
    if partitions > 1:  # The last partition's size is not needed.
        for position in range(bag_start(job, first), bag_start(job, last)):
            if job.rows[position] >= 0:
                cuts[_partition(job.rows[position], partitions) + 1] += 1
    entry = job.first_entry + bag_start(job, first)
    for partition in range(partitions + 1):
        cuts[partition], entry = entry, entry + cuts[partition]

    for bag in range(first, last):
        start, stop = bag_start(job, bag), bag_start(job, bag + 1)
        scale = bag_scale(job, start, stop)
        for position in range(start, stop):
            row = job.rows[position]
            if row >= 0:
                cursor = _partition(row, partitions) + 1
                entry = cuts[cursor]
                cuts[cursor] = entry + 1
                space.rows[entry] = row
                space.sources[entry] = job.gradients + bag * job.row_bytes
                space.scales[entry] = (
                    scale * job.weights[position] if address_of(job.weights) else scale
                )
    if space.chunks * partitions == 1:
        _group(space, 0)
    return 0


@jit
def group(job: Group, part: int, parts: int) -> int:
    _group(open_space(job.space), part)
    return 0


@jit
def _group(space: Space, part: int) -> None:
    stride = space.partitions + 1
    first = size = 0
    for chunk in range(space.chunks):
        cut = chunk * stride
        first += space.cuts[cut + part] - space.cuts[cut]
        size += space.cuts[cut + part + 1] - space.cuts[cut + part]

    bits = 0
    while 2 << bits <= 4 * size and bits < 31:
        bits += 1
    mask = (1 << bits) - 1
    slots = pointer_to(int32, address_of(space.slots) + 16 * first)
    for slot in range(mask + 1 if size else 0):
        slots[slot] = _FREE

    # Backwards, so that prepending leaves each chain in batch order. Whether a row is new cannot
    # be predicted, so no branch asks: a free slot stands for the next group, set up in advance.
    count = 0
    for chunk in range(space.chunks - 1, -1, -1):
        cut = chunk * stride + part
        for entry in range(space.cuts[cut + 1] - 1, space.cuts[cut] - 1, -1):
            row = space.rows[entry]
            space.group_rows[first + count], space.heads[first + count] = row, -1
            slot = (row * _GOLDEN >> (48 - bits)) & mask
            found = min(slots[slot], count)
            while space.group_rows[first + found] != row:
                slot = (slot + 1) & mask
                found = min(slots[slot], count)
            slots[slot] = found
            space.links[entry] = space.heads[first + found]
            space.heads[first + found] = entry
            count += found == count
    space.firsts[part], space.counts[part] = first, count
