"""From arrays to the body of a predict reply, with numbers spelled as TensorFlow Serving does."""

import json
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from outsize.serve.codes import invalid
from outsize.serve.servable import Arrays

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def encode_reply(outputs: Arrays, by_row: bool) -> bytes:
    keys = [json.dumps(name) for name in outputs]

    def named(values: Any) -> str:
        if len(keys) == 1:
            return str(values[0])
        return "{" + ", ".join(f"{k}: {v}" for k, v in zip(keys, values, strict=True)) + "}"

    if not by_row:
        return f'{{"outputs": {named([_nested(a, 0)[0] for a in outputs.values()])}}}'.encode()
    if len(sizes := {array.shape[:1] for array in outputs.values()}) != 1 or () in sizes:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
        raise invalid(
            f"the outputs do not share a first dimension ({shapes}), so they cannot be given as "
            'rows. Send "inputs" instead of "instances".'
        )
    rows = zip(*(_nested(array, 1) for array in outputs.values()), strict=True)
    return f'{{"predictions": [{", ".join(map(named, rows))}]}}'.encode()


def _nested(array: npt.NDArray[Any], kept_axes: int) -> list[str]:
    """The JSON text of each item along the first `kept_axes` axes."""
    texts = _spell(array.reshape(-1))
    for axis in reversed(range(kept_axes, array.ndim)):
        size = array.shape[axis]
        texts = [
            f"[{', '.join(texts[index * size : (index + 1) * size])}]"
            for index in range(math.prod(array.shape[:axis]))
        ]
    return texts


def _spell(flat: npt.NDArray[Any]) -> list[str]:
    values = flat.tolist()
    if flat.dtype.kind == "b":
        return ["true" if value else "false" for value in values]
    if flat.dtype.kind != "f":
        return list(map(str, values))
    short = [f"{value:.6g}" for value in values]
    with np.errstate(over="ignore"):
        exact = (np.array(list(map(float, short)), flat.dtype) == flat).tolist()
    long = ".9g" if flat.dtype == np.float32 else ".17g"
    texts = (
        text if is_exact else format(value, long)
        for value, text, is_exact in zip(values, short, exact, strict=True)
    )
    return [t if "." in t or "e" in t else _NOT_FINITE.get(t, t + ".0") for t in texts]
