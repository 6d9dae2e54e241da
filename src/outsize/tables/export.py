"""Present a model's tables for a bundle: each whole, in one process, and as tensors to a graph.

`made_whole` writes the tables that are not whole in memory to files, and puts stand-ins over those
in their place. `exportable` then shows `torch.export` plain tensors. Among workers,
worker 0 does all that, and the others send it the rows that it asks for.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from outsize.cluster import averaging
from outsize.cluster.collectives import exchange, gather_objects
from outsize.cluster.membership import rank, size
from outsize.cluster.shared_folder import together
from outsize.errors import ArgumentError, BundleError, StorageError
from outsize.tables.access import share_of
from outsize.tables.bundled import TableFiles, TableTensors
from outsize.tables.index import build_index
from outsize.tables.parameter import Handle, is_spread, parameter, store_of
from outsize.tables.placement import Placement
from outsize.tables.rows import Rows
from outsize.tables.saved import SavedRows
from outsize.tables.stores.base import Store
from outsize.tables.stores.disk.store import DiskStore, disk_store
from outsize.tables.stores.read_only import is_stand_in
from outsize.tables.table import Table

_WHAT = "bundles.save()"
_CHUNK_BYTES = 16 << 20  # from all workers together


@contextlib.contextmanager
def exportable(model: nn.Module) -> Iterator[list[TableTensors]]:
    """Yield every table's tensors, without copying them.

    Inside the context a keyed table's `weight` is its rows and its buffer `index` is its hash
    index. It then answers as in eval mode, and cannot be trained. The tables must have been
    `made_whole`.
    """
    tensors: dict[int, TableTensors] = {}  # Tied tables stay tied.
    with contextlib.ExitStack() as undo:
        for table in model.modules():
            if not isinstance(table, Table):
                continue
            undo.callback(delattr, table, "_exported")
            table._exported = store = store_of(table.weight)
            store.is_listed = False
            undo.callback(lambda t=table, s=store: setattr(t, "_is_listed", s.is_listed))  # type: ignore[misc]
            if not isinstance(weight := table.weight, Handle):
                tensors[id(weight)] = TableTensors(weight, is_exact=table._is_exact)
                continue
            assert not weight.store.is_spread
            assert not weight.store.is_paged
            rows = weight.store.rows()
            plain = nn.Parameter(rows.matrix, requires_grad=False)
            own = TableTensors(
                plain,
                rows.pairs,
                rows.keys,
                table._is_exact,
                weight.store.evicts,
                weight.store.erasures,
            )
            own = tensors.setdefault(id(weight), own)
            undo.callback(setattr, table, "weight", weight)
            table.weight = own.weight
            table.register_buffer("index", own.pairs)
            undo.callback(delattr, table, "index")
        yield list(tensors.values())


@contextlib.contextmanager
def as_packed(model: nn.Module, files: TableFiles) -> Iterator[None]:
    """Meanwhile, the tables that were packed after `exportable` answer from their files."""
    with contextlib.ExitStack() as undo:
        for path, table in model.named_modules(remove_duplicate=False):
            saved = files.packed.get(f"{path}.weight".removeprefix("."))
            if saved and isinstance(table, Table) and table._exported is None:
                undo.callback(setattr, table, "weight", table.weight)
                undo.callback(delattr, table, "_exported")
                undo.callback(delattr, table, "index")
                table._exported, table.weight = store_of(table.weight), files.open(saved)
                table.register_buffer("index", files.open_index(saved))
        yield


@contextlib.contextmanager
def rows_kept(table: nn.Embedding | nn.EmbeddingBag, ids: Tensor) -> Iterator[None]:
    """Undo what a lookup under `max_norm` does to these rows. The table may be torch's own."""
    if is_stand_in(table.weight):
        yield
        return

    def take() -> Tensor:
        if isinstance(table, Table):
            return table.take(ids)
        return table.weight.data.index_select(0, ids)

    rows = take()
    try:
        yield
    finally:
        # Only the changed ones, or a keyed table would gain the keys that it has not seen.
        changed = (take() != rows).any(dim=1)
        if not isinstance(table, Table):
            table.weight.data[ids[changed]] = rows[changed]
        elif changed.any():
            table.put(ids[changed], rows[changed])


def _whole_weight(sharded: Tensor, matrix: Tensor, keys: Tensor | None) -> nn.Parameter:
    """A stand-in for a sharded weight in eval mode, over all its rows. It does not copy them."""
    pairs = None if keys is None else build_index(keys)
    return parameter(_Gathered(Rows(matrix, pairs, keys), store_of(sharded)), False)


class _Gathered(Store):
    def __init__(self, rows: Rows, sharded: Store) -> None:
        super().__init__(sharded.length, sharded.initial)
        self._rows, self.usage, self.erasures = rows, sharded.usage, sharded.erasures

    def rows(self) -> Rows:
        return self._rows


@dataclasses.dataclass(frozen=True)
class _Order:
    """Send these of your rows of the table with this number. Everyone answers with a count."""

    table: int
    start: int = 0
    stop: int = 0


@dataclasses.dataclass(frozen=True)
class _Seal:
    """Write your changed rows of the on-disk table with this number, and name your segments."""

    table: int


def on_first_worker(write: Callable[[], Path], base: Path) -> Path:
    """Have worker 0 call `write`. Every worker gets its result, or an error."""
    if len(bases := set(gather_objects(str(base), what=_WHAT))) > 1:
        raise ArgumentError(
            f"the workers save one bundle together, but name {' and '.join(sorted(bases))}. "
            "Give all of them the same base_path."
        )
    if rank() == 0:
        try:
            folder = write()
        except Exception as error:
            gather_objects(f"{type(error).__name__}: {error}", what=_WHAT)
            raise
        gather_objects(folder, what=_WHAT)
        return folder
    while isinstance(word := gather_objects(None, what=_WHAT)[0], _Order | _Seal):
        if isinstance(word, _Order):
            _obey(word)
        else:
            with contextlib.suppress(StorageError):  # Worker 0 has it too, and will say so.
                _seal_together(word)
    if not isinstance(word, Path):
        raise BundleError(f"worker 0 could not save the bundle. {word}")
    return word


def _obey(order: _Order) -> list[list[Tensor]]:
    """On worker 0, return each worker's number of rows, the rows, and their keys if it has any."""
    share = share_of(averaging.find(order.table)[1])
    wanted = slice(order.start, order.stop)
    answer = [torch.tensor(len(share.matrix)), share.matrix[wanted]]
    if share.keys is not None:
        answer.append(share.keys[wanted])
    sources = range(size() if rank() == 0 else 0)
    answers = exchange({0: answer}, sources, what=f"sending rows for {_WHAT}")
    return [answers[source] for source in sources]


def _ask(order: _Order) -> list[list[Tensor]]:
    gather_objects(order, what=_WHAT)
    return _obey(order)


@contextlib.contextmanager
def made_whole(model: nn.Module, files: TableFiles) -> Iterator[dict[tuple[str, ...], SavedRows]]:
    """Write the on-disk and the sharded tables, and meanwhile let `model` read those files alone.

    Yield what was saved of the on-disk ones, under all the names of each.
    """
    with _filed(model, files) as saved, _gathered(model, files):
        yield saved


@contextlib.contextmanager
def _filed(model: nn.Module, files: TableFiles) -> Iterator[dict[tuple[str, ...], SavedRows]]:
    tied: dict[DiskStore, dict[str, Table]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Table) and (store := disk_store(module.weight)):
            tied.setdefault(store, {})[f"{path}.weight".removeprefix(".")] = module
    written = {}
    with contextlib.ExitStack() as undo:
        for store, tables in tied.items():
            name, first = next(iter(tables.items()))
            shares = _seal(first.weight)
            whole = SavedRows(
                length=store.length,
                dtype=shares[0].dtype,
                on_disk=True,
                placement=Placement(),
                initial=store.initial,
                layout=shares[0].shape.layout,
                erasures=store.erasures,
                rows=sum(share.rows for share in shares),
            )
            scan = functools.partial(store.records_of, shares)
            saved = files.add_scanned(
                name, whole, scan, is_exact=first._is_exact, evicts=store.evicts
            )
            written[tuple(tables)], weight = saved, files.open(saved)
            for table in tables.values():
                undo.callback(setattr, table, "weight", table.weight)
                table.weight = weight
        yield written


def _seal(weight: Tensor) -> list[SavedRows]:
    """Put every row of an on-disk table into its segments, which all its workers see."""
    if not is_spread(weight):
        return [_seal_own(weight)]
    gather_objects(order := _Seal(averaging.by_identity[id(weight)].number), what=_WHAT)
    return _seal_together(order)


def _seal_together(order: _Seal) -> list[SavedRows]:
    weight = averaging.find(order.table)[1]
    return together(lambda: _seal_own(weight), subject="a sharded table", what=_WHAT)


def _seal_own(weight: Tensor) -> SavedRows:
    store = disk_store(weight)
    assert store is not None
    return store.seal()


@contextlib.contextmanager
def _gathered(model: nn.Module, files: TableFiles) -> Iterator[None]:
    stand_ins: dict[int, nn.Parameter] = {}  # Tied tables stay tied.
    spread = [
        (path, table, table.weight)
        for path, table in model.named_modules()
        if isinstance(table, Table) and is_spread(table.weight)
    ]
    with contextlib.ExitStack() as undo:
        for path, table, weight in spread:
            if id(weight) not in stand_ins:
                name = f"{path}.weight".removeprefix(".")
                stand_ins[id(weight)] = _whole_weight(weight, *_write(weight, name, files))
            undo.callback(setattr, table, "weight", weight)
            table.weight = stand_ins[id(weight)]
        yield


def _write(weight: Tensor, name: str, files: TableFiles) -> tuple[Tensor, Tensor | None]:
    number, width = averaging.by_identity[id(weight)].number, weight.shape[1]
    counts = [int(answer[0]) for answer in _ask(_Order(number))]
    step = max(_CHUNK_BYTES // (size() * width * weight.itemsize), 1)
    keys = None if share_of(weight).keys is None else [torch.empty(0, dtype=torch.int64)]

    def pieces() -> Iterator[Tensor]:
        for start in range(0, max(counts), step):
            answers = _ask(_Order(number, start, start + step))
            parts = [answer[1] for answer in answers]
            if keys is None:
                yield _in_turn(parts)
            else:
                keys.append(torch.cat([answer[2] for answer in answers]))
                yield from parts

    like = torch.empty(sum(counts), width, dtype=weight.dtype, device="meta")
    matrix = files.place(name, like, pieces())
    return matrix, None if keys is None else torch.cat(keys)


def _in_turn(parts: list[Tensor]) -> Tensor:
    """Undo the dealing of numbered rows."""
    rows = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1])
    for worker, part in enumerate(parts):
        rows[Placement(worker, len(parts)).share] = part
    return rows
