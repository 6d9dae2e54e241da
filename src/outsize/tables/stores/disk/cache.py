"""The rows in memory: a fixed number of slots, and a hash index from id to slot.

To the kernels this is a keyed table. Rows never move, so a slot is good until it is evicted.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.segments.records import Batch, Bytes, Ids, Layout, as_bytes, fields, fingerprints, join
from outsize.storage.memory import zeros
from outsize.tables.index import find_keys, move_keys
from outsize.tables.rows import Rows, ShrinkingRows

# Beside its record, a slot takes 25 bytes, up to 48 of the index, and some during an eviction.
SLOT_BYTES = 104
_PURPOSE = "the cache of an on-disk table"
_FREE = 0


def slots_within(budget: int, record: int) -> int:
    """A fifth of the budget is left for reading, writing and merging."""
    return budget * 4 // 5 // (record + SLOT_BYTES)


def budget_for(slots: int, record: int) -> int:
    """The least budget whose cache has this many slots."""
    return slots * (record + SLOT_BYTES) * 5 // 4 + 2


class Cache:
    """Records in a fixed number of slots. It never reads or writes a file."""

    def __init__(self, layout: Layout, size: int) -> None:
        self.layout, self.size = layout, size
        self.columns = [zeros((size, *c.shape), c.torch_dtype, _PURPOSE) for c in layout]
        self._bytes = [as_bytes(column) for column in self.columns]
        self._keys = zeros((size,), torch.int64, _PURPOSE)
        self.ids: Ids = self._keys.numpy()
        # The fingerprint that each row has on disk, or had when it got its initial value.
        self._clean: Ids = zeros((size,), torch.int64, _PURPOSE).numpy()
        self.is_stored: NDArray[np.bool_] = np.zeros(size, bool)
        # When each slot was last used. Marks in place of a row, being negative, fall on two spares.
        self._used: Ids = zeros((size + 2,), torch.int64, _PURPOSE).numpy()
        self.unstored = 0  # the occupied slots whose ids the files lack
        self._clock = 1
        self._settled = 0  # A slot that has not been used after this is as it was last written.
        self._top = 0  # No slot from here on has been used.
        self._freed: Ids = np.empty(0, np.int64)
        self.rows = self._indexed(0)

    @property
    def room(self) -> int:
        return self.size - self._top + len(self._freed)

    def occupied(self) -> Ids:
        return np.flatnonzero(self._used[: self._top])

    def slots_of(self, ids: Ids) -> Ids:
        """Of those that have one."""
        slots = find_keys(self._pairs(), ids, self.size)
        return slots[slots >= 0]

    def touch(self, slots: Ids) -> None:
        self._clock += 1
        self._used[slots] = self._clock

    def admit(self, ids: Ids, records: Bytes, prints: Ids, *, stored: bool) -> Ids:
        """Give slots to ids that have none. There must be room."""
        if 3 * (self.size - self.room + len(ids)) > 2 * len(self._pairs()):
            self.rows = self._indexed(len(ids))
        reused, self._freed = self._freed[: len(ids)], self._freed[len(ids) :]
        start, self._top = self._top, self._top + len(ids) - len(reused)
        slots = np.concatenate([reused, np.arange(start, self._top)])
        for column, field in zip(self._bytes, fields(records, self.layout), strict=True):
            column[slots] = field
        self.ids[slots], self._clean[slots], self.is_stored[slots] = ids, prints, stored
        self.unstored += 0 if stored else len(ids)
        try:
            self._used[slots] = self._clock
            self._place(slots, self._pairs())
        except BaseException:  # After Ctrl-C, an id must not be able to get a second slot.
            self.rows = self._indexed(0)
            raise
        return slots

    def coldest(self, count: int, pinned: Ids) -> Ids:
        """Up to `count` slots that have been unused for the longest, in ascending order."""
        age = self._used[: self._top].copy()
        age[pinned] = _FREE
        candidates = np.flatnonzero(age)
        if len(candidates) <= count:
            return candidates
        return np.sort(candidates[age[candidates].argpartition(count)[:count]])

    def evict(self, slots: Ids) -> None:
        try:
            self.unstored -= len(slots) - int(np.count_nonzero(self.is_stored[slots]))
            self._used[slots] = _FREE
        finally:
            self.rows = self._indexed(0)
        self._freed = np.flatnonzero(self._used[: self._top] == _FREE)

    def changed(self, slots: Ids) -> NDArray[np.bool_]:
        changed = self._used[slots] > self._settled
        used = slots[changed]
        changed[changed.copy()] = fingerprints(self._bytes, used) != self._clean[used]
        return changed

    def settle(self, pinned: Ids) -> None:
        """Note that every change is written. Only `pinned` slots can change without a `touch`."""
        settled = self._clock
        self.touch(pinned)
        self._settled = settled

    def batches(self, slots: Ids, step: int, prints: Ids) -> Iterator[Batch]:
        """The slots' records. Their fingerprints are left in `prints`, for `mark_stored`."""
        for start in range(0, len(slots), step):
            some = slots[start : start + step]
            records = join(self._bytes, some)
            prints[start : start + step] = found = fingerprints(fields(records, self.layout))
            yield Batch(self.ids[some], records, found)

    def mark_stored(self, slots: Ids, prints: Ids) -> None:
        self.unstored -= len(slots) - int(np.count_nonzero(self.is_stored[slots]))
        self._clean[slots], self.is_stored[slots] = prints, True

    def _pairs(self) -> Tensor:
        assert self.rows.pairs is not None
        return self.rows.pairs

    def _indexed(self, more: int) -> Rows:
        """Index the occupied slots afresh, which is faster than deleting a share of them."""
        slots = self.occupied()
        capacity = 1 << (3 * (len(slots) + more) // 2).bit_length()
        held = getattr(self, "rows", None)
        if held is not None and len(held.pairs) >= capacity:
            pairs = held.pairs.zero_()
        else:
            pairs = zeros((capacity, 2), torch.int64, _PURPOSE)
        self._place(slots, pairs)
        return ShrinkingRows(self.columns[0], pairs, self._keys)

    def _place(self, slots: Ids, pairs: Tensor) -> None:
        move_keys(pairs, self.ids[slots], slots)
