"""Cut tensors into pieces of bounded size, by shapes and dtypes alone, and pack those."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from outsize.devices.choice import HOST


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` bytes, in row-major order: contiguous ones, if `tensor` is."""
    if tensor.nbytes <= limit:
        if tensor.numel():
            yield tensor
    elif rows := limit // (tensor.nbytes // len(tensor)):
        for start in range(0, len(tensor), rows):
            yield tensor[start : start + rows]
    else:
        for index in range(len(tensor)):
            yield from pieces(tensor[index], limit)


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
