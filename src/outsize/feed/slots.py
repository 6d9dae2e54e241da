"""Carry batches from readers to the training process through memory that both can reach.

The memory is a sparse file without a name. It is not in /dev/shm, which containers keep small,
and the system reclaims it whichever process dies. Its slots are reused, so their pages stay warm.
"""

import contextlib
import io
import mmap
import os
import pickle
import resource
import struct
import weakref
from typing import Any

import cloudpickle
import numpy as np
import torch

from outsize.feed.scratch import read_at, write_at
from outsize.units import format_size

_LARGEST_SLOT = 1 << 36
_HEADER = struct.Struct("=QQ")  # where the table of contents starts and stops
_ALIGNMENT = 64
_LENT_FROM = 1 << 18  # smaller arrays are copied, so that keeping the labels holds no slot
_LOANS = 3


class Slots:
    """Make this before forking. Readers `put`; the training process does all else."""

    def __init__(self, most_claimed: int) -> None:
        self._stride = _LARGEST_SLOT
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)  # which counts a file's holes too
        if limit != resource.RLIM_INFINITY:
            room = min(limit // (most_claimed + _LOANS), _LARGEST_SLOT)
            self._stride = max(room // mmap.PAGESIZE, 1) * mmap.PAGESIZE
        self._file = io.FileIO(os.memfd_create("outsize-feed"), "r+")
        self._free: list[int] = []
        self._lent: set[int] = set()
        self._made = 0

    def close(self) -> None:
        """Batches that were handed out stay valid."""
        if self._lent:  # their mappings keep the whole file
            for slot in set(range(self._made)) - self._lent:
                self._discard(slot)
        self._file.close()

    def claim(self) -> int:
        if self._free:
            return self._free.pop()
        self._made += 1
        return self._made - 1

    def put(self, slot: int, value: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        stream = io.BytesIO()
        _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(value)
        places, stop = [], _ALIGNMENT
        for size in (len(buffer.raw()) for buffer in buffers):
            places.append((stop, stop + size))
            stop += size + -size % _ALIGNMENT
        contents = pickle.dumps((stream.getvalue(), places))
        if stop + len(contents) > self._stride:
            raise ValueError(f"it takes over {format_size(self._stride)} (see `ulimit -f`)")
        file, base = self._file.fileno(), slot * self._stride
        for (start, _), buffer in zip(places, buffers, strict=True):
            write_at(file, base + start, buffer.raw())
        write_at(file, base + stop, memoryview(contents))
        write_at(file, base, memoryview(_HEADER.pack(stop, stop + len(contents))))

    def take(self, slot: int) -> Any:
        """Large arrays stay in the slot, which is free again once the caller has dropped them.

        A caller that keeps many batches gets copies, or it would run out of open files.
        """
        start, stop = _HEADER.unpack(self._copy(slot, 0, _HEADER.size))
        stream, places = pickle.loads(self._copy(slot, start, stop))
        if len(self._lent) < _LOANS and any(b - a >= _LENT_FROM for a, b in places):
            pages = mmap.mmap(self._file.fileno(), stop, offset=slot * self._stride)
            self._lent.add(slot)
            weakref.finalize(pages, self._give_back, slot)
            buffers = [
                memoryview(pages)[a:b] if b - a >= _LENT_FROM else self._copy(slot, a, b)
                for a, b in places
            ]
        else:
            buffers = [self._copy(slot, a, b) for a, b in places]
            self._free.append(slot)
        return pickle.loads(stream, buffers=buffers)

    def _give_back(self, slot: int) -> None:
        self._lent.discard(slot)
        self._free.append(slot)

    def _copy(self, slot: int, start: int, stop: int) -> memoryview:
        # Aligned as torch's own tensors are, since a matmul's last bits may depend on that.
        data = torch.empty(stop - start, dtype=torch.uint8, device="cpu").numpy().data
        read_at(self._file.fileno(), slot * self._stride + start, [data])
        return data

    def _discard(self, slot: int) -> None:
        size = min(os.fstat(self._file.fileno()).st_size - slot * self._stride, self._stride)
        with (
            contextlib.suppress(OSError, OverflowError, ValueError),  # it was never written
            mmap.mmap(self._file.fileno(), size, offset=slot * self._stride) as pages,
        ):
            pages.madvise(mmap.MADV_REMOVE)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        plain = type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu
        if not plain or value.requires_grad or value.is_quantized or value.is_nested:
            return super().reducer_override(value)
        if not value.numel():
            return _empty, (value.shape, value.dtype)
        # Axes go in the order of their strides, so that channels-last stays channels-last.
        axes = sorted(range(value.dim()), key=lambda axis: -value.stride(axis))
        dense = value.resolve_conj().resolve_neg().permute(axes).contiguous()
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(data), value.dtype, dense.shape, axes)


def _empty(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _tensor(data: Any, dtype: torch.dtype, shape: torch.Size, axes: list[int]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape).permute(np.argsort(axes).tolist())
