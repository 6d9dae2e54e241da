"""Prepare a small model at load, so that one kernel answers where torch would run a hundred.

That suits graphs of lookups, perceptrons and arithmetic on float32, whose rows are independent. Any
other graph is `Unsuitable`, and torch runs it.
"""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.fx import Graph

from outsize.bundles.tape import (
    MOST_MULTIPLICATIONS,
    Bound,
    Unsuitable,
)
from outsize.bundles.tape_tracer import Tracer
from outsize.tables.interface import parts_of

_CALLS_FREE, _MULTIPLICATIONS_PER_CALL = 512, 2048  # The C library's functions take one number.

Array = NDArray[Any]


class Prepared:
    """`lists` has the inputs that are ragged ids or their offsets, by position."""

    def __init__(self, graph: Graph, attributes: Mapping[str, Any], lists: set[int]) -> None:
        tracer = Tracer(graph, attributes, lists)
        builder = tracer.builder
        if builder.multiplications > MOST_MULTIPLICATIONS:
            raise Unsuitable("it is large enough for torch")
        if builder.calls > _CALLS_FREE + builder.multiplications // _MULTIPLICATIONS_PER_CALL:
            raise Unsuitable("it has many functions that are not arithmetic")
        self._tape, self._shapes, self._extra = builder.finish(), tracer.shapes, tracer.extra_rows
        # Plain data, since a node would keep its graph's first weights alive.
        self._recipes, self._tables, self._outline = tracer.recipes, tracer.tables, None
        self._indexes, self._known = tracer.indexes, tracer.known
        self._bound = self._bind(attributes)

    def with_attributes(self, attributes: Mapping[str, Any]) -> "Prepared":
        """For another version's values. Raises `Unsuitable` if they do not fit the tape."""
        twin = object.__new__(Prepared)
        vars(twin).update(vars(self))
        twin._bound = twin._bind(attributes)
        return twin

    def _bind(self, attributes: Mapping[str, Any]) -> Bound:
        values: dict[object, Any] = {}
        for name, recipe in self._recipes.items():
            values[name] = recipe(attributes, values)
        outline: Any = [
            (value.shape, value.stride(), value.storage_offset(), value.dtype)
            + ((value.tolist(),) if name in self._indexes else ())
            for name, value in values.items()
            if isinstance(value, Tensor) and name not in {n for t in self._tables for n in t}
        ]
        if outline != (self._outline or outline):
            raise Unsuitable("its constants have changed their layout")
        self._outline = outline
        for weight, pairs in self._tables:
            if (parts := parts_of(values[weight], values.get(pairs))) is None:
                raise Unsuitable("a table is not in mapped files")
            values[weight, pairs] = parts
        return self._tape.bind(values)

    def trials(self, example: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Made-up inputs, with missing numbers, and ids that the tables have if that is known."""
        draw = torch.Generator().manual_seed(0)
        for rows in (2, 37):
            inputs = []
            for number, (like, extra) in enumerate(zip(example, self._extra, strict=True)):
                shape = (2 * rows,) if extra is None else (rows, *like.shape[1:])
                if like.is_floating_point():
                    numbers = torch.randn(shape, generator=draw, dtype=like.dtype, device="cpu")
                    numbers[2:3] = torch.nan
                    inputs.append(numbers)
                elif extra and extra[1]:
                    inputs.append(2 * torch.arange(rows + extra[0], device="cpu"))
                else:
                    ids = torch.zeros(shape, dtype=torch.int64, device="cpu")
                    for own, columns, known in self._known:
                        if own == number and len(known):
                            target = ids.view(len(ids), -1)
                            picks = torch.randint(
                                len(known), (len(ids), len(columns)), generator=draw
                            )
                            target[:, columns] = known[picks]
                    inputs.append(ids)
            yield inputs

    def run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """For contiguous inputs of the right types. None leaves these to the graph."""
        arrays: list[int] = []
        rows = -1
        for array, extra in zip(inputs, self._extra, strict=True):
            count = len(array)
            if extra is not None:
                if rows not in (-1, count - extra[0]) or count <= extra[0]:
                    return None
                rows = count - extra[0]
            arrays += _address(array), count if extra is None or extra[1] else array.size // count
        outputs = [np.empty((rows, *shape), np.float32) for shape in self._shapes]
        for output in outputs:
            arrays += _address(output), 0
        return outputs if self._bound.run(arrays, rows) else None


def _address(array: Array) -> int:
    try:  # Several times as fast as the other way.
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # It is read-only or empty.
        return array.ctypes.data
