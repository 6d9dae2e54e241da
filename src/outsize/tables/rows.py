"""A table's rows as the kernels see them, and their initial values."""

from typing import NamedTuple

import torch
from torch import Tensor

from outsize.errors import UnsupportedError
from outsize.kernels.catalog import ITEM_BYTES, Kernel
from outsize.kernels.jobs import Fill
from outsize.kernels.launch import launch

DTYPE_NAMES = {getattr(torch, name): name for name in ITEM_BYTES}
_FILLED_PER_PART = 1 << 20  # elements; whole huge pages, so that threads rarely fault on the same


class Rows(NamedTuple):
    """A view that is valid until the table next grows. Holding one makes that growth a copy."""

    matrix: Tensor
    pairs: Tensor | None = None  # a keyed table's hash index
    keys: Tensor | None = None  # and the key of each row

    def kernel(self, operation: str) -> Kernel:
        return Kernel(operation, DTYPE_NAMES[self.matrix.dtype], self.matrix.shape[1])


class Initial(NamedTuple):
    """How rows start: `shift + scale * draw`, with draws that depend on the seed and the row."""

    seed: int
    normal: bool = True  # or else uniform in [0, 1)
    shift: float = 0.0
    scale: float = 1.0

    def fill(self, rows: Rows, first: int = 0) -> None:
        count, width = len(rows.matrix) - first, rows.matrix.shape[1]
        job = Fill(rows.matrix.data_ptr(), first, count, address(rows.keys), *self)
        launch(rows.kernel("fill"), [(job, -(-count * width // _FILLED_PER_PART))])


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPE_NAMES:
        raise UnsupportedError(
            f"dtype={dtype} is not supported for a table. Use {', '.join(ITEM_BYTES)}."
        )


def check_matrix(matrix: Tensor) -> None:
    """Refuse a weight that a kernel could not safely address."""
    check_dtype(matrix.dtype)
    if not matrix.is_cpu:
        raise UnsupportedError(f"a table must be on the CPU, but its weight is on {matrix.device}.")
    if matrix.dim() != 2 or not matrix.shape[1] or not matrix.is_contiguous():
        raise UnsupportedError(
            "a table's weight must be a contiguous matrix with at least one column, but it has "
            f"shape {tuple(matrix.shape)} and strides {matrix.stride()}."
        )
