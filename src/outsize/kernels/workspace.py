"""The scratch memory in which one table's pending ids are grouped by row.

An entry is one id of one lookup: its row, the address of its gradient, and a scale. `scatter`
cuts the entries into chunks and sorts each chunk by partition, a hash of the row. `group` then
gathers one partition from all chunks, in order, and an update rule walks its groups. No thread
reads another's share, and a row's gradients are summed in batch order, however many threads run.
A workspace of one chunk and one partition needs no second launch: `scatter` groups it at once.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

HEADER_WORDS = 4  # the numbers of entries, partitions and chunks, and the width
WORDS_PER_ENTRY = 8
_IDS_PER_CHUNK = 4096
_MOST_CHUNKS = 128
_MOST_PARTITIONS = 256


class Plan:
    """Where the workspaces of some tables lie in one array. All starts are in bytes."""

    def __init__(self, tables: Sequence[tuple[int, ...]]) -> None:
        """Each table is given by its width, and then the number of ids in each of its lookups."""
        self.entries = sum([sum(sizes) for _, *sizes in tables])
        self.tables: list[tuple[int, int]] = []  # each one's start and partitions
        self.ungrouped: list[tuple[int, int]] = []  # those of them that `scatter` does not group
        self.lookups: list[tuple[int, int, int, int]] = []  # start, first entry and chunk, chunks
        # Enough partitions for threads to share the launch, each small enough for its hash table
        # to stay cached. Larger ones read the gradients more nearly in order. The number of threads
        # has no say, because partitions decide the order of a coalesced gradient, and so the bits
        # of its norm.
        each, words = min(max(self.entries // 24, 512), 4096), 0
        places: list[int] = []
        headers: list[int] = []
        for width, *sizes in tables:
            entries = chunks = 0
            for size in sizes:
                own = min(size // _IDS_PER_CHUNK + 1, _MOST_CHUNKS)
                self.lookups.append((8 * words, entries, chunks, own))
                entries, chunks = entries + size, chunks + own
            partitions = min(entries // each + 1, _MOST_PARTITIONS)
            self.tables.append((8 * words, partitions))
            if chunks * partitions != 1:
                self.ungrouped.append(self.tables[-1])
            places += range(words, words + HEADER_WORDS)
            headers += entries, partitions, chunks, width
            # The arrays that `loops.grouping.open_space` lays out.
            words += HEADER_WORDS + partitions * (2 + chunks + width) + chunks
            words += WORDS_PER_ENTRY * entries
        self._words, self._places, self._headers = words, np.array(places), np.array(headers)

    def allocate(self) -> NDArray[np.int64]:
        memory = np.empty(self._words, np.int64)
        memory[self._places] = self._headers
        return memory


plan_for = functools.lru_cache(maxsize=32)(Plan)
"""A loop repeats its sizes."""


def count_groups(memory: NDArray[np.int64]) -> int:
    """Count the distinct rows in the first workspace of `memory`, once it is grouped."""
    return int(memory[HEADER_WORDS : HEADER_WORDS + memory[1]].sum())
