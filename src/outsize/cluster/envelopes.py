"""The first message of a meeting: a worker's side of it, and the tensors that fit beside that."""

import ctypes
import functools
import json
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.cluster.pieces import blank_like, is_packed, packed
from outsize.cluster.steps import Side, Spec, Step, show
from outsize.devices.choice import HOST
from outsize.errors import ArgumentError, UnsupportedError
from outsize.storage import memory

_LENGTH = struct.Struct("<Q")
_WORTH_COPYING = 2 << 20  # Copying a larger tensor in and out costs more than a second trip.
_DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
_NAMES = {kind: name for name, kind in _DTYPES.items()}


def require_plain(tensor: Tensor) -> None:
    """Refuse what has no bytes that we could read or write."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"only tensors travel between workers, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnsupportedError(
            "sparse, nested and quantized tensors cannot travel between workers. "
            "Send their dense parts."
        )
    if tensor.is_meta:
        raise UnsupportedError("a tensor on meta has no data that could travel between workers.")
    if not tensor.data_ptr() and tensor.numel():
        raise UnsupportedError(f"this {type(tensor).__name__} has no data that could travel.")


def allocate(spec: Spec, device: torch.device = HOST) -> Tensor:
    """A tensor to receive into. The allocator reuses small blocks, but maps large ones afresh."""
    dtype, shape, _ = spec
    if device != HOST or math.prod(shape) * dtype.itemsize < 32 << 20:
        return torch.empty(shape, dtype=dtype, device=device)
    # Touching ordinary fresh pages takes longer than the transfer.
    return memory.zeros(shape, dtype, f"receiving {show((spec,))}", inherited=True)


@functools.lru_cache(64)  # A training loop repeats its steps.
def encode(side: Side) -> bytes:
    # Not a pickle, which would have to be signed.
    (operation, what, operands), gives, takes = side
    lists = [
        [(_NAMES[dtype], *rest) for dtype, *rest in specs] if isinstance(specs, tuple) else specs
        for specs in (operands, gives, takes)
    ]
    return json.dumps((operation, what, lists)).encode()


@functools.lru_cache(64)
def decode(header: bytes) -> Side:
    operation, what, lists = json.loads(header.decode())
    operands, gives, takes = (
        tuple([(_DTYPES[name], tuple(shape), on_gpu) for name, shape, on_gpu in specs])
        if isinstance(specs, list)
        else specs
        for specs in lists
    )
    return Side(Step(operation, what, operands), gives, takes)


class Envelope:
    """A buffer that is used again and again. Both ends work out alike what fits in it."""

    def __init__(self, capacity: int) -> None:
        self.buffer = torch.empty(capacity, dtype=torch.uint8, device="cpu")
        self._bytes, self._address = self.buffer.numpy().data, self.buffer.data_ptr()
        self._capacity = capacity

    def fill(self, header: bytes, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the message, and the tensors that must follow it."""
        _LENGTH.pack_into(self._bytes, 0, len(header))
        end, rest = _LENGTH.size + len(header), []
        if end > self._capacity:
            return self.buffer[: _LENGTH.size], list(tensors)
        self._bytes[_LENGTH.size : end] = header
        for tensor in tensors:
            if not self._fits(end, nbytes := tensor.nbytes):
                rest.append(tensor)
            elif nbytes:
                source = packed(tensor)
                ctypes.memmove(self._address + end, source.data_ptr(), nbytes)
                end += nbytes
        return self.buffer[:end], rest

    def holds(self, header_length: int) -> bool:
        return _LENGTH.size + header_length <= self._capacity

    def header_length(self) -> int:
        return int(_LENGTH.unpack_from(self._bytes)[0])

    def header(self) -> bytes:
        return bytes(self._bytes[_LENGTH.size : _LENGTH.size + self.header_length()])

    def empty_into(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Fill the tensors that came along, and return those that follow."""
        end, rest = _LENGTH.size + self.header_length(), []
        for tensor in tensors:
            if not self._fits(end, nbytes := tensor.nbytes):
                rest.append(tensor)
            elif nbytes:
                target = tensor if is_packed(tensor) else blank_like(tensor)
                ctypes.memmove(target.data_ptr(), self._address + end, nbytes)
                if target is not tensor:
                    tensor.copy_(target)
                end += nbytes
        return rest

    def _fits(self, start: int, nbytes: int) -> bool:
        return nbytes <= _WORTH_COPYING and start + nbytes <= self._capacity
