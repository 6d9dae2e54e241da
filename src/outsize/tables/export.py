"""Present a model's tables to `torch.export` as plain tensors."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from outsize.errors import UnsupportedError
from outsize.tables.handle import Handle, parameter, store_of
from outsize.tables.keyed import build_index
from outsize.tables.rows import Initial, Rows
from outsize.tables.stores import Store
from outsize.tables.table import Table


@contextlib.contextmanager
def exportable(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield every table's tensors by their names in `model`, without copying them.

    Inside the context a keyed table's `weight` is its rows and its buffer `index` is its hash
    index. It then answers as in eval mode, and cannot be trained. A table that is spread over
    workers must have been given a `whole_weight`.
    """
    tensors: dict[str, Tensor] = {}
    plain: dict[int, tuple[nn.Parameter, Tensor | None]] = {}  # Tied tables stay tied.
    with contextlib.ExitStack() as undo:
        for path, table in model.named_modules(remove_duplicate=False):
            if not isinstance(table, Table):
                continue
            if isinstance(handle := table.weight, Handle):
                assert not handle.store.is_spread
                if handle.store.is_paged:
                    raise UnsupportedError("an on-disk table cannot be exported.")
                rows = handle.store.rows()
                own = (nn.Parameter(rows.matrix, requires_grad=False), rows.pairs)
                weight, pairs = plain.setdefault(id(handle), own)
                undo.callback(setattr, table, "weight", handle)
                table.weight = weight
                table.register_buffer("index", pairs)
                undo.callback(delattr, table, "index")
            prefix = f"{path}." if path else ""
            tensors[f"{prefix}weight"] = table.weight
            if (index := table._buffers.get("index")) is not None:
                tensors[f"{prefix}index"] = index
        yield tensors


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
