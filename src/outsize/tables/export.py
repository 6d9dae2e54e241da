"""Present a model's tables to `torch.export` as plain tensors."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from outsize.tables.parameter import Handle, parameter, store_of
from outsize.tables.rows import Initial, Rows
from outsize.tables.stores.base import Store
from outsize.tables.stores.memory import build_index
from outsize.tables.table import Table


class TableTensors(NamedTuple):
    weight: Tensor
    pairs: Tensor | None = None  # the index of a keyed table
    keys: Tensor | None = None  # of its rows


@contextlib.contextmanager
def exportable(model: nn.Module) -> Iterator[list[TableTensors]]:
    """Yield every table's tensors, without copying them.

    Inside the context a keyed table's `weight` is its rows and its buffer `index` is its hash
    index. It then answers as in eval mode, and cannot be trained. A table that is spread over
    workers must have been given a `whole_weight`, and one on disk a stand-in.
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


def whole_weight(sharded: Tensor, matrix: Tensor, keys: Tensor | None) -> nn.Parameter:
    """A stand-in for a sharded weight in eval mode, over all its rows. It does not copy them."""
    pairs = None if keys is None else build_index(keys, len(keys))
    return parameter(_Gathered(Rows(matrix, pairs, keys), store_of(sharded).initial), False)


class _Gathered(Store):
    def __init__(self, rows: Rows, initial: Initial) -> None:
        super().__init__(rows.count if rows.keys is None else None, initial, None)
        self._rows = rows

    def rows(self) -> Rows:
        return self._rows
