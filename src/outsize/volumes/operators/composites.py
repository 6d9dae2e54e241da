"""Operators that are written in terms of others, on the traced tensors themselves.

Each function gets a call whose arguments are still tensors, and may return `NotImplemented` to
leave it to the rules.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outsize.volumes.operators.calls import Call
from outsize.volumes.operators.local import ELEMENTWISE_LOSSES, named_dims

Composite = Callable[[Call], Any]
COMPOSITES: dict[str, Composite] = {}
_DECOMPOSED = """
    movedim moveaxis swapaxes swapdims mT numpy_T view_as reshape_as ravel fliplr flipud hstack
    vstack dstack broadcast_tensors broadcast_to linalg_norm
"""
DECOMPOSED = set(_DECOMPOSED.split())
"""Torch's own definitions of these use only operators that have rules."""


def composite(names: str) -> Callable[[Composite], Composite]:
    def register(function: Composite) -> Composite:
        COMPOSITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _is_spatial(x: Any, dims: list[int]) -> bool:
    """Whether a traced tensor has positions along any of `dims`."""
    return not set(dims).isdisjoint(getattr(x, "spatial_dims", ()))


def _widened(x: Tensor) -> Tensor:
    """Torch computes norms of half floats in float32."""
    return x.float() if x.dtype.itemsize < 4 else x


@composite("t")
def transposed(call: Call) -> Any:
    return call["self"].transpose(0, 1) if call["self"].ndim == 2 else NotImplemented


@composite("rot90")
def rotate(call: Call) -> Any:
    x, turns, (first, second) = call["self"], call["k"] % 4, call["dims"]
    if turns % 2 == 0:
        return x.flip(first, second) if turns else x.clone()
    return x.flip(second if turns == 1 else first).transpose(first, second)


@composite("stack")
def stack(call: Call) -> Any:
    return torch.cat([x.unsqueeze(call["dim"]) for x in call["tensors"]], call["dim"])


@composite("select")
def select(call: Call) -> Any:
    x, dim, index = call["self"], call["dim"], call["index"]
    if not _is_spatial(x, named_dims(call, x.ndim)) or not -x.shape[dim] <= index < x.shape[dim]:
        return NotImplemented
    return x.narrow(dim, index, 1).squeeze(dim)


@composite("split split_with_sizes chunk")
def split(call: Call) -> Any:
    x, dim = call["self"], call["dim"]
    if not _is_spatial(x, named_dims(call, x.ndim)):
        return NotImplemented
    parts = call.replaced(self=torch.arange(x.shape[dim], device="cpu"), dim=0).run()
    if not all(map(len, parts)):
        return NotImplemented
    return [x.narrow(dim, int(part[0]), len(part)) for part in parts]


@composite("pixel_shuffle")
def pixel_shuffle(call: Call) -> Any:
    x, by = call["self"], call["upscale_factor"]
    cells = x.unflatten(-3, (-1, by, by)).movedim((-4, -3), (-3, -1))
    return cells.reshape(*cells.shape[:-4], x.shape[-2] * by, x.shape[-1] * by).clone()


@composite("pixel_unshuffle")
def pixel_unshuffle(call: Call) -> Any:
    x, by = call["self"], call["downscale_factor"]
    cells = x.unflatten(-1, (-1, by)).unflatten(-3, (-1, by))
    return cells.movedim((-3, -1), (-4, -3)).flatten(-5, -3).clone()


@composite("channel_shuffle")
def channel_shuffle(call: Call) -> Any:
    return call["self"].unflatten(1, (call["groups"], -1)).transpose(1, 2).flatten(1, 2).clone()


@composite("var_mean std_mean")
def spread_and_mean(call: Call) -> Any:
    x, spread = call["self"], getattr(torch.ops.aten, call.name[:3])
    mean = x.mean(named_dims(call, x.ndim), bool(call.named.get("keepdim")))
    return spread(*call.args, **call.kwargs), mean


@composite("norm linalg_vector_norm")
def vector_norm(call: Call) -> Any:
    x, power = call["self"], call.named.get("ord", call.named.get("p"))
    power, dims = 2 if power is None else power, named_dims(call, x.ndim)
    if not _is_spatial(x, dims) or power < 1:
        return NotImplemented
    dtype, keep = call.named.get("dtype") or x.dtype, bool(call.named.get("keepdim"))
    x = _widened(x.to(dtype))
    if power == math.inf:
        return x.abs().amax(dims, keep).to(dtype)
    total = (x * x if power == 2 else x.abs() ** power).sum(dims, keep)
    # As in torch, the gradient at zero is zero.
    return (total.where(total != 0, 1) ** (1 / power) * (total != 0)).to(dtype)


@composite("cosine_similarity")
def cosine_similarity(call: Call) -> Any:
    def unit(x: Tensor) -> Any:
        length = torch.linalg.vector_norm(x, 2, call["dim"], True)
        # As in torch, the gradient does not see the lower bound.
        return x / (length + (length.clamp_min(call["eps"]) - length).detach())

    first, second = map(unit, torch.broadcast_tensors(call["x1"], call["x2"]))
    return (first * second).sum(call["dim"])


@composite("layer_norm rms_norm")
def norm_over_positions(call: Call) -> Any:
    x, weight, bias = call["input"], call["weight"], call.named.get("bias")
    dims = [*range(x.ndim - len(call["normalized_shape"]), x.ndim)]
    if not _is_spatial(x, dims) or x.shape[dims[0] :] != tuple(call["normalized_shape"]):
        return NotImplemented
    y = _widened(x)
    eps = torch.finfo(y.dtype).eps if call["eps"] is None else call["eps"]
    if call.name == "layer_norm":
        y = (y - y.mean(dims, True)) * (y.var(dims, correction=0, keepdim=True) + eps).rsqrt()
    else:
        y = y * ((y * y).mean(dims, True) + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


@composite(ELEMENTWISE_LOSSES)
def reduced_loss(call: Call) -> Any:
    if not call["reduction"]:
        return NotImplemented
    each = call.replaced(reduction=0).run()
    return each.mean() if call["reduction"] == 1 else each.sum()
