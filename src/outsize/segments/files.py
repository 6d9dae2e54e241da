"""Write a segment's files, share them between folders, and remove them."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import xxhash
from pydantic import StringConstraints

from outsize.segments import parity
from outsize.segments.parity import Parity
from outsize.segments.records import Batch, Ids, Layout, fingerprints, record_size
from outsize.storage.commits import link_or_copy
from outsize.storage.raw_files import NewFile

FOLDER = "segments"
INDEX, ROWS, PARITY = ".index", ".rows", ".parity"
PAGE_ENTRIES = 256
ENTRY_BYTES = 16
PAGE_BYTES = PAGE_ENTRIES * ENTRY_BYTES
_WORTH_A_SYNC = 8 << 20  # bytes


class Segment(NamedTuple):
    """What a manifest says of a segment. From `checksum` every byte of it can be verified."""

    name: Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]
    rows: int
    layout: Layout
    checksum: str

    @property
    def removes(self) -> bool:
        """One without columns lists ids that no longer have a record."""
        return not self.layout

    @property
    def pages(self) -> int:
        return -(-self.rows // PAGE_ENTRIES)

    def sizes(self) -> dict[str, int]:
        """The size of each of its files, by name."""
        return {
            self.name + INDEX: self.pages * (PAGE_BYTES + ENTRY_BYTES),
            self.name + ROWS: self.rows * record_size(self.layout),
        }

    @property
    def nbytes(self) -> int:
        """The size of those files together."""
        return sum(self.sizes().values())

    def names(self) -> list[str]:
        """Of those files and of their parity, which it need not have."""
        return [*self.sizes(), self.name + PARITY]


def write_segment(
    folder: Path,
    layout: Layout,
    batches: Iterable[Batch],
    *,
    with_parity: bool = False,
    unsynced: list[Path] | None = None,
) -> list[Segment]:
    """Write and sync one segment, or none if there are no records. A failure leaves no file.

    With `unsynced`, a small segment's files are added to it, for the caller to sync with others.
    """
    name = secrets.token_hex(16)
    fences, count = [], 0
    with contextlib.ExitStack() as files:
        waiting = np.empty((0, 2), np.int64)
        for batch in _nonempty(batches):
            if not count:
                index = files.enter_context(_Covered(folder / (name + INDEX), with_parity))
                rows = files.enter_context(_Covered(folder / (name + ROWS), with_parity))
            count += len(batch.ids)
            rows.write(np.ascontiguousarray(batch.records).data)
            waiting = np.concatenate([waiting, np.stack([batch.ids, batch.fingerprints], axis=1)])
            if whole := len(waiting) - len(waiting) % PAGE_ENTRIES:
                fences.append(_write_pages(index, waiting[:whole]))
                waiting = waiting[whole:]
        if not count:
            return []
        if len(waiting):
            last = np.pad(waiting, ((0, PAGE_ENTRIES - len(waiting)), (0, 0)), "edge")
            fences.append(_write_pages(index, last))
        tail = np.concatenate(fences)
        index.write(tail.data)
        later = unsynced if count * record_size(layout) < _WORTH_A_SYNC else None
        if index.parity and rows.parity:
            file = files.enter_context(NewFile(folder / (name + PARITY)))
            _write_parity(file, [index.parity, rows.parity], later)
        rows.sync(later)
        index.sync(later)
    return [Segment(name, count, layout, xxhash.xxh3_128_hexdigest(tail.data))]


def write_removals(folder: Path, runs: Iterable[Ids], **options: Any) -> list[Segment]:
    """As `write_segment`, one that takes these ascending ids out of the segments before it."""
    batches = (Batch(ids, np.empty((len(ids), 0), np.uint8), np.zeros_like(ids)) for ids in runs)
    return write_segment(folder, (), batches, **options)


class _Covered(NewFile):
    """Parity is taken from memory, so that it cannot inherit what a disk does to the file."""

    def __init__(self, path: Path, with_parity: bool) -> None:
        super().__init__(path)
        self.parity = Parity() if with_parity else None

    def write(self, data: bytes | memoryview) -> None:
        super().write(data)
        if self.parity and memoryview(data).nbytes:
            self.parity.add(data)


def _write_parity(
    file: NewFile, of_files: Iterable[Parity], later: list[Path] | None = None
) -> None:
    file.write(b"".join(part.tobytes() for own in of_files for part in own.finish()))
    file.sync(later)


def add_parity(segment: Segment, folder: Path) -> None:
    """Give it to a segment that was written without."""
    if not (path := folder / (segment.name + PARITY)).exists():
        with NewFile(path) as file:
            sizes = segment.sizes().items()
            _write_parity(file, (Parity.of_file(folder / name, size) for name, size in sizes))


def repair(segment: Segment, folder: Path) -> list[Path]:
    """Rebuild what its parity can, and return the files that were mended."""
    sizes = {folder / name: size for name, size in segment.sizes().items()}
    return parity.repair(folder / (segment.name + PARITY), sizes)


def _nonempty(batches: Iterable[Batch]) -> Iterator[Batch]:
    return (batch for batch in batches if len(batch.ids))


def _write_pages(index: NewFile, entries: Ids) -> Ids:
    """Return each page's fence: its first id and its fingerprint."""
    index.write(entries.data)
    pages = entries.view(np.uint8).reshape(-1, PAGE_BYTES)
    return np.stack([entries[::PAGE_ENTRIES, 0], fingerprints([pages])], axis=1)


def share(segments: Iterable[Segment], source: Path, target: Path) -> None:
    """Make the segments appear in `target` too, without a copy where the file system allows."""
    for segment in segments:
        for name in segment.names():
            if name.endswith(PARITY) and not (source / name).exists():
                continue
            if not (target / name).exists():
                link_or_copy(source / name, target / name)
            elif not (target / name).samefile(source / name):  # Only the source is known whole.
                link_or_copy(source / name, draft := target / f"{name}.{secrets.token_hex(4)}")
                draft.replace(target / name)


def remove(segments: Iterable[Segment], folder: Path) -> None:
    """Remove the segments' files, as far as that is possible."""
    for segment in segments:
        for name in segment.names():
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def remove_others(segments: Iterable[Segment], folder: Path) -> None:
    """Remove what a killed writer left in `folder`."""
    wanted = {name for segment in segments for name in segment.names()}
    for name in set(os.listdir(folder)) - wanted:  # noqa: PTH208
        with contextlib.suppress(OSError):
            (folder / name).unlink()
