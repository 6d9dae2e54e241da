"""Group the pieces of tensors into batches of bounded size, and pack them for the wire."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.storage.pieces import pieces


def batches(tensors: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """The pieces of all `tensors`, in order, in groups of at most `limit` bytes."""
    batch: list[Tensor] = []
    room = limit
    for tensor in tensors:
        for piece in pieces(tensor, limit):
            if piece.nbytes > room:
                yield batch
                batch, room = [], limit
            batch.append(piece)
            room -= piece.nbytes
    if batch:
        yield batch


def is_packed(tensor: Tensor, device: torch.device = HOST) -> bool:
    """Whether the tensor's memory is on `device`, and holds just its values, in order."""
    in_order = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return in_order and tensor.device == device


def packed(tensor: Tensor, device: torch.device = HOST) -> Tensor:
    if is_packed(tensor, device):
        return tensor
    return blank_like(tensor, device).copy_(tensor.detach())


def blank_like(tensor: Tensor, device: torch.device = HOST) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
