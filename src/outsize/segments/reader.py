"""Read one segment. Nothing is handed out before it has matched its fingerprint."""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import ReadPieces
from outsize.kernels.launch import launch
from outsize.segments.files import ENTRY_BYTES, INDEX, PAGE_BYTES, PAGE_ENTRIES, ROWS, Segment
from outsize.segments.records import Bytes, Ids, fields, fingerprints, record_size
from outsize.storage.checksums import DamagedError
from outsize.storage.raw_files import held_open, opened, read_into

READ_PIECES = Kernel("read_pieces")
_PIECES_PER_PART = 256
_PAGES_AT_ONCE = 1024
_FEW_IDS = 512  # For so few, the number of NumPy calls is what counts.
# Pieces that make up this share of the stretch that they lie in are read with the gaps.
_DENSE = 1 / 3
# If they touch that share of its pages, the disk is asked for this much at a time.
_AHEAD_BYTES = 128 << 10


class _File:
    """Opened for each read, unless it is held."""

    def __init__(self, path: Path, size: int, *, is_held: bool) -> None:
        self.path, self._held = path, None
        with opened(path) as descriptor:
            if (found := os.fstat(descriptor).st_size) != size:
                raise DamagedError(f"{path} has {found:,} bytes, but {size:,} were saved.")
            if is_held:
                self._held = held_open(os.dup(descriptor))
                weakref.finalize(self, os.close, self._held)

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        if self._held is None:
            with opened(self.path) as descriptor:
                yield descriptor
            return
        try:
            yield self._held
        except OSError as error:
            raise DamagedError(f"{self.path} cannot be read: {error.strerror}.") from error


class Reader:
    """Holds 16 bytes for every 256 rows. If it `holds_files` too, it outlives their deletion."""

    def __init__(self, folder: Path, segment: Segment, *, holds_files: bool = False) -> None:
        self.segment, self.count = segment, segment.rows
        self._index, self._rows = (
            _File(folder / name, segment.sizes()[name], is_held=holds_files)
            for name in (segment.name + INDEX, segment.name + ROWS)
        )
        fences = np.empty((segment.pages, 2), np.int64)
        with self._index.opened() as descriptor:
            read_into(descriptor, fences.data, segment.pages * PAGE_BYTES)
        if xxhash.xxh3_128_hexdigest(fences.data) != segment.checksum:
            raise _mismatch(self._index)
        self.first_ids, self._page_fingerprints = fences.T.copy()

    def between(self, low: int, high: int) -> tuple[int, Ids]:
        """The place of the first entry from id `low` to `high` inclusive, and all of them."""
        start = max(int(self.first_ids.searchsorted(low, "right")) - 1, 0)
        stop = int(self.first_ids.searchsorted(high, "right"))
        first = start * PAGE_ENTRIES
        entries = self._pages(np.arange(start, stop))[: self.segment.rows - first]
        skipped = int(entries[:PAGE_ENTRIES, 0].searchsorted(low))
        last_page = max(len(entries) - PAGE_ENTRIES, 0)
        end = last_page + int(entries[last_page:, 0].searchsorted(high, "right"))
        return first + skipped, entries[skipped:end]

    def locate(self, ids: Ids) -> tuple[Ids, Ids]:
        """The place of each of the ascending `ids`, or -1, and the fingerprints there.

        Where the fences show that a page skips no id, they give the place, and only that entry is
        read. Its fingerprint is then verified by matching its record.
        """
        homes = np.maximum(self.first_ids.searchsorted(ids, "right") - 1, 0)
        firsts = self.first_ids[homes]
        spans = self.first_ids.take(homes + 1, mode="clip") - firsts
        is_counted = (spans == PAGE_ENTRIES) & (ids >= firsts)
        if not is_counted.any():
            return self._search(ids, homes)
        places, prints = homes * PAGE_ENTRIES + (ids - firsts), np.empty_like(ids)
        entries = _read(self._index, places[is_counted], ENTRY_BYTES).view(np.int64)
        if (entries[:, 0] != ids[is_counted]).any():
            raise _mismatch(self._index)
        prints[is_counted] = entries[:, 1]
        if len(entries) < len(ids):
            rest = ~is_counted
            places[rest], prints[rest] = self._search(ids[rest], homes[rest])
        return places, prints

    def _search(self, ids: Ids, homes: Ids) -> tuple[Ids, Ids]:
        if 0 < len(ids) <= _FEW_IDS:
            entries = self._pages(homes if len(ids) == 1 else np.unique(homes))
            at = np.minimum(entries[:, 0].searchsorted(ids), len(entries) - 1)
            found = homes * PAGE_ENTRIES + at % PAGE_ENTRIES
            return np.where(entries[at, 0] == ids, found, -1), entries[at, 1]
        places, prints = np.full(len(ids), -1), np.zeros(len(ids), np.int64)
        starts = np.flatnonzero(np.diff(homes, prepend=-1))
        for first in range(0, len(starts), _PAGES_AT_ONCE):
            stops = starts[first + _PAGES_AT_ONCE :][:1]
            some = slice(starts[first], stops[0] if len(stops) else None)
            pages = homes[starts[first : first + _PAGES_AT_ONCE]]
            entries, wanted = self._pages(pages), ids[some]
            held = entries[:, 0]
            # Bisect every id's page at once, for the first entry that is not below the id.
            at, step = pages.searchsorted(homes[some]) * PAGE_ENTRIES, PAGE_ENTRIES
            while step := step // 2:
                at += step * (held[at + (step - 1)] < wanted)
            found = homes[some] * PAGE_ENTRIES + at % PAGE_ENTRIES
            places[some], prints[some] = np.where(held[at] == wanted, found, -1), entries[at, 1]
        return places, prints

    def ids_at(self, places: Ids) -> Ids:
        """The ids at the ascending `places`."""
        pages, homes = np.unique(places // PAGE_ENTRIES, return_inverse=True)
        starts, ids = range(0, len(pages), _PAGES_AT_ONCE), np.empty_like(places)
        for start in starts:
            own = slice(*homes.searchsorted([start, start + _PAGES_AT_ONCE]))
            entries = self._pages(pages[start : start + _PAGES_AT_ONCE])
            ids[own] = entries[(homes[own] - start) * PAGE_ENTRIES + places[own] % PAGE_ENTRIES, 0]
        return ids

    def records(self, places: Ids, expected: Ids) -> Bytes:
        """The records at the ascending `places`, whose fingerprints are `expected`."""
        layout = self.segment.layout
        records = _read(self._rows, places, record_size(layout))
        if layout and (wrong := fingerprints(fields(records, layout)) != expected).any():
            self._pages(places[wrong][:1] // PAGE_ENTRIES)  # The fault may be the index's.
            raise _mismatch(self._rows)
        return records

    def check_sample(self, pages: int) -> None:
        """Verify this many pages, from the first to the last, and the records that they list."""
        for page in np.unique(np.linspace(0, self.segment.pages - 1, pages).astype(np.int64)):
            first = int(page) * PAGE_ENTRIES
            entries = self._pages(page[None])[: self.segment.rows - first]
            self.records(np.arange(len(entries)) + first, entries[:, 1])

    def _pages(self, pages: Ids) -> Ids:
        data = _read(self._index, pages, PAGE_BYTES)
        if (fingerprints([data]) != self._page_fingerprints[pages]).any():
            raise _mismatch(self._index)
        return data.view(np.int64).reshape(-1, 2)


def _mismatch(file: _File) -> DamagedError:
    return DamagedError(f"{file.path} is damaged: its bytes do not match their checksum.")


def _read(file: _File, places: Ids, size: int) -> Bytes:
    """Read the pieces of `size` bytes with these ascending numbers."""
    if not len(places) or not size:
        return np.empty((len(places), size), np.uint8)
    first, span = int(places[0]), int(places[-1] - places[0]) + 1
    with file.opened() as descriptor:
        if len(places) >= span * _DENSE:
            pieces = np.empty((span, size), np.uint8)
            read_into(descriptor, pieces.data, first * size)
            return pieces if span == len(places) else pieces.take(places - first, axis=0)
        return _read_apart(descriptor, np.ascontiguousarray(places), size, span)


def _read_apart(descriptor: int, places: Ids, size: int, span: int) -> Bytes:
    """What the page cache lacks is all asked for before any is awaited."""
    pieces, unread = np.empty((len(places), size), np.uint8), np.zeros(2 * len(places), np.int64)
    is_close = len(places) * mmap.PAGESIZE >= span * size * _DENSE
    for waits in (False, True):
        job = ReadPieces(
            waits,
            *_c_functions(),
            descriptor,
            places.ctypes.data,
            len(places),
            size,
            _AHEAD_BYTES if is_close else 0,
            pieces.ctypes.data,
            unread.ctypes.data,
        )
        if not launch(READ_PIECES, [(job, len(places) // _PIECES_PER_PART + 1)])[0]:
            return pieces
    for piece, place in zip(pieces, places.tolist(), strict=True):
        read_into(descriptor, piece.data, place * size)  # This says what is wrong.
    return pieces


@functools.cache
def _c_functions() -> tuple[int, int, int]:
    library = ctypes.CDLL(None)
    pread, preadv2, fadvise = (
        ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0
        for name in ("pread", "preadv2", "posix_fadvise")
    )
    return pread, preadv2, fadvise
