"""Tiles on a GPU, and their way there and back through one small pinned buffer.

The host runs one tile ahead. While the GPU computes a tile, the host takes the result of the one
before and brings the inputs of the next, on a stream of its own. It waits for each of these copies,
so the buffer is free again at once, and no stream has to wait for another.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.devices import state
from outsize.devices.choice import on, runtime
from outsize.devices.transfers import link
from outsize.errors import OutOfMemoryError
from outsize.volumes.buffers import Buffers, arrange
from outsize.volumes.files import runs

PINNED_BYTES = 8 << 20  # torch rounds pinned memory up to a power of two
Where = tuple[slice, ...]
Move = Callable[[Where, Tensor], object]
"""Fills a tensor on the host from a place in a volume, or empties it there."""


class _Parcel(NamedTuple):
    dense: Tensor
    """With its axes in `order`, as they lie at the other end, so that no copy needs a kernel."""
    order: Sequence[int]
    where: Where
    move: Move


class Staging(Buffers):
    def __init__(self, device: torch.device, host: Buffers) -> None:
        super().__init__(0)
        self.device, self._host = device, host
        self._leaving: list[_Parcel] = []
        self._computing: tuple[Any, list[_Parcel]] | None = None

    @property
    def host(self) -> Buffers:
        return self._host

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        self._pinned = link(self.device).buffer([PINNED_BYTES], torch.uint8)
        try:
            with self._host.open(), on(self.device), state.exact_float32(), state.untuned_cudnn():
                yield
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{self.device} ran out of memory during the run, perhaps to another process. "
                "Grant less GPU memory, which makes the tiles smaller."
            ) from error
        finally:
            self._leaving, self._computing = [], None
            del self._pinned

    def take(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        channels_last: bool = False,
        *,
        lasting: bool = False,
    ) -> Tensor:
        """torch's own allocator reuses the GPU's memory."""
        fresh = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        return arrange(fresh.view(-1), shape, channels_last)

    def make_room(self, nbytes: int) -> None:
        pass

    def fetch(self, move: Move, where: Where, order: Sequence[int], into: Tensor) -> None:
        """Fill `into`. `order` lists the axes at the other end, slowest first."""
        permuted = into.permute(*order)
        with runtime().stream(_stream(self.device)):
            parcel = _Parcel(permuted.new_empty(permuted.shape), order, where, move)
            for place, on_host, pinned, piece in self._pieces(parcel):
                move(place, on_host)
                piece.copy_(pinned)
        parcel.dense.record_stream(runtime().current_stream(self.device))
        permuted.copy_(parcel.dense)

    def send(self, move: Move, where: Where, order: Sequence[int], tensor: Tensor) -> None:
        """Parcels arrive in the order of sending, by the end of the next tile."""
        dense = tensor.permute(*order).clone(memory_format=torch.contiguous_format)
        self._leaving.append(_Parcel(dense, order, where, move))

    def end_tile(self) -> None:
        queued = runtime().current_stream(self.device).record_event(), self._leaving
        before, self._computing, self._leaving = self._computing, queued, []
        if before is None:
            return
        computed, parcels = before
        computed.synchronize()
        self._host.make_room(0)
        with runtime().stream(_stream(self.device)):
            for parcel in parcels:
                for place, on_host, pinned, piece in self._pieces(parcel):
                    pinned.copy_(piece)
                    parcel.move(place, on_host)

    def end_pass(self) -> None:
        self.end_tile()
        self.end_tile()

    def _pieces(self, parcel: _Parcel) -> Iterator[tuple[Where, Tensor, Tensor, Tensor]]:
        """Each piece's place, the buffer as the volume and as the parcel see it, and the piece."""
        dense, order, where, _ = parcel
        box = tuple(range(where[axis].start, where[axis].stop) for axis in order)
        back = [order.index(axis) for axis in range(len(order))]
        for piece in runs.pieces(box, PINNED_BYTES // dense.dtype.itemsize):
            part = dense[runs.within(piece, box)]
            pinned = self._pinned[: part.nbytes].view(part.dtype).view(part.shape)
            place = tuple(slice(piece[at].start, piece[at].stop) for at in back)
            yield place, pinned.permute(back), pinned, part


@functools.cache
def _stream(device: torch.device) -> Any:
    """Always the same, since torch keeps freed memory for the stream that asked for it."""
    return runtime().Stream(device)
