"""Tensors from GPU to GPU, by NCCL, once a meeting over Gloo has shown that the workers agree.

NCCL only queues its work, and a peer's death would show as a hang in some later call. So each
operation is awaited here, under the watch, and is aborted if that wait fails.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from outsize.cluster.envelopes import batches, blank_like, is_packed, packed
from outsize.cluster.liveness import FOREVER, LinkError, Watch
from outsize.devices.choice import runtime, use

T = TypeVar("T")
BATCH = 64 << 20
REDUCIBLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}
_SPIN = 0.002  # seconds. torch's own wait sleeps for a millisecond at a time.
# Seconds. Even a sound abort may take several, and an exit that cannot await it loses its status.
_CLOSE, _HURRIED_CLOSE = 60, 2
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Nccl:
    """All workers make one at the same time, each with a GPU of its own."""

    def __init__(self, device: torch.device, watch: Watch, peers: list[int]) -> None:
        self.device, self._watch, self._peers = device, watch, peers
        self.closing, self._closed = threading.Event(), threading.Event()
        watch.begin("{} to connect by NCCL", peers)
        with _errors_left_to_us():
            self._group = self._call(peers, self._open)
        # Aborting may hang too, and Python 3.12 starts no thread at exit.
        threading.Thread(target=self._abort, name="outsize-nccl", daemon=True).start()

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        """`tensor` is packed on our GPU, and every worker is known to have begun this step."""
        reduction = getattr(dist.ReduceOp, op.upper())
        self._finish(
            self._peers, lambda: [dist.all_reduce(tensor, reduction, self._group, async_op=True)]
        )

    def swap(
        self,
        outgoing: Mapping[int, Sequence[Tensor]],
        incoming: Mapping[int, Sequence[Tensor]],
        purpose: str,
    ) -> None:
        """With one peer at a time, since a peer that is late holds up all of an NCCL call.

        The watch thus knows whom we wait for. In this order, all workers are paired at once.
        """
        for peer in sorted({*outgoing, *incoming}, key=lambda peer: peer ^ self._watch.rank):
            lanes = (map(Tensor.detach, side.get(peer, ())) for side in (outgoing, incoming))
            for gives, takes in zip_longest(*(batches(it, BATCH) for it in lanes), fillvalue=()):
                self._watch.begin(purpose, [peer])
                self._swap_batch(peer, gives, takes)

    def close(self, *, failed: bool = False) -> bool:
        """Abort what is under way, which frees the GPU. Return whether that has ended."""
        self.closing.set()
        return self._closed.wait(_HURRIED_CLOSE if failed else _CLOSE)

    def _open(self) -> Any:
        # With `device_id` it connects now. Later, a transfer between two would need all workers.
        backend = dist.get_default_backend_for_device(self.device)
        return dist.new_group(backend=backend, timeout=FOREVER, device_id=self.device)

    def _abort(self) -> None:
        self.closing.wait()
        with contextlib.suppress(RuntimeError, ValueError):
            dist.get_backend(self._group)  # It raises if the user has destroyed the group.
            use(self.device)
            self._group.abort()
        self._closed.set()

    def _swap_batch(self, peer: int, gives: Sequence[Tensor], takes: Sequence[Tensor]) -> None:
        device = self.device
        buffers = [t if is_packed(t, device) else blank_like(t, device) for t in takes]
        operations = [dist.P2POp(dist.irecv, _bytes(t), peer, self._group) for t in buffers]
        for tensor in gives:
            data = _bytes(packed(tensor, device))
            operations.append(dist.P2POp(dist.isend, data, peer, self._group))
        self._finish([peer], partial(dist.batch_isend_irecv, operations))
        for tensor, buffer in zip(takes, buffers, strict=True):
            if buffer is not tensor:
                tensor.copy_(buffer)

    def _finish(self, peers: list[int], start: Callable[[], list[Any]]) -> None:
        def job() -> None:
            works, soon = start(), time.monotonic() + _SPIN
            for work in works:
                while not work.is_completed() and time.monotonic() < soon:
                    pass
                work.wait(FOREVER)  # Only with a timeout does the host wait too.

        try:
            self._call(peers, job)
        except BaseException:
            self.close(failed=True)
            raise

    def _call(self, peers: list[int], job: Callable[[], T]) -> T:
        """On the courier, since even queueing may wait for a peer, but on the caller's stream."""
        stream = runtime().current_stream(self.device)

        def in_place_of_the_caller() -> T:
            self._watch.awaited = peers
            try:
                use(self.device)
                with runtime().stream(stream):
                    return job()
            except RuntimeError as error:
                raise LinkError(error) from None

        return self._watch.wait(in_place_of_the_caller)


def _bytes(tensor: Tensor) -> Tensor:
    """NCCL knows only some dtypes."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


@contextlib.contextmanager
def _errors_left_to_us() -> Iterator[None]:
    """Otherwise torch answers a lost peer by ending the process. A group reads this when made."""
    before, os.environ[_ERROR_HANDLING] = os.environ.get(_ERROR_HANDLING), "0"
    try:
        yield
    finally:
        del os.environ[_ERROR_HANDLING]
        if before is not None:
            os.environ[_ERROR_HANDLING] = before
