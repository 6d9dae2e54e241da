"""What `.to()` and its relatives do to a table's weight.

A module is given only a function that converts tensors, so an empty one is sent ahead to learn
where it leads.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from outsize.devices.choice import HOST, checked, is_gpu
from outsize.errors import UnsupportedError
from outsize.storage.memory import zeros
from outsize.tables.parameter import Handle
from outsize.tables.rows import advising_on_memory, check_dtype
from outsize.tables.step.gradient import Pending, RowGradient
from outsize.tables.step.update import Piece

Conversion = Callable[[Tensor], Tensor]


def destination_after(convert: Conversion, before: torch.device | None) -> torch.device | None:
    """The GPU, if any, that is to get the results of a table which stays on the host."""
    device = convert(torch.empty(0, device=before or HOST)).device
    return checked(device) if is_gpu(device) else None


def keep_on_host(convert: Conversion, tensor: Tensor) -> Tensor:
    """Convert a tensor in all but a move to a GPU."""
    scout = convert(torch.empty(0, dtype=tensor.dtype, device=HOST))
    if not is_gpu(scout.device):
        return convert(tensor)
    if tensor.is_meta:
        convert(tensor.new_empty(1))  # Only `to_empty` gets past this.
        return zeros(tensor.shape, scout.dtype, "a table")
    return tensor.to(scout.dtype)


def convert_handle(convert: Conversion, handle: Handle, label: str) -> None:
    """Change its dtype if `convert` would. Its rows stay on the host."""
    scout = keep_on_host(convert, torch.empty(0, dtype=handle.dtype, device=HOST))
    if not scout.is_cpu or scout.is_shared():
        raise UnsupportedError(f"{label}: {handle.store.kind} stays in this process's memory.")
    if scout.dtype != handle.dtype:
        check_dtype(scout.dtype)
        handle.convert(scout.dtype)


def move(convert: Conversion, weight: Tensor, apply: Callable[[Conversion], Tensor]) -> None:
    """Have `apply` convert a module and return its weight. A compact gradient stays compact."""
    scout = convert(torch.empty(0, dtype=weight.dtype, device=weight.device))
    if scout.device == weight.device or scout.is_meta:
        apply(convert)
        return
    device, gradient = checked(scout.device), weight.grad
    comes_home = device == HOST and not weight.is_meta

    def to_host(tensor: Tensor) -> Tensor:
        return host_copy(tensor, scout.dtype) if tensor is weight else convert(tensor)

    piece = None
    if isinstance(gradient, RowGradient):
        if gradient.pending.dense is None:
            rows, values = gradient.pending.summed()
            piece = Piece.of_rows(rows.to(device), values.to(device), len(weight))
        weight.grad = gradient.pending.dense
    try:
        with advising_on_memory():
            moved = apply(to_host if comes_home else convert)
    except BaseException:
        if gradient is not None and (weight.device, weight.dtype) == (
            gradient.device,
            gradient.dtype,
        ):
            weight.grad = gradient
        raise
    if piece is not None:
        moved.grad = RowGradient(Pending(moved, [piece]))


def host_copy(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike `.cpu()`, this asks for huge pages, and refuses what does not fit."""
    return zeros(rows.shape, dtype, "a table from a GPU").copy_(rows.detach())
