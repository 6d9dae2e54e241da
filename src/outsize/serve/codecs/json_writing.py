"""From arrays to JSON text, with numbers spelled as TensorFlow Serving does."""

import base64
import json
import math
import struct
from collections.abc import Callable
from typing import BinaryIO

from outsize.serve.codes import invalid
from outsize.serve.servable import Array, Arrays

PIECE_VALUES = 16384
"""No more are spelled at once, since each then takes some hundred bytes."""

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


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
    for axis in reversed(range(kept_axes, array.ndim)):
        size = array.shape[axis]
        texts = [
            f"[{', '.join(texts[index * size : (index + 1) * size])}]"
            for index in range(math.prod(array.shape[:axis]))
        ]
    return texts


def spell(array: Array, name: str, *, as_base64: bool = False) -> list[str]:
    """The text of each value, in row-major order."""
    values, kind = array.reshape(-1).tolist(), array.dtype.kind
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
    short = [f"{value:.6g}" for value in values]
    read_back: tuple[float, ...] = tuple(map(float, short))
    if not is_double:
        singles = struct.Struct(f"{len(values)}f")
        read_back = singles.unpack(singles.pack(*read_back))
    long = ".17g" if is_double else ".9g"
    texts = [
        text if again == value else format(value, long)
        for value, text, again in zip(values, short, read_back, strict=True)
    ]
    return [t if "." in t or "e" in t else _NOT_FINITE.get(t, t + ".0") for t in texts]
