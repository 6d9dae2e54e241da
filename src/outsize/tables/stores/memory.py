"""The stores whose rows are all in memory: a plain weight, keyed rows, and a share of a table."""

import ctypes
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.kernels.jobs import ABSENT
from outsize.segments.records import Ids, as_bytes
from outsize.storage.memory import GrowingTensor, zeros
from outsize.tables.index import build_index, erase_keys, find_keys, insert_keys, move_keys
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial, Rows, ShrinkingRows, checked_rows
from outsize.tables.stores.base import Holder, Store
from outsize.tables.stores.state import RowState, Slot
from outsize.tables.usage import Sightings, Usage

_PURPOSE = "a keyed table"


class PlainStore(Store):
    """A view of a weight that is an ordinary tensor, on any device.

    It holds nothing of its own, so that the weight may be moved, tied or pickled as torch's is.
    """

    initial, has_initial = Initial(0), False
    placement, here = None, Placement()
    is_keyed = is_spread = False

    def __init__(self, weight: Tensor) -> None:  # One is made for each table in each step.
        self._weight, self.length = weight, weight.shape[0]

    @property
    def kind(self) -> str:
        return "a table in memory"

    def rows(self) -> Rows:
        return checked_rows(self._weight)

    def matrix(self) -> Tensor:
        """Unlike `rows`, this also takes a weight that no kernel could, such as one of float64."""
        return self._weight.detach()

    def state(
        self, own: RowState, slots: Sequence[Slot], partners: Sequence[Tensor] = ()
    ) -> tuple[Rows, list[Tensor]]:
        rows = checked_rows(self._weight)
        return rows, own.fit(slots, rows) if slots else []

    def follow(self, own: RowState, slots: Sequence[Slot]) -> None:
        """Its rows never change their ids."""

    def check_state_alone(self, optimizer: str) -> None:
        """Its state is a tensor like any other."""


class KeyedStore(Store):
    """Rows in order of arrival, and a hash index from key to row."""

    def __init__(
        self,
        width: int,
        dtype: torch.dtype,
        initial: Initial,
        placement: Placement | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(None, initial, placement)
        self.usage = usage
        self._matrix = GrowingTensor((0, width), dtype, _PURPOSE)
        self._keys = GrowingTensor((0,), torch.int64, _PURPOSE)
        self._pairs = build_index(self._keys.tensor, 0)
        self._lock = threading.Lock()
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._view = Rows
        # The column `USED`, if it is bounded, and spares. The last two take negative marks.
        self._used = GrowingTensor((2,), torch.int32, _PURPOSE)

    def rows(self) -> Rows:
        with self._lock:
            return self._view(self._matrix.tensor, self._pairs, self._keys.tensor)

    def hold(self, holder: Holder) -> None:
        self._holders.add(holder)

    def complete(
        self, ids: Tensor, places: Tensor, *, some_absent: bool, sightings: Sightings | None
    ) -> None:
        assert sightings is not None
        if (usage := self.usage) is None:
            self.insert(ids.reshape(-1), places)
            return
        marks = places.numpy()
        if some_absent and usage.admit(ids, marks, sightings):
            before = self.count()
            self.insert(ids.reshape(-1), places)
            usage.admitted += self.count() - before
        self.note_used(marks, usage.clock)

    def note_used(self, places: Ids, steps: Any) -> None:
        self._used.tensor.numpy()[places] = steps

    def uses(self) -> Iterable[tuple[Ids, Any]]:
        return [(self._keys.tensor.numpy(), self._used.tensor.numpy()[: self.count()])]

    def drop(self, keys: Ids) -> None:
        """The last rows move into the gaps."""
        found = find_keys(self._pairs, keys, before := len(self._keys.tensor))
        keys, gone = keys[found >= 0], np.sort(found[found >= 0])
        count = before - len(gone)
        gaps, moved = gone[gone < count], np.setdiff1d(np.arange(count, before), gone, True)
        states = [(own, [s for s in own.slots if s.name in own.entry]) for own in self.states]
        columns = [column for own, slots in states for column in self.state(own, slots)[1]]
        held = [
            (t.numpy(), t.numpy().copy()) for one in list(self._holders) for t in one.held_rows()
        ]
        with self._lock:
            columns += [self._matrix.tensor, self._keys.tensor]
            for column in map(as_bytes, [*columns, self._used.tensor] if self.usage else columns):
                column[gaps] = column[moved]
            erase_keys(self._pairs, keys)
            move_keys(self._pairs, self._keys.tensor.numpy()[gaps], gaps)
            for places, old in held:
                places[:] = _renumbered(old, gone, moved, gaps, count)
            self._view = ShrinkingRows
            self._resize(count)
        for own, slots in states:
            own.fit(slots, self.rows())  # A later key must not find a dropped row's state.

    def insert(self, keys: Tensor, places: Tensor) -> None:
        """Without memory, nothing changes."""
        if keys.dtype is not torch.int64 or not keys.is_contiguous():
            keys = keys.to(torch.int64).contiguous()
        absent = int(np.count_nonzero(places.numpy() == ABSENT))
        with self._lock:
            used = ctypes.c_int64(before := self.count())
            if 2 * (before + absent) > self._pairs.shape[0]:
                self._pairs = build_index(self._keys.tensor, before + absent)
            self._reserve(before + absent)  # That is too many if a new key comes twice.
            try:
                insert_keys(keys, places.data_ptr(), self._pairs, self._keys.address, used)
            finally:
                self._resize(used.value)
                self.initial.fill(Rows(self._matrix.tensor, None, self._keys.tensor), before)

    def count(self) -> int:
        return self._keys.tensor.shape[0]

    def reserve(self, count: int) -> None:
        """Make room in the index at once, since each doubling holds two indexes for a while."""
        with self._lock:
            if 2 * count > len(self._pairs):
                self._pairs = build_index(self._keys.tensor, count)

    def replace(self, keys: Tensor, matrix: Tensor, initial: Initial) -> None:
        keys = keys.to("cpu", copy=True, memory_format=torch.contiguous_format)
        pairs = build_index(keys)
        with self._lock:
            common = min(len(keys), len(self._keys.tensor))
            moved = (keys[:common] != self._keys.tensor[:common]).nonzero()
            self._resize(len(keys))
            self.drop_state(int(moved[0]) if len(moved) else common)
            self._keys.tensor.copy_(keys)
            self._matrix.tensor.copy_(matrix.detach())
            self._pairs, self.initial = pairs, initial
            self._used.tensor.fill_(self.usage.clock if self.usage else 0)

    def copy(self, dtype: torch.dtype) -> "KeyedStore":
        matrix = self._matrix.tensor
        twin = KeyedStore(matrix.shape[1], dtype, self.initial, self.placement)
        twin.usage, twin.erasures = self.usage and self.usage.copy(), self.erasures
        twin.replace(self._keys.tensor, matrix, self.initial)
        if self.usage:
            twin._used.tensor[: self.count()] = self._used.tensor[: self.count()]
        return twin

    def _reserve(self, count: int) -> None:
        self._matrix.reserve(count)
        self._keys.reserve(count)
        if self.usage and count + 2 > self._used.tensor.shape[0]:
            self._used.resize(count + count // 8 + 1024)

    def _resize(self, count: int) -> None:
        self._reserve(count)  # If that is refused, they all still agree.
        self._matrix.resize(count)
        self._keys.resize(count)


def _renumbered(places: Ids, gone: Ids, moved: Ids, gaps: Ids, count: int) -> Ids:
    """Where rows lie after those that were `moved` have filled the `gaps`."""
    new = np.where(np.isin(places, gone), ABSENT, places)
    late = new >= count
    new[late] = np.append(gaps, ABSENT)[moved.searchsorted(new[late])]
    return new


class NumberedStore(Store):
    """One worker's share of `length` rows, in memory. They are zero until `restart`."""

    placement: Placement
    length: int

    def __init__(
        self, length: int, width: int, dtype: torch.dtype, initial: Initial, placement: Placement
    ) -> None:
        super().__init__(length, initial, placement)
        purpose = f"a worker's share of a table of {length} × {width}"
        self._matrix = zeros((placement.count(length), width), dtype, purpose)

    def rows(self) -> Rows:
        return Rows(self._matrix, numbering=self.placement)

    def copy(self, dtype: torch.dtype) -> "NumberedStore":
        twin = NumberedStore(
            self.length, self._matrix.shape[1], dtype, self.initial, self.placement
        )
        twin._matrix.copy_(self._matrix)
        return twin
