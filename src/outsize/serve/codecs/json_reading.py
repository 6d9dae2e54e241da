"""From JSON's nested lists to arrays."""

import base64
import json
import struct
from itertools import chain
from typing import Any

import numpy as np

from outsize.serve.codecs.json_parsing import LongList
from outsize.serve.codecs.raw import MAX_RANK, OBJECT_BYTES, Budget
from outsize.serve.codes import ServingError, invalid, quoted
from outsize.serve.servable import DTYPES, Array

_SHORT_LIST = 64


def read_array(
    value: Any, name: str, dtype: str | None, budget: Budget, start: int = 0, depth: int = 0
) -> Array:
    """With no `dtype`, the values stay as they are.

    For a piece of an input, `start` values came before, and `depth` lists are around it.
    """
    if type(value) is LongList:
        parts = []
        for piece in value.pieces():
            parts.append(read_array(piece, name, dtype, budget, start, depth))
            start += parts[-1].size
        return join_pieces(parts, name, depth)
    if type(value) is list and value and type(value[0]) is LongList:  # It has a piece to itself.
        if depth < MAX_RANK:
            inner = read_array(value[0], name, dtype, budget, start, depth + 1)
            if inner.ndim < MAX_RANK:
                return inner[None]
        raise _too_deep(name)
    shape, flat = flatten(value, name)
    if dtype is None or dtype == "string":
        budget.pay(len(flat) * OBJECT_BYTES, name)
    else:  # By half, so that whatever fits the limit as text also fits as float32.
        budget.pay(len(flat) * DTYPES[dtype].itemsize // 2, name)
    array = to_objects(flat, name) if dtype is None else to_array(flat, dtype, name, start)
    return array if len(shape) == 1 else array.reshape(shape)


def join_pieces(parts: list[Array], name: str, depth: int = 0) -> Array:
    if len({part.shape[1:] for part in parts}) > 1:
        raise _ragged(name, depth + 1)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def flatten(value: Any, name: str) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their items in row-major order."""
    shape: list[int] = []
    level = [value]
    while len(level) == 1 and type(level[0]) is list and len(shape) < MAX_RANK:  # One row, quickly.
        level = level[0]
        shape.append(len(level))
    while list in (types := set(map(type, level))):
        if len(types) > 1 or len(set(map(len, level))) > 1:
            raise _ragged(name, len(shape))
        if len(shape) == MAX_RANK:
            raise _too_deep(name)
        shape.append(len(level[0]))
        level = list(chain.from_iterable(level))
    return shape, level


def to_array(flat: list[Any], dtype: str, name: str, start: int = 0) -> Array:
    """Floats take integers too, integers take no fractions, and booleans only true and false.

    `start` is the number of the input's values that came before.
    """
    if dtype == "string":
        return to_objects([_to_bytes(item, name) for item in flat], name)
    kind = DTYPES[dtype].kind
    if kind == "b":
        _check_types(flat, {bool}, dtype, "true or false", name, start)
    elif kind in "iu":
        _check_types(flat, {int}, dtype, "an integer", name, start)
    else:
        _check_types(flat, {int, float}, dtype, "a number", name, start)
    try:
        if kind in "iu" and flat:
            # NumPy 1 wraps around instead of raising.
            bounds = np.iinfo(dtype)
            if min(flat) < bounds.min or max(flat) > bounds.max:
                raise OverflowError
        elif dtype == "float32" and len(flat) < _SHORT_LIST:
            # Several times faster than asking NumPy to raise.
            return np.frombuffer(struct.pack(f"<{len(flat)}f", *flat), np.float32)
        with np.errstate(over="raise"):
            return np.array(flat, DTYPES[dtype])
    except (FloatingPointError, OverflowError, struct.error):
        raise invalid(f"input {quoted(name)} has a value that {dtype} cannot hold.") from None


def to_objects(flat: list[Any], name: str) -> Array:
    """The values as they are, but for base64."""
    array = np.empty(len(flat), object)
    array[:] = [_from_base64(item, name) if type(item) is dict else item for item in flat]
    return array


def is_base64(value: dict[str, Any]) -> bool:
    return len(value) == 1 and isinstance(value.get("b64"), str)


def _ragged(name: str, depth: int) -> ServingError:
    return invalid(f"input {quoted(name)} is ragged: the items at depth {depth} differ in shape.")


def _too_deep(name: str) -> ServingError:
    return invalid(f"input {quoted(name)} has over {MAX_RANK} dimensions.")


def _check_types(
    flat: list[Any], types: set[type], dtype: str, wanted: str, name: str, start: int
) -> None:
    if not types.issuperset(map(type, flat)):
        index = next(index for index, item in enumerate(flat) if type(item) not in types)
        raise invalid(
            f"input {quoted(name)} is {dtype}, so each value must be {wanted}, "
            f"but the one at position {start + index} is {_shown(flat[index])}."
        )


def _to_bytes(item: Any, name: str) -> bytes:
    if isinstance(item, dict):
        return _from_base64(item, name)
    if not isinstance(item, str):
        raise invalid(f"input {quoted(name)} takes strings, not {_shown(item)}.")
    try:
        return item.encode()
    except UnicodeEncodeError:
        raise invalid(f"input {quoted(name)}: {quoted(item)} is not valid Unicode.") from None


def _from_base64(value: dict[str, Any], name: str) -> bytes:
    if not is_base64(value):
        raise invalid(f'input {quoted(name)} holds an object that is not {{"b64": "..."}}.')
    text = value["b64"].replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise invalid(f"input {quoted(name)}: {quoted(value['b64'])} is not base64.") from None


def _shown(item: Any) -> str:
    if isinstance(item, str):
        return f"the string {quoted(item)}"
    return "an object" if isinstance(item, dict) else json.dumps(item)[:80]
