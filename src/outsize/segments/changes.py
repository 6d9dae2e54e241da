"""Write only the rows that differ from an earlier chain, and share the rest with it.

Rows are compared by fingerprint, not tracked, so it does not matter what changed them.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from torch import Tensor

from outsize.segments.chain import Chain, find_damage, first_to_merge
from outsize.segments.files import Segment, add_parity, remove, share, write_segment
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


def write_changes(
    folder: Path,
    layout: Layout,
    columns: Sequence[Tensor],
    numbering: range,
    earlier: tuple[Path, Sequence[Segment]] | None,
    unsynced: list[Path],
) -> list[Segment]:
    """Put a chain into `folder` that holds `columns`, and shares what it can with an `earlier` one.

    `numbering` gives the rows' ids. The earlier chain must have no other. The caller must sync
    the files that are added to `unsynced`.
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
        if kept and all(segment.layout == layout for segment in kept):
            try:
                chain = Chain.open(source, kept)
                new = write(_differences(_in_memory(layout, columns, numbering), chain))
            except DamagedError:
                pass  # The rows are all in memory, so the new chain need not inherit the damage.
            else:
                kept = [] if new and new[0].rows == count else kept
                share(kept, source, folder)
                for segment in kept:
                    add_parity(segment, folder)
                return kept + new
    return write(_differences(_in_memory(layout, columns, numbering), Chain()))


def write_patch(
    folder: Path, batches: Iterable[Batch], source: Path, old: Sequence[Segment], most: int
) -> list[Segment] | None:
    """Link the first of the `old` segments, which lie in `source`, and write what differs from it.

    Return None, and leave no file, if more than `most` rows differ, if the batches lack one of its
    ids, or if it is damaged. Whatever is linked has been verified.
    """
    base = old[0]
    patch: list[Segment] = []
    try:
        changed = _differences(map(_Chunk.of, batches), Chain.open(source, [base]), most)
        patch = write_segment(folder, base.layout, changed)
        _link(base, source, folder)
    except (_TooDifferent, DamagedError, FileNotFoundError):
        # If it was the table that was damaged, writing it whole will say so.
        remove([base, *patch], folder)
        return None
    if patch and [segment.checksum for segment in old[1:]] == [patch[0].checksum]:
        try:
            _link(old[1], source, folder)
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


class _TooDifferent(Exception):
    pass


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


def _differences(
    chunks: Iterable[_Chunk], chain: Chain, most: int | None = None
) -> Iterator[Batch]:
    """The records that `chain` lacks, or holds with other bytes.

    With `most`, raise if there are more, or if an id of the chain's one segment never comes: a
    later segment cannot take a row away.
    """
    met = changed = 0
    for ids, prints, pick, gap in chunks:
        differs = np.ones(len(ids), bool)
        for reader in chain.readers:
            places: Ids | slice
            if gap is None:
                found, held = reader.locate(ids)
                held = held[places := np.flatnonzero(found >= 0)]
            else:
                _, entries = reader.between(int(ids[0]), int(ids[-1]))
                held = entries[:, 1]
                places = slice(None) if len(held) == len(ids) else (entries[:, 0] - ids[0]) // gap
            differs[places] = prints[places] != held
            met += len(held)
        changed += len(picks := np.flatnonzero(differs))
        if most is not None and changed > most:
            raise _TooDifferent
        yield from pick(picks)
    if most is not None and met != chain.segments[0].rows:
        raise _TooDifferent
