"""The scratch memory in which one table's pending ids are grouped by row.

An entry is one id of one lookup: its row, the address of its gradient, and a scale. `scatter`
cuts the entries into chunks and sorts each chunk by partition, a hash of the row. `group` then
gathers one partition from all chunks, in order, and an update rule walks its groups. No thread
reads another's share, and a row's gradients are summed in batch order, however many threads run.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HEADER_WORDS = 4
_HEADER = struct.Struct(f"{HEADER_WORDS}q")
WORDS_PER_ENTRY = 8
_MOST_PARTITIONS = 256


class Shape(NamedTuple):
    """A workspace starts with these words, then each partition's number of groups."""

    entries: int
    partitions: int
    chunks: int
    width: int

    @property
    def words(self) -> int:
        """The size of the arrays that `loops.grouping.open_space` lays out."""
        per_partition = 2 + self.chunks + self.width
        per_entry = WORDS_PER_ENTRY * self.entries
        return HEADER_WORDS + self.partitions * per_partition + self.chunks + per_entry


def partitions_for(entries: int, in_launch: int) -> int:
    """Enough for threads to share the launch, each small enough for its hash table to stay cached.

    Larger ones read the gradients more nearly in order. The number of threads has no say, because
    the partitions decide the order of a coalesced gradient, and so the bits of its norm.
    """
    size = min(max(in_launch // 24, 512), 4096)
    return min(entries // size + 1, _MOST_PARTITIONS)


def allocate(shapes: Sequence[Shape]) -> tuple[NDArray[np.int64], list[int]]:
    """Return one array that holds a workspace of each shape, and their addresses."""
    sizes = [shape.words for shape in shapes]
    memory = np.empty(sum(sizes), np.int64)
    base, start, addresses = memory.ctypes.data, 0, []
    for shape, size in zip(shapes, sizes, strict=True):
        _HEADER.pack_into(memory.data, 8 * start, *shape)
        addresses.append(base + 8 * start)
        start += size
    return memory, addresses


def count_groups(memory: NDArray[np.int64]) -> int:
    """Count the distinct rows in the first workspace of `memory`, once it is grouped."""
    return int(memory[HEADER_WORDS : HEADER_WORDS + memory[1]].sum())
