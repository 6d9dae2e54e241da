"""Read a list of segments as one set of records, and decide when to merge some of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outsize.segments.files import PAGE_ENTRIES, Segment, write_removals, write_segment
from outsize.segments.reader import Reader
from outsize.segments.records import (
    CHUNK_BYTES,
    Batch,
    Ids,
    Layout,
    chunk_rows,
    convert,
    fields,
    fingerprints,
    record_size,
)
from outsize.storage.checksums import DamagedError

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_MOST_SEGMENTS = 64


def first_to_merge(rows: Sequence[int], distinct: int, fan_in: int) -> int:
    """From which place on a chain's segments, which have these numbers of rows, should become one.

    Merging so keeps the chain under twice its `distinct` rows and its length logarithmic, while a
    row is rewritten about once each time that its segment grows `fan_in` times.
    """
    if sum(rows) >= 2 * distinct:
        return 0
    first, newer = len(rows), 0
    for place in reversed(range(len(rows))):
        if len(rows) - place >= fan_in and newer >= (fan_in - 1) * rows[place] // 2:
            first = place
        newer += rows[place]
    return min(first, _MOST_SEGMENTS // 2) if len(rows) > _MOST_SEGMENTS else first


class Chain:
    """Segments read as one, in which the newest record or removal of an id counts."""

    def __init__(self, readers: Sequence[Reader] = ()) -> None:
        """The oldest segment comes first."""
        self.readers = list(readers)

    @classmethod
    def open(cls, folder: Path, segments: Sequence[Segment]) -> "Chain":
        return cls([Reader(folder, segment) for segment in segments])

    @property
    def segments(self) -> list[Segment]:
        return [reader.segment for reader in self.readers]

    def find(self, ids: Ids) -> tuple[Ids, Ids, Ids]:
        """For each of the ascending `ids`: its newest segment or -1, its place, its fingerprint."""
        sources, places, prints = np.full((3, len(ids)), -1)
        missing = np.arange(len(ids))
        for source in reversed(range(len(self.readers))):
            if not len(missing):
                break
            places[missing], prints[missing] = self.readers[source].locate(ids[missing])
            found = places[missing] >= 0
            sources[missing[found]] = -1 if self.readers[source].segment.removes else source
            missing = missing[~found]
        return sources, places, prints

    def read(self, ids: Ids, layout: Layout) -> tuple[Ids, Batch]:
        """Which of the ascending `ids` are held, by position, and their records."""
        sources, places, prints = self.find(ids)
        held = np.flatnonzero(sources >= 0)
        return held, self._gather(ids[held], sources[held], places[held], prints[held], layout)

    def scan(self, layout: Layout, nbytes: int = CHUNK_BYTES) -> Iterator[Batch]:
        """Every record, by ascending id, about `nbytes` at a time."""
        step = chunk_rows(layout, nbytes)
        for found in self.entries(step):
            for start in range(0, len(found[0]), step):
                ids, sources, places, prints = (array[start : start + step] for array in found)
                yield self._gather(ids, sources, places, prints, layout)

    def merge(
        self,
        folder: Path,
        layout: Layout,
        is_whole: bool,
        nbytes: int = CHUNK_BYTES,
        **options: Any,
    ) -> list[Segment]:
        """Write segments that stand for these. Unless it `is_whole`, older ones lie before them."""
        merged = write_segment(folder, layout, self.scan(layout, nbytes), **options)
        removed = () if is_whole else self.entries(chunk_rows(layout, nbytes), removed=True)
        return merged + write_removals(folder, (ids for ids, *_ in removed), **options)

    def entries(self, step: int, *, removed: bool = False) -> Iterator[tuple[Ids, Ids, Ids, Ids]]:
        """Every id that is held, or else `removed`, with its entry, roughly `step` at a time."""
        removes = np.array([reader.segment.removes for reader in self.readers])
        if not self.readers or (removed and not removes.any()):
            return
        fences = np.sort(np.concatenate([reader.first_ids for reader in self.readers]))
        cuts = np.unique(fences[:: step // PAGE_ENTRIES + 1])[1:].tolist()
        for low, high in zip([_LOWEST, *cuts], [*(cut - 1 for cut in cuts), _HIGHEST], strict=True):
            spans = [reader.between(low, high) for reader in self.readers]
            entries = np.concatenate([held for _, held in spans])
            sources = np.repeat(np.arange(len(spans)), [len(held) for _, held in spans])
            places = np.concatenate([np.arange(at, at + len(held)) for at, held in spans])
            order = entries[:, 0].argsort(kind="stable")
            ids = entries[order, 0]
            newest = order[np.append(ids[1:] != ids[:-1], True)[: len(ids)]]
            if removes.any():
                newest = newest[removes[sources[newest]] == removed]
            yield entries[newest, 0], sources[newest], places[newest], entries[newest, 1]

    def _gather(self, ids: Ids, sources: Ids, places: Ids, prints: Ids, layout: Layout) -> Batch:
        records = np.empty((len(ids), record_size(layout)), np.uint8)
        converted = False
        for source in np.flatnonzero(np.bincount(sources)):
            reader, own = self.readers[source], np.flatnonzero(sources == source)
            found = convert(reader.records(places[own], prints[own]), reader.segment.layout, layout)
            converted |= reader.segment.layout != layout
            if len(own) == len(ids):
                records = found
            else:
                records[own] = found
        return Batch(ids, records, fingerprints(fields(records, layout)) if converted else prints)


def find_damage(folder: Path, segment: Segment) -> str | None:
    """Read every byte of a segment, and say what is wrong with it."""
    try:
        for _ in Chain.open(folder, [segment]).scan(segment.layout):
            pass
    except DamagedError as error:
        return str(error)
    return None
