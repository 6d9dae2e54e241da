"""One worker's rows in files: a chain that grows by the rows that leave the cache."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from outsize.tables.disk.folder import Folder
from outsize.tables.placement import Placement, owners
from outsize.tables.segments.chain import Chain, first_to_merge
from outsize.tables.segments.files import Segment, write_segment
from outsize.tables.segments.reading import Reader
from outsize.tables.segments.records import Batch, Layout, record_size

_FAN_IN = 8


class ColdRows:
    """A failed write leaves it as it was."""

    def __init__(
        self, folder: Folder, chunk_bytes: int, segments: Sequence[Segment] = (), rows: int = 0
    ) -> None:
        self._folder, self._chunk_bytes = folder, chunk_bytes
        self.chain = Chain.open(folder.segments, segments)
        self.rows = rows  # distinct ids

    def scan(self, layout: Layout) -> Iterator[Batch]:
        return self.chain.scan(layout, self._chunk_bytes)

    def append(self, layout: Layout, batches: Iterable[Batch], new: int | None = None) -> None:
        """Add records in ascending order, of which `new`, or else all, have ids not yet held."""
        for reader in self._write(layout, batches):
            self.chain.readers.append(reader)
            self.rows += reader.segment.rows if new is None else new

    def compact(self, layout: Layout) -> None:
        while True:
            counts = [segment.rows for segment in self.chain.segments]
            first = first_to_merge(counts, self.rows, _FAN_IN)
            merged = Chain(self.chain.readers[first:])
            if len(merged.readers) < 2 or not self._has_room(sum(counts[first:]), layout):
                return
            self.chain.readers[first:] = self._write(layout, merged.scan(layout, self._chunk_bytes))
            self._folder.discard(merged.segments)

    def _has_room(self, rows: int, layout: Layout) -> bool:
        """A merge can wait, and must not take the space that saving needs."""
        needed = min(rows, self.rows) * (record_size(layout) + 16)
        return shutil.disk_usage(self._folder.segments).free > needed * 9 // 8

    def _write(self, layout: Layout, batches: Iterable[Batch]) -> list[Reader]:
        folder = self._folder.segments
        written = write_segment(folder, layout, batches, with_parity=True)  # Snapshots share them.
        return [Reader(folder, segment) for segment in written]

    def keep_columns(self, layout: Layout) -> None:
        """Forget the columns that `layout` lacks, so that none of them can come back."""
        kept = {(column.name, column.shape) for column in layout}
        for reader in self.chain.readers:
            columns = reader.segment.layout
            masked = (c if (c.name, c.shape) in kept else c._replace(name="") for c in columns)
            reader.segment = reader.segment._replace(layout=tuple(masked))


def own_records(
    folder: Path, segments: Sequence[Segment], layout: Layout, placement: Placement, *, keyed: bool
) -> Iterator[Batch]:
    """One worker's records, out of those that any number of workers have saved by id."""
    for batch in Chain.open(folder, segments).scan(layout):
        ids = torch.from_numpy(batch.ids)
        own = (owners(ids, placement.workers, keyed=keyed) == placement.rank).numpy()
        yield Batch(batch.ids[own], batch.records[own], batch.fingerprints[own])
