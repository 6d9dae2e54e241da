"""A batch's vectors, one for each row and column, and the sums that models take of them.

Most of a batch's categories repeat. So on the host, each is looked up once, and kernels make the
sums straight from those rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.kernels import jobs
from outsize.kernels.catalog import Kernel
from outsize.kernels.launch import launch
from outsize.tables.interface import is_recorded

_CELLS_PER_PART = 8192
_WORTH_KERNELS = 16384  # elements. A small file should not wait for kernels to be compiled.


class Fields:
    def __init__(self, stacked: Tensor) -> None:
        self._stacked = stacked

    def each(self) -> Tensor:
        """[rows, columns, width]"""
        return self._stacked

    def total(self) -> Tensor:
        """[rows, width]"""
        return self._stacked.sum(1)

    def squares(self) -> Tensor:
        """[rows, width]"""
        return self._stacked.square().sum(1)

    def norms(self) -> Tensor:
        """[rows]: the sum of all squares."""
        return self._stacked.square().sum((1, 2))


@dataclass(frozen=True)
class Repeats:
    """Where each cell's key lies among the distinct ones, which go column by column."""

    places: Tensor  # int32 [columns, rows], counted from the column's start
    starts: Tensor  # [columns + 1]
    times: Tensor  # how often each key occurs

    def launch(self, operation: str, values: Tensor, pooled: Tensor, parts: int) -> None:
        columns, rows = self.places.shape
        where = self.places.data_ptr(), self.starts.data_ptr(), rows, columns
        job = jobs.Fields(values.data_ptr(), *where, pooled.data_ptr(), pooled.ndim == 2)
        kernel = Kernel(operation, "float32", values.shape[1])
        launch(kernel, [(job, parts)])


def find_repeats(keys: Tensor) -> tuple[list[Tensor], Repeats]:
    """From int64 [rows, columns]. Each column's distinct keys come in order of arrival."""
    keys, (rows, columns) = keys.contiguous(), keys.shape
    bits = rows.bit_length() + 1
    slots, sizes = np.empty(columns << bits, np.int32), np.zeros(columns + 1, np.int64)
    places, found, times = (np.empty((columns, rows), t) for t in (np.int32, np.int64, np.float32))
    addresses = (array.ctypes.data for array in (slots, places, found, times, sizes[1:]))
    job = jobs.Distinct(keys.data_ptr(), rows, columns, bits, *addresses)
    launch(Kernel("distinct"), [(job, columns)])
    counts = sizes[1:].tolist()
    joined, times = (
        np.concatenate([own[:count] for own, count in zip(each, counts, strict=True)])
        for each in (found, times)
    )
    repeats = Repeats(*map(torch.from_numpy, (places, sizes.cumsum(), times)))
    return [*torch.from_numpy(joined).split_with_sizes(counts)], repeats


class SharedFields(Fields):
    """From `values`, which has a row for each distinct key."""

    def __init__(self, values: Tensor, repeats: Repeats) -> None:
        self._values, self._repeats = values, repeats

    @cached_property
    def of_keys(self) -> Tensor:
        """The squared norm of each key's row."""
        return _Norms.apply(self._values)  # type: ignore[no-any-return,no-untyped-call]

    def each(self) -> Tensor:
        return self._spread(self._values, summed=False)

    def total(self) -> Tensor:
        return self._spread(self._values, summed=True)

    def squares(self) -> Tensor:
        return self._spread(self._values.square(), summed=True)

    def norms(self) -> Tensor:
        return self._spread(self.of_keys[:, None], summed=True)[:, 0]

    def _spread(self, values: Tensor, *, summed: bool) -> Tensor:
        return _Spread.apply(values.float().contiguous(), self._repeats, summed)  # type: ignore[no-any-return,no-untyped-call]


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, repeats: Repeats, summed: bool) -> Tensor:
        ctx.repeats, ctx.shape = repeats, values.shape
        columns, rows = repeats.places.shape
        pooled = values.new_empty(rows, *([] if summed else [columns]), values.shape[1])
        repeats.launch("fields", values, pooled, rows * columns // _CELLS_PER_PART + 1)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        values, columns = gradient.new_empty(ctx.shape), len(ctx.repeats.places)
        ctx.repeats.launch("fields_gradient", values, gradient.contiguous(), columns)
        return values, None, None


class _Norms(torch.autograd.Function):
    """One pass each way, where autograd takes two and three."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return torch.linalg.vector_norm(values, dim=1).square()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * gradient)[:, None]  # type: ignore[no-any-return]


def suits_kernels(tensor: Tensor, *, any_size: bool = False) -> bool:
    """A graph must hold torch's operators."""
    is_usual = tensor.is_cpu and tensor.dtype in (torch.float32, torch.int64)
    return is_usual and not is_recorded() and (any_size or tensor.numel() >= _WORTH_KERNELS)
