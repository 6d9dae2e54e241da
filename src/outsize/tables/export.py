"""Present a model's tables to `torch.export` as plain tensors."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from outsize.tables.handle import Handle
from outsize.tables.table import Table


@contextlib.contextmanager
def exportable(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield every table's tensors by their names in `model`, without copying them.

    Inside the context a keyed table's `weight` is its rows and its buffer `index` is its hash
    index. It then answers as in eval mode, and cannot be trained.
    """
    tensors: dict[str, Tensor] = {}
    plain: dict[int, tuple[nn.Parameter, Tensor | None]] = {}  # Tied tables stay tied.
    with contextlib.ExitStack() as undo:
        for path, table in model.named_modules(remove_duplicate=False):
            if not isinstance(table, Table):
                continue
            if isinstance(handle := table.weight, Handle):
                assert not handle.store.is_spread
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
