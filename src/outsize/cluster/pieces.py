"""Cut tensors into pieces of bounded size. The cuts depend on shapes and dtypes alone."""

from collections.abc import Iterable, Iterator

from torch import Tensor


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
