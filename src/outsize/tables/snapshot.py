"""Keep a tensor's present values for later, whatever is then written to it.

The gradient of a lookup's result must last until `step()`, but its memory is not ours: the caller
may reuse it, and autograd may hand it to another parameter's `.grad`, which clipping rewrites.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.devices.transfers import Arrival
from outsize.tables.rows import readable

_WORTH_SHARING = 1 << 15  # elements
_CAN_SHARE = hasattr(torch, "_lazy_clone") and hasattr(Tensor, "const_data_ptr")


class Snapshot(NamedTuple):
    """A float32 matrix. Kernels use `address`, since `data_ptr()` would copy a shared one."""

    matrix: Tensor
    address: int
    row_bytes: int
    arrival: Arrival | None = None  # If set, wait for it before reading: a GPU is still writing.

    @classmethod
    def of_private(cls, matrix: Tensor, arrival: Arrival | None = None) -> "Snapshot":
        """From a contiguous matrix that nothing else will write to."""
        return cls(matrix, matrix.data_ptr(), 4 * matrix.shape[1], arrival)

    def arrived(self) -> Tensor:
        if self.arrival is not None:
            self.arrival.get()
        return self.matrix


def private_floats(tensor: Tensor) -> Tensor:
    return readable(
        tensor.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    )


def snapshot(matrix: Tensor) -> Snapshot:
    """Share a big matrix copy-on-write where torch can, and copy it otherwise."""
    row_stride, column_stride = matrix.stride()
    if (
        _CAN_SHARE
        and type(matrix) is Tensor
        and matrix.dtype is torch.float32
        and column_stride == 1
        and matrix.numel() >= _WORTH_SHARING
        # Memory that NumPy can see is not resizable, and may change without torch's knowledge.
        and matrix.untyped_storage().resizable()
    ):
        try:
            twin: Any = torch._lazy_clone(matrix)
            return Snapshot(twin, twin.const_data_ptr(), 4 * row_stride)
        except RuntimeError:  # torch did not allocate the memory, or shares it with a process.
            pass
    return Snapshot.of_private(private_floats(matrix))
