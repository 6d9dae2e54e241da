"""Save a table's rows and their optimizer state as a chain of segments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from outsize import cluster
from outsize.tables.disk.store import DiskStore, disk_store
from outsize.tables.handle import Handle
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial
from outsize.tables.segments import changes
from outsize.tables.segments.files import FOLDER, Segment, add_parity, share
from outsize.tables.segments.records import Column, Layout
from outsize.tables.shares import share_of
from outsize.train.snapshots.manifest import SavedTable

WEIGHT, KEY = "weight", "key"


class State(NamedTuple):
    """Optimizer state with an entry for each row, and what a new row's entry starts as."""

    tensor: Tensor
    fill: float = 0.0


def facts(weight: Tensor) -> tuple[int | None, Placement, Initial | None]:
    """The whole table's length, this worker's place in it, and how rows start."""
    if not isinstance(weight, Handle):
        return len(weight), Placement(), None
    return weight.store.length, weight.store.placement or Placement(), weight.store.initial


def _columns(weight: Tensor, state: Mapping[str, State]) -> tuple[Layout, list[Tensor]]:
    """A keyed table's records go by their place, which keeps their order and needs no sorting."""
    columns = {WEIGHT: State(weight.detach()), **state}
    if isinstance(weight, Handle):
        own = share_of(weight)
        columns |= {WEIGHT: State(own.matrix)} | (
            {} if own.keys is None else {KEY: State(own.keys)}
        )
    layout = tuple(Column.of(name, *column) for name, column in columns.items())
    return layout, [column.tensor for column in columns.values()]


def identity(weight: Tensor, state: Mapping[str, State]) -> object:
    """Equal on the workers that hold the same rows, of which only one need save them."""
    if facts(weight)[1].workers > 1 or disk_store(weight):
        return cluster.rank()
    layout, columns = _columns(weight, state)
    return facts(weight), layout, changes.digest(layout, columns)


def save_table(
    weight: Tensor,
    state: Mapping[str, State],
    snapshot: Path,
    earlier: tuple[Path, SavedTable] | None,
) -> SavedTable:
    """Write what has changed since the `earlier` snapshot, and share the rest with it."""
    if store := disk_store(weight):
        return _share_files(store, snapshot, earlier)
    length, placement, initial = facts(weight)
    layout, columns = _columns(weight, state)
    first, step = (0, 1) if length is None else placement
    numbering = range(first, first + len(columns[0]) * step, step)
    base: tuple[Path, Sequence[Segment]] | None = None
    if earlier is not None:
        folder, old = earlier
        is_alike = (old.length, old.placement, old.on_disk) == (length, placement, False)
        if is_alike and old.rows <= len(columns[0]):
            base = folder / FOLDER, old.segments
    segments = changes.write_changes(snapshot / FOLDER, layout, columns, numbering, base)
    return SavedTable(
        length=length,
        on_disk=False,
        placement=placement,
        initial=initial,
        layout=layout,
        rows=len(columns[0]),
        segments=tuple(segments),
    )


def _share_files(
    store: DiskStore, snapshot: Path, earlier: tuple[Path, SavedTable] | None
) -> SavedTable:
    """If the table is on another file system, what the earlier snapshot has is not copied again."""
    sealed = store.seal()
    known = {segment.name for segment in earlier[1].segments} if earlier else set()
    for segment in sealed.segments:
        source = store.segments_folder
        if earlier and segment.name in known:
            folder = earlier[0] / FOLDER
            source = folder if all((folder / name).exists() for name in segment.sizes()) else source
        share([segment], source, snapshot / FOLDER)
        add_parity(segment, snapshot / FOLDER)
    return SavedTable(length=store.length, on_disk=True, **dict(sealed))
