"""The stores of a loaded bundle, whose rows stay in its files.

A table that is one plain mapped matrix needs none. For any other, the graph's weight is a stand-in
that leads to its store. A block of a mapped file is verified when a lookup first needs it, so a
load takes no longer for a larger table, and still no damaged row is ever answered with.
"""

import abc
import base64
import functools
import math
import mmap
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from outsize.devices.choice import HOST
from outsize.kernels.jobs import ABSENT, PADDING
from outsize.kernels.launch import load
from outsize.segments.chain import Chain
from outsize.segments.files import FOLDER
from outsize.segments.reader import READ_PIECES, Reader
from outsize.segments.records import Ids
from outsize.storage.checksums import (
    BLOCK_BYTES,
    BLOCK_DIGEST_BYTES,
    Checksum,
    DamagedError,
    block_digest,
    mismatch,
)
from outsize.storage.raw_files import map_files
from outsize.storage.tensor_files import map_tensor, tensor_offsets
from outsize.tables.index import entries_of, find_keys, keys_of
from outsize.tables.packing import PackedRows
from outsize.tables.request import Request, Settings, outside_error
from outsize.tables.rows import Chunk, Initial, Rows, address, readable
from outsize.tables.saved import SavedRows, initial_records, read_rows, scan_rows
from outsize.tables.stores.base import Store

Verifier = Callable[[Ids | None], None]
"""Raises `DamagedError` if one of these rows, or for None any, is damaged. It ignores other ids."""
_VERIFIER = "_outsize_verifier"
SOURCE = "_outsize_source"  # the attribute of a stand-in that holds its store
_SIEVE_PER_SLOT = 8
# Which blocks of each mapped file are yet to be verified. Versions that link it share the answer.
_unseen: "weakref.WeakValueDictionary[object, NDArray[np.bool_]]" = weakref.WeakValueDictionary()


def verify_on_use(matrix: Tensor, verifier: Verifier) -> None:
    """Have lookups in `matrix` call `verifier` before they read it."""
    setattr(matrix, _VERIFIER, verifier)


def verifier_of(matrix: Tensor | None) -> Verifier | None:
    """What `verify_on_use` gave it."""
    return getattr(matrix, _VERIFIER, None)


class Blocks:
    """The `Verifier` of a matrix that ends its file. The file has passed its sample."""

    def __init__(self, path: Path, checksum: Checksum, matrix: Tensor) -> None:
        self._path, self._digests = path, base64.b64decode(checksum.blocks)
        self._data = matrix.detach().view(-1).view(torch.uint8).numpy().data
        self._start = checksum.size - matrix.nbytes
        self._count, self._row_bytes = len(matrix), matrix.shape[1] * matrix.itemsize
        status, blocks = path.stat(), len(self._digests) // BLOCK_DIGEST_BYTES
        key = status.st_dev, status.st_ino, status.st_mtime_ns, checksum.whole
        self._unseen = _unseen.setdefault(key, np.ones(blocks, bool))
        self._unseen[0] = False  # It holds the header, and is the first piece of the sample.
        self._is_whole = False

    @property
    def words(self) -> tuple[int, int]:
        """The address of the flags of the unverified blocks, and where the matrix starts."""
        return self._unseen.ctypes.data, self._start

    def __call__(self, rows: Ids | None) -> None:
        if self._is_whole:
            return
        if rows is None:
            blocks = np.arange(len(self._unseen))
        else:
            starts = rows[(rows >= 0) & (rows < self._count)] * self._row_bytes + self._start
            within = [*range(0, self._row_bytes, BLOCK_BYTES), self._row_bytes - 1]
            blocks = (starts[:, None] + within) // BLOCK_BYTES
        if not len(wanted := blocks[self._unseen[blocks]]):
            return
        for block in np.unique(wanted).tolist():
            data = self._data[block * BLOCK_BYTES - self._start :][:BLOCK_BYTES]
            if not self._digests.startswith(block_digest(data), block * BLOCK_DIGEST_BYTES):
                raise mismatch(self._path)
            self._unseen[block] = False
        self._is_whole = not self._unseen[self._unseen.argmax()]


def verify_blocks_on_use(views: Sequence[Tensor], path: Path, checksum: Checksum) -> None:
    """As `verify_on_use`, for views of the one matrix in a file."""
    blocks = Blocks(path, checksum, views[0])
    for view in views:
        verify_on_use(view, blocks)


class Plan(NamedTuple):
    """Resolve `requests` and call `redirect`. The first request then points into `rows`."""

    requests: list[Request]
    rows: Rows
    redirect: Callable[[], None]


class ReadOnlyStore(Store):
    """Rows that only the lookups of a graph can reach, each by a `plan`."""

    shape: tuple[int, int]  # of its stand-in
    dtype: torch.dtype

    @property
    def kind(self) -> str:
        return "a saved table"

    def rows(self) -> Rows:
        raise self._unable("give all its rows")

    @abc.abstractmethod
    def plan(self, request: Request) -> Plan:
        """How to resolve a lookup, together with those of other tables."""


def stand_in(source: ReadOnlyStore) -> nn.Parameter:
    """A weight of one element. Without its source a lookup refuses it, as it is not contiguous."""
    zero = torch.zeros(1, 1, dtype=source.dtype, device=HOST)
    weight = nn.Parameter(zero.expand(source.shape), requires_grad=False)
    setattr(weight, SOURCE, source)
    return weight


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it came from `stand_in`, and so must be neither moved nor written to."""
    return hasattr(tensor, SOURCE)


def source_of(weight: Tensor) -> ReadOnlyStore | None:
    """The store behind a stand-in."""
    return getattr(weight, SOURCE, None)


class FiledStore(ReadOnlyStore):
    """Rows in segments, of which each lookup reads and verifies the distinct ones that it needs.

    Nothing is cached here, so that processes share the system's page cache and memory stays flat.
    It holds its files open, and so outlives their deletion.
    """

    def __init__(self, version: Path, rows: SavedRows) -> None:
        folder, self._saved = version / FOLDER, rows
        assert rows.on_disk
        assert rows.initial is not None
        super().__init__(rows.length, rows.initial)
        self.chain = Chain([Reader(folder, s, holds_files=True) for s in rows.segments])
        self.layout = rows.shape.layout
        self.shape, self.dtype = (rows.length or 0, rows.shape.width), self.layout[0].torch_dtype
        # A warm-up may need neither kernel, and a later request is not to wait for the compiler.
        load(READ_PIECES)
        if rows.length is not None:
            initial_records(rows.initial, np.zeros(1, np.int64), self.layout)

    def count(self) -> int:
        return self._saved.rows

    def scan(self) -> Iterator[Chunk]:
        return scan_rows(self.chain, self._saved)

    def keys(self) -> Tensor:
        found = [ids for ids, *_ in self.chain.entries(1 << 18)]
        return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *found]))

    def plan(self, request: Request) -> Plan:
        """The same lookup, in a table of the distinct rows."""
        given = readable(request.ids).numpy().astype(np.int64, copy=False).reshape(-1)
        ids, slots = np.unique(given, return_inverse=True)
        if self.length is not None and len(ids) and (ids[0] < 0 or ids[-1] >= self.length):
            raise outside_error(request)
        matrix, held = read_rows(self.chain, ids, self._saved.shape, self.initial)
        settings, marks = request.settings, np.arange(len(ids))
        if self.length is None and len(held) < len(ids):
            marks[:] = ABSENT
            marks[held] = held
        if (padding := request.skipped_id(keyed=self.is_keyed)) is not None:
            marks[ids == padding] = PADDING
        twin = Request(
            settings._replace(padding_idx=None),
            matrix,
            torch.from_numpy(slots.reshape(request.ids.shape)),
            request.offsets,
            request.scales,
        )

        def redirect() -> None:
            marks.take(slots, out=twin.row_tensor().numpy())

        return Plan([twin], Rows(matrix), redirect)


class _Part(NamedTuple):
    """One matrix among those that are mapped together."""

    first: int
    rows: Tensor
    pairs: Tensor | None


class MappedStore(ReadOnlyStore):
    """A mapped table whose rows are packed, or in part replaced or removed by patches.

    The files are mapped side by side as one matrix, so the usual kernels pool from all of them.
    """

    has_initial = False

    def __init__(
        self, version: Path, saved: SavedRows, unverified: Mapping[Path, Checksum]
    ) -> None:
        super().__init__(saved.length, Initial(0))
        paths = [version / matrix.file for matrix in saved.matrices]
        whole, spans = _map_together(paths)
        self._view = PackedRows if saved.is_packed else Rows
        self._rows = self._view(whole)
        self._base, *self._patches = parts = [
            _Part(span.start, whole[span], map_tensor(version / m.index) if m.index else None)
            for span, m in zip(spans, saved.matrices, strict=True)
        ]
        self._base_rows = self._view(self._base.rows)
        self.shape = len(self._base.rows), self._rows.width
        self.dtype = saved.shape.layout[0].torch_dtype
        self._index_blocks = None
        if (index := version / str(saved.matrices[0].index)) in unverified:
            self._index_blocks = Blocks(index, unverified[index], map_tensor(index))
        self._blocks = [
            Blocks(path, unverified[path], part.rows)
            if path in unverified and len(part.rows)
            else None
            for path, part in zip(paths, parts, strict=True)
        ]
        checks = [(own, part.first) for own, part in zip(self._blocks, parts, strict=True) if own]

        def verify(rows: Ids | None) -> None:
            for blocks, first in checks:
                blocks(None if rows is None else rows - first)

        if checks:
            verify_on_use(whole, verify)
        # By the low bits of an id, whether it may be in a patch. A probe costs ten times as much.
        indexes = [part.pairs for part in self._patches if part.pairs is not None]
        self._sieve = np.zeros(_SIEVE_PER_SLOT * max(map(len, indexes), default=0), bool)
        for ids, _ in (chunk for index in indexes for chunk in entries_of(index)):
            self._sieve[ids & (len(self._sieve) - 1)] = True
        # A probe refuses a place past its weight's last row, and a removal has such a place.
        self._probed = [(index.view(torch.float32), index) for index in indexes]

    def rows(self) -> Rows:
        """Those of the first file, against which a lookup is resolved before it is redirected."""
        return self._base_rows

    def scan(self) -> Iterator[Chunk]:
        return iter(self._chunks)

    @functools.cached_property
    def _chunks(self) -> list[Chunk]:
        if verify := verifier_of(self._rows.matrix):
            verify(None)
        if self._index_blocks:
            self._index_blocks(None)
        parts, chunks = [self._base, *self._patches], []
        ids = [None if part.pairs is None else keys_of(part.pairs) for part in parts]
        for place, (_, rows, pairs) in enumerate(parts):
            skipped = np.zeros(len(rows), bool)
            for later in (each.numpy() for each in ids[place + 1 :] if each is not None):
                places = later if pairs is None else find_keys(pairs, later, len(rows))
                skipped[places[places >= 0]] = True
            chunks.append(Chunk(self._view(rows, None, ids[place]), torch.from_numpy(skipped)))
        return chunks

    def plan(self, request: Request) -> Plan:
        if not self._patches:
            return Plan([request], self._rows, lambda: None)
        ids = readable(request.ids).numpy().reshape(-1)
        [suspects] = self._sieve.take(ids & (len(self._sieve) - 1)).nonzero()
        if not len(suspects):
            return Plan([request], self._rows, lambda: None)
        padding = request.skipped_id(keyed=self.is_keyed)
        settings = Settings(request.settings.label, padding_idx=padding)
        some = torch.from_numpy(ids[suspects])
        probes = [Request(settings, wide, some, pairs=index) for wide, index in self._probed]

        def redirect() -> None:
            memory = request.memory.numpy()
            for probe, (first, rows, _) in zip(probes, self._patches, strict=True):
                places = memory[probe.start : probe.start + probe.count]
                places = places[found := np.flatnonzero(places >= 0)]
                moved = np.where(places < len(rows), places + first, ABSENT)
                memory[request.start :][suspects[found]] = moved

        return Plan([request, *probes], self._rows, redirect)


class Parts(NamedTuple):
    """A served table as a kernel reads it: `PART_WORDS` for each of its matrices."""

    words: Ids
    alive: object


def parts_of(weight: Tensor, pairs: Tensor | None) -> Parts | None:
    """None unless all its rows are mapped, or in memory."""
    source = source_of(weight)
    parts: list[tuple[Tensor, Tensor | None, object]] = [(weight, pairs, verifier_of(weight))]
    if isinstance(source, MappedStore):
        own = [source._base._replace(pairs=pairs), *source._patches]
        parts = [(p.rows, p.pairs, blocks) for p, blocks in zip(own, source._blocks, strict=True)]
    elif source or not weight.is_contiguous():
        return None
    words = []
    for rows, index, blocks in reversed(parts):
        if (row_bytes := rows.shape[1] * rows.itemsize) > BLOCK_BYTES:
            return None
        own_words = [address(index), 0 if index is None else len(index), len(rows), address(rows)]
        own_words.append(row_bytes)
        for verifier in (blocks, verifier_of(index)):
            own_words += verifier.words if isinstance(verifier, Blocks) else (0, 0)
        words.append([*own_words, rows.itemsize])
    return Parts(np.array(words, np.int64), (weight, pairs))


def _map_together(paths: Sequence[Path]) -> tuple[Tensor, list[slice]]:
    """One matrix, and the stretch of it that holds each file's rows."""
    [start, *others] = (offset for path in paths for offset in tensor_offsets(path).values())
    if set(others) - {start}:
        raise DamagedError(f"the patches of {paths[0]} have headers of another length.")
    base = map_tensor(paths[0])
    if len(paths) == 1:
        return base, [slice(0, len(base))]
    row_bytes = base.shape[1] * base.itemsize
    unit, places, spans, end = math.lcm(row_bytes, mmap.PAGESIZE), {}, [], 0
    for path in paths:
        places[path] = place = -(-end // unit) * unit
        end = place + path.stat().st_size
        spans.append(slice(place // row_bytes, (end - start) // row_bytes))
    pages = map_files(end, places)
    return torch.frombuffer(pages, dtype=base.dtype, offset=start).view(-1, base.shape[1]), spans
