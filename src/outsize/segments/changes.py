"""Extend a chain by the rows that differ from it.

Rows are compared by fingerprint, not tracked, so it does not matter what changed them.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash
from torch import Tensor

from outsize.segments.chain import Chain, first_to_merge
from outsize.segments.files import Segment, add_parity, share, write_segment
from outsize.segments.records import (
    Batch,
    Bytes,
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
) -> list[Segment]:
    """Put a chain into `folder` that holds `columns`, and shares what it can with an `earlier` one.

    `numbering` gives the rows' ids. The earlier chain must have no other.
    """
    count = len(columns[0])
    is_shared = count * record_size(layout) >= _WORTH_SHARING
    write = functools.partial(write_segment, folder, layout, with_parity=is_shared)
    if earlier is not None and is_shared:
        source, segments = earlier
        # A merge needs no reading: the rows that the dropped segments held now count as changed.
        kept = list(segments[: first_to_merge([s.rows for s in segments], count, _FAN_IN)])
        if kept and all(segment.layout == layout for segment in kept):
            try:
                chain = Chain.open(source, kept)
                new = write(_changes(layout, columns, numbering, chain))
            except DamagedError:
                pass  # The rows are all in memory, so the new chain need not inherit the damage.
            else:
                kept = [] if new and new[0].rows == count else kept
                share(kept, source, folder)
                for segment in kept:
                    add_parity(segment, folder)
                return kept + new
    return write(_changes(layout, columns, numbering, Chain()))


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


def _changes(
    layout: Layout, columns: Sequence[Tensor], numbering: range, chain: Chain
) -> Iterator[Batch]:
    step = chunk_rows(layout)
    for start, chunk in _chunks(layout, columns):
        prints = fingerprints(chunk)
        some = numbering[start : start + len(prints)]
        ids = np.arange(some.start, some.stop, some.step)
        differs, gap = np.ones(len(ids), bool), numbering.step
        for reader in chain.readers:
            _, entries = reader.between(int(ids[0]), int(ids[-1]))
            places = slice(None) if len(entries) == len(ids) else (entries[:, 0] - ids[0]) // gap
            differs[places] = prints[places] != entries[:, 1]
        changed = np.flatnonzero(differs)
        for first in range(0, len(changed), step):
            picks = changed[first : first + step]
            # Of the copy, so that a thread that is still writing cannot make a damaged file.
            records = join(chunk, picks)
            yield Batch(ids[picks], records, fingerprints(fields(records, layout)))
