"""Fold a graph's cheap operators into the convolutions beside them, which saves their passes.

What is folded stays in the graph, and is still computed if anything else reads it.
"""

from collections import Counter

import torch

from outsize.devices.choice import is_gpu
from outsize.volumes.graph import Graph, Value
from outsize.volumes.operators.convolution import ActivatedSum, Convolution, Direct, Reading
from outsize.volumes.operators.local import Local, Sum
from outsize.volumes.operators.norms import ScaleAndShift
from outsize.volumes.operators.shapes import Concatenation


def fuse(graph: Graph) -> None:
    _fuse_sums(graph)
    for value in () if is_gpu(graph.device) else graph.live():
        if not _is_plain(value):
            continue
        if isinstance(value.op, Direct):
            parts = _parts(value.inputs[0])
            value.op.windowed = len(parts)
            _read_through(value, value.op, [*parts, *value.inputs[1:]])
        elif (
            isinstance(value.op, Sum)
            and not value.channels_last
            and any(_reading(term)[0] is not term for term in value.inputs)
        ):
            value.op = op = ActivatedSum()
            _read_through(value, op, [*value.inputs])


def _fuse_sums(graph: Graph) -> None:
    """Let a convolution whose result is only added to another volume do the adding."""
    live = graph.live()
    uses = Counter([*graph.outputs, *(source for value in live for source in value.inputs)])
    for value in live:
        for term, other in (value.inputs[::-1], value.inputs) if isinstance(value.op, Sum) else ():
            alone = uses[term] == len(term.inputs) == 1
            if (
                isinstance(term.op, Convolution)
                and alone
                and term.requires_grad == value.requires_grad
            ):
                value.op, value.inputs, value.wholes = term.op, (*term.inputs, other), term.wholes
                value.channels_last = term.channels_last
                break


def _is_plain(value: Value) -> bool:
    return value.volume and value.dtype == torch.float32 and len(value.leading) == 2


def _can_fold(value: Value) -> bool:
    """A step that was taken without gradients must go on stopping them."""
    learns = any(source.requires_grad for source in (*value.inputs, *value.wholes))
    return value.requires_grad == learns and all(map(_is_plain, value.inputs))


def _parts(value: Value) -> list[Value]:
    """What a value joins along its channels, or else itself."""
    if isinstance(value.op, Concatenation) and value.op.dim == 1 and _can_fold(value):
        return [part for source in value.inputs for part in _parts(source)]
    return [value]


def _reading(value: Value) -> tuple[Value, Reading]:
    """Look through an activation, and through a norm before it."""
    slope: Value | float = 1.0
    if isinstance(value.op, Local) and value.op.slope is not None and _can_fold(value):
        slope, value = value.op.slope, value.inputs[0]
    if isinstance(value.op, ScaleAndShift) and _can_fold(value):
        return value.inputs[0], Reading(value.wholes[0], slope)
    return value, Reading(None, slope)


def _read_through(value: Value, op: Direct | ActivatedSum, sources: list[Value]) -> None:
    value.inputs, op.readings = zip(*map(_reading, sources), strict=True)
    value.wholes += tuple(one for pair in op.readings for one in pair if isinstance(one, Value))
