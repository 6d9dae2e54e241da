"""What crosses a child's channel: a length, then a pickle. Both ends are ours.

Large arrays follow the pickle, so that the event loop never stops to copy one: it writes from the
array's own memory, and reads piece by piece into what becomes the array's memory.
"""

import pickle
import struct
from typing import Any

LENGTH = struct.Struct("<Q")
"""Of the whole frame, this included."""

_HEAD = struct.Struct("<QQQ")  # That, the pickle's length, and the number of arrays after it.
_APART_BYTES = 64 << 10
_ALIGNMENT = 64


class _Apart:
    """It arrives as `bytes`, and only the receiver copies it."""

    def __init__(self, data: bytes | bytearray) -> None:
        self._data = data

    def __reduce__(self) -> tuple[object, ...]:
        return bytes, (pickle.PickleBuffer(self._data),)


def uncopied(value: object) -> object:
    """For a frame. Pickle would copy a body, as it does not an array."""
    return _Apart(value) if isinstance(value, bytes | bytearray) else value


def frame(value: object) -> list[bytes | memoryview]:
    apart: list[memoryview] = []

    def is_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _APART_BYTES:
            return True
        apart.append(raw)
        return False

    data = pickle.dumps(value, 5, buffer_callback=is_inside)
    pieces: list[bytes | memoryview] = [data]
    end = _HEAD.size + len(data)
    for raw in apart:
        gap = LENGTH.pack(raw.nbytes) + bytes(-(end + LENGTH.size) % _ALIGNMENT)
        pieces += gap, raw
        end += len(gap) + raw.nbytes
    head = _HEAD.pack(end, len(data), len(apart))
    return [head, *pieces] if end > _APART_BYTES else [head + data]


def unframe(whole: bytearray) -> Any:
    """The result's large arrays are views of `whole`."""
    view, (_, size, count) = memoryview(whole), _HEAD.unpack_from(whole)
    end, apart = _HEAD.size + size, []
    for _ in range(count):
        start = end + LENGTH.size + -(end + LENGTH.size) % _ALIGNMENT
        end = start + LENGTH.unpack_from(whole, end)[0]
        apart.append(view[start:end])
    return pickle.loads(view[_HEAD.size : _HEAD.size + size], buffers=apart)
