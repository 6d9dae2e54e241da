"""Data parallelism for a user's own model, with or without tables."""

import functools
import weakref
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import Tensor, nn

from outsize import cluster
from outsize.cluster.collectives import broadcast, exchange, gather_objects
from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables.handle import Handle, is_keyed, is_spread
from outsize.tables.keyed import KeyedStore
from outsize.tables.sharding import averaging, members
from outsize.tables.table import Table

Model = TypeVar("Model", bound=nn.Module)
_STARTING = "train.parallel()"


def parallel(model: Model) -> Model:
    """Make every worker train the same `model`, which is prepared in place and returned.

    Every worker calls this, and takes worker 0's parameters and buffers. From then on, when
    `backward()` returns, each gradient is the mean of the workers' and the buffers in the
    `state_dict` are worker 0's. So every worker must call `backward()` equally often, though it
    need not use the same parameters. Call this again after adding parameters.
    """
    _check(model)
    cluster.join()
    if cluster.size() == 1:
        return model
    tensors = [*model.named_parameters(), *model.named_buffers()]
    members.agree([_describe(name, tensor) for name, tensor in tensors], what=_STARTING)
    _check_can_stay_equal(model)
    sequel = functools.partial(_after_averaging, weakref.ref(model))
    for parameter in model.parameters():
        _take_from_first(parameter)
        averaging.enrol(parameter).sequel = sequel
    for buffer in model.buffers():
        _take_from_first(buffer)
    return model


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """Within it, gradients only accumulate. The next `backward()` outside averages them."""
    return members.paused(model.parameters())


def average_gradients(model: nn.Module) -> None:
    """Do now what the end of `backward()` does, in place of a `backward()` or after `no_sync`."""
    if own := members.among(model.parameters()):
        averaging.average(own)


def has_joint_lookups(model: nn.Module) -> bool:
    """Whether a forward pass, in the model's present mode, may need every worker to take part."""
    return any(
        is_spread(table.weight)
        or (table.training and is_keyed(table.weight))
        or (table.max_norm is not None and (table.training or torch.is_grad_enabled()))
        for table in model.modules()
        if isinstance(table, Table)
    )


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"the model must be a torch.nn.Module, not a {type(model).__name__}.")
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules()):
        raise ArgumentError(f"{_STARTING} replaces DistributedDataParallel. Pass the bare model.")


def _describe(name: str, tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ArgumentError(
            f'"{name}" has no values yet. Initialise the model, and run lazy modules once, before '
            f"{_STARTING}."
        )
    kind = f" of {tensor.store.kind}" if isinstance(tensor, Handle) else ""
    return f'"{name}"{kind} with shape {tuple(tensor.shape)} and {tensor.dtype}'


def _check_can_stay_equal(model: nn.Module) -> None:
    for name, part in model.named_modules():
        is_torchs = isinstance(part, nn.Embedding | nn.EmbeddingBag) and not isinstance(part, Table)
        if is_torchs and part.max_norm is not None:
            raise UnsupportedError(
                f'"{name}" is torch\'s table with max_norm, whose lookups would rewrite other rows '
                "on each worker. Import its class from outsize.tables."
            )


def _take_from_first(tensor: Tensor) -> None:
    if not isinstance(tensor, Handle):
        if tensor.layout is torch.strided:
            broadcast(tensor.data, 0, what=_STARTING)
    elif not tensor.store.is_spread:
        store, is_first = tensor.store, cluster.rank() == 0
        assert isinstance(store, KeyedStore)
        rows = store.rows()
        initial = gather_objects(store.initial, what=_STARTING)[0]
        keys = broadcast(rows.keys if is_first else None, 0, what=_STARTING)
        matrix = broadcast(rows.matrix if is_first else None, 0, what=_STARTING)
        del rows
        if not is_first:
            store.replace(keys, matrix, initial)


def _after_averaging(reference: "weakref.ref[nn.Module]") -> None:
    if (model := reference()) is None:
        return
    parts = list(model.modules())
    for part in parts:
        for name, held in part._parameters.items():
            if held is not None and id(held) not in members.by_identity and held.grad is not None:
                raise ArgumentError(
                    f'"{name}" of {type(part).__name__} was added or replaced after {_STARTING}, '
                    "so its gradient was not averaged. Call that again after such a change."
                )
    _share_buffers(parts)


def _share_buffers(parts: list[nn.Module]) -> None:
    """Give every worker worker 0's saved buffers, such as BatchNorm's running statistics."""
    places = [
        (part, name, buffer)
        for part in parts
        for name, buffer in part._buffers.items()
        if buffer is not None
        and buffer.layout is torch.strided
        and name not in part._non_persistent_buffers_set
    ]
    if not places:
        return
    what = "sharing worker 0's buffers"
    if cluster.rank() == 0:
        own = [buffer for _, _, buffer in places]
        exchange(dict.fromkeys(range(1, cluster.size()), own), [], what=what)
        return
    for (part, name, buffer), first in zip(places, exchange({}, [0], what=what)[0], strict=True):
        if first.shape != buffer.shape:
            setattr(part, name, first.clone())
        elif not torch.equal(first, buffer):
            buffer.data.copy_(first)  # Through `data`: a retained graph must not see a new version.
