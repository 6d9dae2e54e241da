"""Warn of parameters that each worker trains apart, which nothing else would reveal."""

import functools
import warnings
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from outsize.tables.sharding import members

_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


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
