"""How each built-in model turns a row's factors and numeric features into scores.

All take the `Fields` of the factors and the numbers' `Dense` features, of either of which there
may be none, and give [rows, outputs].
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Pairs
from outsize.kernels.launch import launch
from outsize.train.models.bins import Binned
from outsize.train.models.fields import Fields, suits_kernels

_CURVES = 8
_JAGGEDNESS = 0.3  # the deviation of a bin's first slope, in the most jagged curve
# Weights that are multiplied by these learn that much faster.
_GAIN = 3.0
_FACTOR_GAIN = 10.0
_PAIRS_PER_PART = 1 << 15
_WIDEST = 128  # vectors, whose products a kernel makes faster than torch


class Shape(NamedTuple):
    columns: int  # that have factors
    dim: int
    numbers: int
    bins: int  # for each number
    outputs: int  # 1, or the number of classes
    members: int  # of an ensemble

    @property
    def features(self) -> int:
        return 2 * self.numbers


class Dense(NamedTuple):
    features: Tensor  # [rows, features]
    bins: Binned | None


def _perceptron(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Factorization(nn.Module):
    """Matrix factorisation for two columns, and a factorisation machine for more."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        # Each class weighs the factors in its own way.
        self.mix = (
            nn.Parameter(torch.randn(shape.dim, shape.outputs)) if shape.outputs > 1 else None
        )

    def forward(self, factors: Fields, dense: Dense) -> Tensor:
        """Over all pairs of columns, in time linear in their number."""
        if self.mix is None:
            return ((factors.total().square().sum(1) - factors.norms()) / 2)[:, None]
        return (factors.total().square() - factors.squares()) @ self.mix / 2

    def dense_weights(self) -> list[Tensor]:
        """Views of the weights that read `dense.features`, with those along the last axis."""
        return []


class DeepFM(Factorization):
    """A factorisation machine and a perceptron that share the factors (Guo et al., 2017)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self._factors = shape.columns * shape.dim
        self.deep = _perceptron(self._factors + shape.features, 128, 64, shape.outputs)

    def forward(self, factors: Fields, dense: Dense) -> Tensor:
        deep: Tensor = self.deep(torch.cat([factors.each().flatten(1), dense.features], dim=1))
        return super().forward(factors, dense) + deep

    def dense_weights(self) -> list[Tensor]:
        return [self.get_parameter("deep.0.weight")[:, self._factors :]]


class DLRM(nn.Module):
    """A perceptron over the dot products of the factors and a vector made from the numbers.

    This is Naumov et al., 2019, with a linear path from the dot products to the score. Without
    it, small factors get too little gradient through the perceptron to outgrow their prior.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.products = PairProducts(shape.columns + 1)
        self.bottom = _perceptron(shape.features + 1, 64, shape.dim)
        self.top = _perceptron(shape.dim + self.products.size, 128, 64, shape.outputs)
        # The first pairs, one for each column, are those with the vector made from the numbers.
        skip = (torch.arange(self.products.size) >= shape.columns).float()
        if shape.outputs > 1:
            skip = skip[:, None] * torch.randn(len(skip), shape.outputs)
        self.skip = nn.Parameter(skip)

    def forward(self, factors: Fields, dense: Dense) -> Tensor:
        summary = self.bottom(nn.functional.pad(dense.features, (0, 1), value=1.0))
        vectors = torch.cat([summary[:, None], factors.each()], dim=1)
        dots: Tensor = self.products(vectors)
        scores: Tensor = self.top(torch.cat([summary, dots], dim=1))
        return scores + (dots @ self.skip).view_as(scores)

    def dense_weights(self) -> list[Tensor]:
        return [self.get_parameter("bottom.0.weight")[:, :-1]]


class Ensemble(Factorization):
    """A factorisation machine and several perceptrons, which see the factors and the numbers.

    Each number also comes as the sines of a few learnt curves through its bins, from straight to
    jagged, so that sharp steps are as easy to learn as trends. Each column has a learnt gate, which
    can shut out one that is only noise.

    In training each perceptron has scores and a loss of its own, along a first axis, so that they
    err in different ways. A prediction is their mean, by a running mean of their weights.
    """

    updates: Tensor
    trust: Tensor
    """For each column, from 0 to 1. By rare ids, a perceptron would learn the rows by heart."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.members, self._shape = shape.members, shape
        gates = torch.zeros(shape.numbers + shape.columns)
        curves = torch.randn(shape.numbers, shape.bins, _CURVES)
        curves[:, :-1] *= _JAGGEDNESS * torch.linspace(0, 1, _CURVES).square()
        curves[:, -1:] *= 0.5
        self.weights = nn.ParameterList([gates, curves])
        first = shape.features + shape.numbers * _CURVES + shape.columns * shape.dim
        for inputs, outputs in pairwise((first, 128, 128, shape.outputs)):
            for rows in (inputs, 1):
                weight = torch.empty(shape.members, rows, outputs).uniform_(-1, 1)
                self.weights.append(weight / inputs**0.5)
        self.register_buffer("trust", torch.ones(shape.columns))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))
        for at, weight in enumerate(self.weights):
            self.register_buffer(f"mean_{at}", weight.detach().clone())

    def _means(self) -> list[Tensor]:
        return [getattr(self, f"mean_{at}") for at in range(len(self.weights))]

    @torch.no_grad()
    def average(self, horizon: int) -> None:
        """Call after each step. The mean is over the last `horizon`, or at first over fewer."""
        self.updates += 1
        rate = max(1 / horizon, 5 / (int(self.updates) + 5))
        for mean, weight in zip(self._means(), self.weights, strict=True):
            mean.lerp_(weight, rate)

    @torch.no_grad()
    def settle(self) -> None:
        """Train on from the weights that predictions use."""
        for mean, weight in zip(self._means(), self.weights, strict=True):
            weight.copy_(mean)

    def forward(self, factors: Fields, dense: Dense) -> Tensor:
        gates, curves, *layers = self.weights if self.training else self._means()
        gates, numbers = (1 + _GAIN * gates)[:, None], self._shape.numbers
        gated = factors.each() * (_FACTOR_GAIN * gates[numbers:] * self.trust[:, None])
        parts = [dense.features, gated.flatten(1)]
        if dense.bins is not None:
            waves = torch.einsum("rnb,nbc->rnc", dense.bins.each(), _GAIN * curves).sin()
            parts.append((waves * gates[:numbers]).flatten(1))
        hidden = torch.cat(parts, dim=1).expand(self.members, -1, -1)
        for at in range(0, len(layers), 2):
            hidden = torch.baddbmm(layers[at + 1], hidden.relu() if at else hidden, layers[at])
        return super().forward(factors, dense) + (hidden if self.training else hidden.mean(0))

    def dense_weights(self) -> list[Tensor]:
        firsts = self.weights[2], self._means()[2]
        return [each[:, : self._shape.features].mT for each in firsts]


def choose_members(rows: int) -> int:
    """The more rows there are, the less perceptrons differ, and the more each costs."""
    return 8 if rows < 2000 else 4 if rows < 30_000 else 2 if rows < 300_000 else 1


INTERACTIONS = {"mf": Factorization, "deepfm": DeepFM, "dlrm": DLRM, "ensemble": Ensemble}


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
        if suits_kernels(vectors) and vectors.shape[2] <= _WIDEST:
            return _NarrowProducts.apply(vectors.contiguous())  # type: ignore[no-any-return,no-untyped-call]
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


class _NarrowProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(vectors)
        rows, count, _ = vectors.shape
        products = vectors.new_empty(rows, count * (count - 1) // 2)
        _launch_pairs("pairs", vectors, products, 0)
        return products

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        [vectors] = ctx.saved_tensors
        result = torch.empty_like(vectors)
        _launch_pairs("pairs_gradient", vectors, gradient.contiguous(), result.data_ptr())
        return result


def _launch_pairs(operation: str, vectors: Tensor, products: Tensor, gradient: int) -> None:
    rows, count, width = vectors.shape
    job = Pairs(vectors.data_ptr(), rows, count, products.data_ptr(), gradient)
    launch(Kernel(operation, "float32", width), [(job, products.numel() // _PAIRS_PER_PART + 1)])
