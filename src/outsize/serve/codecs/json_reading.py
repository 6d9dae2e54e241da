"""From JSON text to values, and from nested lists to arrays."""

import base64
import json
import struct
from itertools import chain
from typing import Any

import numpy as np
import orjson

from outsize.serve.codecs.raw import MAX_RANK
from outsize.serve.codes import invalid, quoted
from outsize.serve.servable import DTYPES, Array

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_SHORT_LIST = 64
_DIGIT_RUN = b"0" * 19
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{]}")] = 1, 1, -1, -1


def parse_json(body: bytes, max_depth: int) -> Any:
    """Also takes bare NaN and Infinity, and keeps every digit of an integer of any length."""
    if body.count(b"[") + body.count(b"{") > max_depth and _depth(body) > max_depth:
        raise invalid(f"the request body is nested too deeply: --max_json_depth is {max_depth}.")
    # orjson is several times faster, but refuses the former and rounds the latter to a float.
    if _DIGIT_RUN not in body.translate(_DIGITS_TO_ZERO):
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(body)
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8. Save it as UTF-8"
    except (RecursionError, ValueError) as error:
        cause = str(error) if body.strip() else "it is empty"
    raise invalid(f"the request body is not JSON: {cause}.")


def flatten(value: Any, name: str) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their items in row-major order."""
    shape: list[int] = []
    level = [value]
    while len(level) == 1 and type(level[0]) is list and len(shape) < MAX_RANK:  # One row, quickly.
        level = level[0]
        shape.append(len(level))
    while list in (types := set(map(type, level))):
        if len(types) > 1 or len(set(map(len, level))) > 1:
            raise invalid(
                f"input {quoted(name)} is ragged: the items at depth {len(shape)} differ in shape."
            )
        if len(shape) == MAX_RANK:
            raise invalid(f"input {quoted(name)} has over {MAX_RANK} dimensions.")
        shape.append(len(level[0]))
        level = list(chain.from_iterable(level))
    return shape, level


def to_array(flat: list[Any], dtype: str, name: str) -> Array:
    """Floats take integers too, integers take no fractions, and booleans only true and false."""
    if dtype == "string":
        return to_objects([_to_bytes(item, name) for item in flat], name)
    kind = DTYPES[dtype].kind
    if kind == "b":
        _check_types(flat, {bool}, dtype, "true or false", name)
    elif kind in "iu":
        _check_types(flat, {int}, dtype, "an integer", name)
    else:
        _check_types(flat, {int, float}, dtype, "a number", name)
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


def _depth(body: bytes) -> int:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return int(_DEPTH_STEPS[marks[~in_string]].cumsum(dtype=np.int32).max(initial=0))


def _check_types(flat: list[Any], types: set[type], dtype: str, wanted: str, name: str) -> None:
    if not types.issuperset(map(type, flat)):
        index = next(index for index, item in enumerate(flat) if type(item) not in types)
        raise invalid(
            f"input {quoted(name)} is {dtype}, so each value must be {wanted}, "
            f"but the one at position {index} is {_shown(flat[index])}."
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
