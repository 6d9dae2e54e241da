"""Stack requests into a batch, and cut a batch's outputs back into answers."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap

import numpy as np

from outsize.serve.servable import Array, Arrays


def padded_size(rows: int, allowed_sizes: Sequence[int]) -> int:
    return next((size for size in allowed_sizes if size >= rows), rows)


def padded_bytes(requests: Sequence[Arrays], rows: int) -> int:
    columns = ([request[name] for request in requests] for name in requests[0])
    return sum(rows * math.prod(_widest(parts)) * parts[0].itemsize for parts in columns)


def join(requests: Sequence[Arrays], spare_rows: int = 0, pad: bool = False) -> Arrays:
    """Spare rows repeat a real one. With `pad`, zeros or empty strings fill out other axes."""
    joined = {}
    for name in requests[0]:
        parts = [request[name] for request in requests]
        if pad:
            widest = _widest(parts)
            parts = [_widen(part, (len(part), *widest)) for part in parts]
        if spare_rows:
            parts.append(parts[-1][:1].repeat(spare_rows, axis=0))
        joined[name] = np.concatenate(parts)
    return joined


def has_rows(outputs: Arrays, rows: int) -> bool:
    return all(array.shape[:1] == (rows,) for array in outputs.values())


def cut(arrays: Arrays, sizes: Sequence[int]) -> Sequence[Arrays]:
    spans = list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
    parts: list[dict[str, Array]] = [{} for _ in spans]
    for name, array in arrays.items():
        for part, span in zip(parts, spans, strict=True):
            part[name] = array[span]
    return parts


def _widest(parts: Sequence[Array]) -> list[int]:
    return [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]


def _widen(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    wide = np.zeros(shape, array.dtype)
    if array.dtype.hasobject:
        wide.fill(b"")
    wide[tuple(map(slice, array.shape))] = array
    return wide
