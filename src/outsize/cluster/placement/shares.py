"""Keep torch's tools that judge all gradients together from judging by one worker's share.

A share is ordinary tensors, and these tools have no hooks, so a process that splits wraps them.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from outsize.cluster.collectives import gather_objects
from outsize.errors import UnsupportedError

_MODELS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def guard_share(model: nn.Module) -> None:
    _MODELS.add(model)
    _refuse_clipping()
    _share_overflows()


def _parameters() -> Iterator[Tensor]:
    return (parameter for model in _MODELS for parameter in model.parameters())


@functools.cache
def _refuse_clipping() -> None:
    """It cannot be made right: nothing tells whether the others are clipping the same thing."""
    clipping: Any = nn.utils.clip_grad
    total_norm = clipping._get_total_norm

    def checked(gradients: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        given = set(map(id, gradients))
        if any(id(parameter.grad) in given for parameter in _parameters()):
            raise UnsupportedError(
                "torch's clip_grad_norm_ would see only this worker's share of a split model. "
                "Call cluster.clip_grad_norm_(model, max_norm) on every worker."
            )
        return total_norm(gradients, *args, **kwargs)

    clipping._get_total_norm = checked


@functools.cache
def _share_overflows() -> None:
    """Or one worker would skip a step alone, and then unscale by another scale than the loss's."""
    scaler: Any = torch.amp.GradScaler
    unscale = scaler._unscale_grads_

    def shared(self: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        found = unscale(self, optimizer, *args, **kwargs)
        given = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(parameter) in given for parameter in _parameters()):
            anywhere = any(gather_objects(any(found.values()), what="GradScaler's step"))
            for flag in found.values():
                flag.fill_(anywhere)
        return found

    scaler._unscale_grads_ = shared
