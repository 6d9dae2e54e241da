"""Tensors inside arguments and results. Nothing here makes a cycle that would keep one alive."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Size, Tensor


def replace(value: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """Apply `change` to each `kind` in `value`. A container that holds none is not copied."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple | list) and not isinstance(value, Size):
        items = [replace(item, change, kind) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        fields = dict(value)
    elif isinstance(value, SimpleNamespace):
        fields = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    result = value
    for key, old in fields.items():
        if (new := replace(old, change, kind)) is not old:
            result = copy.copy(value) if result is value else result
            if isinstance(result, MutableMapping):
                result[key] = new
            else:
                object.__setattr__(result, key, new)
    return result


def tensors_in(value: Any) -> list[Tensor]:
    """Each tensor once, in order."""
    found: dict[int, Tensor] = {}
    replace(value, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def substitute(value: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    by_id = dict(zip(map(id, old), new, strict=True))
    return replace(value, lambda tensor: by_id.get(id(tensor), tensor))
