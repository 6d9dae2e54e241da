"""Which worker holds which row of a sharded table.

These rules are part of the file formats: a worker takes a share saved under its own placement as
it is, and deals the ids of any other again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from outsize.kernels.jobs import KEY_SCRAMBLER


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


class Deal(NamedTuple):
    """The distinct ids of one lookup, grouped by their owners."""

    ids: Tensor
    counts: list[int]  # for each worker
    slots: Tensor  # for each id of the lookup, its place in `ids`

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """Cut a tensor that has one entry for each of `ids` into each worker's part."""
        return tensor.split_with_sizes(self.counts)
