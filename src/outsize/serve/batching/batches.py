"""Batches: which requests run together, and how they are stacked and cut. No clock or process."""

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, chain, pairwise, starmap
from typing import Protocol, TypeVar

import numpy as np

from outsize.serve.batching import lists
from outsize.serve.servable import DTYPES, Array, Arrays, Lists, Rows, Signature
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

_FRONT_SECONDS = 50e-6  # the least that reading and answering one request takes
_FEWEST_IN_A_HALF = 20


def count_rows(signature: Signature, inputs: Arrays, batching: Batching) -> int:
    """How many rows a request has, or 0 if it has to run whole and alone."""
    if type(inputs) is Rows and inputs.names == signature.row_names:
        return len(inputs.cells)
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
    if type(inputs) is Rows:
        return _layout_of_rows(inputs.names, pad)
    return frozenset(
        [(name, a.dtype, a.ndim if pad else a.shape[1:]) for name, a in inputs.items()]
    )


@functools.lru_cache(1024)
def _layout_of_rows(names: tuple[str, ...], pad: bool) -> Hashable:
    return layout(dict(Rows(names, [names])), pad)


def count_bytes(inputs: Arrays, has_lists: bool) -> int:
    """What a request counts as in the queue."""
    if type(inputs) is Rows:
        pointers = DTYPES["string"].itemsize * len(inputs.names) * len(inputs.cells)
        return sum(map(operator.length_hint, chain.from_iterable(inputs.cells)), pointers)
    size = 0
    for array in inputs.values():
        size += array.nbytes
        if array.dtype.hasobject:
            size += sum(map(operator.length_hint, array.flat))  # A number has none.
            for cell in array.flat if has_lists else ():
                if type(cell) is list:
                    size += array.itemsize * len(cell) + sum(map(operator.length_hint, cell))
    return size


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


def overlapping(batch: Sequence[W], waiting: int, last_run_seconds: float) -> Sequence[W]:
    """Half of a batch that would empty the queue, if the model is quicker than the event loop.

    Clients that wait for their answers fall into step, and then the loop idles while the model runs
    them all. In two groups, it reads and answers one while the model runs the other.
    """
    is_all = len(batch) == waiting >= 2 * _FEWEST_IN_A_HALF
    return (
        batch[: waiting // 2] if is_all and last_run_seconds < waiting * _FRONT_SECONDS else batch
    )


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
    parsed = [request for request in requests if type(request) is Rows]
    if len(parsed) == len(requests):
        return Rows(parsed[0].names, [row for request in parsed for row in request.cells])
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
