"""Copy the weights of on-disk tables into a bundle's segments, without their optimizer state."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from outsize.bundles import table_files
from outsize.bundles.manifest import DiskTable, Version, segment_bytes
from outsize.segments.chain import Chain, find_damage
from outsize.segments.files import FOLDER, Segment, remove, share, write_segment
from outsize.segments.reader import Reader
from outsize.segments.records import CHUNK_BYTES, Batch, Layout, record_size
from outsize.storage.checksums import DamagedError
from outsize.tables.stores.disk.manifest import SavedShare, Shape
from outsize.tables.stores.disk.store import DiskStore, disk_store
from outsize.tables.stores.read_only import FiledRows, stand_in, weight_layout
from outsize.tables.table import Table

Scan = Callable[[], Iterator[Batch]]


def open_table(folder: Path, table: DiskTable) -> FiledRows:
    return FiledRows(folder / FOLDER, table.segments, table.shape, table.initial)


@contextlib.contextmanager
def filed(
    model: nn.Module,
    folder: Path,
    earlier: Version | None,
    seal: Callable[[Tensor], list[SavedShare]],
) -> Iterator[list[DiskTable]]:
    """Write each on-disk table, and meanwhile let `model` read it from the bundle's files."""
    tied: dict[DiskStore, dict[str, Table]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Table) and (store := disk_store(module.weight)):
            tied.setdefault(store, {})[f"{path}.weight".removeprefix(".")] = module
    written = []
    with contextlib.ExitStack() as undo:
        for store, tables in tied.items():
            shares = seal(next(iter(tables.values())).weight)
            written.append(_write(store, shares, tuple(tables), folder / FOLDER, earlier))
            weight = stand_in(open_table(folder, written[-1]))
            for table in tables.values():
                undo.callback(setattr, table, "weight", table.weight)
                table.weight = weight
        yield written


def _write(
    store: DiskStore,
    shares: list[SavedShare],
    names: tuple[str, ...],
    folder: Path,
    earlier: Version | None,
) -> DiskTable:
    column = store.layout[0]
    shape = Shape(store.length, column.shape[0], column.dtype)
    layout, rows = weight_layout(shape), sum(own.rows for own in shares)
    chain = Chain.open(store.segments_folder, [s for own in shares for s in own.segments])

    def scan() -> Iterator[Batch]:
        """Records are read with their state, which must fit the chunk too."""
        return chain.scan(layout, CHUNK_BYTES * column.size // record_size(store.layout))

    folder.mkdir(exist_ok=True)
    segments = None
    for old in earlier.manifest.disk_tables if earlier else ():
        if earlier and old.segments and (old.names[0], old.shape) == (names[0], shape):
            segments = _share(scan, rows, earlier.folder / FOLDER, old.segments, folder)
    segments = segments or write_segment(folder, layout, scan())
    return DiskTable(
        names=names, shape=shape, initial=store.initial, rows=rows, segments=tuple(segments)
    )


class _TooDifferent(Exception):
    pass


def _share(
    scan: Scan, rows: int, source: Path, old: tuple[Segment, ...], folder: Path
) -> list[Segment] | None:
    """Link the earlier version's first segment, and write what differs from it, if that pays."""
    base, most = old[0], table_files.most_patched(rows)
    if segment_bytes(base) < table_files.WORTH_SHARING or not 0 <= rows - base.rows <= most:
        return None
    layout: Layout = base.layout
    patch: list[Segment] = []
    try:
        patch = write_segment(folder, layout, _differences(scan(), Reader(source, base), most))
        _link(base, source, folder)
    except (_TooDifferent, DamagedError, FileNotFoundError):
        # If it was the table that was damaged, writing it whole will say so.
        remove([base, *patch], folder)
        return None
    if patch and [segment.checksum for segment in old[1:]] == [patch[0].checksum]:
        try:
            _link(old[1], source, folder)
        except (DamagedError, FileNotFoundError):
            remove(old[1:], folder)
        else:
            remove(patch, folder)
            return list(old)
    return [base, *patch]


def _link(segment: Segment, source: Path, folder: Path) -> None:
    if damage := find_damage(source, segment):
        raise DamagedError(damage)
    share([segment], source, folder)


def _differences(batches: Iterator[Batch], base: Reader, most: int) -> Iterator[Batch]:
    """A patch cannot take a row away, so every id of `base` must be among the batches'."""
    met = changed = 0
    for batch in batches:
        places, prints = base.locate(batch.ids)
        differs = np.flatnonzero((places < 0) | (prints != batch.fingerprints))
        met, changed = met + int(np.count_nonzero(places >= 0)), changed + len(differs)
        if changed > most:
            raise _TooDifferent
        yield Batch(*(array[differs] for array in batch))  # type: ignore[arg-type]
    if met != base.segment.rows:
        raise _TooDifferent
