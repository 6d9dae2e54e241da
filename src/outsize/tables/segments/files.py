"""Write a segment's two files, share them between folders, and remove them."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import xxhash
from pydantic import StringConstraints

from outsize.storage.commits import link_or_copy
from outsize.storage.raw_files import NewFile
from outsize.tables.segments.records import Batch, Ids, Layout, fingerprints, record_size

FOLDER = "segments"
INDEX, ROWS = ".index", ".rows"
PAGE_ENTRIES = 256
ENTRY_BYTES = 16
PAGE_BYTES = PAGE_ENTRIES * ENTRY_BYTES


class Segment(NamedTuple):
    """What a manifest says of a segment. From `checksum` every byte of it can be verified."""

    name: Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]
    rows: int
    layout: Layout
    checksum: str

    @property
    def pages(self) -> int:
        return -(-self.rows // PAGE_ENTRIES)

    def sizes(self) -> dict[str, int]:
        """The size of each of its files, by name."""
        return {
            self.name + INDEX: self.pages * (PAGE_BYTES + ENTRY_BYTES),
            self.name + ROWS: self.rows * record_size(self.layout),
        }


def write_segment(folder: Path, layout: Layout, batches: Iterable[Batch]) -> list[Segment]:
    """Write and sync one segment, or none if there are no records. A failure leaves no file."""
    name = secrets.token_hex(16)
    fences, count = [], 0
    with contextlib.ExitStack() as files:
        waiting = np.empty((0, 2), np.int64)
        for batch in _nonempty(batches):
            if not count:
                index = files.enter_context(NewFile(folder / (name + INDEX)))
                rows = files.enter_context(NewFile(folder / (name + ROWS)))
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
        rows.sync()
        index.sync()
    return [Segment(name, count, layout, xxhash.xxh3_128_hexdigest(tail.data))]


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
        for name in segment.sizes():
            if not (target / name).exists():
                link_or_copy(source / name, target / name)
            elif not (target / name).samefile(source / name):  # Only the source is known whole.
                link_or_copy(source / name, draft := target / f"{name}.{secrets.token_hex(4)}")
                draft.replace(target / name)


def remove(segments: Iterable[Segment], folder: Path) -> None:
    for segment in segments:
        for name in segment.sizes():
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def remove_others(segments: Iterable[Segment], folder: Path) -> None:
    """Remove what a killed writer left in `folder`."""
    wanted = {name for segment in segments for name in segment.sizes()}
    for name in set(os.listdir(folder)) - wanted:  # noqa: PTH208
        with contextlib.suppress(OSError):
            (folder / name).unlink()
