"""Tensors whose shape a request declares: check it before allocating, then fill it."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from outsize.serve.codes import TooLargeError, invalid, quoted
from outsize.serve.servable import DTYPES, Array

MAX_RANK = 32
OBJECT_BYTES = 32
"""What a string or a raw value counts as, beside its text. It takes up to twice that."""
_LISTED_VALUES = 1 << 16
_LENGTH = struct.Struct("<I")


class Budget:
    """The bytes that all the tensors of one request may take."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def count(self, shape: Sequence[int], dtype: str, name: str) -> int:
        """Pay for a tensor, and return its number of values."""
        if len(shape) > MAX_RANK or (shape and min(shape) < 0):
            raise invalid(f"input {quoted(name)} must have up to {MAX_RANK} sizes, none negative.")
        # A size of 0 excuses nothing: a model, or JSON's brackets, may go by the other sizes.
        count = math.prod(shape)
        each = OBJECT_BYTES if dtype == "string" else DTYPES[dtype].itemsize
        self.pay((count or math.prod(filter(None, shape))) * each, name)
        return count

    def pay(self, nbytes: int, name: str) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise TooLargeError(f"the size that input {quoted(name)} declares", self._limit)


def from_raw(data: bytes, dtype: str, count: int, name: str) -> Array:
    """`count` little-endian values. Each string follows its length, in 4 bytes."""
    if dtype == "string":
        return from_values(_read_strings(data, count, name), dtype, name)
    if len(data) != (size := count * DTYPES[dtype].itemsize):
        raise invalid(f"input {quoted(name)} has {len(data)} bytes, but its shape takes {size}.")
    if dtype == "bool":  # A byte other than 0 and 1 is undefined behaviour to a framework.
        return np.frombuffer(data, np.uint8).astype(bool)
    return np.frombuffer(data, DTYPES[dtype])


def to_raw(array: Array) -> bytes:
    if array.dtype.hasobject:
        return b"".join(_LENGTH.pack(len(item)) + item for item in array.flat)
    return array.tobytes()


def from_values(values: Sequence[Any], dtype: str, name: str) -> Array:
    """From a repeated field, whose integers may be wider than `dtype`."""
    if DTYPES[dtype].kind in "iu" and DTYPES[dtype].itemsize < 4:
        wide = np.fromiter(values, np.int64, len(values))
        if ((narrow := wide.astype(dtype)) != wide).any():
            raise invalid(f"input {quoted(name)} has a value that {dtype} cannot hold.")
        return narrow
    return np.fromiter(values, DTYPES[dtype], len(values))


def extend(field: Any, flat: Array) -> None:
    """Fill a repeated field, in pieces: a list of numbers takes many times an array's memory."""
    for start in range(0, len(flat), _LISTED_VALUES):
        field.extend(flat[start : start + _LISTED_VALUES].tolist())


def _read_strings(data: bytes, count: int, name: str) -> list[bytes]:
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(data[start:end])
    if len(strings) != count or end != len(data):
        raise invalid(f"input {quoted(name)} is not {count} strings, each after its length.")
    return strings
