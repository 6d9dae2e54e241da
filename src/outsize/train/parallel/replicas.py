"""The workers' replicas of a model: start them from worker 0's values, and train them as one."""

import functools
import weakref
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import Tensor, nn

from outsize import cluster
from outsize.cluster import averaging
from outsize.cluster.collectives import exchange
from outsize.cluster.membership import connect_gpus
from outsize.cluster.placement.splitting import is_split
from outsize.devices.choice import is_gpu
from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables.interface import (
    Table,
    average,
    check_can_stay_equal,
    enrol,
    is_table,
    store_of,
    take_from_first,
)
from outsize.torch_private import is_persistent, own_buffers, own_parameters
from outsize.train.parallel.batch_norm import is_joint, join_statistics, keep_statistics_apart
from outsize.train.placing import gpu_of

Model = TypeVar("Model", bound=nn.Module)
_STARTING = "train.parallel()"


def parallel(model: Model, *, sync_batch_norm: bool = True) -> Model:
    """Make every worker train the same `model`, which is prepared in place and returned.

    Every worker calls this, and takes worker 0's parameters and buffers. From then on, when
    `backward()` returns, each gradient is the mean of the workers' and the buffers in the
    `state_dict` are worker 0's. So every worker must call `backward()` equally often, though it
    need not use the same parameters. Call this again after adding parameters.

    Batch normalisation takes its statistics from all workers' samples, or without
    `sync_batch_norm` from each worker's own.
    """
    check_model(model)
    cluster.join()
    if cluster.size() == 1:
        return model
    tensors = [*model.named_parameters(), *model.named_buffers()]
    averaging.agree([_describe(name, tensor) for name, tensor in tensors], what=_STARTING)
    _check_can_stay_equal(model)
    if gpu := gpu_of(model):
        connect_gpus(gpu)
    sequel = functools.partial(_after_averaging, weakref.ref(model))
    for parameter in model.parameters():
        take_from_first(parameter, _STARTING)
        enrol(parameter).sequel = sequel
    for buffer in model.buffers():
        take_from_first(buffer, _STARTING)
    if sync_batch_norm:
        join_statistics(model)
    else:
        keep_statistics_apart(model)
    return model


def no_sync(model: nn.Module) -> AbstractContextManager[None]:
    """Within it, gradients only accumulate. The next `backward()` outside averages them."""
    return averaging.paused(model.parameters())


def average_gradients(model: nn.Module) -> None:
    """Do now what the end of `backward()` does, in place of a `backward()` or after `no_sync`."""
    if own := averaging.among(model.parameters()):
        average(own)


def needs_every_worker(model: nn.Module) -> bool:
    """Whether a forward pass, in the model's present mode, may need every worker to take part."""
    return any(map(is_joint, model.modules())) or any(
        table._needs_every_worker() for table in model.modules() if isinstance(table, Table)
    )


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"the model must be a torch.nn.Module, not a {type(model).__name__}.")
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules()):
        raise ArgumentError(f"{_STARTING} replaces DistributedDataParallel. Pass the bare model.")
    if is_split(model):
        raise UnsupportedError(
            f"a split model takes one batch on all workers, so {_STARTING} and train.fit, which "
            "give each a share, cannot train it. Write a loop of your own."
        )


def _describe(name: str, tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ArgumentError(
            f'"{name}" has no values yet. Initialise the model, and run lazy modules once, before '
            f"{_STARTING}."
        )
    kind = f" of {store_of(tensor).kind}" if is_table(tensor) else ""
    where = " on a GPU" if is_gpu(tensor.device) else ""
    return f'"{name}"{kind} with shape {tuple(tensor.shape)} and {tensor.dtype}{where}'


def _check_can_stay_equal(model: nn.Module) -> None:
    for name, part in model.named_modules():
        if isinstance(part, Table):
            check_can_stay_equal(name, part.weight)
        is_torchs = isinstance(part, nn.Embedding | nn.EmbeddingBag) and not isinstance(part, Table)
        if is_torchs and part.max_norm is not None:
            raise UnsupportedError(
                f'"{name}" is torch\'s table with max_norm, whose lookups would rewrite other rows '
                "on each worker. Import its class from outsize.tables."
            )


def _after_averaging(reference: "weakref.ref[nn.Module]") -> None:
    if (model := reference()) is None:
        return
    parts = list(model.modules())
    for part in parts:
        for name, held in own_parameters(part).items():
            if held is not None and id(held) not in averaging.by_identity and held.grad is not None:
                raise ArgumentError(
                    f'"{name}" of {type(part).__name__} was added or replaced after {_STARTING}, '
                    "so its gradient was not averaged. Call that again after such a change."
                )
    share_buffers(parts)


def share_buffers(parts: list[nn.Module]) -> None:
    """Only those that a `state_dict` holds: the others are caches, which may differ."""
    places = [
        (part, name, buffer)
        for part in parts
        for name, buffer in own_buffers(part).items()
        if buffer is not None and buffer.layout is torch.strided and is_persistent(part, name)
    ]
    if not places:
        return
    what = "sharing worker 0's buffers"
    if cluster.rank() == 0:
        own = [buffer for _, _, buffer in places]
        exchange(dict.fromkeys(range(1, cluster.size()), own), [], what=what)
        return
    for (part, name, buffer), first in zip(places, exchange({}, [0], what=what)[0], strict=True):
        first = first.to(buffer.device)
        if first.shape != buffer.shape:
            setattr(part, name, first.clone())
        elif not (buffer.is_cpu and torch.equal(first, buffer)):  # Comparing would await a GPU.
            buffer.data.copy_(first)  # Through `data`: a retained graph must not see a new version.
