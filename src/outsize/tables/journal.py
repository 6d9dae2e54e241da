"""Which rows of a table have been written since they were last published.

Outsize's own writers say so. Most other writes show in the weight's version, but not those of
torch's fused optimizers, nor any through `.data`. So a plain weight that gets an ordinary gradient
may always have changed anywhere, and of any other a share of the rows is compared each time.
"""

import functools
import weakref
from collections.abc import Callable

import numpy as np
from torch import Tensor

from outsize.segments.records import CHUNK_BYTES, Ids, as_bytes, fingerprints
from outsize.tables.parameter import Handle, rows_of
from outsize.torch_private import version_of

_MOST_IDS = 1 << 23  # With more, it is as well to compare the whole table.
_TIDY_AFTER = 1 << 20  # ids

open_journals: "weakref.WeakSet[Journal]" = weakref.WeakSet()
"""While there are none, writers do nothing for them."""


def note(weight: Tensor, ids: Callable[[], Ids], *, raises_version: bool = False) -> None:
    """Tell the journals of `weight`, if it has any, of rows that are written or removed."""
    if journals := [journal for journal in open_journals if journal.weight is weight]:
        written = ids()
        for journal in journals:
            journal.add(written, raises_version)


def note_places(weight: Tensor, *places: Tensor, raises_version: bool = False) -> None:
    """As `note`, for rows by their places. Marks in place of a row are passed over."""

    def ids() -> Ids:
        rows, every = rows_of(weight), (each.numpy(force=True) for each in places)
        held = np.concatenate([np.empty(0, np.int64), *(each[each >= 0] for each in every)])
        first, step = rows.numbering
        found: Ids = held * step + first if rows.keys is None else rows.keys.numpy()[held]
        return found

    if open_journals:
        note(weight, ids, raises_version=raises_version)


class Journal:
    """One weight's. It starts as if every row had been written."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._ids: list[Ids] | None = None
        self._count = self._distinct = self._version = self._turn = 0
        self._identity: object = None
        self._prints: Ids | None = None  # of a plain weight's rows
        self._is_watched = self._is_trained_by_others = False
        open_journals.add(self)

    def add(self, ids: Ids, raises_version: bool) -> None:
        self._version += raises_version
        if self._ids is None:
            return
        self._ids.append(ids)
        self._count += len(ids)
        if self._count > 2 * self._distinct + _TIDY_AFTER:
            self._ids = [_distinct(self._ids)]
            self._count = self._distinct = len(self._ids[0])
            if self._count > _MOST_IDS:
                self._ids = None

    def take(self) -> Ids | None:
        """The ascending ids since the last call, or None if any row may have changed."""
        weight, identity = self.weight, _identity(self.weight)
        if type(weight) is not Handle and weight.requires_grad and not self._is_watched:
            self._watch()
        ids = None if self._ids is None else _distinct(self._ids)
        if (version_of(weight), identity) != (self._version, self._identity):
            ids = None
        if self._is_trained_by_others and weight.requires_grad:
            ids = None
        if type(weight) is not Handle and weight.is_contiguous() and weight.numel():
            ids = self._audited(ids)
        self._ids, self._count, self._distinct = [], 0, 0
        self._version, self._identity = version_of(weight), identity
        return ids

    def _watch(self) -> None:
        hook = functools.partial(_note_gradient, weakref.ref(self))
        handle = self.weight.register_post_accumulate_grad_hook(hook)
        weakref.finalize(self, handle.remove)
        self._is_watched = True
        if self.weight.grad is not None:
            hook(self.weight)

    def _audited(self, ids: Ids | None) -> Ids | None:
        """Compare every so many rows, and others the next time, with their fingerprints."""
        matrix = self.weight.detach()
        step = max(CHUNK_BYTES // matrix[0].nbytes, 1)
        if ids is not None and self._prints is not None:
            stride, self._turn = -(-len(matrix) // step), self._turn + 1
            self._prints[ids] = fingerprints([as_bytes(matrix[ids])])
            some = slice(self._turn % stride, None, stride)
            if np.array_equal(self._prints[some], fingerprints([as_bytes(matrix[some])])):
                return ids
        self._prints = np.concatenate([fingerprints([as_bytes(s)]) for s in matrix.split(step)])
        return None


def _note_gradient(own: "weakref.ref[Journal]", weight: Tensor) -> None:
    """Our optimizers ask for a compact one, which is of a subclass. A hook may have stepped."""
    if journal := own():
        journal._is_trained_by_others = type(weight.grad) in (Tensor, type(None))
        if journal._is_trained_by_others:
            journal._ids = None


def _identity(weight: Tensor) -> object:
    if type(weight) is Handle:
        return weight.store, weight.store.restarts
    return weight.data_ptr(), weight.shape, weight.dtype


def _distinct(parts: list[Ids]) -> Ids:
    ids = np.sort(np.concatenate([np.empty(0, np.int64), *parts]))
    distinct: Ids = ids[np.append(True, ids[1:] != ids[:-1])[: len(ids)]]
    return distinct
