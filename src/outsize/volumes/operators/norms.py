"""Batch, instance and group norm: statistics of the whole volume, then a scale and a shift."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.volumes.graph import Gradients, Operator, Tile, Value
from outsize.volumes.operators.calls import Call, Result, rule, whole
from outsize.volumes.operators.statistics import (
    along_rows,
    channel_sums,
    mean_and_variance,
    moments_of,
)

_Statistics = Callable[..., tuple[Tensor, Tensor]]


class ScaleAndShift(Operator):
    """Its whole stacks the two, each with one value for each sample and channel."""

    name, time_per_call = "norm", 80_000

    def run(self, tile: Tile) -> Tensor:
        (x,), ((scale, shift),) = tile.inputs, tile.wholes
        result = x if tile.spare else tile.empty()
        if x.dtype.itemsize < 4:
            return result.copy_(torch.addcmul(shift.float(), x, scale.float()))
        return torch.addcmul(along_rows(shift, x), x, along_rows(scale, x), out=result)

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        (x,), ((scale, _),), axes = tile.inputs, tile.wholes, len(tile.region)
        product = torch.mul(grad, x, out=tile.buffers.like(x))
        factors = torch.stack([channel_sums(product, axes), channel_sums(grad, axes)])
        return [torch.mul(grad, along_rows(scale, x), out=product), factors]


def _normalize(call: Call, statistics: _Statistics, *sources: Value) -> Result:
    """`statistics` gives a mean and a variance from `sources`, shaped to broadcast over x."""
    graph, x, eps = call.graph, call.x, call["eps"]
    ones = [1] * (len(x.shape) - 2)
    learnt = {name: call[name] for name in ("weight", "bias") if call[name] is not None}
    if any(value.shape != x.shape[1:2] for value in learnt.values()):
        raise ArgumentError(f"{call.name} was made for other than the {x.shape[1]} channels given.")

    def factors(*tensors: Tensor) -> Tensor:
        mean, variance = statistics(*tensors[: len(sources)])
        given = dict(zip(learnt, (t.view(-1, *ones) for t in tensors[len(sources) :]), strict=True))
        scale = given.get("weight", 1) * (variance + eps).rsqrt()
        both = scale, given.get("bias", 0) - mean * scale
        return torch.stack([part.expand(*x.shape[:2], *ones) for part in both])

    both = graph.compute("norm", factors, *sources, *learnt.values())
    if x.volume:
        op = ScaleAndShift()
        op.workspace = (0, 0 if x.dtype.itemsize >= 4 else 4 * x.voxel_bytes)
        value = graph.add(op, x.shape, x.dtype, [x], [both])
    else:
        value = graph.compute("norm", lambda t, by: (t * by[0] + by[1]).to(t.dtype), x, both)
    return [value, *[None] * (len(call.schema.returns) - 1)] if "native" in call.name else value


def _expect_channels(call: Call) -> None:
    if len(call.x.leading) != 2:
        call.mixes("takes other axes for the batch and the channels")


def _moments(call: Call) -> Value:
    if call.x.volume:
        _expect_channels(call)
        return moments_of(call.graph, call.x)

    def moments(x: Tensor) -> Tensor:
        rows = x.double().reshape(*x.shape[:2], *[1] * (x.ndim - 2), -1)
        mean = rows.mean(-1)
        squares = ((rows - mean[..., None]) ** 2).sum(-1)
        return torch.stack([torch.full_like(mean, rows.shape[-1]), mean, squares])

    return call.graph.compute("moments", moments, call.x)


@rule("group_norm native_group_norm")
def group_norm(call: Call) -> Result:
    groups = call.named.get("num_groups") or call["group"]

    def statistics(moments: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = mean_and_variance(moments.unflatten(2, (groups, -1)), [2])
        size = moments.shape[2] // groups
        return mean[:, :, 0].repeat_interleave(size, 1), variance[:, :, 0].repeat_interleave(
            size, 1
        )

    return _normalize(call, statistics, _moments(call))


@rule("batch_norm instance_norm _native_batch_norm_legit_no_training", also_whole=True)
def batch_or_instance_norm(call: Call) -> Result:
    graph, x = call.graph, call.x
    running = call["running_mean"], call["running_var"]
    if not call.named.get("training", call.named.get("use_input_stats")):
        if not x.volume:
            return whole(call)
        _expect_channels(call)
        shape = (-1, *[1] * graph.axes)
        return _normalize(
            call, lambda m, v: (m.double().view(shape), v.double().view(shape)), *running
        )
    dims = [0] if call.name == "batch_norm" else []
    count = math.prod(x.shape[2:]) * (x.shape[0] if dims else 1)
    moments = _moments(call)

    def update(found: Tensor) -> None:
        mean, variance = mean_and_variance(found, dims)
        for value, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            kept = graph.constants[value]
            kept.lerp_(new.mean(0).flatten().to(kept), call["momentum"])

    if running[0] is not None:
        graph.updates.append((moments, update))
    return _normalize(call, lambda found: mean_and_variance(found, dims), moments)
