"""Find parameters that drift apart between the workers, which nothing else would reveal."""

import functools
import warnings
import weakref

import torch
import xxhash
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from outsize.cluster.collectives import gather_objects
from outsize.errors import ClusterError
from outsize.storage.tensor_files import tensor_bytes
from outsize.tables.handle import Handle, is_spread
from outsize.tables.sharding import members

_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_writes_before = 0  # when the copies were last seen to be equal


def _copies() -> dict[int, Tensor]:
    """By number, the trained parameters that every worker holds whole."""
    held = ((member.number, member.parameter()) for member in list(members.by_identity.values()))
    return {n: p for n, p in held if p is not None and p.requires_grad and not is_spread(p)}


def writes() -> int:
    """How often this worker has changed its copies. If all have alike, they are not compared."""
    return sum(parameter._version for parameter in _copies().values()) - _writes_before


def compare_copies() -> None:
    """Every worker calls this, when their `writes` differ."""
    global _writes_before
    own = _copies()
    digests = gather_objects({n: _digest(p) for n, p in own.items()}, what="comparing parameters")
    for rank, other in enumerate(digests):
        for number in sorted(other.keys() & digests[0].keys() & own.keys()):
            if other[number] != digests[0][number]:
                raise ClusterError(
                    f"a parameter of shape {tuple(own[number].shape)} differs between workers 0 "
                    f"and {rank}, since one has changed it alone. Every worker must take each "
                    "optimizer step, and make each put, add or load of an unsharded table."
                )
    _writes_before += writes()


def _digest(parameter: Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    values = parameter.store.rows().matrix if isinstance(parameter, Handle) else parameter
    for chunk in tensor_bytes(values.detach()):
        digest.update(chunk)
    return digest.digest()


@functools.cache
def watch_optimizers() -> None:
    """From now on, look at every optimizer's first step."""
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or optimizer in _checked:
        return
    _checked.add(optimizer)
    strays = [
        parameter
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and id(parameter) not in members.by_identity
    ]
    if strays:
        warnings.warn(
            f"{len(strays)} of this {type(optimizer).__name__}'s parameters, the first with shape "
            f"{tuple(strays[0].shape)}, will drift apart between the workers, unless you average "
            "their gradients yourself. Pass their model to outsize.train.parallel, and again "
            "after copying it or replacing its parameters.",
            stacklevel=3,
        )
