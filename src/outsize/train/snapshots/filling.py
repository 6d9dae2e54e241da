"""Fill a table of any kind from the shares that any number of workers saved of any kind."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.devices.choice import HOST, is_gpu
from outsize.storage.memory import GrowingTensor
from outsize.tables.disk.cold import own_records
from outsize.tables.disk.store import DiskStore, disk_store
from outsize.tables.handle import Handle
from outsize.tables.keyed import KeyedStore
from outsize.tables.placement import Placement, owners
from outsize.tables.rows import Initial, Rows
from outsize.tables.segments.chain import Chain
from outsize.tables.segments.files import FOLDER
from outsize.tables.segments.records import (
    Batch,
    Column,
    Layout,
    as_bytes,
    chunk_rows,
    fields,
    fingerprints,
    join,
)
from outsize.tables.shares import begin_loading, load_rows, share_of
from outsize.train.snapshots.manifest import SavedTable
from outsize.train.snapshots.tables import KEY, WEIGHT, facts

# Ids, and the values of each column.
_Rows = tuple[Tensor, dict[str, Tensor]]


class _OnGpu(NamedTuple):
    """Optimizer state beside a table on a GPU, which never grows."""

    tensor: Tensor


RowMemory = GrowingTensor | _OnGpu


def load_table(
    weight: Tensor, shares: Sequence[SavedTable], snapshot: Path, wanted: Iterable[str]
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
    weight: Tensor, shares: Sequence[SavedTable], folder: Path, layout: Layout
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
    store: DiskStore, shares: Sequence[SavedTable], folder: Path, layout: Layout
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
    shares: Sequence[SavedTable], folder: Path, wanted: Layout, placement: Placement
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
