"""The loss that a job names."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outsize.errors import ArgumentError
from outsize.train.jobs.keys import Loss
from outsize.train.jobs.references import check_arguments, resolve

_SMOOTH = 1e-5


def _cross_entropy(
    scores: Tensor,
    target: Tensor,
    *,
    weight: list[float] | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if not torch.is_tensor(scores) or scores.ndim < 2:
        raise ArgumentError(
            "cross_entropy needs scores of the classes along axis 1, but the model gave "
            f"{_spelled(scores)}. For one logit, use binary_cross_entropy."
        )
    classes = scores.shape[1]
    if weight is not None and len(weight) != classes:
        raise ArgumentError(f"loss.weight has {len(weight)} values for {classes} classes.")
    is_void = False
    if target.shape != scores.shape:
        target = target.long()
        counted = target[target != ignore_index]
        is_void = not len(counted)
        if len(wrong := counted[(counted < 0) | (counted >= classes)]):
            raise ArgumentError(
                f"a target is {int(wrong[0])}, but the model scores the classes 0 to "
                f"{classes - 1}. Give it more outputs, or set loss.ignore_index."
            )
    loss = functional.cross_entropy(
        scores,
        target,
        None if weight is None else scores.new_tensor(weight, dtype=_exact(scores)),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return scores.sum() * 0 if is_void and loss.isnan() else loss


def _dice_cross_entropy(
    scores: Tensor,
    target: Tensor,
    *,
    weight: list[float] | None = None,
    ignore_index: int = -100,
    background: bool = True,
) -> Tensor:
    """Cross-entropy, plus 1 minus the soft Dice score, averaged over samples and classes."""
    if not torch.is_tensor(scores) or scores.ndim < 3 or target.numel() != scores[:, 0].numel():
        raise ArgumentError(
            "dice_cross_entropy needs scores of the classes along axis 1 for each voxel of the "
            f"target, which has {_spelled(target)}, but the model gave {_spelled(scores)}."
        )
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)).flatten(2)
    target = target.long().reshape(len(scores), scores.shape[2])
    if is_logit := scores.shape[1] == 1:
        scores = torch.cat([torch.zeros_like(scores), scores], 1)
    entropy = _cross_entropy(scores, target, weight=weight, ignore_index=ignore_index)
    counted = (target != ignore_index)[:, None]
    labels, chances = target[:, None] * counted, scores.softmax(1) * counted
    # Sums by class, since a one-hot target would be another tensor of the scores' size.
    zeros = chances.new_zeros(chances.shape[:2], dtype=torch.float64)
    common = zeros.scatter_add(1, labels[:, 0], chances.gather(1, labels)[:, 0].double())
    wanted = zeros.long().scatter_add(1, labels[:, 0], counted[:, 0].long())
    misses = 1 - (2 * common + _SMOOTH) / (chances.sum(2) + wanted + _SMOOTH)
    if weight is not None:
        misses = misses * misses.new_tensor(weight)
    return entropy + misses[:, int(is_logit or not background) :].mean().to(entropy.dtype)


def _exact(output: Tensor) -> torch.dtype:
    """Autocast takes a loss in float32, so its constants must not be rounded like the output."""
    rounded = torch.is_autocast_enabled(output.device.type)
    return torch.promote_types(output.dtype, torch.float32) if rounded else output.dtype


def _spelled(output: object) -> str:
    return f"shape {tuple(output.shape)}" if torch.is_tensor(output) else type(output).__name__


def _like(output: Tensor, target: Tensor) -> Tensor:
    """Torch would broadcast a column against a row, and compare each sample with every other."""
    if not torch.is_tensor(output) or output.squeeze().shape != target.squeeze().shape:
        raise ArgumentError(
            f"the loss needs an output like the target, of shape {tuple(target.shape)}, but the "
            f"model gave {_spelled(output)}."
        )
    return target.reshape(output.shape).to(_exact(output))


def _binary_cross_entropy(scores: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(scores, _like(scores, target).clamp(min=0))


LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": _cross_entropy,
    "dice_cross_entropy": _dice_cross_entropy,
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
