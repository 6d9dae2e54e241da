"""Save a table's rows and their optimizer state as segments, and fill any table from any such."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from outsize import cluster
from outsize.devices.choice import HOST, is_gpu
from outsize.segments import changes, files
from outsize.segments.chain import Chain
from outsize.segments.files import FOLDER, Segment, add_parity
from outsize.segments.records import (
    Batch,
    Column,
    Layout,
    as_bytes,
    chunk_rows,
    fields,
    fingerprints,
    join,
)
from outsize.storage.memory import GrowingTensor
from outsize.tables.access import begin_loading, load_rows, share_of
from outsize.tables.parameter import Handle
from outsize.tables.placement import Placement, owners
from outsize.tables.rows import Initial, Rows
from outsize.tables.stores.disk.pager import own_records
from outsize.tables.stores.disk.store import DiskStore, disk_store
from outsize.tables.stores.memory import KeyedStore

WEIGHT, KEY = "weight", "key"
# Ids, and the values of each column.
_Rows = tuple[Tensor, dict[str, Tensor]]


class SavedRows(BaseModel, frozen=True):
    """One worker's rows of a table, with their optimizer state."""

    length: int | None
    """Of the whole table; None if it is keyed."""
    on_disk: bool = False
    """If so, records go by id even if it is keyed, and rows that never changed may be absent."""
    placement: Placement
    initial: Initial | None
    layout: Layout
    rows: int
    segments: tuple[Segment, ...]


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


def table_identity(weight: Tensor, state: Mapping[str, State]) -> object:
    """Equal on the workers that hold the same rows, of which only one need save them."""
    if facts(weight)[1].workers > 1 or disk_store(weight):
        return cluster.rank()
    layout, columns = _columns(weight, state)
    return facts(weight), layout, changes.digest(layout, columns)


def save_table(
    weight: Tensor,
    state: Mapping[str, State],
    snapshot: Path,
    earlier: tuple[Path, SavedRows] | None,
) -> SavedRows:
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
    return SavedRows(
        length=length,
        on_disk=False,
        placement=placement,
        initial=initial,
        layout=layout,
        rows=len(columns[0]),
        segments=tuple(segments),
    )


def _share_files(
    store: DiskStore, snapshot: Path, earlier: tuple[Path, SavedRows] | None
) -> SavedRows:
    """If the table is on another file system, what the earlier snapshot has is not copied again."""
    sealed = store.seal()
    known = {segment.name for segment in earlier[1].segments} if earlier else set()
    for segment in sealed.segments:
        source = store.segments_folder
        if earlier and segment.name in known:
            folder = earlier[0] / FOLDER
            source = folder if all((folder / name).exists() for name in segment.sizes()) else source
        files.share([segment], source, snapshot / FOLDER)
        add_parity(segment, snapshot / FOLDER)
    return SavedRows(length=store.length, on_disk=True, **dict(sealed))


class _OnGpu(NamedTuple):
    """Optimizer state beside a table on a GPU, which never grows."""

    tensor: Tensor


RowMemory = GrowingTensor | _OnGpu


def load_table(
    weight: Tensor, shares: Sequence[SavedRows], snapshot: Path, wanted: Iterable[str]
) -> dict[str, RowMemory]:
    """Load this worker's rows. Return the `wanted` optimizer state, unless the table keeps it."""
    placement = facts(weight)[1]
    shares = [share for share in shares if share.placement == placement] or shares
    saved = {column.name: column for share in shares for column in share.layout}
    own = saved[WEIGHT]._replace(dtype=str(weight.dtype).removeprefix("torch."))
    layout = (own, *(saved[name] for name in wanted if name in saved))
    store = disk_store(weight)
    # On disk the seed changes with the rows, or a load that fails would leave a mix to be flushed.
    begin_loading(weight, None if store else shares[0].initial)
    torch.autograd.graph.increment_version(weight)
    if store:
        _into_files(store, shares, snapshot / FOLDER, layout)
        return {}
    return _into_memory(weight, shares, snapshot / FOLDER, layout)


def _into_memory(
    weight: Tensor, shares: Sequence[SavedRows], folder: Path, layout: Layout
) -> dict[str, RowMemory]:
    length, placement, _ = facts(weight)
    count = 0 if length is None else placement.count(length)
    if isinstance(store := getattr(weight, "store", None), KeyedStore):
        dealt_among = 1 if shares[0].placement == placement else placement.workers
        store.reserve(sum(share.rows for share in shares) // dealt_among)
    state = {column.name: _zeros(count, column, weight.device) for column in layout[1:]}
    if count and shares[0].on_disk and shares[0].initial:  # It saved only the rows that changed.
        _draw(shares[0].initial, _matrix(weight), placement, chunk_rows(layout[:1]))
        for column in (column for column in layout[1:] if column.fill):
            state[column.name].tensor.fill_(column.fill)
    for ids, values in _own_rows(shares, folder, layout, placement):
        if length is None:
            _, places = load_rows(weight, ids, values[WEIGHT])
            count += len(ids)
        else:
            places = ids // placement.workers
            _put(_matrix(weight), places, values[WEIGHT])
        for name, memory in state.items():
            if isinstance(memory, GrowingTensor):
                memory.resize(count)
            _put(memory.tensor, places, values[name])
    return state


def _matrix(weight: Tensor) -> Tensor:
    return share_of(weight).matrix if isinstance(weight, Handle) else weight.detach()


def _zeros(count: int, column: Column, device: torch.device) -> RowMemory:
    shape, dtype = (count, *column.shape), column.torch_dtype
    if is_gpu(device):
        return _OnGpu(torch.zeros(shape, dtype=dtype, device=device))
    return GrowingTensor(shape, dtype, "the optimizer's state", grows=not count)


def _draw(initial: Initial, matrix: Tensor, placement: Placement, step: int) -> None:
    """On the host, so that the bits are the saved table's wherever `matrix` lies."""
    for start in range(0, len(matrix), step):
        target = matrix[start : start + step]
        drawn = target if target.is_cpu else torch.empty_like(target, device=HOST)
        first = start * placement.workers + placement.rank
        initial.fill(Rows(drawn, numbering=(first, placement.workers)))
        target.copy_(drawn)


def _put(matrix: Tensor, places: Tensor, values: Tensor) -> None:
    """`places` ascend. A run of them is one copy."""
    first, last = int(places[0]), int(places[-1])
    if last - first + 1 == len(places):
        matrix[first : last + 1].copy_(values)
    else:
        matrix[places.to(matrix.device)] = values.to(matrix.device)


def _into_files(
    store: DiskStore, shares: Sequence[SavedRows], folder: Path, layout: Layout
) -> None:
    first, is_keyed = shares[0], store.length is None
    initial = first.initial or store.initial
    if is_keyed and not first.on_disk:
        runs = ([_sorted(rows)] for rows in _own_rows(shares, folder, layout, store.here))
        store.replace(runs, layout, initial)
    elif first.placement == store.here and first.layout[0] == layout[0]:
        store.adopt(first.segments, first.rows, folder, layout, initial)
    else:
        segments = [segment for share in shares for segment in share.segments]
        records = own_records(folder, segments, layout, store.here, keyed=is_keyed)
        store.replace([records], layout, initial)


def _sorted(rows: _Rows) -> Batch:
    ids, columns = rows[0].numpy(), [as_bytes(values) for values in rows[1].values()]
    order = np.argsort(ids)
    return Batch(ids[order], join(columns, order), fingerprints(columns, order))


def _own_rows(
    shares: Sequence[SavedRows], folder: Path, wanted: Layout, placement: Placement
) -> Iterator[_Rows]:
    for share in shares:
        layout = (*wanted, *(column for column in share.layout if column.name == KEY))
        for batch in Chain.open(folder, share.segments).scan(layout):
            columns = zip(layout, fields(batch.records, layout), strict=True)
            values = {column.name: column.tensor(field) for column, field in columns}
            ids = values.pop(KEY, torch.from_numpy(batch.ids))
            if share.placement != placement:
                own = owners(ids, placement.workers, keyed=share.length is None) == placement.rank
                ids, values = ids[own], {name: value[own] for name, value in values.items()}
            if len(ids):
                yield ids, values
