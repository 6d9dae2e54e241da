"""Which keys a bounded table gives a row to, and which rows it lets go.

Every decision follows from the ids and the steps alone, so that a resumed run repeats it, and a
table decides alike in memory and on disk.
"""

import copy
import ctypes
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import ABSENT, PADDING, Admit
from outsize.kernels.launch import launch
from outsize.segments.chain import Chain
from outsize.segments.files import Segment, write_segment
from outsize.segments.records import Batch, Column, Ids, fields, fingerprints
from outsize.tables.index import as_keys, build_index, count_absent, find_keys
from outsize.tables.saved import SavedRows, SavedUsage
from outsize.torch_private import backward_number

USED = Column("used", "int32", ())
"""The number of steps that the table had taken when a row was last looked up in training."""
ADMIT = 1 << 31
"""So many sightings give any key a row."""

Sightings = int | Tensor
"""How many times each id of a lookup counts as seen."""
Uses = Callable[[], Iterable[tuple[Ids, NDArray[np.int32]]]]
"""Goes through a store's keys and their `USED`, in chunks."""

_ADMIT = Kernel("admit")
_WAITING = tuple(Column(name, "int64", ()) for name in ("key", "count", "used"))
_FEWEST_WAITING, _MOST_WAITING = 1 << 20, 1 << 22
_FREED_SHARE = 16  # of `max_rows`, so that a sweep's cost is spread over many new keys
_SWEEPS_PER_AGE = 8
_OLDEST = 1 << 22  # steps, past which rows count as equally old


class Limits(NamedTuple):
    """A keyed table's arguments of these names."""

    min_count: int = 1
    max_rows: int | None = None
    max_age: int | None = None

    def check(self, length: int | None) -> None:
        for name, value in self._asdict().items():
            if value == self._field_defaults[name] and type(value) is not bool:
                continue
            if type(value) is not int or not 1 <= value < (2**63 if name == "max_rows" else ADMIT):
                raise ArgumentError(f"{name} must be a whole number of at least 1, not {value!r}.")
            if length is not None:
                raise ArgumentError(
                    f"{name} bounds a keyed table. Give None as its number of rows."
                )

    def shared_by(self, workers: int) -> "Limits":
        """Those of each worker's share."""
        if self.max_rows is not None and self.max_rows < workers:
            raise ArgumentError(f"max_rows is {self.max_rows}, fewer than the {workers} workers.")
        return self._replace(max_rows=self.max_rows and self.max_rows // workers)


class Usage:
    """What a bounded store keeps beside its rows."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.clock = self.admitted = self.evicted = 0
        room = min(max(limits.max_rows or 0, _FEWEST_WAITING), _MOST_WAITING)
        self.waiting = Waiting(room)

    @property
    def evicts(self) -> bool:
        return bool(self.limits.max_rows or self.limits.max_age)

    def admit(self, ids: Tensor, places: Tensor, sightings: Sightings) -> int:
        """As `admit_together`, for one lookup."""
        return admit_together([(self, as_keys(ids), places, sightings)])[0]

    def end_step(self, count: Callable[[], int], uses: Uses) -> Ids | None:
        """The keys to evict, if it is time to look for them."""
        self.clock += 1
        _, most, age = self.limits
        rows = count() if most else 0
        excess = rows - (most - most // _FREED_SHARE) if most and rows > most else 0
        if not excess and (not age or self.clock % max(age // _SWEEPS_PER_AGE, 1)):
            return None
        keys = least_useful(uses, self.clock, excess, age)
        self.evicted += len(keys)
        return keys

    def saved(self, folder: Path, unsynced: list[Path] | None = None) -> SavedUsage:
        """Write the keys that wait, unless `folder` has them as they are."""
        waiting = self.waiting
        if waiting.saved is None or waiting.saved[0] != folder:
            records = np.ascontiguousarray(waiting.table().T).view(np.uint8)
            batch = Batch(np.arange(len(records)), records, fingerprints(fields(records, _WAITING)))
            written = write_segment(folder, _WAITING, [batch], with_parity=True, unsynced=unsynced)
            waiting.saved = folder, tuple(written)
        counts = {"clock": self.clock, "admitted": self.admitted, "evicted": self.evicted}
        return SavedUsage(**counts, waiting=waiting.saved[1])

    def load(
        self, folder: Path, shares: Sequence[SavedRows], owns: Callable[[Tensor], Tensor], rank: int
    ) -> None:
        """Out of this worker's own share, or out of all those of another number of workers."""
        saved = [share.usage for share in shares if share.usage]
        chains = (Chain.open(folder, each.waiting) for each in saved)
        parts = [batch.records.view(np.int64) for chain in chains for batch in chain.scan(_WAITING)]
        table = np.concatenate([np.empty((0, 3), np.int64), *parts]).T
        self.waiting.hold(table[:, owns(torch.from_numpy(table[0].copy())).numpy()])
        counted = saved if rank == shares[0].placement.rank else []  # so that totals hold
        self.clock = max((each.clock for each in saved), default=0)
        self.admitted = sum(each.admitted for each in counted)
        self.evicted = sum(each.evicted for each in counted)

    def entry(self) -> Tensor:
        """All of it, for a `state_dict`."""
        head = [[self.clock], [self.admitted], [self.evicted]]
        return torch.from_numpy(np.concatenate([head, self.waiting.table()], axis=1))

    def load_entry(self, entry: Tensor | None, owns: Callable[[Tensor], Tensor]) -> None:
        entry = torch.zeros(3, 1, dtype=torch.int64) if entry is None else entry.cpu()
        self.clock, self.admitted, self.evicted = entry[:, 0].tolist()
        self.waiting.hold(entry[:, 1:][:, owns(entry[0, 1:].contiguous())].numpy())

    def copy(self) -> "Usage":
        twin = copy.copy(self)
        twin.waiting = Waiting(self.waiting.room)
        twin.waiting.hold(self.waiting.table())
        return twin


def admit_together(lookups: Sequence[tuple[Usage, Tensor, Tensor, Sightings]]) -> list[int]:
    """Count the keys whose places are `ABSENT`, and make `PADDING` of those that must wait.

    Each lookup is in another table. Return how many `ABSENT` are left in each. A key is admitted
    with all of its sightings in its lookup, or with none. A lookup within `backward()` is one that
    checkpointing repeats, and does not count again.
    """
    left, work, is_repeated = [], {}, backward_number() >= 0
    for number, (usage, keys, places, sightings) in enumerate(lookups):
        left.append(absent := count_absent(places))
        if not isinstance(sightings, Tensor) and sightings in (0, ADMIT):
            is_barred = not sightings
        else:
            is_barred = is_repeated
        if is_barred:
            places.masked_fill_(places == ABSENT, PADDING)
            left[-1] = 0
        elif (enough := usage.limits.min_count) > 1:
            job = usage.waiting.counting(keys, places, absent, sightings, usage.clock, enough)
            work[number] = job, 1
    if work:
        for number, due in zip(work, launch(_ADMIT, list(work.values())), strict=True):
            left[number] = due
    return left


class Waiting:
    """Exact counts of the keys that have no row yet.

    When `room` is used up, it forgets the half that were seen longest ago. So a key may be admitted
    late, but never early.
    """

    def __init__(self, room: int) -> None:
        self.room = room
        self.hold(np.empty((3, 0), np.int64))

    def table(self) -> Ids:
        """The keys in order of arrival, their counts, and when each was last seen."""
        return self._table[:, : self._size.value]

    def hold(self, table: Ids, more: int = 0) -> None:
        """Keep this `table`, with space for `more` keys."""
        size = table.shape[1]
        self._table = np.zeros((3, 1 << max(size + more - 1, 0).bit_length()), np.int64)
        self._table[:, :size] = table
        keys, counts, seen = map(torch.from_numpy, self._table)
        self._size, self._pairs = ctypes.c_int64(size), build_index(keys[:size], len(keys))
        index = self._pairs.data_ptr(), len(self._pairs), keys.data_ptr()
        self._own = *index, ctypes.addressof(self._size), counts.data_ptr(), seen.data_ptr()
        self.saved: tuple[Path, tuple[Segment, ...]] | None = None

    def counting(
        self, keys: Tensor, places: Tensor, absent: int, more: Sightings, now: int, enough: int
    ) -> Admit:
        """Make room for the `absent` keys, and describe the job that counts them."""
        if (needed := self._size.value + absent) > self.room:
            table = self.table()[:, self.table()[1] > 0]
            newest = table[2].argsort(kind="stable")[-(self.room // 2) :]
            self.hold(table[:, np.sort(newest)], absent)
        elif needed > self._table.shape[1]:
            self.hold(self.table(), absent)
        sightings = (more.data_ptr(), 0) if isinstance(more, Tensor) else (0, more)
        self.saved = None
        lookup = keys.data_ptr(), keys.numel(), places.data_ptr()
        return Admit(*lookup, *self._own, now, *sightings, enough)

    def forget(self, keys: Ids) -> None:
        """Leave no trace of them."""
        if len(places := (found := find_keys(self._pairs, keys, self._size.value))[found >= 0]):
            self.hold(np.delete(self.table(), places, axis=1))


def least_useful(uses: Uses, now: int, fewest: int, max_age: int | None) -> Ids:
    """The keys that are older than `max_age`, and at least the `fewest` oldest.

    Of rows that are equally old, the smaller keys go first.
    """
    cutoff, tied = (max_age or ADMIT) + 1, 0  # That age goes whole, and `tied` of the one below.
    if fewest:
        totals = np.zeros(min(now, _OLDEST) + 1, np.int64)
        for _, used in uses():
            totals += np.bincount((now - used).clip(0, _OLDEST), minlength=len(totals))
        as_old = np.append(totals[::-1].cumsum()[::-1], 0)
        if (age := int(np.count_nonzero(as_old >= fewest))) <= cutoff:
            cutoff, tied = age, fewest - int(as_old[age])
    old, youngest = [np.empty(0, np.int64)], np.empty(0, np.int64)
    for keys, used in uses():
        places = np.flatnonzero(used <= now - cutoff + bool(tied))
        is_old = (now - used[places]).clip(0, _OLDEST if tied else None) >= cutoff
        old.append(keys[places[is_old]])
        youngest = np.concatenate([youngest, keys[places[~is_old]]])
        if len(youngest) > tied:
            youngest = np.partition(youngest, tied)[:tied]
    return np.sort(np.concatenate([*old, youngest]))
