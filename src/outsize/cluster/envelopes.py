"""What workers send when they meet: their steps, and their tensors in an envelope or in pieces."""

import ctypes
import functools
import json
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import HOST, is_gpu
from outsize.errors import ArgumentError, UnsupportedError
from outsize.storage import memory
from outsize.storage.tensor_files import pieces

# What a worker tells a peer when they meet, and whether the two agree.

Spec = tuple[torch.dtype, tuple[int, ...], bool]  # The last is whether it is on a GPU.
TRANSFER = "transfer"  # the operation of both `send` and `recv`


class Step(NamedTuple):
    """The workers that meet must give equal steps."""

    operation: str
    what: str = ""
    operands: tuple[Spec, ...] = ()

    def __str__(self) -> str:
        return f'{self.operation} "{self.what}"' if self.what else self.operation


class Side(NamedTuple):
    """One worker's half of a meeting of two."""

    step: Step
    gives: tuple[Spec, ...] | None
    takes: tuple[Spec, ...] | bool  # True: whatever the peer gives


def spec(tensor: Tensor) -> Spec:
    return tensor.dtype, tuple(tensor.shape), not tensor.is_cpu and is_gpu(tensor.device)


def show(specs: tuple[Spec, ...]) -> str:
    shown = [
        f"{str(dtype).removeprefix('torch.')}{list(shape)}{' on a GPU' * on_gpu}"
        for dtype, shape, on_gpu in specs[:4]
    ]
    return ", ".join(shown) + (f" and {len(specs) - 4} more" if specs[4:] else "") or "no tensor"


def agree(mine: Side, theirs: Side) -> bool:
    return (
        mine.step == theirs.step
        and _fits(mine.gives, theirs.takes)
        and _fits(theirs.gives, mine.takes)
    )


def _fits(gives: tuple[Spec, ...] | None, takes: tuple[Spec, ...] | bool) -> bool:
    return takes == (gives is not None) if isinstance(takes, bool) else takes == gives


def disagreement(sides: dict[int, Side]) -> str:
    """Show both sides, in the same words on either worker."""
    (low, first), (high, second) = sorted(sides.items())
    pairs = zip(first.step.operands, second.step.operands, strict=False)
    alike = next((index for index, (a, b) in enumerate(pairs) if a != b), 0)
    same_step = first.step == second.step
    stuck = same_step and first.step.operation == TRANSFER
    return (
        f"workers {low} and {high} {'wait for each other' if stuck else 'disagree'}: "
        f"worker {low} {_doing(first, high, alike, same_step)}, but "
        f"worker {high} {_doing(second, low, alike, same_step)}. "
        "Workers must make matching calls in the same order."
    )


def _doing(side: Side, peer: int, alike: int, same_step: bool) -> str:
    step, gives, takes = side
    if step.operation == TRANSFER:
        if gives is None:
            return f"is in recv, for a tensor from worker {peer}"
        return f"is in send, with {show(gives)} for worker {peer}"
    text = f"is in {step}"
    if step.operands:
        skipped = f"{alike} matching tensors, then " if alike else ""
        text += f" with {skipped}{show(step.operands[alike:])}"
    if same_step:
        expected = {True: "tensors", False: "nothing"}[takes] if isinstance(takes, bool) else None
        text += f", sends {'nothing' if gives is None else show(gives)}"
        text += f" and expects {show(takes) if isinstance(takes, tuple) else expected}"
    return text


# Group the pieces of tensors into batches of bounded size, and pack them for the wire.


def batches(tensors: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """The pieces of all `tensors`, in order, in groups of at most `limit` bytes."""
    batch: list[Tensor] = []
    room = limit
    for tensor in tensors:
        for piece in pieces(tensor, limit):
            if piece.nbytes > room:
                yield batch
                batch, room = [], limit
            batch.append(piece)
            room -= piece.nbytes
    if batch:
        yield batch


def is_packed(tensor: Tensor, device: torch.device = HOST) -> bool:
    """Whether the tensor's memory is on `device`, and holds just its values, in order."""
    in_order = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return in_order and tensor.device == device


def packed(tensor: Tensor, device: torch.device = HOST) -> Tensor:
    if is_packed(tensor, device):
        return tensor
    return blank_like(tensor, device).copy_(tensor.detach())


def blank_like(tensor: Tensor, device: torch.device = HOST) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


# The first message of a meeting: a worker's side of it, and the tensors that fit beside that.

_LENGTH = struct.Struct("<Q")
_WORTH_COPYING = 2 << 20  # Copying a larger tensor in and out costs more than a second trip.
_ALIGNMENT = 64  # bytes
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
    """A buffer that is used again and again. Both ends work out alike what fits in it.

    Tensors follow the header. In an envelope that both ends share, the last one lies at the far end
    instead. That place depends on its size alone, so it can be computed and read where it lies.
    """

    def __init__(self, buffer: Tensor, *, is_shared: bool = False) -> None:
        self.buffer, self._capacity, self._is_shared = buffer, len(buffer), is_shared
        self._largest = self._capacity if is_shared else _WORTH_COPYING
        self._bytes, self._address = buffer.numpy().data, buffer.data_ptr()

    def last(self, spec: Spec) -> Tensor | None:
        """A view of where a last tensor would lie in a shared envelope, if there is room."""
        dtype, shape, on_gpu = spec
        nbytes = math.prod(shape) * dtype.itemsize
        if on_gpu or (start := self._far_end(_LENGTH.size, nbytes)) is None:
            return None
        return self.buffer[start : start + nbytes].view(dtype).view(shape)

    def fill(self, header: bytes, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the message, and the tensors that must follow it."""
        places, end = self._places(len(header), tensors)
        tensors = [self._out_of_the_way(*pair) for pair in zip(tensors, places, strict=True)]
        _LENGTH.pack_into(self._bytes, 0, len(header))
        if not self.holds(len(header)):
            return self.buffer[: _LENGTH.size], list(tensors)
        self._bytes[_LENGTH.size : _LENGTH.size + len(header)] = header
        rest = []
        for tensor, place in zip(tensors, places, strict=True):
            if place is None:
                rest.append(tensor)
            elif tensor.nbytes and (source := packed(tensor)).data_ptr() != self._address + place:
                ctypes.memmove(self._address + place, source.data_ptr(), tensor.nbytes)
        return self.buffer[:end], rest

    def holds(self, header_length: int) -> bool:
        return _LENGTH.size + header_length <= self._capacity

    def header_length(self) -> int:
        return int(_LENGTH.unpack_from(self._bytes)[0])

    def header(self) -> bytes:
        return bytes(self._bytes[_LENGTH.size : _LENGTH.size + self.header_length()])

    def lend(self, spec: Spec) -> Tensor | None:
        """As `last`, if that tensor came along."""
        nbytes = math.prod(spec[1]) * spec[0].itemsize
        has_come = self._far_end(_LENGTH.size + self.header_length(), nbytes) is not None
        return self.last(spec) if has_come else None

    def empty_into(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Fill the tensors that came along, and return those that follow."""
        places, rest = self._places(self.header_length(), tensors)[0], []
        for tensor, place in zip(tensors, places, strict=True):
            if place is None:
                rest.append(tensor)
            elif tensor.nbytes and tensor.data_ptr() != self._address + place:
                target = tensor if is_packed(tensor) else blank_like(tensor)
                ctypes.memmove(target.data_ptr(), self._address + place, tensor.nbytes)
                if target is not tensor:
                    tensor.copy_(target)
        return rest

    def _places(
        self, header_length: int, tensors: Sequence[Tensor]
    ) -> tuple[list[int | None], int]:
        """Where each tensor starts, or None if it does not fit, and where the near ones end."""
        end, sizes = _LENGTH.size + header_length, [tensor.nbytes for tensor in tensors]
        far = self._far_end(end, sizes[-1]) if sizes else None
        places: list[int | None] = []
        for nbytes in sizes if far is None else sizes[:-1]:
            fits = nbytes <= self._largest and end + nbytes <= (far or self._capacity)
            places.append(end if fits else None)
            end += nbytes * fits
        return places if far is None else [*places, far], end

    def _far_end(self, earliest: int, nbytes: int) -> int | None:
        start = (self._capacity - nbytes) // _ALIGNMENT * _ALIGNMENT
        return start if self._is_shared and nbytes and start >= earliest else None

    def _out_of_the_way(self, tensor: Tensor, place: int | None) -> Tensor:
        """A copy, if it was computed in the envelope but is not to lie there after all."""
        start = tensor.data_ptr() - self._address
        return tensor.clone() if 0 <= start < self._capacity and start != place else tensor
