"""Batch normalisation with the statistics of all workers' samples, as one process would have."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from outsize import cluster
from outsize.cluster.collectives import all_reduce
from outsize.errors import ArgumentError
from outsize.tables.interface import is_recorded
from outsize.torch_private import BatchNorm, check_dimensions, uncompiled

# Each layer's name in its model. A copy of a layer is not here, and so works alone.
_names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_kept_apart: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def join_statistics(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        is_torchs = type(layer).forward in (BatchNorm.forward, nn.SyncBatchNorm.forward)
        if is_torchs and layer not in _kept_apart:
            _names[layer] = name
            layer.forward = functools.partial(_forward, layer)


def keep_statistics_apart(model: nn.Module) -> None:
    """For good, since `train.fit` prepares a model again."""
    for layer in model.modules():
        _kept_apart.add(layer)
        _names.pop(layer, None)


def is_joint(layer: Any) -> bool:
    """Whether the layer, in its present mode, takes statistics from every worker."""
    return layer in _names and (layer.training or layer.running_mean is None)


def _forward(layer: BatchNorm, input: Tensor) -> Any:
    if not is_joint(layer) or (not torch.compiler.is_dynamo_compiling() and is_recorded()):
        return type(layer).forward(layer, input)
    return _normalise(layer, input)


@uncompiled
def _normalise(layer: BatchNorm, x: Tensor) -> Any:
    check_dimensions(layer, x)
    what = f'batch normalisation in "{_names[layer]}"'
    count, mean, variance = _statistics(x.detach(), what)
    if layer.training and layer.track_running_stats:
        _track(layer, mean, variance * count / (count - 1))
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight, bias = (None if p is None else p.to(dtype) for p in (layer.weight, layer.bias))
    return _Normalised.apply(  # type: ignore[no-untyped-call]
        x, weight, bias, mean.to(dtype), variance.to(dtype), layer.eps, count, what
    )


def _statistics(x: Tensor, what: str) -> tuple[int, Tensor, Tensor]:
    """The number of values in a channel on all workers, and their mean and biased variance."""
    own = x.new_zeros(3, x.shape[1], dtype=torch.float64)
    if x.numel():
        own[0] = x.numel() // x.shape[1]
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        own[1], own[2] = torch.batch_norm_update_stats(precise, None, None, 0.0)
    counts, means, variances = _from_every_worker(own, what).unbind(1)
    if (count := int(counts[:, 0].sum())) < 2:
        raise ArgumentError(
            f"{what} needs more than 1 value in each channel, but all workers together have "
            f"{count}. Use a larger batch, or drop the last one."
        )
    mean = (counts * means).sum(0) / count
    return count, mean, (counts * (variances + (means - mean).square())).sum(0) / count


def _track(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked.add_(1)
    step = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    for running, value in ((layer.running_mean, mean), (layer.running_var, variance)):
        running.data.lerp_(value.to(running.dtype), step)


def _from_every_worker(own: Tensor, what: str) -> Tensor:
    """As a sum in which each fills its own row, which is exact, and one call of NCCL's."""
    everyone = own.new_zeros(cluster.size(), *own.shape)
    everyone[cluster.rank()] = own
    all_reduce([everyone], what=what)
    return everyone


class _Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
        mean, variance, ctx.eps, ctx.count, ctx.what = rest
        ctx.save_for_backward(x, weight, mean, variance)
        return nn.functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, ctx.eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        wanted, inverse = ctx.needs_input_grad, (variance + ctx.eps).rsqrt()
        weight = torch.ones_like(mean) if weight is None else weight  # CUDA needs one for its sums.
        if x.numel():  # This treats the statistics as constants.
            of_x, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                gradient,
                x,
                weight,
                mean,
                variance,
                mean,  # CUDA wants these two even outside training.
                inverse,
                False,
                ctx.eps,
                [wanted[0], True, True],
            )
        else:
            of_x, of_weight, of_bias = gradient, torch.zeros_like(mean), torch.zeros_like(mean)
        if wanted[0]:
            # Each value also moves the statistics, and through them every worker's loss.
            own = torch.stack([of_weight, of_bias])
            sums = _from_every_worker(own, f"the gradient of {ctx.what}").sum(0)
            scale = inverse * weight / ctx.count
            channels = (-1, *[1] * (x.dim() - 2))
            slope, shift = (
                (scale * inverse * sums[0]).view(channels),
                (scale * sums[1]).view(channels),
            )
            of_x = of_x - (x - mean.view(channels)).mul_(slope).add_(shift)
        found = zip((of_x, of_weight, of_bias), wanted, strict=False)
        return *(value if needed else None for value, needed in found), *[None] * 5
