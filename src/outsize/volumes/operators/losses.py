"""Losses over classes. Those that compare element by element are pointwise operators."""

import math

import torch
from torch import Tensor

from outsize.volumes.operators.calls import Call, Result, rule
from outsize.volumes.operators.local import Local
from outsize.volumes.operators.statistics import total_of

_MEAN = 1


@rule("cross_entropy_loss nll_loss_nd nll_loss2d")
def class_loss(call: Call) -> Result:
    graph, (x, target, *weight), ignored = call.graph, call.values, call["ignore_index"]
    if len(x.shape) != graph.axes + 2 or any(value.volume for value in weight):
        call.mixes("takes classes along a spatial axis")
    shape = (x.shape[0], *x.spatial)
    if target.shape not in (shape, x.shape):
        raise call.mismatch([x.shape, target.shape], "Labels have no axis for channels.")
    op = Local(call.name, call.replaced(reduction=0).function(call.values), views=False)
    op.workspace = (4 * x.voxel_bytes + 32 * x.shape[0], 0)
    voxels = (torch.zeros_like(graph.stand_in(value, by_region=True)) for value in (x, target))
    dtype = op.function(*voxels, *map(graph.stand_in, weight)).dtype
    each = graph.add(op, shape, dtype, [x, target], weight)
    if not call["reduction"]:
        return each
    total = total_of(graph, each)
    if call["reduction"] != _MEAN or target.shape == x.shape:
        count = math.prod(shape) if call["reduction"] == _MEAN else 1
        return graph.compute(call.name, lambda t: (t.sum() / count).to(dtype), total)

    def share(labels: Tensor, *weights: Tensor) -> Tensor:
        counts = labels.ne(ignored)
        return weights[0][labels.where(counts, 0).long()] * counts if weights else counts.to(dtype)

    op = Local(call.name, share, views=False)
    op.workspace = (32 * x.shape[0], 0)
    shares = total_of(graph, graph.add(op, shape, dtype, [target], weight))
    return graph.compute(call.name, lambda t, n: (t.sum() / n.sum()).to(dtype), total, shares)
