"""Use the caller's model for a while, and hand it back as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from outsize.tables import EmbeddingBagCollection
from outsize.tables.serving.sources import source_of
from outsize.tables.table import Table

# Counters and statistics are small. A larger buffer is a table or a constant.
_STATE_BYTES = 1 << 20


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and data parallelism, which hide its arguments' names."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def call_repeatably(function: Any, args: tuple[Any, ...]) -> Any:
    """Call on copies of `args`, with the same random numbers each time and no gradients."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return function(*pytree.tree_map_only(torch.Tensor, torch.clone, args))


def call_untouched(model: nn.Module, args: tuple[Any, ...]) -> Any:
    """Call `model`, and undo what even eval mode writes: buffers, and rows under `max_norm`."""
    with torch.no_grad(), contextlib.ExitStack() as undo:

        def keep_rows(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            for table, ids in _lookups(module, args, kwargs):
                if table.max_norm is not None and not source_of(table.weight):
                    undo.callback(_restore_rows, table, ids, _take(table, ids))

        for module in model.modules():
            if isinstance(module, EmbeddingBagCollection) or (
                isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
            ):
                undo.enter_context(module.register_forward_pre_hook(keep_rows, with_kwargs=True))
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.layout == torch.strided and buffer.nbytes <= _STATE_BYTES:
                    undo.callback(_restore_buffer, module, name, buffer, buffer.clone())
        # An output may be a view of a buffer that is about to be restored.
        return pytree.tree_map_only(torch.Tensor, torch.clone, call_repeatably(model, args))


def _lookups(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Any, torch.Tensor]]:
    """The tables that this call of a table or a collection reads, with their ids."""
    if not isinstance(module, EmbeddingBagCollection):
        yield module, (args[0] if args else kwargs["input"]).flatten()
        return
    for name, given in (args[0] if args else kwargs["inputs"]).items():
        if name in module:
            yield module[name], (given if torch.is_tensor(given) else given[0]).flatten()


def _take(table: Any, ids: torch.Tensor) -> torch.Tensor:
    return table.take(ids) if isinstance(table, Table) else table.weight.data.index_select(0, ids)


def _restore_rows(table: Any, ids: torch.Tensor, rows: torch.Tensor) -> None:
    # Only the changed ones, or a keyed table would gain the keys that it has not seen.
    changed = (_take(table, ids) != rows).any(dim=1)
    if not isinstance(table, Table):
        table.weight.data[ids[changed]] = rows[changed]
    elif changed.any():
        table.put(ids[changed], rows[changed])


def _restore_buffer(
    module: nn.Module, name: str, buffer: torch.Tensor, values: torch.Tensor
) -> None:
    if getattr(module, name) is not buffer:
        setattr(module, name, buffer)
    if not torch.equal(buffer, values):
        # Through `data`, or a backward pass that is still to come would see a newer version.
        buffer.data.copy_(values)
