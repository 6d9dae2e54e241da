"""Bring each batch to a GPU while the loop works on the one before."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from outsize.cluster.placement import lockstep
from outsize.devices.choice import use
from outsize.devices.transfers import link


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...


class _Sent(NamedTuple):
    get: Callable[[], Any]


class Delivery:
    """Call `take` once for each of `positions`, and `close` whatever happens.

    Batches are read by the caller's thread, whose generators and signals a read uses. Only their
    copies into pinned memory, and from there to the GPU, are left to another.
    """

    def __init__(self, read: Callable[[int], Any], positions: range, device: torch.device) -> None:
        self._read, self._positions, self._link = read, iter(positions), link(device)
        self._sender = ThreadPoolExecutor(1, "outsize-feed", use, (device,))
        self._coming: Future[Any] | None = None

    def take(self) -> Any:
        coming = self._coming or self._start()
        assert coming is not None
        # Before the next read, which may reuse this batch's memory on the host.
        batch = lockstep.replace(coming.result(), lambda part: part.get(), _Sent)
        self._coming = self._start()
        return batch

    def close(self) -> None:
        self._sender.shutdown(wait=False)
        self._coming = None

    def _start(self) -> Future[Any] | None:
        if (position := next(self._positions, None)) is None:
            return None
        try:
            batch = self._read(position)
        except Exception as error:  # It is raised in this batch's turn.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        return self._sender.submit(lockstep.replace, batch, self._send, _Movable)

    def _send(self, part: _Movable) -> _Sent:
        plain = type(part) is Tensor and part.layout == torch.strided and part.is_cpu
        if isinstance(part, Tensor) and plain and not (part.requires_grad or part.is_nested):
            return _Sent(self._link.up(part).get)
        return _Sent(partial(part.to, self._link.device))
