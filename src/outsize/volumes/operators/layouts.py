"""Volumes that the model sees with their axes moved, merged or split.

Tiles always have the spatial axes last. So permuting or reshaping gives a *view*: a volume in that
form, its *base*, and which of the base's axes make up each axis that the model sees. A call on
views is translated into one on their bases. A view whose spatial axes come last again is a volume.

A base's axes are counted from the end, so the spatial ones are those from `-axes` on.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outsize.torch_private import schema_of
from outsize.volumes.graph import Function, Graph, Value, View
from outsize.volumes.operators.calls import Call, Result, Rule, each_of, rule
from outsize.volumes.operators.local import Local, add_local, named_dims
from outsize.volumes.operators.turns import shuffle, transpose, unshuffle

Dims = Sequence[Sequence[int]]

_WIDEST_CELL = 32  # Tiles cannot cut the voxels that move from a spatial axis into channels.


def layout(value: Value) -> tuple[Value, Dims]:
    if isinstance(value.op, View):
        return value.inputs[0], value.op.dims
    return value, [[dim] for dim in range(-len(value.shape), 0)]


def _flat(dims: Dims) -> list[int]:
    return [dim for group in dims for dim in group]


def _regrouped(graph: Graph, base: Value, order: Sequence[int], sizes: Sequence[int]) -> Value:
    """Put the leading axes in `order`, and reshape them to `sizes`."""
    axes = graph.axes
    detaches = base.requires_grad and not torch.is_grad_enabled()
    if [*order] == sorted(order) and tuple(sizes) == base.leading and not detaches:
        return base
    order = [*order, *range(-axes, 0)]
    return add_local(
        graph, "view", lambda t: t.permute(order).reshape(*sizes, *t.shape[-axes:]), base
    )


def arranged(graph: Graph, base: Value, dims: Dims) -> Value:
    """What the model sees, if each of its axes is made of those `dims` of `base`."""
    axes, shape = graph.axes, [math.prod(base.shape[dim] for dim in group) for group in dims]
    order = _flat(dims)
    if not base.volume:
        return graph.compute("view", lambda t: t.permute(order).reshape(shape), base)
    leading = [dim for dim in order if dim < -axes]
    tail = dims[-axes:]
    if len(tail) == axes and all(group and group[0] >= -axes for group in tail):
        cells = {group[0]: group[1:] for group in tail}
        factors = [math.prod(base.shape[d] for d in cells[axis]) for axis in range(-axes, 0)]
        if max(factors) == 1:
            base = _regrouped(graph, base, leading, shape[:-axes])
        elif max(factors) <= _WIDEST_CELL:
            moved = _flat([*dims[:-axes], *(cells[axis] for axis in range(-axes, 0))])
            base = shuffle(graph, _regrouped(graph, base, moved, [*shape[:-axes], *factors]))
        if max(factors) <= _WIDEST_CELL:
            return transpose(graph, base, [group[0] + axes for group in tail])
    # The base's leading axes are put in the model's order, so that like views have like bases.
    sizes: list[int] = []
    groups: list[list[int]] = []
    for group in dims:
        groups.append([])
        runs = [(key, [*run]) for key, run in itertools.groupby(group, lambda dim: dim >= -axes)]
        for is_spatial, found in runs or [(False, [])]:
            groups[-1] += found if is_spatial else [len(sizes)]
            sizes += [] if is_spatial else [math.prod(base.shape[dim] for dim in found)]
    base = _regrouped(graph, base, leading, sizes)
    counted = [[dim if dim < 0 else dim - len(base.shape) for dim in group] for group in groups]
    return graph.add(View(counted), shape, base.dtype, [base])


@rule("permute transpose", also_views=True)
def permute(call: Call) -> Result:
    base, dims = layout(call.x)
    # Torch checks the arguments, and the sizes say where each axis went.
    probe = torch.empty([*range(len(dims))], device="meta")
    return arranged(call.graph, base, [dims[at] for at in call.function([call.x])(probe).shape])


@rule("view reshape _unsafe_view flatten unflatten squeeze unsqueeze", also_views=True)
def reshape(call: Call) -> Result:
    x = call.x
    if "dtype" in call.named:
        call.mixes("reads bytes as another dtype")
    found = call.function([x])(torch.empty(x.shape, dtype=x.dtype, device="meta"))
    return reshaped(call, x, tuple(found.shape))


def reshaped(call: Call, x: Value, shape: tuple[int, ...]) -> Value:
    graph, axes, (base, dims) = call.graph, call.graph.axes, layout(x)
    if shape == x.shape:
        return x
    if base is x and shape[-axes:] == x.spatial:
        return _regrouped(graph, x, _flat(dims)[:-axes], shape[:-axes])
    cause = f"turns {list(x.shape)} into {list(shape)}, which cuts across the spatial axes"
    order = _flat(dims)
    factors = _cells(base, order, shape)
    if max(factors) > _WIDEST_CELL:
        call.mixes(cause)
    if max(factors) > 1:
        base = unshuffle(graph, base, factors)
        order = _flat([[dim, dim - axes] if dim >= -axes else [dim - axes] for dim in order])
    found = _regroup([(dim if dim >= -axes else None, base.shape[dim]) for dim in order], shape)
    if found is None:
        call.mixes(cause)
    sizes, groups = found
    base = _regrouped(graph, base, [dim for dim in order if dim < -axes], sizes)
    counted = [[dim if dim < 0 else dim - len(base.shape) for dim in group] for group in groups]
    return arranged(graph, base, counted)


def _cells(base: Value, order: Sequence[int], shape: Sequence[int]) -> list[int]:
    """For each spatial axis, the inner part that a reshape splits off it."""
    cuts, factors, before = [*itertools.accumulate(shape, operator.mul)], [1] * base.axes, 1
    for dim in order:
        after = before * base.shape[dim]
        cut = next((cut for cut in cuts if before < cut < after), None)
        if dim >= -base.axes and cut and cut % before == after % cut == 0:
            factors[dim] = after // cut
        before = after
    return factors


def _regroup(
    old: Sequence[tuple[int | None, int]], shape: Sequence[int]
) -> tuple[list[int], list[list[int]]] | None:
    """Deal axes and their sizes out to `shape`. Leading ones, given as None, may be cut anew.

    Returns the new leading sizes, and for each axis of `shape` its spatial axes and its indices
    into those sizes. None if a spatial axis would have to be cut.
    """
    left: list[tuple[int | None, int]] = []
    for dim, size in old:
        if dim is None and left and left[-1][0] is None:
            left[-1] = None, left[-1][1] * size
        elif dim is not None or size > 1:
            left.append((dim, size))
    sizes: list[int] = []
    groups: list[list[int]] = []
    for at, room in enumerate(shape):
        groups.append([])
        # Spatial axes of one voxel wait for axes of size 1, as long as enough of those follow.
        while room > 1 or _ones([size for _, size in left]) > _ones(shape[at + 1 :]):
            dim, size = left.pop(0)
            taken = min(size, room) if dim is None else size
            if room % taken or size % taken:
                return None
            groups[-1].append(len(sizes) if dim is None else dim)
            sizes += [taken] * (dim is None)
            left[:0] = [(None, size // taken)] * (taken < size)
            room //= taken
    return (sizes, groups) if groups else None


def _ones(sizes: Sequence[int]) -> int:
    return len([*itertools.takewhile(lambda size: size == 1, sizes)])


def _conformed(call: Call, value: Value, like: Value) -> Value:
    """An operand that broadcasts against the view `like`, as one that does against its base."""
    (base, dims), (own, own_dims) = layout(like), layout(value)
    if not value.shape:
        return value
    if len(value.shape) > len(dims) or value.volume:
        call.mixes("joins tensors whose axes were moved differently")
    sizes: dict[int, int] = {}
    for group, size in zip(dims[::-1], (*value.shape[::-1], *[1] * len(dims)), strict=False):
        if len(group) > 1 and size not in (1, math.prod(base.shape[dim] for dim in group)):
            call.mixes("joins tensors whose axes were merged differently")
        sizes |= {dim: base.shape[dim] if len(group) > 1 and size > 1 else size for dim in group}
    if own is not value:
        if own_dims != dims[-len(own_dims) :] or any(
            own.shape[d] != sizes[d] for d in _flat(own_dims)
        ):
            call.mixes("joins tensors whose axes were moved differently")
        return own
    order = _flat(dims)
    shape, back = [sizes[dim] for dim in order], [order.index(dim) for dim in sorted(order)]
    op = Function("view", lambda t: t.view(shape).permute(back), views=True, is_free=True)
    return call.graph.add(op, [shape[at] for at in back], value.dtype, wholes=[value])


def _widest(call: Call) -> Value:
    return max((v for v in call.values if isinstance(v.op, View)), key=lambda v: len(v.shape))


def pointwise_on_views(call: Call, apply: Rule) -> Result:
    like = _widest(call)
    result = apply(call.mapped(lambda value: _conformed(call, value, like)))
    return each_of(result, lambda value: arranged(call.graph, value, layout(like)[1]))


def along_dims_on_views(call: Call, apply: Rule) -> Result:
    """For a call that names the axes that it works along, and keeps them or drops them."""
    like = _widest(call)
    dims, named = layout(like)[1], named_dims(call, len(like.shape))
    along, reduces = _flat([dims[at] for at in named]), call.name in _REDUCING
    if any(len(value.shape) != len(dims) for value in call.values):
        call.mixes("takes a volume whose axes were moved")
    if len(along) > len(named) and not reduces:
        call.mixes("works along merged spatial axes")
    moved = call.mapped(lambda value: _conformed(call, value, like))
    for name in {"dim", "dims"} & call.named.keys():
        if isinstance(call[name], int) and len(along) == 1:
            moved = moved.replaced(**{name: along[0]})
        elif "List" in str(call.type_of(name)):
            moved = moved.replaced(**{name: along})
        else:
            call.mixes("works along merged spatial axes")
    if not call.named.get("keepdim", True):
        moved = moved.replaced(keepdim=True)

    def seen(value: Value) -> Value:
        if not value.shape:
            return value
        if len(value.shape) < len(_flat(dims)):  # A leading axis was taken apart.
            rest = [group for at, group in enumerate(dims) if at not in named]
            return arranged(call.graph, value, [[d + (d < along[0]) for d in g] for g in rest])
        value = arranged(call.graph, value, dims)
        return value if call.named.get("keepdim", True) else dropped(call, value, named)

    return each_of(apply(moved), seen)


_REDUCING = {"sum", "mean", "var", "std", "amax", "amin", "max", "min", "logsumexp"}


def dropped(call: Call, value: Value, dims: Sequence[int]) -> Value:
    """Without those axes, which have size 1."""
    shape = tuple(size for at, size in enumerate(value.shape) if at not in dims)
    if layout(value)[0].volume:
        return reshaped(call, value, shape)
    return call.graph.compute("view", lambda t: t.reshape(shape), value)


def pad_view(call: Call, apply: Rule) -> Result:
    (base, dims), given = layout(call.x), call.args[1]
    amounts = [0] * (2 * len(base.shape))
    for group, before, after in zip(dims[::-1], given[::2], given[1::2], strict=False):
        if len(group) > 1 and (before or after):
            call.mixes("pads merged spatial axes")
        amounts[-2 * group[0] - 2 : -2 * group[0]] = before, after
    while len(amounts) > 2 and not any(amounts[-2:]):
        del amounts[-2:]
    result = apply(call.mapped(lambda _: base).replaced(pad=amounts))
    return each_of(result, lambda value: arranged(call.graph, value, dims))


def expand_view(call: Call, apply: Rule) -> Result:
    like = _widest(call)
    base, dims = layout(like)
    size = call["other"].shape if call.name == "expand_as" else call["size"]
    shape, target = torch.empty(call.x.shape, device="meta").expand(size).shape, [*base.shape]
    if len(shape) != len(dims):
        call.mixes("adds axes to a volume whose axes were moved")
    for group, old, new in zip(dims, like.shape, shape, strict=True):
        if old != new and len(group) > 1:
            call.mixes("widens merged spatial axes")
        target[group[0]] = target[group[0]] if old == new else new
    args = _conformed(call, call.x, like), target
    result = apply(Call(call.graph, "expand", schema_of(torch.ops.aten.expand.default), args, {}))
    return each_of(result, lambda value: arranged(call.graph, value, dims))


def _at_each_position(
    call: Call, x: Value, count: int, function: Callable[..., Tensor], wholes: Sequence[Value]
) -> Value:
    """Add a function that turns the last `count` axes of `x`, which are channels, into others."""
    graph, axes, (base, dims) = call.graph, call.graph.axes, layout(x)
    channels = [[dim] for dim in range(-axes - count, -axes)]
    if [*dims[len(dims) - count :]] != channels or any(layout(v)[0].volume for v in wholes):
        call.mixes("works along a spatial axis")
    kept = len(base.leading) - count
    last, first = (*range(-axes, 0),), (*range(kept, kept + axes),)

    def run(tile: Tensor, *others: Tensor) -> Tensor:
        return function(tile.movedim(last, first), *others).movedim(first, last)

    voxel = torch.zeros_like(graph.stand_in(base, by_region=True))
    trial = run(voxel, *map(graph.stand_in, wholes))
    op, shape = Local(call.name, run, views=False), (*trial.shape[:-axes], *base.spatial)
    value = graph.add(op, shape, trial.dtype, [base], wholes)
    value.channels_last = len(value.leading) == 2 and kept == 1 and shape[1] > 1
    op.workspace = (2 * base.voxel_bytes + 16 * math.prod(shape[:kept]), value.voxel_bytes)
    if "norm" not in call.name and count:
        op.time_per_voxel = math.prod(shape[:kept]) * max(math.prod(v.shape) for v in wholes) / 50
    shift = len(base.shape) - len(shape)
    rest = [[d + shift * (d < -axes) for d in group] for group in dims[: len(dims) - count]]
    return arranged(graph, value, [*rest, *([d] for d in range(kept - len(shape), -axes))])


def _by_rows(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    return function(x.reshape(-1, x.shape[-1]), *others).view(*x.shape[:-1], -1)


@rule("linear matmul mm addmm layer_norm rms_norm native_layer_norm", also_views=True)
def over_last_channels(call: Call) -> Result:
    wholes = [*call.values]
    x = wholes.pop(call.name == "addmm")
    if not layout(x)[0].volume or (call.name == "matmul" and len(wholes[0].shape) > 2):
        call.mixes()
    bias = call["self"] if call.name == "addmm" else call.named.get("bias")
    if call.name in ("addmm", "linear") and bias and len(bias.shape) > 1:
        call.mixes("adds a bias that differs between positions")
    count, function = len(call.named.get("normalized_shape", [0])), call.function([x, *wholes])
    if call.name in ("mm", "addmm"):  # They take a matrix, which a tile is not.
        function = functools.partial(_by_rows, function)
    if call.name == "native_layer_norm":
        value = _at_each_position(call, x, count, lambda *t: function(*t)[0], wholes)
        return [value, None, None]
    return _at_each_position(call, x, count, function, wholes)


def look_up(call: Call, keys: Value) -> Result:
    """For a call that replaces each of `keys` with a row of a table."""
    if call.named.get("scale_grad_by_freq") or call.named.get("sparse"):
        call.refuse("counts its indices or has a sparse gradient")
    tables = [value for value in call.values if value is not keys]
    function = call.function([keys, *tables])
    return _at_each_position(call, keys, 0, lambda k, *t: function(k.contiguous(), *t), tables)


@rule("embedding one_hot take bucketize searchsorted", also_views=True)
def table(call: Call) -> Result:
    keys = call.values[call.name in ("embedding", "take", "searchsorted")]
    if not layout(keys)[0].volume or (call.name == "searchsorted" and len(call.x.shape) > 1):
        call.mixes()
    return look_up(call, keys)
