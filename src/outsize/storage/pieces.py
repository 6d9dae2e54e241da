"""Cut a tensor into pieces of bounded size, by its shape and dtype alone."""

from collections.abc import Iterator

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
