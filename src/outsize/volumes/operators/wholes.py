"""Any operator at all, on volumes that are put together whole, and the way back to tiles."""

import math
import traceback
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.volumes.graph import Function, Gathering, Gradients, Graph, Operator, Tile, Value, View
from outsize.volumes.operators.calls import Call, Result, whole


class Scattering(Operator):
    """Makes a whole value a volume, so that what follows is tiled."""

    name, views, time_per_call = "view", True, 0

    def __init__(self, origin: Value) -> None:
        self.covers = origin

    def run(self, tile: Tile) -> Tensor:
        return tile.inputs[0]

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [grad]


def gathered(graph: Graph, value: Value, cause: str) -> Value:
    """`value` as a whole one. `cause` is for the error, should it not fit the budget."""
    if isinstance(value.op, View):
        order, shape = [dim for group in value.op.dims for dim in group], value.shape
        base = gathered(graph, value.inputs[0], cause)
        function = Function("view", lambda t: t.permute(order).reshape(shape), views=True)
        return graph.add(function, shape, value.dtype, wholes=[base])
    if isinstance(value.op, Scattering):
        return value.inputs[0]
    if not value.volume:
        return value
    frames = (frame for frame, _ in traceback.walk_stack(None))
    result = graph.add(Gathering(graph.locate(frames) + cause), value.shape, value.dtype, [value])
    result.origin = value if math.prod(value.spatial) > 1 else None  # Or it is a statistic.
    return result


def scattered(graph: Graph, value: Value, *, resized: bool = False) -> Value:
    """`value` as a volume, if it was made from a gathered one and has its size.

    With `resized`, any size will do for a tensor with a batch and channels.
    """
    if value.origin is None or value.dtype.is_complex or len(value.shape) <= graph.axes:
        return value
    is_layer = resized and len(value.leading) == 2 and math.prod(value.spatial) > 1
    if is_layer or value.spatial == value.origin.spatial:
        return graph.add(Scattering(value.origin), value.shape, value.dtype, [value])
    return value


def attend(call: Call) -> Result:
    """Torch's fused kernel never holds the matrix of all pairs, which a trial cannot know."""
    q, k, v, *mask = call.values
    fuses = all(
        (len(t.shape), t.shape[:2], t.shape[-1], t.dtype) == (4, q.shape[:2], q.shape[-1], q.dtype)
        for t in (q, k, v)
    )
    if mask or not fuses or not torch.backends.cuda.flash_sdp_enabled():  # The CPU's switch too.
        return whole(call)
    operator = call.function(call.values)

    def function(*tensors: Tensor) -> Tensor:
        result: Tensor = operator(*(tensor.contiguous() for tensor in tensors))
        return result

    workspace = 2 * (q.nbytes + k.nbytes + v.nbytes) + (2 << 20) * call.graph.threads
    return call.graph.add(Function(call.name, function, workspace), q.shape, q.dtype, (), (q, k, v))
