"""Arrays as JSON: parse the text, read its lists into arrays, and write arrays back."""

import base64
import json
import math
import re
import struct
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import orjson

from outsize.serve.codecs.raw import MAX_RANK, OBJECT_BYTES, Budget
from outsize.serve.codes import ServingError, invalid, quoted
from outsize.serve.servable import DTYPES, Array, Arrays

# From JSON text to values. A long list is parsed a piece at a time, as it is used.
#
# As Python's objects, numbers in lists take tens of times the size of their text.

PIECE_BYTES = 128 << 10

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_DIGIT_RUN = b"0" * 19
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_IS_STRUCTURE = bytes(byte not in _NOT_STRUCTURE for byte in range(256))
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{]}")] = 1, 1, -1, -1
_SPACE = re.compile(rb"[ \t\r\n]*+")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^ \t\r\n,:"\[\]{}]*+')


class LongList:
    """Each piece is the text of several items, or holds one item that is long itself."""

    def __init__(self, body: bytes, pieces: list[slice | list[Any]]) -> None:
        self._body, self._pieces = body, pieces

    def pieces(self) -> Iterator[list[Any]]:
        """At least one, and none is empty."""
        for piece in self._pieces:
            yield _load_items(self._body, piece, b"[%b]") if isinstance(piece, slice) else piece

    def __iter__(self) -> Iterator[Any]:
        for piece in self.pieces():
            yield from piece

    def whole(self) -> list[Any]:
        return [item.whole() if type(item) is LongList else item for item in self]


def parse_json(body: bytes, max_depth: int) -> Any:
    """Also takes bare NaN and Infinity, and keeps every digit of an integer of any length.

    Any list in the result may be a `LongList`, unless it is inside a plain one.
    """
    if len(body) <= PIECE_BYTES:
        if body.count(b"[") + body.count(b"{") > max_depth and _depth(body) > max_depth:
            raise _too_deep(max_depth)
        return _load(body)
    if (encoding := json.detect_encoding(body)) != "utf-8":
        try:
            body = body.decode(encoding).encode()
        except UnicodeError as error:
            raise _not_json(str(error)) from None
    cutter = _Cutter(body, max_depth)
    value = cutter.value(0)
    if cutter.at < len(body):
        raise cutter.unexpected()
    return value


class _Cutter:
    """Finds where long lists and objects can be cut. `at` is always past any space."""

    def __init__(self, body: bytes, max_depth: int) -> None:
        self._body, self._max_depth = body, max_depth
        self._move(0)

    def value(self, depth: int) -> Any:
        """One that is inside `depth` lists and objects."""
        if self._take(b"["):
            pieces = list(self._pieces(b"]", depth + 1))
            return LongList(self._body, pieces) if pieces else []
        if not self._take(b"{"):
            return self._scalar()
        fields: dict[str, Any] = {}
        for piece in self._pieces(b"}", depth + 1):
            is_text = isinstance(piece, slice)
            fields.update(_load_items(self._body, piece, b"{%b}") if is_text else piece)  # type: ignore[arg-type]
        return fields

    def unexpected(self) -> ServingError:
        is_cut = self.at == len(self._body)
        return _not_json("it ends too soon" if is_cut else f"byte {self.at} is out of place")

    def _pieces(self, closer: bytes, depth: int) -> Iterator[slice | list[Any]]:
        if depth > self._max_depth:
            raise _too_deep(self._max_depth)
        if self._take(closer):
            return
        while True:
            if size := self._whole_items(depth):
                yield slice(self.at, self.at + size)
                self._move(self.at + size)
            elif closer == b"]":
                yield [self.value(depth)]
            elif isinstance(key := self._scalar(), str) and self._take(b":"):
                yield [(key, self.value(depth))]
            else:
                raise self.unexpected()
            if self._take(closer):
                return
            if not self._take(b","):
                raise self.unexpected()

    def _whole_items(self, depth: int) -> int:
        """The bytes of as many items as end within a piece's length."""
        text = _unescaped(self._body[self.at : self.at + PIECE_BYTES])
        places = np.flatnonzero(np.frombuffer(text.translate(_IS_STRUCTURE), bool))
        in_string, depths = _nesting(np.frombuffer(text, np.uint8)[places])
        closings = np.flatnonzero(depths < 0)
        count = closings[0] if len(closings) else len(places)
        if depth + depths[:count].max(initial=0) > self._max_depth:
            raise _too_deep(self._max_depth)
        if len(closings):
            return int(places[count])
        # The stretches between marks that are in no string and no inner list, last first.
        starts, ends = np.append(0, places), np.append(places, len(text))
        for gap in np.flatnonzero(np.append(True, (depths == 0) & ~in_string))[::-1]:
            if (comma := text.rfind(b",", starts[gap], ends[gap])) >= 0:
                return comma
        return 0

    def _scalar(self) -> Any:
        if not (found := _SCALAR.match(self._body, self.at)) or found.end() == self.at:
            raise self.unexpected()
        try:  # Not by orjson, which would set aside many times a long string's size.
            value = json.loads(str(memoryview(self._body)[self.at : found.end()], "utf-8"))
        except ValueError as error:
            raise _not_json(_cause(error, self.at)) from None
        self._move(found.end())
        return value

    def _take(self, mark: bytes) -> bool:
        if is_there := self._body.startswith(mark, self.at):
            self._move(self.at + 1)
        return is_there

    def _move(self, at: int) -> None:
        space = _SPACE.match(self._body, at)
        self.at: int = space.end() if space else at


def _load_items(body: bytes, span: slice, brackets: bytes) -> Any:
    return _load(brackets % body[span], span.start - 1)


def _load(text: bytes, start: int | None = None) -> Any:
    """`start` is where it lies in the body, if it is not all of that."""
    # orjson is several times faster, but refuses NaN and rounds a long integer to a float.
    if _DIGIT_RUN not in text.translate(_DIGITS_TO_ZERO):
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(text if start is None else text.decode())
    except (RecursionError, ValueError) as error:
        raise _not_json(_cause(error, start) if text.strip() else "it is empty") from None


def _cause(error: Exception, start: int | None) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"byte {(start or 0) + error.start} is not UTF-8. Save it as UTF-8"
    if isinstance(error, json.JSONDecodeError) and start is not None:
        return f"{error.msg} near byte {start + error.pos}"
    return str(error)


def _unescaped(text: bytes) -> bytes:
    """As long as before, but each quote begins or ends a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _nesting(marks: Any) -> tuple[Any, Any]:
    """After each quote or bracket: whether a string is open, and how many lists and objects."""
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return in_string, (_DEPTH_STEPS[marks] * ~in_string).cumsum(dtype=np.int32)


def _depth(body: bytes) -> int:
    marks = np.frombuffer(_unescaped(body).translate(None, _NOT_STRUCTURE), np.uint8)
    return int(_nesting(marks)[1].max(initial=0))


def _not_json(cause: str) -> ServingError:
    return invalid(f"the request body is not JSON: {cause}.")


def _too_deep(max_depth: int) -> ServingError:
    return invalid(f"the request body is nested too deeply: --max_json_depth is {max_depth}.")


# From JSON's nested lists to arrays.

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
        raise _too_many_dimensions(name)
    shape, flat = flatten(value, name)
    if dtype is None or dtype == "string":
        budget.pay(len(flat) * OBJECT_BYTES, name)
    else:  # By half, so that whatever fits the limit as text also fits as float32.
        budget.pay(len(flat) * DTYPES[dtype].itemsize // 2, name)
    array = to_objects(flat, name) if dtype is None else to_array(flat, dtype, name, start)
    return array if len(shape) == 1 else array.reshape(shape)


def read_lists(column: Any, name: str, budget: Budget) -> Array:
    """A column whose cells are lists of any length, or single values such as separated text."""
    if type(column) not in (list, LongList):
        raise invalid(f"input {quoted(name)} must be a list with one item for each row.")

    def read(cell: Any) -> Any:
        budget.pay(OBJECT_BYTES, name)
        if type(cell) not in (list, LongList):
            return _from_base64(cell, name) if type(cell) is dict else cell
        if (values := read_array(cell, name, None, budget)).ndim > 1:
            raise invalid(f"input {quoted(name)} takes a list for each row, not lists of lists.")
        return values.tolist()

    return np.fromiter(map(read, column), object)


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
            raise _too_many_dimensions(name)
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
            if dtype == "bfloat16":  # It would overflow without a word.
                wide = np.array(flat, np.float32)
                if (np.isinf(narrow := wide.astype(DTYPES[dtype])) != np.isinf(wide)).any():
                    raise OverflowError
                return narrow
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


def _too_many_dimensions(name: str) -> ServingError:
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


# From arrays to JSON text, with numbers spelled as TensorFlow Serving does.

PIECE_VALUES = 16384
"""No more are spelled at once, since each then takes some hundred bytes."""

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_SINGLE = struct.Struct("f")


def weigh(array: Array) -> int:
    """Its values, or its innermost lists if those are empty."""
    return array.size or math.prod(filter(None, array.shape))


def write(text: BinaryIO, array: Array, name: str) -> None:
    """An output of any size."""
    if weigh(array) <= PIECE_VALUES:
        text.write(nested(array, 0, name)[0].encode())
    else:
        write_rows(
            text,
            {name: array},
            lambda rows: nested(rows[name], 1, name),
            lambda row: write(text, row[name], name),
        )


def write_rows(
    text: BinaryIO,
    arrays: Arrays,
    spell_short: Callable[[Arrays], list[str]],
    write_long: Callable[[Arrays], None],
) -> None:
    """A list with an item for each row: several at a time if they are short, else one by one."""
    rows = len(next(iter(arrays.values())))
    step = PIECE_VALUES * rows // max(sum(map(weigh, arrays.values())), 1)
    text.write(b"[")
    for start in range(0, rows, step or 1):
        text.write(b", " if start else b"")
        if step:
            piece = {name: array[start : start + step] for name, array in arrays.items()}
            text.write(", ".join(spell_short(piece)).encode())
        else:
            write_long({name: array[start, ...] for name, array in arrays.items()})
    text.write(b"]")


def nested(array: Array, kept_axes: int, name: str) -> list[str]:
    """The text of each item along the first `kept_axes` axes of the output `name`."""
    texts = spell(array, name, as_base64=name.endswith("_bytes"))
    for axis in range(array.ndim - 1, kept_axes - 1, -1):
        size = array.shape[axis]
        texts = [
            f"[{', '.join(texts[index * size : (index + 1) * size])}]"
            for index in range(math.prod(array.shape[:axis]))
        ]
    return texts


def spell(array: Array, name: str, *, as_base64: bool = False) -> list[str]:
    """The text of each value, in row-major order."""
    values, kind = array.ravel().tolist(), array.dtype.kind
    if kind == "b":
        return ["true" if value else "false" for value in values]
    if kind in "iu":
        return list(map(str, values))
    if kind != "O":
        return _spell_floats(values, is_double=array.itemsize == 8)
    if as_base64:
        return [f'{{"b64": "{base64.b64encode(value).decode()}"}}' for value in values]
    try:
        return [json.dumps(value.decode()) for value in values]
    except UnicodeDecodeError:
        raise invalid(
            f'output "{name}" is not UTF-8 text. Use gRPC or binary tensors, or end its name in '
            '"_bytes" to get base64.'
        ) from None


def _spell_floats(values: list[float], is_double: bool) -> list[str]:
    texts, long = [], ".17g" if is_double else ".9g"
    for value in values:
        again = float(text := f"{value:.6g}")
        if (again if is_double else _SINGLE.unpack(_SINGLE.pack(again))[0]) != value:
            text = format(value, long)
        texts.append(text if "." in text or "e" in text else _NOT_FINITE.get(text, text + ".0"))
    return texts
