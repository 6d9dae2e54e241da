"""From arrays to JSON text, with numbers spelled as TensorFlow Serving does."""

import base64
import json
import math
import struct

from outsize.serve.codes import invalid
from outsize.serve.servable import Array

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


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
