"""Write only the rows that differ from an earlier chain, and share the rest with it.

Rows are compared by fingerprint, not tracked, so it does not matter what changed them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import xxhash
from torch import Tensor

from outsize.segments.chain import Chain, find_damage, first_to_merge
from outsize.segments.files import Segment, add_parity, remove, share, write_removals, write_segment
from outsize.segments.reader import Reader
from outsize.segments.records import (
    Batch,
    Bytes,
    Ids,
    Layout,
    as_bytes,
    chunk_rows,
    fields,
    fingerprints,
    join,
    record_size,
)
from outsize.storage.checksums import DamagedError

_FAN_IN = 16
_WORTH_SHARING = 64 << 10
_COMPARED_BYTES = 64 << 20


class Held(Protocol):
    """Rows that were saved before: a segment's `Reader`, or a bundle's matrix."""

    count: int

    def locate(self, ids: Ids) -> tuple[Ids, Ids]:
        """The place of each id, or a negative number, and the fingerprints there."""

    def ids_at(self, places: Ids) -> Ids: ...


class TooDifferent(Exception):
    """More rows have changed than sharing the rest is worth."""


class Difference:
    """Between what is held, oldest first, and rows that are shown to it a chunk at a time."""

    def __init__(self, held: Sequence[Held], most: int | None = None) -> None:
        """With more than `most` changes, it raises `TooDifferent`."""
        self._held, self._room = held, most
        self._is_met = [np.zeros(each.count, bool) for each in held]

    def among(self, ids: Ids, prints: Ids, gap: int | None = None) -> Ids:
        """The positions of those rows that are not held, or held with other bytes.

        A `gap` promises that the ids rise by that much, and that no other is held among them.
        """
        differs = np.ones(len(ids), bool)
        for held, is_met in zip(self._held, self._is_met, strict=True):
            own: Ids | slice
            if gap and isinstance(held, Reader):
                first, entries = held.between(int(ids[0]), int(ids[-1]))
                own = slice(None) if len(entries) == len(ids) else (entries[:, 0] - ids[0]) // gap
                differs[own] = prints[own] != entries[:, 1]
                is_met[first : first + len(entries)] = True
            else:
                places, found = held.locate(ids)
                own = np.flatnonzero(places >= 0)
                differs[own] = prints[own] != found[own]
                is_met[places[own]] = True
        return self._counted(np.flatnonzero(differs))

    def removed(self, *, allowed: bool = True) -> Ids:
        """The ascending ids that are held, and have not been shown."""
        if not (allowed or all(is_met.all() for is_met in self._is_met)):
            raise TooDifferent
        pairs = zip(self._held, self._is_met, strict=True)
        lost = [(held, self._counted(np.flatnonzero(~is_met))) for held, is_met in pairs]
        ids = [held.ids_at(places) for held, places in lost if len(places)]
        return np.unique(np.concatenate([np.empty(0, np.int64), *ids]))

    def _counted(self, changes: Ids) -> Ids:
        if self._room is not None:
            self._room -= len(changes)
            if self._room < 0:
                raise TooDifferent
        return changes


def write_changes(
    folder: Path,
    layout: Layout,
    columns: Sequence[Tensor],
    numbering: range,
    earlier: tuple[Path, Sequence[Segment]] | None,
    unsynced: list[Path],
) -> list[Segment]:
    """Put a chain into `folder` that holds `columns`, and shares what it can with an `earlier` one.

    `numbering` gives the rows' ids. The earlier chain may have others only after the last of them.
    The caller must sync the files that are added to `unsynced`.
    """
    count = len(columns[0])
    is_shared = count * record_size(layout) >= _WORTH_SHARING
    write = functools.partial(
        write_segment, folder, layout, with_parity=is_shared, unsynced=unsynced
    )
    if earlier is not None and is_shared:
        source, segments = earlier
        # A merge needs no reading: the rows that the dropped segments held now count as changed.
        kept = list(segments[: first_to_merge([s.rows for s in segments], count, _FAN_IN)])
        if kept and all(segment.layout in (layout, ()) for segment in kept):
            try:
                difference = Difference(Chain.open(source, kept).readers)
                new = write(_changed(_in_memory(layout, columns, numbering), difference))
                removed = difference.removed()
            except DamagedError:
                pass  # The rows are all in memory, so the new chain need not inherit the damage.
            else:
                kept = [] if new and new[0].rows == count else kept
                if kept:
                    new += write_removals(folder, [removed], with_parity=True, unsynced=unsynced)
                share(kept, source, folder)
                for segment in kept:
                    add_parity(segment, folder)
                return kept + new
    return write(_changed(_in_memory(layout, columns, numbering), Difference(())))


def write_patch(
    folder: Path,
    batches: Iterable[Batch],
    source: Path,
    old: Sequence[Segment],
    most: int,
    *,
    may_lose: bool,
) -> list[Segment] | None:
    """Link the first of the `old` segments, which lie in `source`, and write what differs from it.

    Return None, and leave no file, if more than `most` rows differ, if the batches lack one of its
    ids and not `may_lose` it, or if it is damaged. Whatever is linked has been verified.
    """
    base = old[0]
    patch: list[Segment] = []
    try:
        difference = Difference([Reader(source, base)], most)
        patch += write_segment(folder, base.layout, _changed(map(_Chunk.of, batches), difference))
        patch += write_removals(folder, [difference.removed(allowed=may_lose)])
        _link(base, source, folder)
    except (TooDifferent, DamagedError, FileNotFoundError):
        # If it was the table that was damaged, writing it whole will say so.
        remove([base, *patch], folder)
        return None
    if patch and [segment[1:] for segment in old[1:]] == [segment[1:] for segment in patch]:
        try:
            for segment in old[1:]:
                _link(segment, source, folder)
        except (DamagedError, FileNotFoundError):
            remove(old[1:], folder)
        else:
            remove(patch, folder)
            return list(old)
    return [base, *patch]


def _link(segment: Segment, source: Path, folder: Path) -> None:
    if damage := find_damage(source, segment):
        raise DamagedError(damage)
    share([segment], source, folder)


def digest(layout: Layout, columns: Sequence[Tensor]) -> str:
    """Equal for equal rows."""
    total = xxhash.xxh3_128()
    for _, chunk in _chunks(layout, columns):
        total.update(fingerprints(chunk).data)
    return total.hexdigest()


def _chunks(layout: Layout, columns: Sequence[Tensor]) -> Iterator[tuple[int, list[Bytes]]]:
    step = chunk_rows(layout, _COMPARED_BYTES)
    for start in range(0, len(columns[0]), step):
        yield start, [as_bytes(column[start : start + step]) for column in columns]


class _Chunk(NamedTuple):
    """Rows by ascending id, whose records are put together only if they have changed."""

    ids: Ids
    fingerprints: Ids
    pick: Callable[[Ids], Iterable[Batch]]
    gap: int | None  # between the ids, if it is even and the chain has no other ids among them

    @classmethod
    def of(cls, batch: Batch) -> "_Chunk":
        ids, records, prints = batch
        return cls(ids, prints, lambda at: [Batch(ids[at], records[at], prints[at])], None)


def _in_memory(layout: Layout, columns: Sequence[Tensor], numbering: range) -> Iterator[_Chunk]:
    step = chunk_rows(layout)

    def pick(ids: Ids, chunk: list[Bytes], places: Ids) -> Iterator[Batch]:
        for first in range(0, len(places), step):
            picks = places[first : first + step]
            # Of the copy, so that a thread that is still writing cannot make a damaged file.
            records = join(chunk, picks)
            yield Batch(ids[picks], records, fingerprints(fields(records, layout)))

    for start, chunk in _chunks(layout, columns):
        prints = fingerprints(chunk)
        some = numbering[start : start + len(prints)]
        ids = np.arange(some.start, some.stop, some.step)
        yield _Chunk(ids, prints, functools.partial(pick, ids, chunk), some.step)


def _changed(chunks: Iterable[_Chunk], difference: Difference) -> Iterator[Batch]:
    for ids, prints, pick, gap in chunks:
        yield from pick(difference.among(ids, prints, gap))
