"""Give each table in memory a file: the last version's, with a patch if need be, or a new one."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.bundles import patches
from outsize.bundles.manifest import Patch, Stored, Version
from outsize.bundles.patches import Matrix
from outsize.bundles.signature import dtype_name
from outsize.storage.checksums import Checksum, DamagedError, check_file
from outsize.storage.commits import link_or_copy
from outsize.storage.tensor_files import write_tensors
from outsize.tables.keyed import build_index
from outsize.tables.segments.records import Ids

_MOST_PATCH_ROWS = 1 << 21  # Their index is built in memory, and takes 64 MiB.


class Named(NamedTuple):
    names: tuple[str, ...]
    tensor: Tensor


class Written(NamedTuple):
    """A table that is in its file already."""

    name: str
    file: str
    checksum: Checksum
    tensor: Tensor  # mapped


def table_file(number: int) -> str:
    return f"tables/{number}.safetensors"


class TableFiles:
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
        if self._earlier and rows.tensor.nbytes >= patches.WORTH_SHARING:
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
        self.checksums[patch.rows] = patches.write_patch(path, name, matrix, changed)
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
    most = min(patches.most_patched(len(matrix.tensor)), _MOST_PATCH_ROWS) if may_patch else 0
    if keys is None and not may_patch and matrix.tensor.is_contiguous():  # A row may be huge.
        matrix, rows = (each._replace(tensor=each.tensor.view(-1, 1)) for each in (matrix, rows))
    changed = patches.changed_rows(matrix, rows, most)
    if changed is None or keys is None:
        return changed
    return patches.with_moved_keys(changed, keys.numpy(), index[0], most)


def _old_matrix(earlier: Version, old: Stored) -> Matrix:
    path = earlier.folder / old.file
    check_file(path, earlier.manifest.files[old.file], whole=False)  # This covers its header.
    return Matrix(torch.empty(old.shape, dtype=getattr(torch, old.dtype), device="meta"), path)
