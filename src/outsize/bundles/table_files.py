"""Give each table its files: the last version's, with a patch if need be, or new ones.

A patch always refers to a whole file, never to another patch, so a lookup consults two at most.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.bundles.manifest import Patch, Stored, Version
from outsize.bundles.signature import dtype_name
from outsize.segments import changes
from outsize.segments.files import FOLDER, write_segment
from outsize.segments.records import CHUNK_BYTES, Bytes, Ids, as_bytes
from outsize.storage.checksums import Checksum, DamagedError, check_file
from outsize.storage.commits import link_or_copy
from outsize.storage.raw_files import opened, read_into
from outsize.storage.tensor_files import tensor_offsets, write_pieces, write_tensors
from outsize.tables.interface import Saved, SavedRows, Scan, Written, build_index

WORTH_SHARING = 1 << 20  # bytes
_MOST_PATCH_ROWS = 1 << 21  # Their index is built in memory, and takes 64 MiB.


def most_patched(rows: int) -> int:
    """With more changes than this, a table is written whole, for later versions to share."""
    return rows // 4


class Matrix(NamedTuple):
    """Rows to go through in chunks. If they are in a `file`, its pages are kept unmapped."""

    tensor: Tensor
    file: Path | None = None

    def chunks(self) -> Iterator[tuple[int, Bytes]]:
        """The first row of each chunk, and its bytes."""
        count, size = len(self.tensor), self.tensor[0].nbytes
        step = max(CHUNK_BYTES // size, 1)
        if self.file is None:
            for start in range(0, count, step):
                yield start, as_bytes(self.tensor[start : start + step])
            return
        [offset] = tensor_offsets(self.file).values()
        with opened(self.file) as descriptor:
            for start in range(0, count, step):
                chunk = np.empty((min(step, count - start), size), np.uint8)
                read_into(descriptor, chunk.data, offset + start * size)
                yield start, chunk


def changed_rows(new: Matrix, old: Matrix, most: int) -> Ids | None:
    """The rows of `new` that differ from `old` or lie beyond it. None if more than `most` do."""
    if not 0 <= (count := len(new.tensor) - len(old.tensor)) <= most:
        return None
    found = []
    for (start, before), (_, after) in zip(old.chunks(), new.chunks(), strict=False):
        word = f"u{np.gcd(before.shape[1], 8)}"
        differs = before.view(word) != after[: len(before)].view(word)
        if differs.any():
            found.append(np.flatnonzero(differs.any(axis=1)) + start)
            if (count := count + len(found[-1])) > most:
                return None
    return np.concatenate([*found, np.arange(len(old.tensor), len(new.tensor))])


def with_moved_keys(changed: Ids, keys: Ids, index: Matrix, most: int) -> Ids | None:
    """Add the rows that the old `index` gives to another key. None if it has a key too many."""
    moved, count = [], 0
    for _, chunk in index.chunks():
        slots = chunk.view(np.int64)
        slots = slots[slots[:, 1] > 0]  # a key, and its row plus one
        moved.append(slots[keys.take(slots[:, 1] - 1, mode="clip") != slots[:, 0]])
        if (count := count + len(moved[-1])) > most:
            return None
    old_keys, rows = np.concatenate(moved).T
    changed = np.union1d(changed, rows - 1)
    if len(changed) > most or (changed >= len(keys)).any():  # The index is not yet verified.
        return None
    return changed if np.isin(old_keys, keys[changed]).all() else None


def _write_patch(path: Path, name: str, matrix: Matrix, changed: Ids) -> Checksum:
    def pieces() -> Iterator[Tensor]:
        for start, chunk in matrix.chunks():
            first, last = changed.searchsorted([start, start + len(chunk)])
            yield torch.from_numpy(chunk[changed[first:last] - start])

    like = matrix.tensor.new_empty(len(changed), matrix.tensor.shape[1], device="meta")
    return write_pieces(path, name, like, pieces())


class Named(NamedTuple):
    """A tensor, and all that the graph calls it."""

    names: tuple[str, ...]
    tensor: Tensor


def table_file(number: int) -> str:
    """The path of a table's file within its version."""
    return f"tables/{number}.safetensors"


def write_segments(
    folder: Path, earlier: Version | None, name: str, table: SavedRows, scan: Scan
) -> Saved:
    """Give a table that is not in memory one segment, or the `earlier` version's and a patch."""
    (target := folder / FOLDER).mkdir(exist_ok=True)
    segments, most = None, most_patched(table.rows)
    for old in earlier.manifest.disk_tables if earlier else ():
        if earlier and old.segments and (old.names[0], old.shape) == (name, table.shape):
            base, source = old.segments[0], earlier.folder / FOLDER
            if base.nbytes >= WORTH_SHARING and 0 <= table.rows - base.rows <= most:
                segments = changes.write_patch(target, scan(), source, old.segments, most)
    segments = segments or write_segment(target, table.layout, scan())
    return Saved(target, table.model_copy(update={"segments": tuple(segments)}))


class TableFiles:
    """Writes the files of one version's tables in memory, and gathers their `checksums`."""

    def __init__(self, folder: Path, earlier: Version | None, written: Sequence[Written]) -> None:
        self._folder, self._earlier, self._written = folder, earlier, written
        self._count = len(written)
        self.checksums = {entry.file: entry.checksum for entry in written}

    def add(
        self, rows: Named, index: Named | None, keys: Tensor | None, *, may_patch: bool
    ) -> list[Stored]:
        """Store a table, and its `index` if it has `keys`. Only lookups can read a patched one."""
        (self._folder / "tables").mkdir(exist_ok=True)
        parts = [rows] if index is None else [rows, index]
        entries = [self._entry(part) for part in parts]
        is_written = entries[0].file in self.checksums
        matrix = Matrix(rows.tensor, self._folder / entries[0].file if is_written else None)
        if self._earlier and rows.tensor.nbytes >= WORTH_SHARING:
            shared = self._share(self._earlier, entries, matrix, keys, may_patch=may_patch)
            if shared:
                return shared
        for entry, part in zip(entries, parts, strict=True):
            if entry.file not in self.checksums:
                tensors = {entry.names[0]: part.tensor}
                self.checksums[entry.file] = write_tensors(self._folder / entry.file, tensors)
        return entries

    def _entry(self, part: Named) -> Stored:
        names, tensor = part
        if done := next((entry for entry in self._written if entry.name in names), None):
            file, names = done.file, tuple(dict.fromkeys((done.name, *names)))
        else:
            file, self._count = table_file(self._count), self._count + 1
        dtype = dtype_name(tensor.dtype)
        return Stored(names=names, file=file, dtype=dtype, shape=tuple(tensor.shape))

    def _share(
        self,
        earlier: Version,
        entries: list[Stored],
        matrix: Matrix,
        keys: Tensor | None,
        *,
        may_patch: bool,
    ) -> list[Stored] | None:
        known = {old.names[0]: old for old in earlier.manifest.tensors if old.is_table}
        olds = [known[new.names[0]] for new in entries if new.names[0] in known]
        if list(map(_kind, olds)) != list(map(_kind, entries)) or 0 in olds[0].shape:
            return None
        with contextlib.ExitStack() as spares:
            try:
                changed = _compare(matrix, keys, earlier, olds, may_patch=may_patch)
                if changed is None:
                    return None
                links = [spares.enter_context(_Link(earlier, o.file, self._folder)) for o in olds]
            except (DamagedError, FileNotFoundError):
                return None  # The earlier version is damaged, or is being deleted.
            patch = self._patch(entries[0], matrix, changed, keys) if len(changed) else None
            for link, new in zip(links, entries, strict=True):
                self.checksums[new.file] = link.keep_as(self._folder / new.file)
        if patch and (before := olds[0].patch):
            for file, old_file in ((patch.rows, before.rows), (patch.index, before.index)):
                self._share_equal(earlier, old_file, file)
        return [
            new.model_copy(update={"shape": old.shape, "patch": own})
            for new, old, own in zip(entries, olds, (patch, None), strict=False)
        ]

    def _patch(self, entry: Stored, matrix: Matrix, changed: Ids, keys: Tensor | None) -> Patch:
        stem = entry.file.removesuffix(".safetensors")
        patch = Patch(rows=f"{stem}-patch.safetensors", index=f"{stem}-patch-index.safetensors")
        path, name = self._folder / patch.rows, entry.names[0]
        self.checksums[patch.rows] = _write_patch(path, name, matrix, changed)
        ids = torch.from_numpy(changed if keys is None else keys.numpy()[changed])
        index = {"index": build_index(ids, len(ids))}
        self.checksums[patch.index] = write_tensors(self._folder / patch.index, index)
        return patch

    def _share_equal(self, earlier: Version, old_file: str, file: str) -> None:
        if earlier.manifest.files[old_file] == self.checksums[file]:
            with (
                contextlib.suppress(DamagedError, FileNotFoundError),
                _Link(earlier, old_file, self._folder) as link,
            ):
                link.keep_as(self._folder / file)


class _Link(contextlib.AbstractContextManager["_Link"]):
    """An earlier version's file under a spare name, verified so that no damage is inherited."""

    def __init__(self, earlier: Version, file: str, folder: Path) -> None:
        self._checksum = check_file(earlier.folder / file, earlier.manifest.files[file], whole=True)
        self._path = folder / f"{file}.earlier"
        link_or_copy(earlier.folder / file, self._path)

    def keep_as(self, path: Path) -> Checksum:
        self._path.replace(path)
        return self._checksum

    def __exit__(self, *_: object) -> None:
        self._path.unlink(missing_ok=True)


def _kind(entry: Stored) -> object:
    return entry.dtype, entry.shape[1:]


def _compare(
    matrix: Matrix, keys: Tensor | None, earlier: Version, olds: list[Stored], *, may_patch: bool
) -> Ids | None:
    """The rows that a patch of the old files must hold, or None if no patch will do."""
    if keys is None and olds[0].shape != matrix.tensor.shape:
        return None
    rows, *index = (_old_matrix(earlier, old) for old in olds)
    most = min(most_patched(len(matrix.tensor)), _MOST_PATCH_ROWS) if may_patch else 0
    if keys is None and not may_patch and matrix.tensor.is_contiguous():  # A row may be huge.
        matrix, rows = (each._replace(tensor=each.tensor.view(-1, 1)) for each in (matrix, rows))
    changed = changed_rows(matrix, rows, most)
    if changed is None or keys is None:
        return changed
    return with_moved_keys(changed, keys.numpy(), index[0], most)


def _old_matrix(earlier: Version, old: Stored) -> Matrix:
    path = earlier.folder / old.file
    check_file(path, earlier.manifest.files[old.file], whole=False)  # This covers its header.
    return Matrix(torch.empty(old.shape, dtype=getattr(torch, old.dtype), device="meta"), path)
