"""The stores whose rows are all in memory: a plain weight, keyed rows, and a share of a table."""

import contextlib
import ctypes
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import ABSENT, Move, Stamp
from outsize.kernels.launch import Work, launch
from outsize.segments.records import Ids
from outsize.storage.memory import GrowingTensor, require, zeros
from outsize.tables.index import (
    INSERT,
    as_keys,
    build_index,
    count_absent,
    erase_keys,
    find_keys,
    insertion,
    move_keys,
)
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial, Rows, ShrinkingRows, checked_rows
from outsize.tables.stores.base import Holder, Store
from outsize.tables.stores.state import RowState, Slot
from outsize.tables.usage import Sightings, Usage, admit_together

_PURPOSE = "a keyed table"
_STAMP, _MOVE = Kernel("stamp"), Kernel("move")
_IDS_PER_PART = 8192
_WORTH_THREADS = 256  # rows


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
        self.usage, self._row_bytes = usage, width * dtype.itemsize
        self._matrix = GrowingTensor((0, width), dtype, _PURPOSE)
        self._keys = GrowingTensor((0,), torch.int64, _PURPOSE)
        self._pairs = build_index(self._keys.tensor, 0)
        self._lock = threading.Lock()
        self._holders: set[weakref.ref[Holder]] = set()
        self._view = Rows
        self._rows: Rows | None = None  # until they next change their number or their index
        self._used = GrowingTensor((0,), torch.int32, _PURPOSE)  # the column `USED`, and spares

    def rows(self) -> Rows:
        with self._lock:
            rows = self._rows  # `share_memory_` on a view of them changes their address.
            return rows if rows and rows.address == rows.matrix.data_ptr() else self._new_rows()

    def _new_rows(self) -> Rows:
        self._rows = rows = self._view(self._matrix.tensor, self._pairs, self._keys.tensor)
        return rows

    def hold(self, holder: Holder) -> None:
        self._holders.add(weakref.ref(holder, self._holders.discard))

    def complete(
        self, ids: Tensor, places: Tensor, *, some_absent: bool, sightings: Sightings | None
    ) -> None:
        assert sightings is not None
        complete_together([Lookup(self, ids, places, some_absent, sightings)])

    def note_used(self, places: Ids, steps: Any) -> None:
        self._used.tensor.numpy()[places] = steps

    def uses(self) -> Iterable[tuple[Ids, Any]]:
        return [(self._keys.tensor.numpy(), self._used.tensor.numpy()[: self.count()])]

    def drop(self, keys: Ids) -> None:
        """The last rows move into the gaps."""
        found = find_keys(self._pairs, keys, before := self.count())
        keys, gone = keys[found >= 0], found[found >= 0]
        count = before - len(gone)
        stays = np.ones(len(gone), bool)
        stays[gone[gone >= count] - count] = False
        gaps, moved = np.sort(gone[gone < count]), count + np.flatnonzero(stays)
        states = [(own, [s for s in own.slots if s.name in own.entry]) for own in self.states]
        columns = [column for own, slots in states for column in self.state(own, slots)[1]]
        held = [self._keys_at(places.numpy()) for places in self._held_places()]
        with self._lock:
            columns += [self._matrix.tensor, self._keys.tensor]
            _move_rows([*columns, self._used.tensor] if self.usage else columns, moved, gaps)
            erase_keys(self._pairs, keys)
            move_keys(self._pairs, self._keys.tensor.numpy()[gaps], gaps)
            for places, is_row, their_keys in held:
                places[places >= 0] = ABSENT
                places[is_row] = find_keys(self._pairs, their_keys, count)
            self._view = ShrinkingRows
            self._resize(count)
        for own, slots in states:
            own.fit(slots, self.rows())  # A later key must not find a dropped row's state.

    def _held_places(self) -> list[Tensor]:
        holders = [holder() for holder in self._holders.copy()]
        return [places for holder in holders if holder for places in holder.held_rows()]

    def _keys_at(self, places: Ids) -> tuple[Ids, Any, Ids]:
        is_row = (places >= 0) & (places < self.count())
        return places, is_row, self._keys.tensor.numpy()[places[is_row]]

    def insert(self, keys: Tensor, places: Tensor) -> None:
        _insert_together([(self, as_keys(keys), places, count_absent(places))])

    def count(self) -> int:
        return self._keys.tensor.shape[0]

    def reserve(self, count: int) -> None:
        """Make room in the index at once, since each doubling holds two indexes for a while."""
        with self._lock:
            if 2 * count > len(self._pairs):
                self._pairs, self._rows = build_index(self._keys.tensor, count), None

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
        self._rows = None  # They would pin the pages in place.
        self._matrix, self._keys = _growable(self._matrix), _growable(self._keys)
        self._matrix.reserve(count)
        self._keys.reserve(count)
        if self.usage and count > self._used.tensor.shape[0]:
            self._used.resize(count + count // 8 + 1024)

    def _resize(self, count: int) -> None:
        self._reserve(count)  # If that is refused, they all still agree.
        self._matrix.resize(count)
        self._keys.resize(count)


def _growable(memory: GrowingTensor) -> GrowingTensor:
    """A copy, if torch has moved its tensor out of it, to send a `state_dict` to some process."""
    if memory.tensor.data_ptr() in (0, memory.address):
        return memory
    twin = GrowingTensor(memory.tensor.shape, memory.tensor.dtype, _PURPOSE)
    twin.tensor.copy_(memory.tensor)
    return twin


class Lookup(NamedTuple):
    """A store, and the arguments of its `complete`."""

    store: Store
    ids: Tensor
    places: Tensor
    some_absent: bool
    sightings: Sightings


def complete_together(lookups: Sequence[Lookup]) -> None:
    """Complete one lookup in each of some stores. `KeyedStore`s share their launches."""
    growing, waiting, bounded = [], [], []
    for store, ids, places, some_absent, sightings in lookups:
        if not isinstance(store, KeyedStore):
            store.complete(ids, places, some_absent=some_absent, sightings=sightings)
        elif (usage := store.usage) is None:
            growing.append((store, as_keys(ids), places, count_absent(places)))
        else:
            bounded.append((store, usage, places, store.count()))
            if some_absent:
                waiting.append((store, (usage, as_keys(ids), places, sightings)))
    due = admit_together([lookup for _, lookup in waiting])
    for (store, (_, keys, places, _)), absent in zip(waiting, due, strict=True):
        growing += [(store, keys, places, absent)] if absent else []
    if growing:
        _insert_together(growing)
    work, total, alive = [], 0, []
    for store, usage, places, before in bounded:
        usage.admitted += store.count() - before
        total += (size := places.numel())
        alive.append(steps := store._used.tensor)
        job = Stamp(places.data_ptr(), size, steps.data_ptr(), usage.clock)
        work.append((job, size // _IDS_PER_PART + 1))
    if work:
        launch(_STAMP, work, parallel=total > _IDS_PER_PART)


def _insert_together(lookups: Sequence[tuple[KeyedStore, Tensor, Tensor, int]]) -> None:
    """Each has its keys, their places and how many are `ABSENT`. Without memory, none changes."""
    if len(lookups) > 1:  # Pages are free until touched, so each alone might seem to fit.
        require(sum([s._row_bytes * absent for s, _, _, absent in lookups]), "growing keyed tables")
    with contextlib.ExitStack() as locks:
        for store in sorted([store for store, *_ in lookups], key=id):
            locks.enter_context(store._lock)
        work, counts = [], []
        for store, keys, places, absent in lookups:
            used = ctypes.c_int64(before := store.count())
            store._reserve(before + absent)  # That is too many if a new key comes twice.
            if 2 * (before + absent) > store._pairs.shape[0]:
                store._pairs = build_index(store._keys.tensor, before + absent)
            job = insertion(keys, places.data_ptr(), store._pairs, store._keys.address, used)
            work.append((job, 1))
            counts.append((store, before, used))
        parallel = sum([absent for *_, absent in lookups]) > _WORTH_THREADS
        try:
            launch(INSERT, work, parallel=parallel)
        finally:
            fills: defaultdict[Kernel, list[Work]] = defaultdict(list)
            for store, before, used in counts:
                store._matrix.resize(used.value)
                store._keys.resize(used.value)
                rows = store._new_rows()
                fills[rows.kernel("fill")].append(store.initial.filling(rows, before))
            for kernel, alike in fills.items():
                launch(kernel, alike, parallel=parallel)


def _move_rows(columns: Sequence[Tensor], sources: Ids, targets: Ids) -> None:
    rows = sources.ctypes.data, targets.ctypes.data, len(sources)
    jobs = [Move(c.data_ptr(), math.prod(c.shape[1:]) * c.itemsize, *rows) for c in columns]
    parts = -(-len(sources) // _IDS_PER_PART)
    launch(_MOVE, [(job, parts) for job in jobs], parallel=len(sources) > _WORTH_THREADS)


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
