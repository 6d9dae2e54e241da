"""Which worker holds which row of a sharded table.

These rules are part of the file formats: a worker takes a share saved under its own placement as
it is, and deals the ids of any other again.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import KEY_SCRAMBLER, Route
from outsize.kernels.launch import Work, launch
from outsize.tables.rows import readable

_ROUTE = Kernel("route")
_WORTH_THREADS = 8192  # ids


class Placement(NamedTuple):
    """One worker among several.

    Numbered rows are dealt in turn, since popular ids tend to be neighbours: id `i` is row
    `i // workers` of worker `i % workers`. Keys are dealt by a hash.
    """

    rank: int = 0
    workers: int = 1

    @property
    def share(self) -> slice:
        """This worker's rows among all the numbered ones."""
        return slice(self.rank, None, self.workers)

    def places(self, ids: Tensor) -> Tensor:
        """Where numbered rows that belong to this worker lie among its own."""
        return ids.div(self.workers, rounding_mode="trunc")

    def ids(self, count: int) -> range:
        """Those of this worker's first `count` numbered rows."""
        return range(self.rank, self.rank + count * self.workers, self.workers)

    def count(self, length: int) -> int:
        """How many of `length` numbered rows this worker holds."""
        return len(range(self.rank, length, self.workers))


def owners(ids: Tensor, workers: int, *, keyed: bool) -> Tensor:
    """The worker that holds each int64 id. The `route` kernel computes the same."""
    if not keyed:
        return ids % workers
    return ((ids * KEY_SCRAMBLER >> 32) & 0xFFFFFFFF) * workers >> 32


class Order(NamedTuple):
    """What one lookup asks of one owner. `tables.sharded.orders` writes and reads these."""

    words: NDArray[np.int64]
    size: int  # the number of ids
    sums: int  # the number of bags to pool them in, or 0 for a row each

    @property
    def answers(self) -> int:
        return self.sums or self.size


class Deal(NamedTuple):
    """The distinct ids of one lookup, grouped by their owners."""

    ids: Tensor
    counts: list[int]  # for each worker
    slots: Tensor  # for each id of the lookup, its place in `ids`

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """Cut a tensor that has one entry for each of `ids` into each worker's part."""
        return tensor.split_with_sizes(self.counts)


def deal(tables: Sequence[tuple[Tensor, int | None]], workers: int) -> list[Deal | None]:
    """For each table's ids and length (None if keyed). A deal is None if an id is out of range."""
    ends = torch.empty(len(tables), workers, dtype=torch.int64, device=HOST)
    work: list[Work] = []
    outputs, alive = [], []
    for number, (ids, length) in enumerate(tables):
        ids = readable(ids).to(HOST, torch.int64).contiguous()
        size = ids.numel()
        capacity = 2 << size.bit_length()
        slots, distinct = torch.empty_like(ids), ids.new_empty(size)
        scratch = ids.new_empty(2 * size + capacity)
        job = Route(
            ids.data_ptr(),
            size,
            -1 if length is None else length,
            workers,
            slots.data_ptr(),
            distinct.data_ptr(),
            ends.data_ptr() + 8 * workers * number,
            scratch.data_ptr(),
            capacity,
        )
        work.append((job, 1))
        outputs.append((distinct, slots))
        alive += [ids, scratch]
    total = sum([len(distinct) for distinct, _ in outputs])
    faults = launch(_ROUTE, work, parallel=total > _WORTH_THREADS)
    return [
        None if fault else Deal(distinct[: stops[-1]], _differences(stops), slots)
        for (distinct, slots), stops, fault in zip(outputs, ends.tolist(), faults, strict=True)
    ]


def deal_keys(keys: Tensor, workers: int = 1) -> Deal:
    """With one worker, this lists the distinct keys in order of first appearance."""
    [dealt] = deal([(keys, None)], workers)
    assert dealt is not None
    return dealt


def _differences(stops: list[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise([0, *stops])]
