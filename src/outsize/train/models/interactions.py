"""How each built-in model turns a row's factors and numeric features into one score.

All take `factors` [rows, columns, dim] and `dense` [rows, features], where features may be 0.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


def _perceptron(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _sum_of_dot_products(factors: torch.Tensor) -> torch.Tensor:
    """Over all pairs of columns, in time linear in their number."""
    return (factors.sum(1).square().sum(1) - factors.square().sum((1, 2))) / 2


class Factorization(nn.Module):
    """Matrix factorisation for two columns, and a factorisation machine for more."""

    def __init__(self, columns: int, dim: int, features: int) -> None:
        super().__init__()

    def forward(self, factors: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        return _sum_of_dot_products(factors)

    def dense_weights(self) -> list[torch.Tensor]:
        """Views of the weights that read `dense`, with its features along the last axis."""
        return []


class DeepFM(nn.Module):
    """A factorisation machine and a perceptron that share the factors (Guo et al., 2017)."""

    def __init__(self, columns: int, dim: int, features: int) -> None:
        super().__init__()
        self._factors = columns * dim
        self.deep = _perceptron(columns * dim + features, 128, 64, 1)

    def forward(self, factors: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        deep = self.deep(torch.cat([factors.flatten(1), dense], dim=1))
        scores: torch.Tensor = _sum_of_dot_products(factors) + deep[:, 0]
        return scores

    def dense_weights(self) -> list[torch.Tensor]:
        return [self.get_parameter("deep.0.weight")[:, self._factors :]]


class DLRM(nn.Module):
    """A perceptron over the dot products of the factors and a vector made from `dense`.

    This is Naumov et al., 2019, with a linear path from the dot products to the score. Without
    it, small factors get too little gradient through the perceptron to outgrow their prior.
    """

    def __init__(self, columns: int, dim: int, features: int) -> None:
        super().__init__()
        self.products = PairProducts(columns + 1)
        self.bottom = _perceptron(features + 1, 64, dim)
        self.top = _perceptron(dim + self.products.size, 128, 64, 1)
        # The first `columns` pairs are those with the vector made from `dense`.
        self.skip = nn.Parameter((torch.arange(self.products.size) >= columns).float())

    def forward(self, factors: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        summary = self.bottom(nn.functional.pad(dense, (0, 1), value=1.0))
        vectors = torch.cat([summary[:, None], factors], dim=1)
        dots: torch.Tensor = self.products(vectors)
        scores: torch.Tensor = self.top(torch.cat([summary, dots], dim=1))[:, 0]
        return scores + dots @ self.skip

    def dense_weights(self) -> list[torch.Tensor]:
        return [self.get_parameter("bottom.0.weight")[:, :-1]]


INTERACTIONS = {"mf": Factorization, "deepfm": DeepFM, "dlrm": DLRM}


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
