"""The batch that a worker gets when no sample is left for it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from outsize.errors import DataError


class _OpaqueError(Exception):
    pass


def without_rows(one: Any, two: Any, collate: Callable[[Any], Any]) -> Any:
    """Work back from batches of one and of two copies of a sample to a batch of none.

    Whatever grew is cut back by as much. That finds the rows wherever a `collate_fn` has put
    them: on a later axis, in a list of strings, or end to end with offsets.
    """
    try:
        return _shrink(one, two)
    except _OpaqueError as opaque:
        try:
            return collate([])
        except Exception as error:
            raise DataError(
                f"this worker has no sample in the batch, and a {opaque} cannot be emptied for it. "
                "Let collate_fn take an empty list, or set drop_last=True and a batch size of at "
                "least the number of workers."
            ) from error


def _shrink(one: Any, two: Any) -> Any:
    if isinstance(one, torch.Tensor | np.ndarray):
        cuts = tuple(slice(max(2 * a - b, 0)) for a, b in zip(one.shape, two.shape, strict=True))
        return one[cuts] if cuts else one
    if isinstance(one, Mapping):
        values = {key: _shrink(value, two[key]) for key, value in one.items()}
        if not isinstance(one, MutableMapping):
            return values
        emptied = copy.copy(one)
        emptied.update(values)
        return emptied
    if isinstance(one, list | tuple):
        if len(one) != len(two):
            return one[: max(2 * len(one) - len(two), 0)]
        items = map(_shrink, one, two)
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if dataclasses.is_dataclass(one):
        record = copy.copy(one)
        for name in (field.name for field in dataclasses.fields(one)):
            object.__setattr__(record, name, _shrink(getattr(one, name), getattr(two, name)))
        return record
    if type(one) is int:
        return 2 * one - two
    if one is None or isinstance(one, str | bytes | float | bool):
        return one
    raise _OpaqueError(type(one).__name__)
