"""Decide which requests may run together, and which run next. No clock or process."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol, TypeVar

from outsize.serve.servable import Array, Arrays, Signature
from outsize.serve.settings import Batching


class Waiting(Protocol):
    key: Hashable
    """Requests with equal keys may be joined."""
    rows: int
    """0 if it runs whole and alone."""
    nbytes: int
    due: float
    """When it stops waiting for company."""


W = TypeVar("W", bound=Waiting)


def joinable_rows(signature: Signature, inputs: Arrays, batching: Batching) -> int:
    """How many rows a request has, or 0 if it has to run whole and alone."""
    if len(inputs) > 1 and any(map(_may_be_offsets, inputs.values())):
        return 0
    return count_rows(signature, inputs, batching)


def count_rows(signature: Signature, inputs: Arrays, batching: Batching) -> int:
    """By the shapes alone. 0 if the request, or the model, does not go by rows."""
    # A default, or what overrides one, is for one request and not for a batch.
    if len(inputs) != len(signature.inputs):
        return 0
    rows = 0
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


def _may_be_offsets(array: Array) -> bool:
    """Offsets point into another input, so after joining they would point at another caller's.

    No format marks them, and a model may use them in any way. But as starts they ascend from 0,
    and as ends they ascend to the number of values. A false alarm only costs a run of its own.
    """
    if array.dtype.kind not in "iu" or not (array.ndim and 0 < array.size == len(array)):
        return False
    flat = array.reshape(-1)
    return bool((flat[0] == 0 or flat[-1] == len(flat)) and (flat[1:] >= flat[:-1]).all())
