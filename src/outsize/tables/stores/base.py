"""`Store`, the interface to a table's rows and their optimizer state."""

import abc
import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.errors import ArgumentError, UnsupportedError
from outsize.kernels.jobs import ABSENT
from outsize.segments import changes
from outsize.segments.records import Column, Ids, Layout, chunk_rows
from outsize.storage.memory import GrowingTensor
from outsize.tables.placement import Placement, owners
from outsize.tables.rows import Chunk, Initial, Rows
from outsize.tables.saved import KEY, WEIGHT, Saved, SavedRows, own_rows
from outsize.tables.stores.state import (
    PURPOSE,
    RowState,
    Slot,
    StateColumn,
    StateMemory,
    misfit,
    zero_state,
)
from outsize.tables.usage import USED, Sightings, Usage

PAGING = threading.RLock()
"""Held while rows enter or leave the cache of a paged store, and while ids are resolved in one."""
# The kinds of `row_order`. Saved state_dicts hold these words.
ON_DISK, _KEYED, _NUMBERED = "an on-disk table", "a keyed table", "a table with numbered rows"


class Holder(Protocol):
    """A lookup or a gradient, which refers to rows by their places."""

    def held_rows(self) -> Iterable[Tensor]:
        """Those places, which the store may rewrite if it moves the rows."""


class Store(abc.ABC):
    """The rows of one table that this process holds. `store_of(weight)` gives any table's.

    A new kind of store defines `rows`, and if it is keyed, `insert` and `replace`. Everything else
    is written here for a store whose `rows()` are all that it has. One that keeps rows elsewhere
    sets `is_paged`, and overrides what `DiskStore` does.

    Lookups in a store never talk to another worker: `tables.sharded` sends each id to its owner.
    """

    is_paged = False
    """Whether `rows()` is only a cache, indexed by the table's own ids even if it is sharded."""
    has_initial = True
    """Whether `initial` is how its rows began."""
    continues = False
    """Whether it was opened with saved rows, which initialisers must leave alone."""
    has_spare_seed = False
    """Whether the program chose the seed, and no initialiser has drawn from it yet."""
    padding_idx: int | None = None
    """The one row that initialisers may reach by indexing."""
    awaits_backward = False
    """Whether `first_backward` is yet to be called."""
    usage: Usage | None = None
    """Of a keyed store with limits, which must then define `uses`, `note_used` and `drop`."""
    is_listed = False
    """Whether a graph has taken its keys, or their number, for a constant."""
    restarts = 0
    """How often an initialiser has reached it."""
    erasures = 0
    """As in `SavedRows`."""

    def __init__(
        self, length: int | None, initial: Initial, placement: Placement | None = None
    ) -> None:
        self.length = length  # of the whole table; None if it is keyed
        self.initial = initial
        self.placement = placement  # None unless the table is sharded
        self.here = placement or Placement()
        self.is_keyed, self.is_spread = length is None, self.here.workers > 1
        self.states: weakref.WeakSet[RowState] = weakref.WeakSet()  # that follow the rows

    @property
    def kind(self) -> str:
        """How errors refer to the table."""
        return "a keyed table" if self.placement is None else "a sharded table"

    # Rows

    @abc.abstractmethod
    def rows(self) -> Rows:
        """What the kernels address. Every lookup and every step calls this."""

    def complete(
        self, ids: Tensor, places: Tensor, *, some_absent: bool, sightings: Sightings | None
    ) -> None:
        """Give rows to those `ids` whose `places` are `ABSENT`. An id that stays so reads as zeros.

        `sightings` is None if no key may be inserted. A paged store is called for every lookup, a
        bounded one for every one that may insert, and any other only if there are keys to insert.
        """
        if some_absent and sightings is not None:
            self.insert(ids.reshape(-1), places)

    def insert(self, keys: Tensor, places: Tensor) -> None:
        """Append an initial row for each key whose place is `ABSENT`, and write its place there.

        Keys may repeat. Rows that exist keep their places.
        """
        raise self._unable("take new keys")

    def replace(self, keys: Tensor, matrix: Tensor, initial: Initial) -> None:
        """Hold a copy of these keyed rows, in this order, and no others. Call `drop_state`."""
        raise self._unable("be given other keys")

    def drop(self, keys: Ids) -> None:
        """Let go of the rows of these distinct, ascending keys, and of their optimizer state."""
        raise self._unable("remove keys")

    def remove(self, keys: Ids) -> None:
        """As `drop`, and no file that is saved from now on has a trace of them."""
        self.drop(keys)
        self.note_erasure()
        if self.usage:
            self.usage.waiting.forget(keys)

    def note_erasure(self) -> None:
        """Share no file with earlier saves. A count would repeat in a run that was resumed."""
        self.erasures = secrets.randbits(52) + 1

    def uses(self) -> Iterable[tuple[Ids, Any]]:
        """The keys and their column `USED`, in chunks."""
        raise self._unable("tell when its rows were used")

    def note_used(self, places: Ids, steps: Any) -> None:
        """Set the column `USED` of these rows."""
        raise self._unable("note when its rows were used")

    @property
    def evicts(self) -> bool:
        return self.usage is not None and self.usage.evicts

    def end_step(self) -> Ids | None:
        """Called when an optimizer has stepped a bounded store. Return what it evicts."""
        assert self.usage
        if (keys := self.usage.end_step(self.count, self.uses)) is not None and len(keys):
            self.drop(keys)
        return keys

    def reserve(self, count: int) -> None:  # noqa: B027
        """A hint that there are about to be this many keys."""

    def restart(self, initial: Initial) -> None:
        """Give the present rows, and all later ones, new initial values."""
        self.initial = initial
        initial.fill(self.rows())

    def copy(self, dtype: torch.dtype) -> "Store":
        """A store of its own with the same rows, and without their optimizer state."""
        raise self._unable("be copied or change its dtype")

    def _unable(self, action: str) -> UnsupportedError:
        return UnsupportedError(f"{self.kind} in a {type(self).__name__} cannot {action}.")

    def matrix(self) -> Tensor:
        """The values of `rows()`, in a view that may be written to."""
        return self.rows().matrix

    def count(self) -> int:
        """How many keys a keyed store has."""
        return self.rows().count

    def keys(self) -> Tensor:
        """A keyed store's keys, in a tensor of their own."""
        keys = self.rows().keys
        assert keys is not None
        return keys.clone()

    def owns(self, ids: Tensor) -> Tensor:
        """Which of these int64 ids belong on this worker."""
        return owners(ids, self.here.workers, keyed=self.is_keyed) == self.here.rank

    def values(self, seen: set[str]) -> Iterator[Tensor]:
        """The rows in chunks, but for any unchanged since a call with the same set `seen`."""
        yield self.matrix()

    def scan(self) -> Iterator[Chunk]:
        """Every row that this worker has, in any order."""
        yield Chunk(self.rows())

    def hold(self, holder: Holder) -> None:  # noqa: B027
        """Keep the holder's rows in their places for as long as it lives, or until `release`."""

    def release(self, holder: Holder) -> None:  # noqa: B027
        """End `hold`."""

    def first_backward(self) -> None:  # noqa: B027
        """Called within the first `backward()` that reaches the table."""

    def leave(self, *, is_clean: bool = True) -> None:  # noqa: B027
        """Let go of any files, without waiting for another worker and without raising."""

    # Optimizer state

    def state(
        self, own: RowState, slots: Sequence[Slot], partners: Sequence[Tensor] = ()
    ) -> tuple[Rows, list[Tensor]]:
        """`rows()`, and a tensor for each slot that is lined up with them.

        `own.entry["step"]`, if there, is then the number of steps taken. `partners` are dense
        parameters that the optimizer trains too.
        """
        self.follow(own, slots)
        rows = self.rows()
        return rows, own.fit(slots, rows)

    def state_bytes(self, own: RowState, slots: Sequence[Slot]) -> int:
        """How much of the host's memory `state` would take for slots that are new."""
        rows = self.rows()
        new = (slot for slot in slots if rows.on_host and own.entry.get(slot.name) is None)
        return 4 * rows.count * sum(rows.width if slot.per_element else 1 for slot in new)

    def note_steps(self, count: int, column: str | None = None) -> None:  # noqa: B027
        """Hear how many steps an optimizer has taken.

        That is the one whose first saved `column` this is, or else the last to ask for its `state`.
        """

    def drop_state(self, survivors: int) -> None:
        """Note that only this many leading rows still have the ids that their state was for."""
        for own in self.states:
            own.survivors = survivors if own.survivors is None else min(own.survivors, survivors)

    def follow(self, own: RowState, slots: Sequence[Slot]) -> None:
        """Carry out `drop_state`. That waits until now, since a `state_dict` shares the entry."""
        entry, own.slots = own.entry, slots
        if not own.is_followed:
            self.states.add(own)
            own.is_followed = True
        if own.survivors is not None:
            entry.update({s.name: entry[s.name][: own.survivors] for s in slots if s.name in entry})
            own.survivors = None
        for slot in slots if self.is_spread else ():
            if len(entry.get(slot.name, ())) > self.rows().count:
                raise ArgumentError(
                    f'{PURPOSE} "{slot.name}" has more rows than this worker holds of its sharded '
                    "table. Use outsize.train.save and load, which deal the state with the rows."
                )

    def settle(self, own: RowState, slots: Sequence[Slot]) -> dict[str, str]:
        """Bring `own.entry` level with the rows, so that both can be saved.

        Return the column of each slot that is not in the entry, and that `save` writes unasked.
        """
        if self.is_keyed and (held := [slot for slot in slots if slot.name in own.entry]):
            self.state(own, held)
        return {}

    def row_order(self, count: int | None = None) -> str:
        """What the rows of its state stand for. Of a keyed table's, the first `count`."""
        if self.is_keyed and (keys := self.rows().keys) is not None:
            keys = keys[:count]
            return f"{_KEYED}:{len(keys)}:{xxhash.xxh3_64_hexdigest(keys.numpy().data)}"
        rank, workers = self.here
        return f"the share of worker {rank} of {workers}" if self.is_spread else _NUMBERED

    def check_state(
        self, entry: Mapping[str, Any], slots: Sequence[Slot], order: str | None
    ) -> str | None:
        """Refuse a loaded entry that was kept for other rows.

        `order` is what `row_order` said when it was saved. If the `state_dict` has no such note,
        as torch's has not, the entry's own form must tell. The table may be loaded after its state,
        so an order of keys is returned, for `check_keys` when the state is first used.
        """
        held = [entry[slot.name] for slot in slots if slot.name in entry]
        if not held and not (slots and entry.get("step") and order in (None, ON_DISK)):
            return None
        own = self.row_order(0).partition(":")[0]
        if order is not None:
            kind = order.partition(":")[0]
        elif not held:
            kind = ON_DISK
        elif own == _KEYED:
            is_torchs = isinstance(entry.get("step"), Tensor)  # Ours count in integers.
            kind = _NUMBERED if is_torchs or len(held[0]) > self.count() else own
        else:
            kind = _NUMBERED if own == ON_DISK else own
        if kind != own:
            raise misfit(f"is that of {kind}, and cannot be given to {own}")
        return order if own == _KEYED else None

    def check_state_alone(self, optimizer: str) -> None:
        """Refuse a snapshot of an optimizer without the rows that its state is lined up with."""
        raise ArgumentError(
            f'"{optimizer}" keeps state with the rows of a table. Pass the model as well.'
        )

    def check_keys(self, order: str) -> None:
        """Refuse state for other keys. Those that came after it was saved do not matter."""
        if order != self.row_order(int(order.split(":")[1])):
            raise misfit(
                "was saved with other keys than its table has, or with them in another order"
            )

    # Saving and loading

    def save(
        self,
        folder: Path,
        state: Mapping[str, StateColumn],
        earlier: Saved | None,
        unsynced: list[Path],
    ) -> SavedRows:
        """Put the rows and their `state` into segments in `folder`.

        Only what has changed since `earlier` is written, and the rest is shared with it. The caller
        must sync the files that are added to `unsynced`.
        """
        layout, columns = self._columns(state)
        count, base = len(columns[0]), None
        numbering = range(count) if self.is_keyed else self.here.ids(count)
        if earlier is not None:
            old = earlier.rows
            is_alike = (old.length, old.placement, old.on_disk) == (self.length, self.here, False)
            if is_alike and old.erasures == self.erasures and (old.rows <= count or self.evicts):
                base = earlier.folder, old.segments
        segments = changes.write_changes(folder, layout, columns, numbering, base, unsynced)
        return SavedRows(
            length=self.length,
            dtype=layout[0].dtype,
            placement=self.here,
            initial=self.initial if self.has_initial else None,
            layout=layout,
            rows=count,
            segments=tuple(segments),
            usage=self.usage.saved(folder, unsynced) if self.usage else None,
            erasures=self.erasures,
        )

    def identity(self, state: Mapping[str, StateColumn]) -> object:
        """Equal on the workers that would `save` the same. None if no other can."""
        if self.is_spread or self.is_paged:
            return None
        layout, columns = self._columns(state)
        return self.length, self.initial, layout, changes.digest(layout, columns)

    def _columns(self, state: Mapping[str, StateColumn]) -> tuple[Layout, list[Tensor]]:
        """Keyed records go by their place, which keeps their order and needs no sorting."""
        columns = {WEIGHT: StateColumn(self.matrix()), **state}
        if self.is_keyed and (keys := self.rows().keys) is not None:
            columns[KEY] = StateColumn(keys)
        if self.usage:
            [(_, used)] = self.uses()
            columns[USED.name] = StateColumn(torch.from_numpy(used))
        layout = tuple(Column.of(name, *column) for name, column in columns.items())
        return layout, [column.tensor for column in columns.values()]

    def load(
        self, folder: Path, shares: Sequence[SavedRows], layout: Layout
    ) -> dict[str, StateMemory]:
        """Hold this worker's rows out of `shares`, which any kind of store may have saved.

        Return the columns of `layout` after the row's own, unless the store keeps them itself.
        """
        first, here = shares[0], self.here
        self.initial = first.initial or self.initial
        count = 0 if self.length is None else here.count(self.length)
        if self.is_keyed:
            nothing = self.matrix().new_empty(0, *layout[0].shape)
            self.replace(nothing.new_empty(0, dtype=torch.int64), nothing, self.initial)
            dealt_among = 1 if first.placement == here else here.workers
            self.reserve(sum(share.rows for share in shares) // dealt_among)
        state = {c.name: zero_state(count, c, self.matrix().device) for c in layout[1:]}
        if count and first.on_disk and first.initial:  # It saved only the rows that changed.
            _draw(first.initial, self.matrix(), here, chunk_rows(layout[:1]))
            for column in (column for column in layout[1:] if column.fill):
                state[column.name].tensor.fill_(column.fill)
        for ids, values in own_rows(shares, folder, self._with_usage(layout), here):
            if self.is_keyed:
                self.insert(ids, places := torch.full_like(ids, ABSENT))
                count += len(ids)
                if self.usage:
                    self.note_used(places.numpy(), values[USED.name].numpy())
            else:
                places = here.places(ids)
            _put(self.matrix(), places, values[WEIGHT])
            for name, memory in state.items():
                if isinstance(memory, GrowingTensor):
                    memory.resize(count)
                _put(memory.tensor, places, values[name])
        self._load_usage(folder, shares)
        return state

    def _with_usage(self, layout: Layout) -> Layout:
        return (layout[0], USED, *layout[1:]) if self.usage and USED not in layout else layout

    def _load_usage(self, folder: Path, shares: Sequence[SavedRows]) -> None:
        self.erasures = max(share.erasures for share in shares)
        if self.usage:
            self.usage.load(folder, shares, self.owns, self.here.rank)


def _draw(initial: Initial, matrix: Tensor, placement: Placement, step: int) -> None:
    """On the host, so that the bits are the saved table's wherever `matrix` lies."""
    for start in range(0, len(matrix), step):
        target = matrix[start : start + step]
        drawn = target if target.is_cpu else torch.empty_like(target, device=HOST)
        first = placement.ids(len(matrix))[start]
        initial.fill(Rows(drawn, numbering=(first, placement.workers)))
        target.copy_(drawn)


def _put(matrix: Tensor, places: Tensor, values: Tensor) -> None:
    """`places` ascend. A run of them is one copy."""
    first, last = int(places[0]), int(places[-1])
    if last - first + 1 == len(places):
        matrix[first : last + 1].copy_(values)
    else:
        matrix[places.to(matrix.device)] = values.to(matrix.device)
