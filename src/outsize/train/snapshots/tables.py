"""Save a table's rows and their optimizer state as a chain of segments, and load them from some."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from outsize.storage.memory import GrowingTensor
from outsize.tables.handle import Handle
from outsize.tables.placement import Placement, owners
from outsize.tables.rows import Initial
from outsize.tables.segments import changes
from outsize.tables.segments.chain import Chain
from outsize.tables.segments.files import FOLDER, Segment
from outsize.tables.segments.records import Column, Ids, Layout, fields
from outsize.tables.shares import begin_loading, load_rows, share_of
from outsize.train.snapshots.manifest import SavedTable

WEIGHT, KEY = "weight", "key"


def facts(weight: Tensor) -> tuple[int | None, Placement, Initial | None]:
    """The whole table's length, this worker's place in it, and how rows start."""
    if not isinstance(weight, Handle):
        return len(weight), Placement(), None
    return weight.store.length, weight.store.placement or Placement(), weight.store.initial


def _columns(weight: Tensor, state: Mapping[str, Tensor]) -> tuple[Layout, list[Tensor]]:
    """A keyed table's records go by their place, which keeps their order and needs no sorting."""
    columns = {WEIGHT: weight.detach(), **state}
    if isinstance(weight, Handle):
        share = share_of(weight)
        columns |= {WEIGHT: share.matrix} | ({} if share.keys is None else {KEY: share.keys})
    return tuple(Column.of(*column) for column in columns.items()), list(columns.values())


def identity(weight: Tensor, state: Mapping[str, Tensor]) -> object:
    """Equal on the workers that hold the same rows, of which only one need save them."""
    if facts(weight)[1].workers > 1:
        return facts(weight)
    layout, columns = _columns(weight, state)
    return facts(weight), layout, changes.digest(layout, columns)


def save_table(
    weight: Tensor,
    state: Mapping[str, Tensor],
    snapshot: Path,
    earlier: tuple[Path, SavedTable] | None,
) -> SavedTable:
    """Write what has changed since the `earlier` snapshot, and share the rest with it."""
    length, placement, initial = facts(weight)
    layout, columns = _columns(weight, state)
    first, step = (0, 1) if length is None else placement

    def numbering(start: int, stop: int) -> Ids:
        return np.arange(first + start * step, first + stop * step, step)

    base: tuple[Path, Sequence[Segment]] | None = None
    if earlier is not None:
        folder, old = earlier
        if (old.length, old.placement) == (length, placement) and old.rows <= len(columns[0]):
            base = folder / FOLDER, old.segments
    segments = changes.write_changes(snapshot / FOLDER, layout, columns, numbering, base)
    return SavedTable(
        length=length,
        placement=placement,
        initial=initial,
        layout=layout,
        rows=len(columns[0]),
        segments=tuple(segments),
    )


def load_table(
    weight: Tensor, shares: Sequence[SavedTable], snapshot: Path, wanted: Iterable[str]
) -> dict[str, GrowingTensor]:
    """Load this worker's rows, from the shares of any number of workers.

    Return the `wanted` columns of optimizer state, lined up with the rows.
    """
    length, placement, _ = facts(weight)
    shares = [share for share in shares if share.placement == placement] or shares
    saved = {column.name: column for share in shares for column in share.layout}
    layout = tuple(saved[name] for name in (WEIGHT, KEY, *wanted) if name in saved)
    begin_loading(weight, shares[0].initial)
    count = 0 if length is None else len(range(placement.rank, length, placement.workers))
    state = {
        column.name: GrowingTensor(
            (count, *column.shape), column.torch_dtype, "the optimizer's state", grows=not count
        )
        for column in layout
        if column.name not in (WEIGHT, KEY)
    }
    for ids, values in _own_rows(shares, snapshot, layout, placement):
        if length is None:
            _, places = load_rows(weight, ids, values[WEIGHT])
            count += len(ids)
        else:
            places = ids // placement.workers
            matrix = share_of(weight).matrix if isinstance(weight, Handle) else weight.detach()
            matrix[places] = values[WEIGHT].to(matrix)
        for name, memory in state.items():
            memory.resize(count)
            memory.tensor[places] = values[name]
    torch.autograd.graph.increment_version(weight)
    return state


def _own_rows(
    shares: Sequence[SavedTable], snapshot: Path, layout: Layout, placement: Placement
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    for share in shares:
        for batch in Chain.open(snapshot / FOLDER, share.segments).scan(layout):
            columns = zip(layout, fields(batch.records, layout), strict=True)
            values = {column.name: column.tensor(field) for column, field in columns}
            ids = values.pop(KEY, torch.from_numpy(batch.ids))
            if share.placement != placement:
                own = owners(ids, placement.workers, keyed=share.length is None) == placement.rank
                ids, values = ids[own], {name: value[own] for name, value in values.items()}
            if len(ids):
                yield ids, values
