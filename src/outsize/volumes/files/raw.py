"""An array in a file, read and written by region.

It is not mapped: mapped pages count as resident, and a full disk or a truncated file would end the
process with SIGBUS.
"""

import contextlib
import errno
import io
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from outsize.errors import DataError, StorageError
from outsize.units import format_size
from outsize.volumes.files import runs
from outsize.volumes.files.runs import Box

PIECE_BYTES = 2 << 20
WORKING_BYTES = 3 * PIECE_BYTES
_MOST_RUNS = 1 << 14  # in a piece, as each costs a Python integer
_GAP_BYTES = 8 << 10  # Reading this much in vain costs about one more system call.


class RawArray:
    """`order` lists the axes of `shape` from the slowest in the file to the fastest."""

    def __init__(
        self,
        file: io.FileIO,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        order: Sequence[int] | None = None,
        offset: int = 0,
        swapped: bool = False,
        label: str | None = None,
    ) -> None:
        self.file, self.shape, self.dtype = file, tuple(shape), dtype
        self.order = tuple(range(len(shape)) if order is None else order)
        self.offset, self.swapped, self.label = offset, swapped, label or str(file.name)
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._stored = tuple(self.shape[axis] for axis in self.order)
        self._most = PIECE_BYTES // dtype.itemsize

    @classmethod
    def scratch(
        cls,
        folder: Path,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        order: Sequence[int] | None = None,
    ) -> Self:
        """Zeros in a file without a name, which the system reclaims even after a kill."""
        label = f"a scratch file in {folder}"
        with writing(label):
            file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        array = cls(file, shape, dtype, order=order, label=label)
        array.reserve()
        return array

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.file.close()

    def reserve(self) -> None:
        """Take the disk space now, so that a full disk is found before the work and not after."""
        size = self.offset + self.nbytes
        try:
            with writing(f"{format_size(size)} to {self.label}"):
                self.file.truncate(max(size, os.fstat(self.file.fileno()).st_size))
                if size:
                    _allocate(self.file.fileno(), size)
        except StorageError:
            self.close()
            raise

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        """Fill `out`, which may have any dtype and strides."""
        box, out = self._in_file_order(region, out)
        wide = runs.widened(box, self._stored, _GAP_BYTES // self.dtype.itemsize, self._most)
        buffer = self._buffer(wide)
        for piece in self._pieces(wide) if out.numel() else ():
            target = out[runs.within(piece, box)]
            is_direct = wide == box and self._is_as_stored(target)
            held = target if is_direct else _shaped(buffer, piece)
            for offset, run in self._runs(piece, held):
                self.read_bytes(offset, run)
            if self.swapped:
                _bytes(held).view(f"u{self.dtype.itemsize}").byteswap(inplace=True)
            if not is_direct:
                target.copy_(held[runs.within(box, piece)])

    def write(self, region: Sequence[slice], tensor: Tensor) -> None:
        """Other processes may write other regions meanwhile."""
        assert not self.swapped
        box, tensor = self._in_file_order(region, tensor)
        buffer = self._buffer(box)
        with writing(self.label):
            for piece in self._pieces(box):
                held = tensor[runs.within(piece, box)]
                if not self._is_as_stored(held):
                    held = _shaped(buffer, piece).copy_(held)
                for offset, run in self._runs(piece, held):
                    self.write_bytes(offset, run)

    def laid_out(self, shape: Sequence[int], take: Callable[..., Tensor]) -> Tensor:
        """A tensor from `take(shape, dtype)` that lies as the file does, to be filled directly."""
        stored = take([shape[axis] for axis in self.order], self.dtype)
        return stored.movedim(tuple(range(stored.ndim)), self.order)

    def chunks(self) -> Iterator[memoryview]:
        """All the bytes in the file's order. Each piece is valid until the next."""
        buffer = memoryview(bytearray(PIECE_BYTES))
        for offset in range(0, self.nbytes, PIECE_BYTES):
            self.read_bytes(offset, chunk := buffer[: self.nbytes - offset])
            yield chunk

    def part(self, index: int, shape: Sequence[int]) -> "RawArray":
        """One of the arrays of `shape` that follow each other in the file, such as a slice."""
        offset = self.offset + index * math.prod(shape) * self.dtype.itemsize
        return RawArray(self.file, shape, self.dtype, offset=offset, label=self.label)

    def read_bytes(self, offset: int, into: memoryview) -> None:
        while into:
            try:
                count = os.preadv(self.file.fileno(), [into], self.offset + offset)
            except OSError as error:
                raise DataError(f"{self.label} cannot be read: {error.strerror}.") from None
            if not count:
                raise DataError(f"{self.label} was cut short while it was being read.")
            offset, into = offset + count, into[count:]

    def write_bytes(self, offset: int, data: memoryview) -> None:
        while data:
            count = os.pwrite(self.file.fileno(), data, self.offset + offset)
            offset, data = offset + count, data[count:]

    def _in_file_order(self, region: Sequence[slice], tensor: Tensor) -> tuple[Box, Tensor]:
        box = runs.box_of(region, self.shape)
        if tuple(map(len, box)) != tensor.shape:
            raise ValueError(f"a tensor of {tuple(tensor.shape)} does not match {tuple(region)}.")
        return tuple(box[axis] for axis in self.order), tensor.detach().permute(self.order)

    def _buffer(self, box: Box) -> Tensor:
        count = min(math.prod(map(len, box)), self._most)
        return torch.empty(count, dtype=self.dtype, device="cpu")

    def _pieces(self, box: Box) -> Iterator[Box]:
        return runs.pieces(box, min(self._most, _MOST_RUNS * runs.run_length(box, self._stored)))

    def _runs(self, piece: Box, held: Tensor) -> Iterator[tuple[int, memoryview]]:
        size, data = self.dtype.itemsize, _bytes(held).data
        length = runs.run_length(piece, self._stored) * size
        for index, start in enumerate(runs.run_starts(piece, self._stored)):
            yield start * size, data[index * length : (index + 1) * length]

    def _is_as_stored(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.dtype == self.dtype and tensor.is_contiguous()


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {what}: {error.strerror or error}.") from error


def _allocate(descriptor: int, size: int) -> None:
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # as on ZFS
            raise


def _shaped(buffer: Tensor, box: Box) -> Tensor:
    shape = [len(axis) for axis in box]
    return buffer[: math.prod(shape)].view(shape)


def _bytes(tensor: Tensor) -> "np.ndarray[tuple[int], np.dtype[np.uint8]]":
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
