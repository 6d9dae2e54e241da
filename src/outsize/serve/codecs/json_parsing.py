"""From JSON text to values. A long list is parsed a piece at a time, as it is used.

As Python's objects, numbers in lists take tens of times the size of their text.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from outsize.serve.codes import ServingError, invalid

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
