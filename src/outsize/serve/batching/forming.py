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
    due: float
    """When it stops waiting for company."""


W = TypeVar("W", bound=Waiting)


def joinable_rows(signature: Signature, inputs: Arrays, batching: Batching) -> int:
    """How many rows a request has, or 0 if it has to run whole and alone."""
    lengths = {array.shape[0] if array.ndim and array.size else 0 for array in inputs.values()}
    if len(lengths) != 1:
        return 0
    if len(inputs) > 1 and any(map(_may_be_offsets, inputs.values())):
        return 0
    if signature.strict_shapes and not batching.allowed_sizes:
        for port in signature.inputs:
            if port.shape and port.shape[0] is not None:
                return 0
    return lengths.pop()


def layout(inputs: Arrays, pad: bool) -> Hashable:
    """Equal for requests whose arrays can be stacked."""
    return frozenset(
        (name, array.dtype, array.ndim if pad else array.shape[1:])
        for name, array in inputs.items()
    )


def next_batch(queue: Iterable[W], now: float, batch_rows: int) -> Sequence[W]:
    """The batch of the oldest request that is due or has a full batch. Empty if there is none."""
    batches: dict[Hashable, list[W]] = {}
    rows: dict[Hashable, int] = {}
    for request in queue:
        if not (batches or request.rows):
            return [request]
        batch = batches.setdefault(request.key, [])
        rows[request.key] = rows.get(request.key, 0) + request.rows
        if not batch or rows[request.key] <= batch_rows:
            batch.append(request)
    for key, batch in batches.items():
        if batch[0].due <= now or rows[key] >= batch_rows:
            return batch
    return []


def _may_be_offsets(array: Array) -> bool:
    """Offsets point into another input, so after joining they would point at another caller's.

    No format marks them, and a model may use them in any way. But as starts they ascend from 0,
    and as ends they ascend to the number of values. A false alarm only costs a run of its own.
    """
    if array.dtype.kind not in "iu" or array.size != len(array) or not array.size:
        return False
    flat = array.reshape(-1)
    return bool((flat[0] == 0 or flat[-1] == len(flat)) and (flat[1:] >= flat[:-1]).all())
