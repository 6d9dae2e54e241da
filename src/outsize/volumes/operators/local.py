"""Operators that treat each position alone: pointwise ones, and those along batch or channels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outsize.devices.choice import is_gpu
from outsize.torch_private import schema_of
from outsize.volumes.graph import Gradients, Graph, Operator, Tile, Value
from outsize.volumes.operators.calls import Call, Result, each_result, rule

UNTAGGED = """
    prelu _prelu_kernel leaky_relu relu6 elu selu celu gelu silu mish hardswish hardsigmoid hardtanh
    softplus softshrink hardshrink threshold log_sigmoid where masked_fill clip square rsub negative
    multiply divide true_divide subtract floor_divide absolute _to_copy clone zeros_like
    ones_like full_like copy fill zero __and__ __or__ __xor__
"""
"""Pointwise operators that some version of torch does not tag so."""
ELEMENTWISE_LOSSES = """
    mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div poisson_nll_loss
    binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss margin_ranking_loss
"""
"""Pointwise too, once their mean or sum has been made a call of its own."""


class Local(Operator):
    def __init__(self, name: str, function: Callable[..., Tensor], views: bool = True) -> None:
        self.name, self.function, self.views = name, function, views
        self.in_place: Callable[..., Tensor] | None = None
        self.slope: Value | float | None = None  # of negative values, if this is a leaky ReLU

    def run(self, tile: Tile) -> Tensor:
        function = self.in_place if tile.spare and self.in_place else self.function
        return function(*tile.inputs, *tile.wholes)


class Sum(Operator):
    """Of two volumes of one shape and dtype."""

    name, fills_target = "add", True

    def run(self, tile: Tile) -> Tensor:
        first, second = tile.inputs
        return torch.add(first, second, out=first if tile.spare else tile.empty())

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [grad, grad]


def add_local(graph: Graph, name: str, function: Callable[[Tensor], Tensor], x: Value) -> Value:
    trial = function(graph.stand_in(x, by_region=True))
    shape = (*trial.shape[: -graph.axes], *x.spatial)
    return graph.add(Local(name, function), shape, trial.dtype, [x])


def local(call: Call, *, views: bool = True, broadcasts: bool = False) -> Result:
    """The rule for a call that does the same to any region as it does to the whole."""
    graph = call.graph
    varies = [v.volume or (broadcasts and max(v.spatial, default=1) > 1) for v in call.values]
    inputs = [value for value, flag in zip(call.values, varies, strict=True) if flag]
    wholes = [value for value, flag in zip(call.values, varies, strict=True) if not flag]
    order = [*inputs, *wholes]
    inputs = [_with_every_axis(graph, value) for value in inputs]
    if not broadcasts and len({value.spatial for value in inputs}) > 1:
        call.mixes(f"joins volumes of sizes {[list(value.spatial) for value in inputs]}")
    spatial = _broadcast(call, [value.spatial for value in inputs])
    function = call.function(order)
    voxels = [graph.stand_in(value, by_region=True) for value in inputs]
    if "index" in call.named and call["index"] in inputs:  # 1 may be out of range.
        voxels[inputs.index(call["index"])].zero_()
    trial = function(*voxels, *map(graph.stand_in, wholes))

    def add(part: Callable[..., Tensor], result: Tensor) -> Value:
        if result.shape[-graph.axes :] != (1,) * graph.axes:
            call.mixes()
        op = Local(call.name, part, views or any(result is voxel for voxel in voxels))
        shape = (*result.shape[: -graph.axes], *spatial)
        value = graph.add(op, shape, result.dtype, inputs, wholes)
        copies = 4 if call.name in ELEMENTWISE_LOSSES.split() else 1
        op.workspace = (inputs[0].voxel_bytes, copies * value.voxel_bytes)
        same = inputs[0] is call.args[0] and (call.x.shape, call.x.dtype) == (shape, result.dtype)
        if broadcasts and same and call.name in _IN_PLACE:
            op.in_place = call.function(order, "_")
        if call.name in ("relu", "leaky_relu"):
            op.slope = float(call.named.get("negative_slope", 0))
        return value

    return each_result(function, trial, add)


_IN_PLACE = {"add", "sub", "mul", "div", "relu", "leaky_relu", "elu", "silu", "sigmoid", "tanh"}


def _with_every_axis(graph: Graph, value: Value) -> Value:
    shape = (1,) * (graph.axes - len(value.shape)) + value.shape
    return value if shape == value.shape else graph.compute("view", lambda t: t.view(shape), value)


def _broadcast(call: Call, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if any(len({*sizes} - {1}) > 1 for sizes in zip(*shapes, strict=True)):
        raise call.mismatch(shapes)
    return tuple(map(max, zip(*shapes, strict=True)))


@rule(UNTAGGED + ELEMENTWISE_LOSSES)
def pointwise(call: Call) -> Result:
    if call.name == "prelu":
        return _prelu(call)
    return local(call, views=False, broadcasts=True)


def _prelu(call: Call) -> Result:
    if len(call.x.leading) < 2 or call["weight"].volume:
        call.mixes("takes a spatial axis for the channels")
    result = local(call, views=False)
    assert isinstance(result, Value)
    op = result.op
    assert isinstance(op, Local)
    if len(call["weight"].shape) <= 1:
        op.slope = call["weight"]
    # To read the slope, the host would have to wait for a GPU.
    if call["weight"].shape in ((), (1,)) and not is_gpu(call.graph.device):
        op.in_place = lambda x, slope: torch.nn.functional.leaky_relu_(x, float(slope))
    return result


@rule("add")
def add(call: Call) -> Result:
    kinds = {(value.volume, value.shape, value.dtype) for value in call.values}
    if len(call.values) == 2 and len(kinds) == 1 and call["alpha"] == 1:
        return call.graph.add(Sum(), call.x.shape, call.x.dtype, call.values)
    return pointwise(call)


@rule("index_put")
def fill_where(call: Call) -> Result:
    """As in `x[x < 0] = 0`."""
    x, (mask, *others), fill = call.x, call["indices"], call["values"]
    is_mask = mask is not None and (mask.dtype, mask.shape) == (torch.bool, x.shape)
    if others or not is_mask or fill.shape or call["accumulate"]:
        call.mixes("assigns at indices")
    schema = schema_of(torch.ops.aten.where.self)
    return pointwise(Call(call.graph, "where", schema, (mask, fill, x), {}))


@rule("to")
def cast(call: Call) -> Result:
    trial = call.function(call.values)(*(torch.empty(0, dtype=v.dtype) for v in call.values))
    if trial.dtype == call.x.dtype and not call["copy"]:
        return call.x
    return add_local(call.graph, "to", lambda x: x.to(trial.dtype), call.x)


@rule("type_as", also_whole=True)
def type_as(call: Call) -> Result:
    x, dtype = call.x, call["other"].dtype
    if x.dtype == dtype:
        return x
    if x.volume:
        return add_local(call.graph, "to", lambda t: t.to(dtype), x)
    return call.graph.compute("to", lambda t: t.to(dtype), x)


@rule("contiguous alias", also_whole=True)
def identity(call: Call) -> Result:
    return call.x


@rule("detach", also_whole=True)
def detach(call: Call) -> Result:
    with torch.no_grad():
        if call.x.volume:
            return add_local(call.graph, "detach", Tensor.detach, call.x)
        return call.graph.compute("detach", Tensor.detach, call.x)


def named_dims(call: Call, rank: int) -> list[int]:
    """The axes that a call works along. One that names none works along all."""
    dims: list[int] = []
    for name in ("dim", "dims", "dim0", "dim1"):
        given = call.named.get(name)
        dims += [given] if isinstance(given, int) else given or []
    if any(not -rank <= dim < rank for dim in dims):
        raise IndexError(f"{call.name} got dim {dims} for a tensor with {rank} axes.")
    return sorted(dim % rank for dim in dims) or list(range(rank))


@rule("""
    softmax _softmax log_softmax _log_softmax argmax argmin prod cumsum cumprod logsumexp any all
    norm linalg_vector_norm glu select split split_with_sizes chunk unbind sort topk median gather
    scatter scatter_add take_along_dim
""")
def along_channels(call: Call) -> Result:
    if named_dims(call, len(call.x.shape))[-1] >= len(call.x.leading):
        call.mixes("works along a spatial axis")
    if len({value.spatial for value in call.values}) > 1:
        call.mixes("joins tensors of different sizes")
    return local(call, broadcasts=len(call.values) > 1)
