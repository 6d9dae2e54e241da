"""The dot product of every pair of vectors in a row."""

from typing import Any

import torch
from torch import Tensor, nn


class PairProducts(nn.Module):
    """Maps [rows, count, dim] to [rows, pairs], in the order of `torch.triu_indices`."""

    upper: Tensor  # each pair's place in the flattened square of products
    mirror: Tensor  # each place's pair, or one past the last on the diagonal

    def __init__(self, count: int) -> None:
        super().__init__()
        first, second = torch.triu_indices(count, count, offset=1)
        self.size = len(first)
        mirror = torch.full((count, count), self.size)
        mirror[first, second] = mirror[second, first] = torch.arange(self.size)
        self.register_buffer("upper", first * count + second)
        self.register_buffer("mirror", mirror.flatten())

    def forward(self, vectors: Tensor) -> Tensor:
        return _Products.apply(vectors, self.upper, self.mirror)  # type: ignore[no-any-return,no-untyped-call]


class _Products(torch.autograd.Function):
    """The square is symmetric, so its gradient takes one matrix product where autograd uses two."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, upper: Tensor, mirror: Tensor) -> Tensor:
        ctx.save_for_backward(vectors, mirror)
        square = torch.bmm(vectors, vectors.mT).flatten(1)
        return square.gather(1, upper.expand(square.shape[0], -1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        vectors, mirror = ctx.saved_tensors
        rows, count, _ = vectors.shape
        square = nn.functional.pad(gradient, (0, 1)).gather(1, mirror.expand(rows, -1))
        square = square.view(rows, count, count).to(vectors.dtype)  # Autocast ends with forward.
        return torch.bmm(square, vectors), None, None
