"""Save among workers: worker 0 writes the bundle, and the others send it the rows it asks for."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from outsize.bundles.table_files import Written, table_file
from outsize.cluster import members
from outsize.cluster.collectives import exchange, gather_objects
from outsize.cluster.membership import rank, size
from outsize.cluster.shared_folder import together
from outsize.errors import ArgumentError, BundleError, StorageError
from outsize.storage.tensor_files import map_tensors, write_pieces
from outsize.tables.access import share_of
from outsize.tables.export import whole_weight
from outsize.tables.parameter import is_spread
from outsize.tables.stores.disk.manifest import SavedShare
from outsize.tables.stores.disk.store import disk_store
from outsize.tables.table import Table

_WHAT = "bundles.save()"
_CHUNK_BYTES = 16 << 20  # from all workers together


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
    share = share_of(members.find(order.table)[1])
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


def seal(weight: Tensor) -> list[SavedShare]:
    """Put every row of an on-disk table into its segments, which all its workers see."""
    if not is_spread(weight):
        return [_seal_own(weight)]
    gather_objects(order := _Seal(members.by_identity[id(weight)].number), what=_WHAT)
    return _seal_together(order)


def _seal_together(order: _Seal) -> list[SavedShare]:
    weight = members.find(order.table)[1]
    return together(lambda: _seal_own(weight), subject="a sharded table", what=_WHAT)


def _seal_own(weight: Tensor) -> SavedShare:
    store = disk_store(weight)
    assert store is not None
    return store.seal()


@contextlib.contextmanager
def gathered(model: nn.Module, folder: Path) -> Iterator[list[Written]]:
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
                entry, keys = _write(weight, name, folder, table_file(len(written)))
                stand_ins[id(weight)] = whole_weight(weight, entry.tensor, keys)
                written.append(entry)
            undo.callback(setattr, table, "weight", weight)
            table.weight = stand_ins[id(weight)]
        yield written


def _write(weight: Tensor, name: str, folder: Path, file: str) -> tuple[Written, Tensor | None]:
    number, width = members.by_identity[id(weight)].number, weight.shape[1]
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
        rows[worker :: len(parts)] = part
    return rows
