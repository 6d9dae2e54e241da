"""Which worker holds which row of a sharded table.

Snapshots do not depend on these rules: they store ids, and deal them again when they are loaded.
"""

from typing import NamedTuple

from torch import Tensor

KEY_SCRAMBLER = 0xD6E8FEB86659FD93 - 2**64


class Placement(NamedTuple):
    """One worker among several.

    Numbered rows are dealt in turn, since popular ids tend to be neighbours: id `i` is row
    `i // workers` of worker `i % workers`. Keys are dealt by a hash.
    """

    rank: int = 0
    workers: int = 1

    def count(self, length: int) -> int:
        """How many of `length` numbered rows this worker holds."""
        return len(range(self.rank, length, self.workers))


def owners(ids: Tensor, workers: int, *, keyed: bool) -> Tensor:
    """The worker that holds each int64 id. The `route` kernel computes the same."""
    if not keyed:
        return ids % workers
    return ((ids * KEY_SCRAMBLER >> 32) & 0xFFFFFFFF) * workers >> 32
