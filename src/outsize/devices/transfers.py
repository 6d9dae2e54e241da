"""Copies between the host and a GPU that overlap with compute.

Each direction has a stream of its own, and goes through pinned memory. torch's pinned allocator
hands a buffer out again only after the copies that used it are done. Its GPU allocator does the
same for the streams that `record_stream` names.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import HOST, is_gpu, runtime


class Arrival(NamedTuple):
    """A tensor that may still be on its way."""

    tensor: Tensor
    event: Any = None

    def get(self) -> Tensor:
        """On a GPU, the current stream waits for the tensor. On the host, the caller does."""
        if self.event is not None and self.tensor.is_cpu:
            self.event.synchronize()
        elif self.event is not None:
            stream = runtime().current_stream(self.tensor.device)
            stream.wait_event(self.event)
            self.tensor.record_stream(stream)
        return self.tensor


class Link:
    """The way to and from one device. It is outside autograd, and on the CPU copies nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if is_gpu(device):
            self._up, self._down = runtime().Stream(device), runtime().Stream(device)

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Host memory that the device can copy from, or to, without the host's help."""
        if not is_gpu(self.device):
            return torch.empty(tuple(shape), dtype=dtype, device=HOST)
        return _pinned(shape, torch.empty(tuple(shape), device="meta").stride(), dtype)

    def up(self, tensor: Tensor, *, staged: bool = False) -> Arrival:
        """Start a copy to the device. A `staged` tensor is a `buffer` that is never written again.

        Any other is copied first, so on a GPU the caller may reuse it at once.
        """
        if tensor.device == self.device:
            return Arrival(tensor)
        if not (tensor.is_cpu and is_gpu(self.device)):
            return Arrival(tensor.detach().to(self.device))
        if not staged:
            tensor = _pinned_like(tensor).copy_(tensor.detach())
        with runtime().stream(self._up):
            return Arrival(tensor.to(self.device, non_blocking=True), self._up.record_event())

    def down(self, tensor: Tensor) -> Arrival:
        """Start a copy to the host, after the work queued so far.

        The tensor may be dropped at once, but not overwritten before `get()`.
        """
        if tensor.is_cpu:
            return Arrival(tensor)
        if tensor.device != self.device:
            return link(tensor.device).down(tensor)
        result = _pinned_like(tensor)
        self._down.wait_stream(runtime().current_stream(self.device))
        with runtime().stream(self._down):
            result.copy_(tensor.detach(), non_blocking=True)
            tensor.record_stream(self._down)
            return Arrival(result, self._down.record_event())

    def down_in_turn(self, tensor: Tensor) -> Arrival:
        """As `down`, for a few bytes: on the current stream, which takes less of the host."""
        result = tensor.to(HOST, non_blocking=True)
        return Arrival(result, runtime().current_stream(self.device).record_event())


@functools.cache
def link(device: torch.device) -> Link:
    """The link that this process shares."""
    return Link(device)


def _pinned_like(tensor: Tensor) -> Tensor:
    """A dense layout such as channels-last is kept, so that the copy is one block."""
    return _pinned(tensor.shape, torch.empty_like(tensor, device="meta").stride(), tensor.dtype)


def _pinned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=HOST, pin_memory=True)
