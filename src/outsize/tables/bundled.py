"""A table's files in a bundle: write them, sharing with the last version, and open them.

A table that was in memory is a safetensors matrix, which other tools can read, and perhaps a patch
of it. One that was on disk is segments. Either way a new patch refers to the whole table, never to
another patch, so a lookup consults two files at most.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.segments import changes
from outsize.segments.files import FOLDER, write_segment
from outsize.segments.records import Batch, Column, Ids, as_bytes, chunk_rows, fields, fingerprints
from outsize.storage.checksums import Checksum, DamagedError, check_file, digest_of
from outsize.storage.commits import link_or_copy
from outsize.storage.tensor_files import file_chunks, map_tensor, write_pieces, write_tensors
from outsize.tables.index import build_index, find_keys, keys_at, keys_of
from outsize.tables.packing import Packer, TableDtype, unpacked
from outsize.tables.placement import Placement
from outsize.tables.saved import WEIGHT, Matrix, SavedRows, Shape
from outsize.tables.stores.read_only import FiledStore, MappedStore, stand_in

WORTH_SHARING = 1 << 20  # bytes
MOST_PATCH_ROWS = 1 << 21  # Their index is built in memory, and takes 64 MiB.


class TableTensors(NamedTuple):
    """What a graph holds of one table."""

    weight: Tensor
    pairs: Tensor | None = None  # the index of a keyed table
    keys: Tensor | None = None  # of its rows
    is_exact: bool = False  # whether it must not be packed
    evicts: bool = False  # If not, a lost key was removed on purpose, and no file may keep its row.
    erasures: int = 0


class Earlier(NamedTuple):
    """The last version."""

    folder: Path
    tables: Mapping[str, SavedRows]  # by each of their names
    files: Mapping[str, Checksum]


def most_patched(rows: int) -> int:
    """With more changes than this, a table is written whole, for later versions to share."""
    return rows // 4


class TableFiles:
    """Writes the files of one version's tables, and gathers the `checksums` of all but segments."""

    def __init__(self, folder: Path, earlier: Earlier | None, dtype: TableDtype | None) -> None:
        """Tables that only lookups read are packed into `dtype`."""
        self._dtype = dtype
        self._folder, self._earlier = folder, earlier or Earlier(folder, {}, {})
        self._count = 0
        self._placed: dict[str, str] = {}  # the files of `place`, by name
        self.checksums: dict[str, Checksum] = {}
        self.packed: dict[str, SavedRows] = {}
        """Those that `add_table` has packed, by each of their names."""

    def place(self, name: str, like: Tensor, runs: Iterable[Tensor]) -> Tensor:
        """Write a table that is not whole on the host from runs of its rows, and map it."""
        self._placed[name] = file = self._new_file()
        self.checksums[file] = write_pieces(self._folder / file, name, like, runs)
        return map_tensor(self._folder / file)

    def add_tensor(self, names: Sequence[str], tensor: Tensor) -> str:
        """Give it a file of its own, which is the last version's if that is equal."""
        if file := self._placed_as(names):
            self._share_equal(file, self.checksums[file].whole)
            return file
        file, tensors = self._new_file(), {names[0]: tensor}
        sizes = (checksum.size - tensor.nbytes for checksum in self._earlier.files.values())
        is_likely = tensor.nbytes >= WORTH_SHARING and any(0 < size <= 1 << 16 for size in sizes)
        if not (is_likely and self._share_equal(file, digest_of(file_chunks(tensors)))):
            self.checksums[file] = write_tensors(self._folder / file, tensors)
        return file

    def add_table(self, names: Sequence[str], table: TableTensors, *, may_patch: bool) -> SavedRows:
        """Store a table that is in memory. Only lookups can read one that is packed or patched."""
        count, width = table.weight.shape
        dtype = Column.of(WEIGHT, table.weight).dtype
        shape = Shape(count if table.keys is None else None, width, dtype)
        pack = Packer(names[0], shape, self._dtype if may_patch and not table.is_exact else None)
        saved = SavedRows(
            length=shape.length,
            dtype=dtype,
            placement=Placement(),
            initial=None,
            layout=pack.layout,
            rows=count,
            erasures=table.erasures,
        )
        placed = self._placed_as(names)
        rows = _Rows(table.weight if placed is None else self._folder / placed, pack)
        matrices: Sequence[Matrix] = ()
        old = self._alike(names[0], saved)
        if old and may_patch and table.weight.nbytes >= WORTH_SHARING:
            # The earlier version may be damaged, or be deleted meanwhile.
            with contextlib.suppress(changes.TooDifferent, DamagedError, FileNotFoundError):
                matrices = self._patch(names[0], rows, table, old.matrices[0])
        if not matrices:
            pack.start_again()
            file = (
                self._write(names[0], rows) if pack.packs else self.add_tensor(names, table.weight)
            )
            index = None if table.pairs is None else self.add_tensor(["index"], table.pairs)
            matrices = [Matrix(file=file, index=index)]
        if placed and placed != matrices[0].file:
            (self._folder / placed).unlink()
            del self.checksums[placed]
        saved = saved.model_copy(update={"matrices": tuple(matrices), "error": pack.error})
        self.packed |= dict.fromkeys(names if pack.packs else (), saved)
        return saved

    def add_scanned(
        self,
        name: str,
        saved: SavedRows,
        scan: Callable[[], Iterator[Batch]],
        *,
        is_exact: bool,
        evicts: bool,
    ) -> SavedRows:
        """Store a table that is on disk. `scan` goes through its rows by ascending id."""
        (target := self._folder / FOLDER).mkdir(exist_ok=True)
        [column], pack = saved.layout, Packer(name, saved.shape, None if is_exact else self._dtype)
        saved = saved.model_copy(update={"layout": pack.layout})

        def packed(batch: Batch) -> Batch:
            if not pack.packs:
                return batch
            records = as_bytes(pack(column.tensor(batch.records)))
            return Batch(batch.ids, records, fingerprints(fields(records, pack.layout)))

        old, segments, most = self._alike(name, saved), None, most_patched(saved.rows)
        if old and old.segments and (base := old.segments[0]).nbytes >= WORTH_SHARING:
            source, batches = self._earlier.folder / FOLDER, map(packed, scan())
            if abs(saved.rows - base.rows) <= most:
                segments = changes.write_patch(
                    target, batches, source, old.segments, most, may_lose=evicts
                )
        if not segments:
            pack.start_again()
            segments = write_segment(target, saved.layout, map(packed, scan()))
        return saved.model_copy(update={"segments": tuple(segments), "error": pack.error})

    def open(self, saved: SavedRows) -> Tensor:
        """A weight that reads a table which is on disk, packed or patched."""
        weight = open_table(self._folder, saved, {})
        assert weight is not None
        return weight

    def open_index(self, saved: SavedRows) -> Tensor | None:
        return map_tensor(self._folder / index) if (index := saved.matrices[0].index) else None

    def _write(self, name: str, rows: "_Rows", places: Ids | None = None, file: str = "") -> str:
        """All the rows, or those at the ascending `places`."""
        file, runs = file or self._new_file(), rows.pick(places)
        like = rows.like(rows.count if places is None else len(places))
        self.checksums[file] = write_pieces(self._folder / file, name, like, runs)
        self._share_equal(file, self.checksums[file].whole)
        return file

    def _new_file(self) -> str:
        (self._folder / "tables").mkdir(exist_ok=True)
        self._count += 1
        return f"tables/{self._count - 1}.safetensors"

    def _placed_as(self, names: Sequence[str]) -> str | None:
        return next(filter(None, map(self._placed.get, names)), None)

    def _alike(self, name: str, new: SavedRows) -> SavedRows | None:
        old = self._earlier.tables.get(name)
        kinds = {
            (each.shape, each.layout, each.on_disk, each.erasures) for each in (old or new, new)
        }
        return old if len(kinds) == 1 else None

    def _patch(self, name: str, rows: "_Rows", table: TableTensors, base: Matrix) -> list[Matrix]:
        """Link the files of `base`, and write what differs from it."""
        old = self._earlier
        with contextlib.ExitStack() as spares:
            # The index first, since the comparison trusts it.
            links = [spares.enter_context(self._link(base.index))] if base.index else []
            check_file(old.folder / base.file, old.files[base.file], whole=False)
            held = _Base(old.folder / base.file, links[0][0] if links else None)
            places, ids, removed = _compare(rows, table, held)
            links.insert(0, spares.enter_context(self._link(base.file)))
            files = [self._new_file() for _ in links]
            for file, (spare, checksum) in zip(files, links, strict=True):
                spare.replace(self._folder / file)
                self.checksums[file] = checksum
        whole = Matrix(file=files[0], index=files[1] if base.index else None)
        if not len(ids) + len(removed):
            return [whole]
        stem = whole.file.removesuffix(".safetensors")
        file, index = f"{stem}-patch.safetensors", f"{stem}-patch-index.safetensors"
        pairs = build_index(torch.from_numpy(np.concatenate([ids, removed])))
        self.checksums[index] = write_tensors(self._folder / index, {"index": pairs})
        self._share_equal(index, self.checksums[index].whole)
        return [whole, Matrix(file=self._write(name, rows, places, file), index=index)]

    def _share_equal(self, file: str, digest: str) -> bool:
        """Make `file` a link to any of the last version's that has this digest."""
        for old, expected in self._earlier.files.items():
            if expected.whole == digest:
                with (
                    contextlib.suppress(DamagedError, FileNotFoundError),
                    self._link(old) as (spare, checksum),
                ):
                    spare.replace(self._folder / file)
                    self.checksums[file] = checksum
                    return True
        return False

    @contextlib.contextmanager
    def _link(self, old: str) -> Iterator[tuple[Path, Checksum]]:
        """An earlier file under a spare name, verified so that no damage is inherited."""
        source, spare = self._earlier.folder / old, self._folder / f"{Path(old).name}.earlier"
        checksum = check_file(source, self._earlier.files[old], whole=True)
        link_or_copy(source, spare)
        try:
            yield spare, checksum
        finally:
            spare.unlink(missing_ok=True)


class _Rows:
    """A matrix to go through in chunks. A file is mapped anew for each, so that no page stays."""

    def __init__(self, source: Tensor | Path, pack: Packer | None = None) -> None:
        self._source, self._pack = source, pack if pack and pack.packs else None
        self.count = len(whole := self._tensor())
        self.step = chunk_rows((Column.of(WEIGHT, whole),))

    def _tensor(self) -> Tensor:
        return self._source if isinstance(self._source, Tensor) else map_tensor(self._source)

    def _packed(self, rows: Tensor, *, measures: bool) -> Tensor:
        return self._pack(rows, measures=measures) if self._pack else rows

    def like(self, count: int) -> Tensor:
        """What `pick` gives, for this many rows and without values."""
        none = self._packed(self._tensor()[:0], measures=False)
        return none.new_empty(count, none.shape[1], device="meta")

    def fingerprints(self, places: Ids) -> Ids:
        if not self._pack:
            return fingerprints([as_bytes(self._tensor())], places)
        return fingerprints([as_bytes(self._pack(self._tensor()[torch.from_numpy(places)]))])

    def pick(self, places: Ids | None) -> Iterator[Tensor]:
        for start in range(0, self.count, self.step):
            rows = self._tensor()[start : start + self.step]
            if places is not None:
                first, last = places.searchsorted([start, start + self.step])
                rows = rows[torch.from_numpy(places[first:last] - start)]
            yield self._packed(rows, measures=places is None)


class _Base:
    """The first matrix of an earlier version, as `changes.Difference` compares with it."""

    def __init__(self, file: Path, index: Path | None) -> None:
        self._rows, self._index = _Rows(file), None if index is None else map_tensor(index)
        self.count = self._rows.count

    def locate(self, ids: Ids) -> tuple[Ids, Ids]:
        places = ids if self._index is None else find_keys(self._index, ids, self.count)
        return places, self._rows.fingerprints(places.clip(0))

    def ids_at(self, places: Ids) -> Ids:
        return places if self._index is None else keys_at(self._index, places)


def _compare(rows: _Rows, table: TableTensors, base: _Base) -> tuple[Ids, Ids, Ids]:
    """The places of the rows that differ from `base`, their ids, and the ids that only it has."""
    keys = table.keys
    most = min(most_patched(rows.count), MOST_PATCH_ROWS)
    if not base.count or abs(rows.count - base.count) > most:
        raise changes.TooDifferent
    difference, found = changes.Difference([base], most), []
    for start in range(0, rows.count, rows.step):
        places = np.arange(start, min(start + rows.step, rows.count))
        ids = places if keys is None else keys.numpy()[start : start + rows.step]
        found.append(start + difference.among(ids, rows.fingerprints(places)))
    changed = np.concatenate(found)
    removed = difference.removed(allowed=table.evicts)
    return changed, changed if keys is None else keys.numpy()[changed], removed


def open_table(
    folder: Path, saved: SavedRows, unverified: Mapping[Path, Checksum]
) -> Tensor | None:
    """A weight for lookups, or None if the table's one matrix will do as it is."""
    if saved.on_disk:
        return stand_in(FiledStore(folder, saved))
    if saved.is_packed or saved.matrices[1:]:
        return stand_in(MappedStore(folder, saved, unverified))
    return None


def saved_entries(folder: Path, saved: SavedRows) -> dict[str, Tensor]:
    """The table as in a `state_dict`. Meta tensors stand for segments, which may not fit."""
    length, width, _ = saved.shape
    if saved.matrices:
        rows, keys = read_table(folder, saved)
    else:
        rows = torch.empty(saved.rows if length is None else length, width, device="meta")
        keys = torch.empty(saved.rows, device="meta") if length is None else None
    return {"weight": rows} | ({} if keys is None else {"keys": keys})


def read_table(folder: Path, saved: SavedRows) -> tuple[Tensor, Tensor | None]:
    """The rows of a table that was in memory, with any patch applied, and their keys."""
    base, *patches = saved.matrices
    dtype = saved.shape.layout[0].torch_dtype

    def read(matrix: Matrix) -> Tensor:
        stored = map_tensor(folder / matrix.file)
        return unpacked(stored).to(dtype) if saved.is_packed else stored

    rows = read(base)
    keys = keys_of(map_tensor(folder / base.index)) if base.index else None
    for patch in patches:
        assert patch.index
        new, ids = read(patch), keys_of(map_tensor(folder / patch.index))
        if keys is None:
            rows[ids] = new  # The mapping is private.
        else:
            kept = ~torch.isin(keys, ids)
            rows, keys = torch.cat([rows[kept], new]), torch.cat([keys[kept], ids[: len(new)]])
    return rows, keys
