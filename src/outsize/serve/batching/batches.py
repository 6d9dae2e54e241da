"""Batches: which requests run together, and how they are stacked and cut. No clock or process."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Protocol, TypeVar

import numpy as np

from outsize.serve.batching import lists
from outsize.serve.servable import Array, Arrays, Lists, Signature
from outsize.serve.settings import Batching

# Decide which requests may run together, and which run next. No clock or process.


class Waiting(Protocol):
    key: Hashable
    """Requests with equal keys may be joined."""
    rows: int
    """0 if it runs whole and alone."""
    nbytes: int
    due: float
    """When it stops waiting for company."""


W = TypeVar("W", bound=Waiting)


def count_rows(signature: Signature, inputs: Arrays, batching: Batching) -> int:
    """How many rows a request has, or 0 if it has to run whole and alone."""
    # A default, or what overrides one, is for one request and not for a batch.
    if len(inputs) != len(signature.inputs):
        return 0
    rows = 0
    if signature.lists:
        if not (rows := lists.count(signature.lists, inputs)):
            return 0
        inputs = lists.others(signature.lists, inputs)
    for array in inputs.values():
        if not (array.ndim and array.size) or rows not in (0, len(array)):
            return 0
        rows = len(array)
    if signature.strict_shapes and not batching.allowed_sizes:
        for port in signature.inputs:
            if port.shape and port.shape[0] is not None:
                return 0
    return rows


def layout(inputs: Arrays, pad: bool) -> Hashable:
    """Equal for requests whose arrays can be stacked."""
    return frozenset(
        [(name, a.dtype, a.ndim if pad else a.shape[1:]) for name, a in inputs.items()]
    )


def next_batch(queue: Iterable[W], now: float, max_rows: int, max_bytes: int) -> Sequence[W]:
    """The batch of the oldest request that is due or has a full batch. Empty if there is none."""
    alike: dict[Hashable, list[W]] = {}
    for request in queue:
        if not (alike or request.rows):
            return [request]
        alike.setdefault(request.key, []).append(request)
    for requests in alike.values():
        rows = nbytes = 0
        for count, request in enumerate(requests):
            rows, nbytes = rows + request.rows, nbytes + request.nbytes
            if rows > max_rows or nbytes > max_bytes:
                return requests[: max(count, 1)]
        if requests[0].due <= now or rows == max_rows:
            return requests
    return []


# Stack requests into a batch, and cut a batch's outputs back into answers.


def padded_size(rows: int, allowed_sizes: Sequence[int]) -> int:
    return next((size for size in allowed_sizes if size >= rows), rows)


def padded_bytes(requests: Sequence[Arrays], spare_rows: int) -> int:
    columns = ([request[name] for request in requests] for name in requests[0])
    return sum(
        (sum(map(len, parts)) + spare_rows) * math.prod(_widest(parts)) * parts[0].itemsize
        for parts in columns
    )


def join(
    requests: Sequence[Arrays], spare_rows: int = 0, pad: bool = False, ragged: Sequence[Lists] = ()
) -> Arrays:
    """Spare rows repeat a real one. With `pad`, zeros or empty strings fill out other axes."""
    if spare_rows:
        first = lists.short_row(ragged, requests[-1])
        requests = [*requests, join([first] * spare_rows, ragged=ragged)]
    joined = {}
    for name in requests[0]:
        parts = [request[name] for request in requests]
        if pad:
            widest = _widest(parts)
            parts = [_widen(part, (len(part), *widest)) for part in parts]
        joined[name] = np.concatenate(parts)
    return joined | lists.joined_dividers(ragged, requests) if ragged else joined


def has_rows(outputs: Arrays, rows: int) -> bool:
    return all(array.shape[:1] == (rows,) for array in outputs.values())


def cut(arrays: Arrays, sizes: Sequence[int], ragged: Sequence[Lists] = ()) -> Sequence[Arrays]:
    spans = list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
    parts: list[dict[str, Array]] = [{} for _ in spans]
    for name, array in arrays.items():
        for part, span in zip(parts, spans, strict=True):
            part[name] = array[span]
    if ragged:
        for part, span in zip(parts, spans, strict=True):
            part |= lists.rows_of(ragged, arrays, span)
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
