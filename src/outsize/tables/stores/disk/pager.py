"""One worker's rows in files, and their way to and from the cache."""

import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from outsize.errors import OutOfMemoryError
from outsize.kernels.jobs import ABSENT
from outsize.segments.chain import Chain, first_to_merge
from outsize.segments.files import Segment, write_removals, write_segment
from outsize.segments.reader import Reader
from outsize.segments.records import (
    CHUNK_BYTES,
    Batch,
    Ids,
    Layout,
    chunk_rows,
    fields,
    fingerprints,
    record_size,
)
from outsize.tables.rows import Initial
from outsize.tables.saved import initial_records
from outsize.tables.stores.base import Holder
from outsize.tables.stores.disk.cache import Cache, budget_for, slots_within
from outsize.tables.stores.disk.folder import Folder
from outsize.units import format_size

_FAN_IN = 8
_EVICTED_SHARE = 8  # An eighth of the cache goes at a time, so that segments are few and large.


class ColdRows:
    """A failed write leaves it as it was."""

    def __init__(
        self, folder: Folder, chunk_bytes: int, segments: Sequence[Segment] = (), rows: int = 0
    ) -> None:
        self._folder, self._chunk_bytes = folder, chunk_bytes
        self.chain = Chain.open(folder.segments, segments)
        self.rows = rows  # distinct ids

    def scan(self, layout: Layout) -> Iterator[Batch]:
        return self.chain.scan(layout, self._chunk_bytes)

    def append(self, layout: Layout, batches: Iterable[Batch], new: int | None = None) -> None:
        """Add records in ascending order, of which `new`, or else all, have ids not yet held."""
        for reader in self._write(layout, batches):
            self.chain.readers.append(reader)
            self.rows += reader.segment.rows if new is None else new

    def remove(self, ids: Ids) -> None:
        """Take out any of the ascending `ids`. Their records stay in the files until a merge."""
        held = ids[self.chain.find(ids)[0] >= 0]
        written = write_removals(self._folder.segments, [held], with_parity=True)
        self.chain.readers += Chain.open(self._folder.segments, written).readers
        self.rows -= len(held)

    def compact(self, layout: Layout, *, wholly: bool = False) -> None:
        while True:
            counts = [segment.rows for segment in self.chain.segments]
            first = 0 if wholly else first_to_merge(counts, self.rows, _FAN_IN)
            merged = Chain(self.chain.readers[first:])
            if len(merged.readers) < 2 or not (
                wholly or self._has_room(sum(counts[first:]), layout)
            ):
                return
            folder = self._folder.segments
            new = merged.merge(folder, layout, not first, self._chunk_bytes, with_parity=True)
            self.chain.readers[first:] = Chain.open(folder, new).readers
            self._folder.discard(merged.segments)

    def _has_room(self, rows: int, layout: Layout) -> bool:
        """A merge can wait, and must not take the space that saving needs."""
        needed = min(rows, self.rows) * (record_size(layout) + 16)
        return shutil.disk_usage(self._folder.segments).free > needed * 9 // 8

    def _write(self, layout: Layout, batches: Iterable[Batch]) -> list[Reader]:
        folder = self._folder.segments
        written = write_segment(folder, layout, batches, with_parity=True)  # Snapshots share them.
        return [Reader(folder, segment) for segment in written]

    def keep_columns(self, layout: Layout) -> None:
        """Forget the columns that `layout` lacks, so that none of them can come back."""
        kept = {(column.name, column.shape) for column in layout}
        for reader in self.chain.readers:
            columns = reader.segment.layout
            masked = (c if (c.name, c.shape) in kept else c._replace(name="") for c in columns)
            reader.segment = reader.segment._replace(layout=tuple(masked))


def chunk_bytes(budget: int) -> int:
    """The unit of reading and writing."""
    return min(max(budget // 128, 64 << 10), CHUNK_BYTES)


class Pager:
    """Fills and empties a cache within a budget. The rows of its `holders` never leave."""

    def __init__(self, subject: str, budget: int, most: int | None, layout: Layout) -> None:
        """`most` is the number of rows that there can be, or None if the table is keyed."""
        self._subject, self._budget, self._most = subject, budget, most
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.cache = self._new_cache(layout)

    def _size(self, layout: Layout) -> int:
        size = slots_within(self._budget, record_size(layout))
        return size if self._most is None else min(size, self._most)

    def _new_cache(self, layout: Layout) -> Cache:
        return Cache(layout, self._size(layout))

    def _held(self) -> list[Ids]:
        return [rows.numpy() for holder in list(self.holders) for rows in holder.held_rows()]

    def _pinned(self) -> Ids:
        is_pinned = np.zeros(self.cache.size + 2, bool)
        for slots in self._held():
            is_pinned[slots] = True
        return np.flatnonzero(is_pinned[:-2])

    def fetch(self, ids: Ids, cold: ColdRows, initial: Initial | None) -> Ids:
        """Slots for ascending ids that have none. Without `initial`, new ids stay `ABSENT`."""
        cache, slots = self.cache, np.full(len(ids), ABSENT)
        self._make_room(len(ids), cold)
        step = chunk_rows(cache.layout, chunk_bytes(self._budget))
        for start in range(0, len(ids), step):
            some, own = ids[start : start + step], slots[start : start + step]
            held, batch = cold.chain.read(some, cache.layout)
            if len(held):
                own[held] = cache.admit(*batch, stored=True)
            if initial is not None and len(new := np.flatnonzero(own == ABSENT)):
                records = initial_records(initial, some[new], cache.layout)
                prints = fingerprints(fields(records, cache.layout))
                own[new] = cache.admit(some[new], records, prints, stored=False)
        return slots

    def drop(self, ids: Ids, cold: ColdRows) -> None:
        """Let go of the rows of ascending ids, wherever they are."""
        cold.remove(ids)
        slots = self.cache.slots_of(ids)
        for held in self._held():
            held[np.isin(held, slots)] = ABSENT
        self.cache.evict(slots)

    def _make_room(self, count: int, cold: ColdRows) -> None:
        cache = self.cache
        if count <= cache.room:
            return
        pinned = self._pinned()
        self._check_fits(len(pinned) + count, cache.layout)
        victims = cache.coldest(max(count - cache.room, cache.size // _EVICTED_SHARE), pinned)
        self._write_back(victims, cold)
        cache.evict(victims)
        cold.compact(cache.layout)

    def _check_fits(self, count: int, layout: Layout) -> None:
        if count > self._size(layout):
            needed = budget_for(count, record_size(layout))
            raise OutOfMemoryError(
                f"{self._subject} needs {count:,} rows in memory at once, for this batch and for "
                f"gradients that are not yet cleared. That takes {format_size(needed)}, but its "
                f"budget is {format_size(self._budget)}. Raise memory=, or use smaller batches."
            )

    def write_all(self, cold: ColdRows) -> None:
        pinned = self._pinned()  # First, since another thread's step may end meanwhile.
        self._write_back(self.cache.occupied(), cold)
        self.cache.settle(pinned)

    def _write_back(self, slots: Ids, cold: ColdRows) -> None:
        """Write those of the slots whose rows could not be had again from the files or the seed."""
        cache = self.cache
        wanted = cache.changed(slots)
        if self._most is None:  # That a key exists must be saved too.
            wanted |= ~cache.is_stored[slots]
        slots = slots[wanted]
        slots = slots[cache.ids[slots].argsort()]
        prints, step = np.empty_like(slots), chunk_rows(cache.layout, chunk_bytes(self._budget))
        new = len(slots) - np.count_nonzero(cache.is_stored[slots])
        cold.append(cache.layout, cache.batches(slots, step, prints), int(new))
        cache.mark_stored(slots, prints)

    def rearrange(self, layout: Layout, cold: ColdRows, initial: Initial) -> None:
        """Start a cache for other columns. Rows in use move to it, and their holders follow."""
        pinned = self._pinned()
        self._check_fits(len(pinned), layout)
        self.write_all(cold)
        pinned = pinned[self.cache.ids[pinned].argsort()]
        ids, moved = self.cache.ids[pinned], np.append(np.arange(self.cache.size), [-2, -1])
        before = [(slots, slots.copy()) for slots in self._held()]
        self.clear(layout)
        cold.keep_columns(layout)
        moved[pinned] = self.fetch(ids, cold, initial)
        for slots, old in before:
            slots[:] = moved[old]

    def clear(self, layout: Layout) -> None:
        """Forget the cache. Lookups and gradients that are pending then refer to no row."""
        for slots in self._held():
            slots[:] = ABSENT
        self.cache = self._new_cache(layout)

    def close(self) -> None:
        """Give the memory back."""
        self._budget = 0
        self.clear(self.cache.layout)
