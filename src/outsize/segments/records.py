"""A record is a row and its optimizer state, side by side. Its fingerprint stands for its bytes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Fingerprint
from outsize.kernels.launch import launch

Bytes = NDArray[np.uint8]  # one row of bytes for each record
Ids = NDArray[np.int64]

CHUNK_BYTES = 8 << 20
_MOST_CHUNK_ROWS = 1 << 18
_BYTES_PER_PART = 1 << 20
_FINGERPRINT = Kernel("fingerprint")


class Column(NamedTuple):
    """One part of a record. `shape` is that of a single record's value."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    fill: float = 0.0
    """Its value in records that were written before it existed."""

    @classmethod
    def of(cls, name: str, tensor: Tensor, fill: float = 0.0) -> "Column":
        return cls(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape[1:]), fill)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def tensor(self, field: Bytes) -> Tensor:
        """The values in `field`, which they may share memory with."""
        if not field.size:
            return torch.empty(len(field), *self.shape, dtype=self.torch_dtype, device="cpu")
        flat = torch.from_numpy(np.ascontiguousarray(field).reshape(-1))
        return flat.view(self.torch_dtype).view(len(field), *self.shape)


Layout = tuple[Column, ...]
SCALE = "scale"
"""A column by which the first, if that holds integers, is multiplied to give the row."""


class Batch(NamedTuple):
    """Records by ascending id."""

    ids: Ids
    records: Bytes
    fingerprints: Ids


def record_size(layout: Layout) -> int:
    """In bytes."""
    return sum(column.size for column in layout)


def chunk_rows(layout: Layout, nbytes: int = CHUNK_BYTES) -> int:
    """How many records to handle at a time: about `nbytes` of them, and at least one."""
    return min(max(nbytes // max(record_size(layout), 1), 1), _MOST_CHUNK_ROWS)


def as_bytes(tensor: Tensor) -> Bytes:
    """A view, if the tensor is contiguous and on the CPU."""
    shape = (len(tensor), math.prod(tensor.shape[1:]) * tensor.itemsize)
    if not tensor.numel():
        return np.empty(shape, np.uint8)
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().reshape(shape)


def fields(records: Bytes, layout: Layout) -> list[Bytes]:
    """A view of each column."""
    found, start = [], 0
    for column in layout:
        found.append(records[:, start : (start := start + column.size)])
    return found


def join(columns: Sequence[Bytes], picks: Ids) -> Bytes:
    """The records of some rows of separate columns."""
    picked = [column.take(picks, axis=0) for column in columns]
    return picked[0] if len(picked) == 1 else np.concatenate(picked, axis=1)


def convert(records: Bytes, source: Layout, target: Layout) -> Bytes:
    """Rearrange records by column name. Columns that they lack are filled, and others dropped."""
    if source == target:
        return records
    held = {c.name: (c, field) for c, field in zip(source, fields(records, source), strict=True)}
    result = np.empty((len(records), record_size(target)), np.uint8)
    for column, field in zip(target, fields(result, target), strict=True):
        if column.name not in held:
            shape = (1, *column.shape)
            field[:] = as_bytes(
                torch.full(shape, column.fill, dtype=column.torch_dtype, device="cpu")
            )
            continue
        old, values = held[column.name]
        if old.dtype != column.dtype:
            numbers = old.tensor(values)
            if old is source[0] and not numbers.is_floating_point():
                numbers = numbers * Column.tensor(*held[SCALE])[:, None]
            values = as_bytes(numbers.to(column.torch_dtype))
        field[:] = values
    return result


def fingerprints(columns: Sequence[Bytes], picks: Ids | None = None) -> Ids:
    """A 64-bit hash of each row, or of the rows `picks`, over all the columns.

    A change within one aligned 8 bytes always changes it. Another escapes with odds of about 2⁻⁶⁴.
    """
    count = len(columns[0] if picks is None else picks)
    sums, word = np.zeros(count, np.int64), 0
    for column in columns:
        size = column.shape[1]
        job = Fingerprint(
            column.ctypes.data,
            column.strides[0],
            size,
            count,
            0 if picks is None else picks.ctypes.data,
            word,
            sums.ctypes.data,
        )
        launch(_FINGERPRINT, [(job, -(-count * size // _BYTES_PER_PART))])
        word += -(-size // 8)
    return sums
