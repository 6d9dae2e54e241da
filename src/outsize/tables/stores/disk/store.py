"""The row store of a table with `path=`."""

import contextlib
import copy
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ArgumentError, OutsizeError, StorageError, UnsupportedError
from outsize.kernels.jobs import ABSENT
from outsize.segments.chain import Chain
from outsize.segments.files import Segment, add_parity, share
from outsize.segments.records import (
    CHUNK_BYTES,
    Batch,
    Column,
    Ids,
    Layout,
    as_bytes,
    fields,
    fingerprints,
    join,
    record_size,
)
from outsize.storage.raw_files import writing
from outsize.tables.placement import Placement
from outsize.tables.rows import DTYPE_NAMES, Chunk, Initial, Rows
from outsize.tables.saved import (
    WEIGHT,
    Saved,
    SavedRows,
    SavedUsage,
    Shape,
    initial_records,
    own_records,
    own_rows,
    scan_rows,
)
from outsize.tables.stores.base import ON_DISK, PAGING, Holder, Store
from outsize.tables.stores.disk import ending
from outsize.tables.stores.disk.folder import Folder, Unit, commit
from outsize.tables.stores.disk.manifest import UNFLUSHED
from outsize.tables.stores.disk.pager import ColdRows, Pager, chunk_bytes
from outsize.tables.stores.disk.partners import Partners
from outsize.tables.stores.state import RowState, Slot, StateColumn, StateMemory, columns, misfit
from outsize.tables.usage import USED, Limits, Sightings, Usage
from outsize.torch_private import outside_tracing

_open: "weakref.WeakSet[DiskStore]" = weakref.WeakSet()


class DiskStore(Store):
    """Hot rows in a cache, and the rest in a folder. Optimizer state is part of each record."""

    is_paged = True
    awaits_backward = True
    _is_open = False
    _waiting: Sequence[Segment] = ()  # as they were last written

    def __init__(
        self,
        path: Path,
        length: int | None,
        width: int,
        dtype: torch.dtype,
        budget: int,
        placement: Placement | None,
        resume: bool = False,
        usage: Usage | None = None,
    ) -> None:
        """With `resume`, saved rows are continued from whatever else the program asks for."""
        super().__init__(length, Initial(0), placement)
        here = self.here
        self._chunk_bytes, self._process = chunk_bytes(budget), os.getpid()
        self._folder = folder = Folder(path, Shape(length, width, DTYPE_NAMES[dtype]), here)
        self.continues = bool(shares := folder.saved.shares)
        self.resume, self.unit = resume, Unit()
        self.partners = Partners(digest for own in shares for digest in own.partners)
        self.ignored: Initial | None = None  # the last initialiser, if the table continues
        self._is_read, self._writer = False, threading.current_thread()
        self.steps: dict[str, int] = {}  # of each kind of optimizer, by its first column
        self._kind = ""  # that of the optimizer which last asked for its state
        self._places: dict[Layout, list[int]] = {}  # of each optimizer's columns in the layout
        layout: Layout = (Column(WEIGHT, DTYPE_NAMES[dtype], (width,)),)
        if shares:
            self.initial, layout = shares[0].initial or self.initial, shares[0].layout
            self.steps = dict(shares[0].steps)
        # A table that had limits goes on noting its use, in case it gets them again.
        self.usage = usage or (Usage(Limits()) if shares and shares[0].usage else None)
        self._must_merge = False  # since a `remove`
        try:
            if shares:
                own = [share for share in shares if share.placement == here]
                self._load_usage(folder.segments, own or shares)
                if self.usage and own and own[0].usage:
                    self.usage.waiting.saved = folder.segments, own[0].usage.waiting
            most = None if length is None else here.count(length)
            self._pager = Pager(folder.subject, budget, most, self._with_usage(layout))
        except BaseException:
            folder.release()
            raise
        self._is_open = True
        _open.add(self)
        ending.watch(_leave_all)

    @functools.cached_property
    def _cold(self) -> ColdRows:
        """Opened on first use, so that a snapshot can replace damaged or misplaced rows."""
        shares, cold = self._folder.saved.shares, self._new_cold()
        if len(shares) == self.here.workers:
            own = shares[self.here.rank]
            cold = self._new_cold(own.segments, own.rows)
        elif shares:
            saved = self._folder.segments, self._folder.saved.row_segments
            cold.append(
                self.layout, own_records(*saved, self.layout, self.here, keyed=self.is_keyed)
            )
        return cold

    def _new_cold(self, segments: Sequence[Segment] = (), rows: int = 0) -> ColdRows:
        return ColdRows(self._folder, self._chunk_bytes, segments, rows)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        if not self._is_open:
            raise StorageError(f"{self._folder.subject} is closed. Open its path again.")
        if os.getpid() != self._process:
            raise UnsupportedError(f"{self._folder.subject} cannot be used by a forked process.")
        self._folder.check_present()
        with PAGING, writing(self._folder.subject):
            yield

    @property
    def kind(self) -> str:
        return "an on-disk table"

    @property
    def layout(self) -> Layout:
        return self._pager.cache.layout

    @property
    def segments_folder(self) -> Path:
        return self._folder.segments

    def rows(self) -> Rows:
        return self._pager.cache.rows

    def count(self) -> int:
        cache = self._pager.cache
        with self._working():
            return self._cold.rows + cache.unstored

    def keys(self) -> Tensor:
        cache = self._pager.cache
        with self._working():
            slots = cache.occupied()
            stored = [ids for ids, *_ in self._cold.chain.entries(1 << 18)]
        ids = np.concatenate([*stored, cache.ids[slots[~cache.is_stored[slots]]]])
        ids.sort()
        return torch.from_numpy(ids)

    def copy(self, dtype: torch.dtype) -> Store:
        raise UnsupportedError(
            f"{self._folder.subject} cannot be copied or change its dtype. Save it with "
            "outsize.train.save, and load that into a table with another path."
        )

    def hold(self, holder: Holder) -> None:
        self._pager.holders.add(holder)

    def release(self, holder: Holder) -> None:
        self._pager.holders.discard(holder)

    def complete(
        self, ids: Tensor, places: Tensor, *, some_absent: bool, sightings: Sightings | None
    ) -> None:
        """It also notes that the other rows are in use."""
        slots, usage = places.numpy(), self.usage
        if sightings is not None:
            self._writer = threading.current_thread()
        if self.awaits_backward and torch.is_grad_enabled():
            self.partners.note_model()
        if some_absent or not self._is_open or not self._is_read:
            self._begin_reading()
            is_free = not self.is_keyed or (sightings is not None and usage is None)
            self._fetch(ids, slots, self.initial if is_free else None)
            if usage and sightings is not None and usage.admit(ids, places, sightings):
                usage.admitted += self._fetch(ids, slots, self.initial)
        self._pager.cache.touch(slots)
        if usage and sightings is not None:
            self.note_used(slots[slots >= 0], usage.clock)

    def note_used(self, places: Ids, steps: Any) -> None:
        self._pager.cache.columns[self.layout.index(USED)].numpy()[places] = steps

    def _fetch(self, ids: Tensor, slots: Ids, initial: Initial | None) -> int:
        """Fill in the `ABSENT` slots, and return the number of their distinct ids."""
        absent = np.flatnonzero(slots == ABSENT)
        wanted, inverse = np.unique(ids.reshape(-1).numpy()[absent], return_inverse=True)
        with self._working():
            found = self._pager.fetch(wanted.astype(np.int64), self._cold, initial)
        slots[absent] = found[inverse]
        return len(wanted)

    def uses(self) -> Iterable[tuple[Ids, Any]]:
        with self._working():
            self._pager.write_all(self._cold)
        nbytes = max(self._chunk_bytes * USED.size // record_size(self.layout), 1)
        for batch in self._cold.chain.scan((USED,), nbytes):
            yield batch.ids, batch.records.view(np.int32)[:, 0]

    def drop(self, keys: Ids) -> None:
        with self._working():
            self._pager.drop(keys, self._cold)
            self._cold.compact(self.layout)

    def remove(self, keys: Ids) -> None:
        super().remove(keys)
        self._must_merge = True

    def _begin_reading(self) -> None:
        """A constructor repeats the initialiser that began the table. Any other is a request."""
        if self.continues and self.ignored and self.ignored[1:] != self.initial[1:]:
            raise self._refusal("was begun with another initialiser than it has now been given")
        self._is_read = True

    def _refusal(self, cause: str, remedy: str = "") -> ArgumentError:
        return ArgumentError(
            f"{self._folder.subject} holds saved rows, and {cause}. {remedy}To start afresh, "
            "delete that folder or give another path. To go on with its rows as they are, open it "
            "with resume=True."
        )

    def first_backward(self) -> None:
        self._meet(self.partners.of_model())
        self.awaits_backward = False

    def _meet(self, partners: list[Tensor]) -> None:
        """Refuse to train saved rows with parameters other than those that they learnt with."""
        if not self.partners.meet(partners, accepts_any=self.resume or not self.continues):
            remedy = "Load those first, as outsize.train.load does. "
            if (unflushed := self._folder.path / UNFLUSHED).exists():
                remedy += f"If they are from the table's last flush, delete {unflushed}. "
            raise self._refusal("was trained with other weights than this model has", remedy)

    def check_holds(self, whole: Tensor) -> None:
        """Refuse pretrained rows, unless they are the saved ones."""
        saved, count = self._folder.saved, 0
        for batch in Chain.open(self.segments_folder, saved.row_segments).scan(self.layout[:1]):
            given = whole[torch.from_numpy(batch.ids).to(whole.device)]
            if not np.array_equal(as_bytes(given), batch.records):
                break
            count += len(batch.ids)
        if count != len(whole):
            raise self._refusal("they are not the pretrained ones that it was given")

    def overwrite(self) -> None:
        """Note that every row is about to be replaced. State from an earlier run goes with them."""
        saved = self._folder.saved.shares
        if self.continues and sum(self.steps.values()) == saved[0].step:
            self.rewrite([], self.layout[:1], self.initial)
        self.continues, self.partners = False, Partners()

    def values(self, seen: set[str]) -> Iterator[Tensor]:
        segments, layout = self.seal(compact=False).segments, self.layout[:1]
        new = [segment for segment in segments if segment.name not in seen]
        seen.clear()
        seen.update(segment.name for segment in segments)
        for batch in Chain.open(self.segments_folder, new).scan(layout):
            yield layout[0].tensor(fields(batch.records, layout)[0])

    def state(
        self, own: RowState, slots: Sequence[Slot], partners: Sequence[Tensor] = ()
    ) -> tuple[Rows, list[Tensor]]:
        """The entry gets only the count of steps, which may be from an earlier run."""
        if partners and not self.partners.are_met:
            self._meet(list(partners))
        tensors = self._cached_state(columns(slots, self.rows().width))
        own.entry["step"] = self.steps.get(self._kind, 0)
        return self.rows(), tensors

    def state_bytes(self, own: RowState, slots: Sequence[Slot]) -> int:
        return 0  # It is within the budget.

    def note_steps(self, count: int, column: str | None = None) -> None:
        self.steps[self._kind if column is None else column] = count

    def follow(self, own: RowState, slots: Sequence[Slot]) -> None:
        """State cannot part from its row, as they are one record."""

    def settle(self, own: RowState, slots: Sequence[Slot]) -> dict[str, str]:
        own.entry.pop("step", None)
        if (kept := self._columns_of(columns(slots, self.rows().width))) is None:
            return {}
        own.entry["step"] = self.steps.get(_kind(kept), 0)
        return {slot.name: column.name for slot, column in zip(slots, kept, strict=True)}

    def row_order(self, count: int | None = None) -> str:
        return ON_DISK

    def check_state(
        self, entry: Mapping[str, Any], slots: Sequence[Slot], order: str | None
    ) -> str | None:
        if order not in (None, ON_DISK) or any(slot.name in entry for slot in slots):
            return super().check_state(entry, slots, order)
        kept = self._columns_of(columns(slots, self.rows().width))
        saved, own = int(entry.get("step", 0)), self.steps.get(_kind(kept), 0) if kept else 0
        if slots and saved != own and not self.resume:
            raise misfit(f"is from step {saved}, but that on disk is from step {own}")
        return None

    def _columns_of(self, state: Layout) -> Layout | None:
        """The columns that hold an optimizer state of this kind, if the records have them."""
        found = []
        for wanted in state:
            alike = (c for c in self.layout[1:] if c.name.rpartition(".")[2] == wanted.name)
            if (column := next((c for c in alike if c[1:3] == wanted[1:3]), None)) is None:
                return None
            found.append(column)
        return tuple(found)

    def _cached_state(self, wanted: Layout) -> list[Tensor]:
        """The cached rows' state for one kind of optimizer. That of other kinds is kept."""
        if wanted not in self._places or not self._is_open:
            by_name = {column.name: column for column in self.layout}
            held = self._columns_of(wanted) or [
                c._replace(name=f"other.{c.name}") if c.name in by_name else c for c in wanted
            ]
            by_name |= {c.name: w._replace(name=c.name) for c, w in zip(held, wanted, strict=True)}
            with self._working():
                if (layout := tuple(by_name.values())) != self.layout:
                    self._pager.rearrange(layout, self._cold, self.initial)
            self._places[wanted] = [list(by_name).index(column.name) for column in held]
        cache, places = self._pager.cache, self._places[wanted]
        self._kind = cache.layout[places[0]].name if places else ""
        return [cache.columns[place] for place in places]

    def restart(self, initial: Initial) -> None:
        """A table that continues from its folder takes this for its constructor's, until read."""
        if self.continues:
            if self._is_read and not self.resume:
                raise self._refusal("is in use, so an initialiser would wipe them")
            self.ignored = None if self.resume else initial
            return

        def restarted(batch: Batch) -> Batch:
            parts = fields(batch.records, self.layout)
            parts[0][:] = initial_records(initial, batch.ids, self.layout[:1])
            return batch._replace(fingerprints=fingerprints(parts))

        with self._working():
            self._pager.write_all(self._cold)
        steps, records = self.steps, map(restarted, self._cold.scan(self.layout))
        self.rewrite([records], self.layout, initial)
        self.steps = steps

    def save(
        self,
        folder: Path,
        state: Mapping[str, StateColumn],
        earlier: Saved | None,
        unsynced: list[Path],
    ) -> SavedRows:
        """Share its segments. On another file system, those of `earlier` are not copied again."""
        sealed = self.seal()
        known = {segment.name for segment in earlier.rows.segments} if earlier else set()
        for segment in sealed.every_segment:
            source = self.segments_folder
            if earlier and segment.name in known:
                is_there = all((earlier.folder / name).exists() for name in segment.sizes())
                source = earlier.folder if is_there else source
            share([segment], source, folder)
            add_parity(segment, folder)
        return sealed

    def load(
        self, folder: Path, shares: Sequence[SavedRows], layout: Layout
    ) -> dict[str, StateMemory]:
        """The seed changes with the rows, or a load that fails would leave a mix to be flushed."""
        first, here = shares[0], self.here
        initial, layout = first.initial or self.initial, self._with_usage(layout)
        if self.is_keyed and not first.on_disk:
            runs = ([_sorted(*rows)] for rows in own_rows(shares, folder, layout, here))
            self.rewrite(runs, layout, initial)
        elif first.placement == here and first.layout[0] == layout[0]:
            self._adopt(first.segments, first.rows, folder, layout, initial)
        else:
            segments = [segment for saved in shares for segment in saved.segments]
            records = own_records(folder, segments, layout, here, keyed=self.is_keyed)
            self.rewrite([records], layout, initial)
        self._load_usage(folder, shares)
        return {}

    def scan(self) -> Iterator[Chunk]:
        sealed = self.seal(compact=False)
        return scan_rows(Chain.open(self.segments_folder, sealed.segments), sealed)

    def records_of(self, shares: Sequence[SavedRows]) -> Iterator[Batch]:
        """The rows alone, by ascending id, of what this table's workers have just sealed."""
        chain = Chain.open(self.segments_folder, [s for saved in shares for s in saved.segments])
        # Records are read with their state, which must fit the chunk too.
        nbytes = CHUNK_BYTES * self.layout[0].size // record_size(self.layout)
        return chain.scan(self.layout[:1], nbytes)

    def rewrite(self, runs: Iterable[Iterable[Batch]], layout: Layout, initial: Initial) -> None:
        """Hold these records and no others. Ids ascend within a run, and never repeat."""
        cold = self._new_cold()
        with self._working():
            for run in runs:
                cold.append(layout, run)
                cold.compact(layout)
        self._switch(cold, layout, initial)

    def _adopt(
        self, segments: Sequence[Segment], rows: int, source: Path, layout: Layout, initial: Initial
    ) -> None:
        """Hold these very segments, which lie in `source`, and of their columns only `layout`."""
        with self._working():
            share(segments, source, self._folder.segments)
            cold = self._new_cold(segments, rows)
        cold.keep_columns(layout)
        self._switch(cold, layout, initial)

    def _switch(self, cold: ColdRows, layout: Layout, initial: Initial) -> None:
        before, kept = vars(self).get("_cold"), {segment.name for segment in cold.chain.segments}
        self._pager.clear(layout)
        self._cold, self.initial, self.steps, self._places = cold, initial, {}, {}
        self.continues, self.partners, self.awaits_backward = False, Partners(), True
        self._writer = threading.current_thread()
        if before is not None:
            self._folder.discard([s for s in before.chain.segments if s.name not in kept])

    def seal(self, *, compact: bool = True) -> SavedRows:
        """Write every changed row, and describe the files. The saved state is not yet replaced."""
        with self._working():
            self._pager.write_all(self._cold)
            if compact or self._must_merge:
                self._cold.compact(self.layout, wholly=self._must_merge)
                self._must_merge = False
        return self._sealed()

    def _sealed(self) -> SavedRows:
        return SavedRows(
            length=self.length,
            dtype=self.layout[0].dtype,
            on_disk=True,
            placement=self.here,
            initial=self.initial,
            layout=self.layout,
            steps={kind: count for kind, count in self.steps.items() if count},
            partners=self.partners.digests(),
            rows=self._cold.rows,
            segments=tuple(self._cold.chain.segments),
            usage=self._saved_usage(),
            erasures=self.erasures,
        )

    def _saved_usage(self) -> SavedUsage | None:
        if self.usage is None:
            return None
        with self._working():
            saved, before = self.usage.saved(self.segments_folder), self._waiting
        self._waiting = saved.waiting
        self._folder.discard([segment for segment in before if segment not in saved.waiting])
        return saved

    def _shut(self, unsaved: SavedRows | None = None) -> None:
        self._is_open = False
        self._pager.close()
        self.unit.leave(self._folder, unsaved)

    def leave(self, *, is_clean: bool = True) -> None:
        """Close without waiting for another worker, and without raising.

        The rows are saved beside the last flush, unless something has failed: that may have been in
        the middle of a step, or because of what the rows had become.
        """
        if not self._is_open or os.getpid() != self._process:
            return
        # The garbage collector may run while torch traces something else.
        with outside_tracing(), _logging_loss():
            unsaved, is_sound = None, False
            try:
                if is_clean and not ending.has_failed(self._writer) and self.unit.is_sound:
                    if "_cold" in vars(self) and not self._folder.is_gone:
                        unsaved = self._check_finite(self.seal(compact=False))
                    is_sound = True
            finally:
                self.unit.is_sound &= is_sound
                self._shut(unsaved)

    __del__ = leave

    def _check_finite(self, sealed: SavedRows) -> SavedRows:
        """Only what has changed since the last save is judged."""
        saved = self._folder.saved.row_segments
        known = {segment.name for segment in saved}
        new = Chain([r for r in self._cold.chain.readers if r.segment.name not in known])
        for batch in new.scan(self.layout, self._chunk_bytes):
            pairs = zip(self.layout, fields(batch.records, self.layout), strict=True)
            finite = [c.tensor(field).isfinite().view(len(field), -1) for c, field in pairs]
            if (bad := ~torch.cat(finite, 1).all(1).numpy()).any():
                held, old = Chain.open(self.segments_folder, saved).read(
                    batch.ids[bad], self.layout
                )
                if len(held) < bad.sum() or (old.fingerprints != batch.fingerprints[bad]).any():
                    raise StorageError(
                        f"{self._folder.subject} has rows that are not finite, which only flush() "
                        "and close() save."
                    )
        return sealed


def _sorted(ids: Tensor, values: Mapping[str, Tensor]) -> Batch:
    order, parts = np.argsort(ids.numpy()), [as_bytes(column) for column in values.values()]
    return Batch(ids.numpy()[order], join(parts, order), fingerprints(parts, order))


def _kind(state: Layout) -> str:
    return state[0].name if state else ""


@contextlib.contextmanager
def _logging_loss() -> Iterator[None]:
    try:
        yield
    except OutsizeError as error:
        logging.getLogger(__name__).error("The last changes are lost: %s", error)


def disk_store(weight: Tensor) -> DiskStore | None:
    """The weight's store, if it is an on-disk table's."""
    store = getattr(weight, "store", None)
    return store if isinstance(store, DiskStore) else None


def disk_stores(weights: Iterable[Tensor]) -> list[DiskStore]:
    """Each once, however the tables are tied."""
    return list(dict.fromkeys(filter(None, map(disk_store, weights))))


def unite(stores: Sequence[DiskStore]) -> None:
    """Have these new tables, whose folders lie side by side, saved at one stroke."""
    unit = Unit(len(stores))
    for store in stores:
        store.unit = unit


def flush(stores: Iterable[DiskStore], *, is_sealed: bool = False, is_asked: bool = True) -> None:
    """Save the tables, unit by unit. `is_sealed` promises that no row has changed since `seal`."""
    units: dict[Unit, dict[Folder, Callable[[], SavedRows]]] = {}
    for store in stores:
        units.setdefault(store.unit, {})[store._folder] = store._sealed if is_sealed else store.seal
    for seals in units.values():
        commit(seals, is_asked=is_asked)


def follow_snapshot(weights: Iterable[Tensor], *, is_saved: bool) -> None:
    """Bring the folders of any of these tables level with a snapshot, just saved or else loaded.

    A load is no request to save, so after one a table's last flush stays beneath.
    """
    flush(disk_stores(weights), is_sealed=is_saved, is_asked=is_saved)


def note_loaded_with(weights: Iterable[Tensor], parameters: Iterable[Tensor]) -> None:
    """Let these tables go on training with the `parameters` that were restored along with them."""
    if stores := disk_stores(weights):
        loaded = Partners.loaded(parameters)
        for store in stores:
            store.partners = copy.copy(loaded)


def close(stores: Iterable[DiskStore]) -> None:
    """Flush, and let another writer in. If the flush fails, the tables stay open."""
    flush(still_open := [store for store in stores if store._is_open])
    for store in still_open:
        store._shut()


def _leave_all() -> None:
    for store in list(_open):
        store.leave()
