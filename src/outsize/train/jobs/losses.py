"""The loss that a job names."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outsize.errors import ArgumentError
from outsize.train.jobs.arguments import check_arguments
from outsize.train.jobs.keys import Loss
from outsize.train.jobs.references import resolve


def _cross_entropy(
    scores: Tensor,
    target: Tensor,
    *,
    weight: list[float] | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    return functional.cross_entropy(
        scores,
        target if target.shape == scores.shape else target.long(),
        None if weight is None else scores.new_tensor(weight),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )


def _like(output: Tensor, target: Tensor) -> Tensor:
    """Torch would broadcast a column against a row, and compare each sample with every other."""
    if not torch.is_tensor(output) or output.squeeze().shape != target.squeeze().shape:
        found = f"shape {tuple(output.shape)}" if torch.is_tensor(output) else type(output).__name__
        raise ArgumentError(
            f"the loss needs an output like the target, of shape {tuple(target.shape)}, but the "
            f"model gave {found}."
        )
    return target.reshape(output.shape).to(output.dtype)


def _binary_cross_entropy(scores: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(scores, _like(scores, target).clamp(min=0))


LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": lambda output, target: functional.mse_loss(output, _like(output, target)),
    "l1": lambda output, target: functional.l1_loss(output, _like(output, target)),
}


def make_loss(keys: Loss) -> Callable[[Any, Any], Tensor]:
    """A class is called with the section's further keys. A function gets them with every batch."""
    found: Callable[..., Any] = LOSSES.get(keys.name) or resolve(keys.name, "loss.name")
    is_class = inspect.isclass(found)
    check_arguments(found, keys.arguments, f'loss "{keys.name}"', after=0 if is_class else 2)
    if is_class:
        return found(**keys.arguments)  # type: ignore[no-any-return]
    return partial(found, **keys.arguments) if keys.arguments else found
