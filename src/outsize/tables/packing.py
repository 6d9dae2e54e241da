"""Rows in a smaller dtype than their table's, as a bundle may store them."""

import math
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.kernels.catalog import Kernel
from outsize.segments.records import SCALE, Column, Layout, as_bytes, record_size
from outsize.tables.rows import Rows
from outsize.tables.saved import WEIGHT, Shape

TableDtype = Literal["int8", "bfloat16"]
_WIDENING = {"pool": "pool_wide", "pool_max": "pool_max_wide", "search": "search"}


def check_table_dtype(given: object) -> None:
    if given not in (None, *get_args(TableDtype)):
        raise ArgumentError(f'table_dtype must be "int8", "bfloat16" or None, not {given!r}.')


class Packer:
    """Turns one table's rows into records of its `layout`, and measures what that loses."""

    def __init__(self, name: str, shape: Shape, dtype: TableDtype | None) -> None:
        """Rows that `dtype` would not make smaller stay as they are."""
        self._name, self._lost, self._total = name, 0.0, 0.0
        packed: Layout = (Column(WEIGHT, dtype or shape.dtype, (shape.width,)),)
        packed += (Column(SCALE, "float32", ()),) * (dtype == "int8")
        self.packs = record_size(packed) < record_size(shape.layout)
        self.layout = packed if self.packs else shape.layout

    @property
    def error(self) -> float | None:
        """The root mean square of what the rows have lost, as a share of their own."""
        return math.sqrt(self._lost / (self._total or 1)) if self.packs else None

    def start_again(self) -> None:
        """Forget what has been measured."""
        self._lost = self._total = 0.0

    def __call__(self, rows: Tensor, *, measures: bool = True) -> Tensor:
        """A matrix of records. It is of bytes if they have several columns."""
        if not self.packs:
            return rows
        rows = rows.float()
        if len(self.layout) == 1:
            packed = rows.to(torch.bfloat16)
        else:
            scales = rows.abs().amax(1, keepdim=True) / 127
            if not scales.isfinite().all():
                raise ArgumentError(f'"{self._name}" holds NaN or infinity, which int8 cannot.')
            numbers = torch.where(scales > 0, rows / scales, 0).round_().clamp_(-127, 127)
            parts = numbers.to(torch.int8), scales
            packed = torch.from_numpy(np.concatenate([as_bytes(part) for part in parts], 1))
        if measures:
            lost, own = (x.nan_to_num(0, 0, 0) for x in (unpacked(packed) - rows, rows))
            self._lost += float(torch.linalg.vector_norm(lost, dtype=torch.float64)) ** 2
            self._total += float(torch.linalg.vector_norm(own, dtype=torch.float64)) ** 2
        return packed


def unpacked(records: Tensor) -> Tensor:
    """The float32 rows of what a `Packer` gave."""
    if records.dtype != torch.uint8:
        return records.float()
    scales = records[:, -4:].clone(memory_format=torch.contiguous_format).view(-1)
    return records[:, :-4].view(torch.int8) * scales.view(torch.float32)[:, None]


class PackedRows(Rows):
    """What a `Packer` gave, which kernels read as float32."""

    __slots__ = ("_stored",)

    def __init__(
        self, matrix: Tensor, pairs: Tensor | None = None, keys: Tensor | None = None
    ) -> None:
        super().__init__(matrix, pairs, keys)
        self._stored, self.dtype = "bfloat16", torch.float32
        if matrix.dtype == torch.uint8:
            self._stored, self.width = "int8", self.width - 4

    def kernel(self, operation: str) -> Kernel:
        return Kernel(_WIDENING[operation], self._stored, self.width)

    def floats(self, places: Tensor) -> Tensor:
        return unpacked(self.matrix[places])
