"""Present a model's tables for a bundle: each whole, in one process, and as tensors to a graph.

`filed` and `gathered` write the tables that are not whole in memory to files, and put stand-ins
over those in their place. `exportable` then shows `torch.export` plain tensors. Among workers,
worker 0 does all that, and the others send it the rows that it asks for.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from outsize.cluster import averaging
from outsize.cluster.collectives import exchange, gather_objects
from outsize.cluster.membership import rank, size
from outsize.cluster.shared_folder import together
from outsize.errors import ArgumentError, BundleError, StorageError
from outsize.segments.records import Batch
from outsize.storage.checksums import Checksum
from outsize.storage.tensor_files import map_tensors, write_pieces
from outsize.tables.access import share_of
from outsize.tables.parameter import Handle, is_spread, parameter, store_of
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial, Rows
from outsize.tables.saved import Saved, SavedRows
from outsize.tables.stores.base import Store
from outsize.tables.stores.disk.store import DiskStore, disk_store
from outsize.tables.stores.memory import build_index
from outsize.tables.stores.read_only import FiledStore, stand_in
from outsize.tables.table import Table

_WHAT = "bundles.save()"
_CHUNK_BYTES = 16 << 20  # from all workers together

Scan = Callable[[], Iterator[Batch]]
"""Goes through a table's stored rows by ascending id, each time that it is called."""


class Written(NamedTuple):
    """A table that is in its file already."""

    name: str
    file: str
    checksum: Checksum
    tensor: Tensor  # mapped


class TableTensors(NamedTuple):
    """What a graph holds of one table."""

    weight: Tensor
    pairs: Tensor | None = None  # the index of a keyed table
    keys: Tensor | None = None  # of its rows


@contextlib.contextmanager
def exportable(model: nn.Module) -> Iterator[list[TableTensors]]:
    """Yield every table's tensors, without copying them.

    Inside the context a keyed table's `weight` is its rows and its buffer `index` is its hash
    index. It then answers as in eval mode, and cannot be trained. A table that is spread over
    workers must be `gathered`, and one on disk `filed`.
    """
    tensors: dict[int, TableTensors] = {}  # Tied tables stay tied.
    with contextlib.ExitStack() as undo:
        for table in model.modules():
            if not isinstance(table, Table):
                continue
            if not isinstance(weight := table.weight, Handle):
                tensors[id(weight)] = TableTensors(weight)
                continue
            assert not weight.store.is_spread
            assert not weight.store.is_paged
            rows = weight.store.rows()
            plain = nn.Parameter(rows.matrix, requires_grad=False)
            own = tensors.setdefault(id(weight), TableTensors(plain, rows.pairs, rows.keys))
            undo.callback(setattr, table, "weight", weight)
            table.weight = own.weight
            table.register_buffer("index", own.pairs)
            undo.callback(delattr, table, "index")
        yield list(tensors.values())


def _whole_weight(sharded: Tensor, matrix: Tensor, keys: Tensor | None) -> nn.Parameter:
    """A stand-in for a sharded weight in eval mode, over all its rows. It does not copy them."""
    pairs = None if keys is None else build_index(keys, len(keys))
    return parameter(_Gathered(Rows(matrix, pairs, keys), store_of(sharded).initial), False)


class _Gathered(Store):
    def __init__(self, rows: Rows, initial: Initial) -> None:
        super().__init__(rows.count if rows.keys is None else None, initial)
        self._rows = rows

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
def filed(
    model: nn.Module, write: Callable[[str, SavedRows, Scan], Saved]
) -> Iterator[dict[tuple[str, ...], SavedRows]]:
    """Have each on-disk table written, and meanwhile let `model` read it from those files.

    `write` gets the weight's name, a description that lacks only the segments, and the rows without
    their optimizer state. Yield what it returned, under all the names of each table.
    """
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
                on_disk=True,
                placement=Placement(),
                initial=store.initial,
                layout=shares[0].shape.layout,
                rows=sum(share.rows for share in shares),
                segments=(),
            )
            saved = write(name, whole, functools.partial(store.scan, shares))
            written[tuple(tables)], weight = saved.rows, stand_in(FiledStore(saved))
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
    return store.seal().described(store.length)


@contextlib.contextmanager
def gathered(
    model: nn.Module, folder: Path, file_name: Callable[[int], str]
) -> Iterator[list[Written]]:
    """Write each sharded table to its file, and meanwhile let `model` read it from there alone."""
    written: list[Written] = []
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
                entry, keys = _write(weight, name, folder, file_name(len(written)))
                stand_ins[id(weight)] = _whole_weight(weight, entry.tensor, keys)
                written.append(entry)
            undo.callback(setattr, table, "weight", weight)
            table.weight = stand_ins[id(weight)]
        yield written


def _write(weight: Tensor, name: str, folder: Path, file: str) -> tuple[Written, Tensor | None]:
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

    (folder / file).parent.mkdir(exist_ok=True)
    like = torch.empty(sum(counts), width, dtype=weight.dtype, device="meta")
    checksum = write_pieces(folder / file, name, like, pieces())
    entry = Written(name, file, checksum, map_tensors(folder / file)[name])
    return entry, None if keys is None else torch.cat(keys)


def _in_turn(parts: list[Tensor]) -> Tensor:
    """Undo the dealing of numbered rows."""
    rows = parts[0].new_empty(sum(map(len, parts)), parts[0].shape[1])
    for worker, part in enumerate(parts):
        rows[Placement(worker, len(parts)).share] = part
    return rows
