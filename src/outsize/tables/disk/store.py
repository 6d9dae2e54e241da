"""The row store of a table with `path=`."""

import atexit
import contextlib
import functools
import logging
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from outsize.errors import OutsizeError, StorageError, UnsupportedError
from outsize.kernels.jobs import ABSENT
from outsize.storage.raw_files import writing
from outsize.tables.disk.cold import ColdRows, own_records
from outsize.tables.disk.folder import Folder
from outsize.tables.disk.manifest import SavedShare, Shape
from outsize.tables.disk.paging import Pager, chunk_bytes, initial_records
from outsize.tables.placement import Placement
from outsize.tables.rows import DTYPE_NAMES, Initial, Rows
from outsize.tables.segments.files import Segment, share
from outsize.tables.segments.records import Batch, Column, Layout, fields, fingerprints
from outsize.tables.stores import PAGING, Holder, Store

_open: "weakref.WeakSet[DiskStore]" = weakref.WeakSet()


class DiskStore(Store):
    is_paged = True
    _is_open = False

    def __init__(
        self,
        path: Path,
        length: int | None,
        width: int,
        dtype: torch.dtype,
        budget: int,
        placement: Placement | None,
    ) -> None:
        super().__init__(length, Initial(0), placement)
        self.here = here = placement or Placement()
        self._chunk_bytes, self._process = chunk_bytes(budget), os.getpid()
        self._folder = folder = Folder(path, Shape(length, width, DTYPE_NAMES[dtype]), here)
        self.continues = bool(shares := folder.saved.shares)
        self.step = 0
        layout: Layout = (Column("weight", DTYPE_NAMES[dtype], (width,)),)
        if shares:
            self.initial, self.step, layout = shares[0].initial, shares[0].step, shares[0].layout
        try:
            most = None if length is None else here.count(length)
            self._pager = Pager(folder.subject, budget, most, layout)
        except BaseException:
            folder.release()
            raise
        self._is_open = True
        _open.add(self)

    @functools.cached_property
    def _cold(self) -> ColdRows:
        """Opened on first use, so that a snapshot can replace damaged or misplaced rows."""
        shares, cold = self._folder.saved.shares, self._new_cold()
        if len(shares) == self.here.workers:
            own = shares[self.here.rank]
            cold = self._new_cold(own.segments, own.rows)
        elif shares:
            saved = self._folder.segments, self._folder.saved.segments
            cold.append(self.layout, own_records(*saved, self.layout, self.here, keyed=self._keyed))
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
    def _keyed(self) -> bool:
        return self.length is None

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
            return self._cold.rows + int(np.count_nonzero(~cache.is_stored[cache.occupied()]))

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

    def complete(self, ids: Tensor, rows: Tensor, *, some_absent: bool, inserts: bool) -> None:
        """Note that `rows` are used, and bring in those of `ids` that are marked `ABSENT`."""
        slots = rows.numpy()
        if some_absent or not self._is_open or "_cold" not in vars(self):
            absent = np.flatnonzero(slots == ABSENT)
            wanted, places = np.unique(ids.reshape(-1).numpy()[absent], return_inverse=True)
            initial = self.initial if inserts or not self._keyed else None
            with self._working():
                found = self._pager.fetch(wanted.astype(np.int64), self._cold, initial)
            slots[absent] = found[places]
        self._pager.cache.touch(slots)

    def keeps(self, state: Layout) -> bool:
        """Whether the records hold an optimizer state of this kind."""
        return [column[:3] for column in state] == [column[:3] for column in self.layout[1:]]

    def state(self, columns: Layout) -> list[Tensor]:
        """The cached rows' optimizer state. State of another kind is dropped for good."""
        if columns != self.layout[1:] or not self._is_open:
            step = self.step if self.keeps(columns) else 0
            with self._working():
                self._pager.rearrange((self.layout[0], *columns), self._cold, self.initial)
            self.step = step
        return self._pager.cache.columns[1:]

    def restart(self, initial: Initial) -> None:
        """A table that continues from its folder ignores this, which constructors call."""
        if self.continues:
            return

        def restarted(batch: Batch) -> Batch:
            columns = fields(batch.records, self.layout)
            columns[0][:] = initial_records(initial, batch.ids, self.layout[:1])
            return batch._replace(fingerprints=fingerprints(columns))

        with self._working():
            self._pager.write_all(self._cold)
        step, records = self.step, map(restarted, self._cold.scan(self.layout))
        self.replace([records], self.layout, initial)
        self.step = step

    def replace(self, runs: Iterable[Iterable[Batch]], layout: Layout, initial: Initial) -> None:
        """Hold these records and no others. Ids ascend within a run, and never repeat."""
        cold = self._new_cold()
        with self._working():
            for run in runs:
                cold.append(layout, run)
                cold.compact(layout)
        self._switch(cold, layout, initial)

    def adopt(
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
        self._cold, self.initial, self.step = cold, initial, 0
        if before is not None:
            self._folder.discard([s for s in before.chain.segments if s.name not in kept])

    def seal(self, *, compact: bool = True) -> SavedShare:
        """Write every changed row, and describe the files. The saved state is not yet replaced."""
        with self._working():
            self._pager.write_all(self._cold)
            if compact:
                self._cold.compact(self.layout)
        return self._sealed()

    def _sealed(self) -> SavedShare:
        return SavedShare(
            placement=self.here,
            initial=self.initial,
            layout=self.layout,
            step=self.step,
            rows=self._cold.rows,
            segments=tuple(self._cold.chain.segments),
        )

    def flush(self, *, is_sealed: bool = False) -> None:
        """`is_sealed` promises that no row has changed since `seal`."""
        self._folder.commit(self._sealed if is_sealed else self.seal)

    def close(self) -> None:
        """Flush, and let another writer in. If the flush fails, the table stays open."""
        if self._is_open:
            self.flush()
            self._shut()

    def _shut(self) -> None:
        self._is_open = False
        self._folder.release()
        self._pager.close()

    def leave(self, *, is_clean: bool = True) -> None:
        """Close without waiting for another worker, and without raising."""
        if not self._is_open or os.getpid() != self._process:
            return
        # The garbage collector may call this while torch traces something else.
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            try:
                if is_clean and "_cold" in vars(self) and not self._folder.is_gone:
                    self._folder.commit_at_exit(self.seal(compact=False))
            except OutsizeError as error:
                logging.getLogger(__name__).error("The last changes are lost: %s", error)
            finally:
                self._shut()

    __del__ = leave


def disk_store(weight: Tensor) -> DiskStore | None:
    store = getattr(weight, "store", None)
    return store if isinstance(store, DiskStore) else None


def seal_all(weights: Iterable[Tensor]) -> None:
    """Write the open tables' rows before any is flushed, so that a full disk keeps them in step."""
    for store in map(disk_store, weights):
        if store and store._is_open:
            store._folder.each(store.seal)


@atexit.register
def _leave_all() -> None:
    """An exception may have ended the program in the middle of a step, which is not to be saved."""
    is_clean = not hasattr(sys, "last_value") or hasattr(sys, "ps1")
    for store in list(_open):
        store.leave(is_clean=is_clean)
