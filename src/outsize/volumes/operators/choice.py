"""Choose the rule for a call: on tiles if there is one, and otherwise on whole tensors."""

import functools
from typing import Any

import torch

from outsize.volumes.graph import View
from outsize.volumes.operators import (  # noqa: F401 (each registers its rules)
    convolution,
    dropout,
    layouts,
    losses,
    norms,
    pooling,
    sampling,
    shapes,
    statistics,
    wholes,
)
from outsize.volumes.operators.calls import (
    ALSO_VIEWS,
    ALSO_WHOLE,
    RULES,
    Call,
    MixingError,
    Result,
    each_of,
    whole,
)
from outsize.volumes.operators.local import add, along_channels, pointwise

_LAYERS = (convolution.convolve, sampling.resize, pooling.max_pool, pooling.average_pool)
"""These return to tiles, whatever size a gathered volume has come to have."""
_WIDENING = (sampling.resize, shapes.expand, shapes.repeat)
"""These make volumes of statistics, but what was gathered may have no positions in its axes."""
_ALONG_DIMS = (along_channels, statistics.reduce, shapes.concatenate, sampling.along_one_axis)
_UNARY = {"to", "contiguous", "alias", "detach", "dropout"}


def apply_rule(call: Call, func: Any) -> Result:
    graph = call.graph
    if call.name not in ALSO_WHOLE and _draws(call, func):
        call.refuse("draws random numbers")
    if not hasattr(torch.ops.aten, call.name) or call.name.startswith("as_strided"):
        call.refuse("has no rule")
    if RULES.get(call.name) in _LAYERS and len(call.x.leading) == 2:
        x = wholes.scattered(graph, call.x, resized=True)
        call = call.mapped(lambda value: x if value is call.x else value)
    if any(value.volume or isinstance(value.op, View) for value in call.values):
        try:
            return _on_tiles(call)
        except MixingError as error:
            if not graph.may_gather:
                raise
            cause = str(error)
        call = call.mapped(functools.cache(lambda value: wholes.gathered(graph, value, cause)))
    return each_of(_on_wholes(call), lambda value: wholes.scattered(graph, value))


def _draws(call: Call, func: Any) -> bool:
    switches = ("dropout_p", "dropout", "train", "training")
    return torch.Tag.nondeterministic_seeded in func.tags and all(
        call.named.get(name, True) for name in switches
    )


def _on_wholes(call: Call) -> Result:
    if call.name == "scaled_dot_product_attention":
        return wholes.attend(call)
    if call.name in ALSO_WHOLE and not (call.x.origin and RULES[call.name] in _WIDENING):
        return RULES[call.name](call)
    return whole(call)


def _on_tiles(call: Call) -> Result:
    rule = RULES.get(call.name) or (pointwise if _is_pointwise(call.name) else call.mixes())
    if call.name in ALSO_VIEWS or not any(isinstance(value.op, View) for value in call.values):
        return rule(call)
    if call.name == "type_as":
        base, dims = layouts.layout(call.x)
        result = rule(call.replaced(self=base))
        return each_of(result, lambda value: layouts.arranged(call.graph, value, dims))
    # `max` and `min` are pointwise between two tensors, and reduce otherwise.
    is_pointwise = rule in (pointwise, add) or "other" in call.named
    if rule is shapes.expand:
        return layouts.expand_view(call, rule)
    if call.name in _UNARY or (is_pointwise and "prelu" not in call.name):
        return layouts.pointwise_on_views(call, rule)
    if rule in _ALONG_DIMS:
        return layouts.along_dims_on_views(call, rule)
    if call.name in ("pad", "constant_pad_nd"):
        return layouts.pad_view(call, rule)
    return call.mixes("takes a volume whose axes were moved")


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(packet, form).tags for form in packet.overloads())
