"""A table's next published version, from the files of the last and the rows that have changed.

Each version adds a patch. Small patches are merged as segments are, and when they have grown to a
quarter of the table, it is written whole again. Those merges read files, never the table itself.
"""

import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.cluster.collectives import exchange
from outsize.cluster.membership import rank, size
from outsize.segments import files
from outsize.segments.chain import Chain, first_to_merge
from outsize.segments.records import Batch, Column, Ids, as_bytes, chunk_rows, fields, fingerprints
from outsize.storage.checksums import check_file, mismatch
from outsize.storage.commits import link_or_copy
from outsize.storage.tensor_files import map_tensor, write_pieces, write_tensors
from outsize.tables import bundled
from outsize.tables.index import build_index, keys_of
from outsize.tables.journal import Journal
from outsize.tables.packing import Packer
from outsize.tables.parameter import is_handle, store_of
from outsize.tables.request import Request, Settings
from outsize.tables.saved import WEIGHT, Matrix, SavedRows
from outsize.tables.sharded.lookup import own_ids
from outsize.tables.step.pool import pool
from outsize.tables.step.resolve import resolve

_FAN_IN = 4
_MOST_BYTES = 1 << 30  # of changed rows, which are held at once


class Changes(NamedTuple):
    """What has happened to one table."""

    ids: Tensor  # ascending
    rows: Tensor
    removed: Tensor
    total: int  # how many keys it now has
    erasures: int


def changes_of(journal: Journal) -> Changes | None:
    """Since the last call, or None if any row may have changed.

    All workers call this, and worker 0 gets those of all of a sharded table's rows.
    """
    weight, ids = journal.weight, journal.take()
    store = store_of(weight)
    is_known = ids is not None and len(ids) * weight.shape[1] * weight.itemsize <= _MOST_BYTES
    own = []
    if is_known and (store.is_spread or not rank()):
        own = [*_read(weight, torch.from_numpy(ids)), torch.tensor([store.length or store.count()])]
    shares = [own]
    if store.is_spread:
        sources = range(0 if rank() else size())
        shares = list(exchange({0: own}, sources, what="publishing a sharded table").values())
    if not (shares and all(shares)):
        return None
    held, rows, removed, counts = map(torch.cat, zip(*shares, strict=True))
    if store.is_spread:
        held, order = held.sort()
        rows, removed = rows[order], removed.sort().values
    return Changes(held, rows, removed, store.length or int(counts.sum()), store.erasures)


def _read(weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the ids that have a row, their rows, and the others."""
    store, rows, found = store_of(weight), [], []
    step = max(store.rows().count // 4 if store.is_paged else len(ids), 1)
    for some in ids.split(step):
        request = Request(Settings("a published table"), weight, own_ids(weight, [some]))
        rows.append(pool([request], resolve([request]))[0].cpu())
        found.append(request.row_tensor().cpu() >= 0)
        store.release(request)
    is_held = torch.cat(found)
    return ids[is_held], torch.cat(rows)[is_held], ids[~is_held]


class _Part(NamedTuple):
    """A matrix that is being merged. Its ids end with those that it removes."""

    rows: Tensor
    ids: Ids


class PublishedFiles(bundled.TableFiles):
    """The earlier version is the publisher's own, so what it links it does not read."""

    def keep(self, file: str) -> None:
        """Give this version one of the earlier one's files."""
        (self._folder / file).parent.mkdir(exist_ok=True)
        link_or_copy(source := self._earlier.folder / file, self._folder / file)
        if source.stat().st_size != self._earlier.files[file].size:
            raise mismatch(source)
        self.checksums[file] = self._earlier.files[file]

    def extend(self, name: str, saved: SavedRows, changes: Changes) -> SavedRows:
        """Raise `DamagedError` or `FileNotFoundError` if the earlier files will not do."""
        pack = Packer(name, saved.shape, self._dtype if saved.is_packed else None)
        changes = changes._replace(rows=pack(changes.rows, measures=False))
        extend = self._extend_segments if saved.on_disk else self._extend_matrices
        new = extend(name, saved, changes, wholly=changes.erasures != saved.erasures)
        return saved.model_copy(update=new | {"erasures": changes.erasures})

    def compare(
        self, names: Sequence[str], saved: SavedRows, weight: Tensor | None, *, may_patch: bool
    ) -> SavedRows | None:
        """For a table of which any row may have changed. None if that takes a whole save."""
        if weight is None or is_handle(weight):
            return None
        table = bundled.TableTensors(weight.detach().cpu(), is_exact=not saved.is_packed)
        return self.add_table(names, table, may_patch=may_patch)

    def _new_file(self) -> str:
        (self._folder / "tables").mkdir(exist_ok=True)
        return f"tables/{secrets.token_hex(8)}.safetensors"

    def _extend_segments(
        self, name: str, saved: SavedRows, changes: Changes, *, wholly: bool
    ) -> dict[str, object]:
        (folder := self._folder / files.FOLDER).mkdir(exist_ok=True)
        files.share(saved.segments, self._earlier.folder / files.FOLDER, folder)
        chain, ids, removed = Chain.open(folder, saved.segments), *map(Tensor.numpy, changes[:3:2])
        removed = removed[chain.find(removed)[0] >= 0]
        rows = saved.rows + int((chain.find(ids)[0] < 0).sum()) - len(removed)
        records = as_bytes(changes.rows)
        batch = Batch(ids, records, fingerprints(fields(records, saved.layout)))
        segments = [*saved.segments, *files.write_segment(folder, saved.layout, [batch])]
        segments += files.write_removals(folder, [removed])
        first = 0 if wholly else first_to_merge([each.rows for each in segments], rows, _FAN_IN)
        if len(merged := segments[first:]) > 1:
            segments[first:] = Chain.open(folder, merged).merge(folder, saved.layout, not first)
            files.remove(merged, folder)
        return {"segments": tuple(segments), "rows": rows}

    def _extend_matrices(
        self, name: str, saved: SavedRows, changes: Changes, *, wholly: bool
    ) -> dict[str, object]:
        matrices, old = list(saved.matrices), self._earlier
        new = _Part(changes.rows, torch.cat([changes.ids, changes.removed]).numpy())
        first = len(matrices)
        if len(new.ids) or wholly:
            counts = [*map(self._count_ids, matrices[1:]), len(new.ids)]
            is_small = old.files[matrices[0].file].size < bundled.WORTH_SHARING
            most = min(bundled.most_patched(changes.total), bundled.MOST_PATCH_ROWS)
            first = min(1 + first_to_merge(counts, 2**62, _FAN_IN), first)
            first = 0 if wholly or is_small or sum(counts) > most else first
        for each in matrices[:first]:
            for file in filter(None, (each.file, each.index)):
                self.keep(file)
        parts = [*map(self._part, matrices[first:]), new]
        if first == 0 and saved.length is not None:
            matrices = [self._write_matrix(name, parts[0].rows, saved.length, _overlaid(parts))]
        elif len(new.ids) or first == 0:
            matrices[first:] = [self._write_merged(name, parts, keeps_removals=first > 0)]
        return {"matrices": tuple(matrices), "rows": changes.total}

    def _count_ids(self, patch: Matrix) -> int:
        """At least half of them. Removals show only in the size of its index."""
        rows, index = (map_tensor(self._earlier.folder / str(f)) for f in (patch.file, patch.index))
        return max(len(rows), len(index) // 4)

    def _part(self, matrix: Matrix) -> _Part:
        old = self._earlier
        for file in filter(None, (matrix.file, matrix.index)):
            check_file(old.folder / file, old.files[file], whole=True)
        ids = keys_of(map_tensor(old.folder / matrix.index)) if matrix.index else torch.empty(0)
        return _Part(map_tensor(old.folder / matrix.file), ids.numpy())

    def _write_merged(self, name: str, parts: Sequence[_Part], *, keeps_removals: bool) -> Matrix:
        """The newest mention of each id counts."""
        held, removed, places = [], [], []
        for at, (rows, ids) in enumerate(parts):
            later = np.concatenate([ids[:0], *(part.ids for part in parts[at + 1 :])])
            counts = np.flatnonzero(~np.isin(ids, later))
            places.append(torch.from_numpy(counts[counts < len(rows)]))
            held.append(ids[places[-1].numpy()])
            removed.append(ids[counts[counts >= len(rows)]])
        step = chunk_rows((Column.of(WEIGHT, parts[-1].rows),))
        pairs = zip(parts, places, strict=True)
        runs = (part.rows[some] for part, own in pairs for some in own.split(step))
        file = self._write_matrix(name, parts[-1].rows, sum(map(len, held)), runs).file
        keys = torch.from_numpy(np.concatenate(held + removed * keeps_removals))
        index = self._new_file()
        self.checksums[index] = write_tensors(self._folder / index, {"index": build_index(keys)})
        return Matrix(file=file, index=index)

    def _write_matrix(self, name: str, like: Tensor, count: int, runs: Iterator[Tensor]) -> Matrix:
        file, like = self._new_file(), like.new_empty(count, like.shape[1], device="meta")
        self.checksums[file] = write_pieces(self._folder / file, name, like, runs)
        return Matrix(file=file, index=None)


def _overlaid(parts: Sequence[_Part]) -> Iterator[Tensor]:
    """The rows of a numbered table, with its patches applied."""
    (whole, _), *patches = parts
    orders = [part.ids.argsort() for part in patches]
    ascending = [part.ids[order] for part, order in zip(patches, orders, strict=True)]
    for start in range(0, len(whole), step := chunk_rows((Column.of(WEIGHT, whole),))):
        chunk = whole[start : start + step].clone()
        for part, order, ids in zip(patches, orders, ascending, strict=True):
            own = slice(*ids.searchsorted([start, start + step]))
            chunk[torch.from_numpy(ids[own] - start)] = part.rows[torch.from_numpy(order[own])]
        yield chunk
