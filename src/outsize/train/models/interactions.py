"""How each built-in model turns a row's factors and numeric features into one score.

All take `factors` [rows, columns, dim] and `dense` [rows, features], where features may be 0.
"""

from itertools import pairwise

import torch
from torch import nn

from outsize.train.models.pairs import PairProducts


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
