"""A table's rows as the kernels see them, and their initial values."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.devices import choice
from outsize.errors import ArgumentError, UnsupportedError
from outsize.kernels.catalog import ITEM_BYTES, Kernel
from outsize.kernels.jobs import Fill
from outsize.kernels.launch import Work, launch

DTYPE_NAMES = {getattr(torch, name): name for name in ITEM_BYTES}
_FILLED_PER_PART = 1 << 20  # elements; whole huge pages, so that threads rarely fault on the same


class Rows:
    """A view that is valid until the table next grows. Holding one makes that growth a copy."""

    __slots__ = (
        "address", "count", "dtype", "keys", "matrix", "numbering", "on_host", "pairs", "width",
    )  # fmt: skip

    def __init__(
        self,
        matrix: Tensor,
        pairs: Tensor | None = None,
        keys: Tensor | None = None,
        numbering: tuple[int, int] = (0, 1),
    ) -> None:
        """A keyed table also has its hash index, `pairs`, and the key of each row.

        In any other, `numbering` is the id of the first row and the step to the next.
        """
        self.matrix, self.pairs, self.keys, self.numbering = matrix, pairs, keys, numbering
        self.count, self.width = matrix.shape
        self.address, self.dtype, self.on_host = matrix.data_ptr(), matrix.dtype, matrix.is_cpu

    def kernel(self, operation: str) -> Kernel:
        """A CPU kernel, which would take a GPU's address for the host's."""
        if not self.on_host:
            raise moved_error()
        return _kernel(operation, self.dtype, self.width)

    def floats(self, places: Tensor) -> Tensor:
        """A float32 copy of some rows."""
        return self.matrix[places].float()

    def check_holds(self, count: int, width: int) -> None:
        """Refuse rows that were resolved against a larger table, or one of another width."""
        if count > self.count or width != self.width:
            raise ArgumentError(
                "a table changed shape between its lookup and its update. Call zero_grad() after "
                "replacing a table's rows."
            )


class ShrinkingRows(Rows):
    """Those of a store that renumbers the places which are in use when it moves its rows."""

    __slots__ = ()

    def check_holds(self, count: int, width: int) -> None:
        super().check_holds(0, width)


class Chunk(NamedTuple):
    """Some of a table's rows, with their keys or their numbering."""

    rows: Rows
    skipped: Tensor | None = None
    """True for each row that no longer counts."""


def moved_error() -> ArgumentError:
    """The error for a gradient whose table is now on another device."""
    return ArgumentError(
        "a table moved to another device between its lookup and its update. Move the model before "
        "the forward pass, and call zero_grad() after moving a weight by hand."
    )


@functools.cache
def _kernel(operation: str, dtype: torch.dtype, width: int) -> Kernel:
    return Kernel(operation, DTYPE_NAMES[dtype], width)


class Initial(NamedTuple):
    """How rows start: `shift + scale * draw`, with draws that depend on the seed and the row."""

    seed: int
    normal: bool = True  # or else uniform in [0, 1)
    shift: float = 0.0
    scale: float = 1.0

    def fill(self, rows: Rows, first: int = 0) -> None:
        if not rows.on_host:
            from outsize.kernels.gpu import fill

            start, step = rows.numbering
            fill(rows.matrix.detach()[first:], *self, (start + step * first, step))
            return
        launch(rows.kernel("fill"), [self.filling(rows, first)])

    def filling(self, rows: Rows, first: int) -> Work:
        """What `fill` launches on the host."""
        count = rows.count - first
        job = Fill(rows.address, first, count, address(rows.keys), *self, *rows.numbering)
        return job, -(-count * rows.width // _FILLED_PER_PART)


def address(tensor: Tensor | None) -> int:
    """Where its values start, or 0 for no tensor."""
    return 0 if tensor is None else tensor.data_ptr()


def check_dtype(dtype: torch.dtype) -> None:
    """Refuse a dtype that has no kernels."""
    if dtype not in DTYPE_NAMES:
        raise UnsupportedError(
            f"dtype={dtype} is not supported for a table. Use {', '.join(ITEM_BYTES)}."
        )


def checked_rows(matrix: Tensor) -> Rows:
    """Refuse a weight that a kernel could not safely address."""
    check_dtype(matrix.dtype)
    if not matrix.is_cpu and matrix.device.type != choice.KIND:
        raise UnsupportedError(
            f"a table must be on the CPU or a GPU, but its weight is on {matrix.device}."
        )
    if matrix.ndim != 2 or not matrix.is_contiguous() or not (rows := Rows(matrix)).width:
        raise UnsupportedError(
            "a table's weight must be a contiguous matrix with at least one column, but it has "
            f"shape {tuple(matrix.shape)} and strides {matrix.stride()}."
        )
    if rows.count and not (rows.address and matrix.untyped_storage().nbytes()):
        raise _without_memory(matrix)
    return rows


def readable(tensor: Tensor) -> Tensor:
    """Return a tensor with the same values whose memory a kernel can read."""
    if type(tensor) is not Tensor:  # A copy makes a collective's pending result, say, a plain one.
        tensor = tensor.clone()
    if not tensor.data_ptr() and tensor.numel():
        raise _without_memory(tensor)
    return tensor


def _without_memory(tensor: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"a table cannot use a {type(tensor).__name__} of shape {tuple(tensor.shape)} that has no "
        "memory of its own, because it wraps other tensors or its storage was freed."
    )


@contextlib.contextmanager
def advising_on_memory() -> Iterator[None]:
    """Add advice to the error of a GPU that is full."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note("A table made with host=True keeps its rows and their state off the GPU.")
        raise
