"""Factors for users and items from interactions alone, by alternating least squares.

A pair that occurred should score 1, and every other pair 0 with less weight (Hu, Koren and
Volinsky, 2008). The prior on a row grows with its number of pairs (Rendle and others, 2022). A
trait of items, such as a genre, is one more user who has met just those items, and a trait of
users is one more item.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from outsize.feed.records.interactions import Interactions, Pairs

_AT_ONCE = 4096  # rows
_CONJUGATE_STEPS = 2


class Settings(NamedTuple):
    prior: float = 0.44
    """Its precision, as a share of about the largest singular value that noise would have."""
    confidence: float = 3.0
    """The further weight of a pair that occurred."""
    traits: float = 0.0
    """What the other columns' values should score."""
    tilt: float = 0.25
    """The power of a row's number of pairs, by which its prior grows."""
    evenness: float = 0.5
    """The power of a user's number of pairs, by which their confidence falls."""
    dim: int = 64


class _Matrix(NamedTuple):
    """Sparse, by rows."""

    starts: Tensor
    columns: Tensor
    confidences: Tensor
    targets: Tensor
    priors: Tensor


def factorise(
    data: Interactions, pairs: Pairs, settings: Settings, sweeps: int, seed: int
) -> tuple[Tensor, Tensor]:
    """The factors of the users and of the items. Each user's scores have a norm of 1, or of 0."""
    by_user, by_item = _matrices(data, pairs, settings)
    random = torch.Generator().manual_seed(seed)
    width = settings.dim - 1  # The last is left for popularity.
    users = torch.zeros(len(by_user.priors), width)
    items = torch.randn(len(by_item.priors), width, generator=random) * 0.1
    for _ in range(sweeps):
        users, items = _solve(users, items, by_user)
        items, users = _solve(items, users, by_item)
    users, items = users[: len(data.users.keys)], items[: len(data.items.keys)]
    items = items / items.square().sum(1).max().sqrt().clamp(min=1e-15)
    norms = ((users @ (items.T @ items)) * users).sum(1, keepdim=True).clamp(min=0).sqrt()
    return torch.where(norms > 1e-15, users / norms, 0), items


def with_popularity(users: Tensor, weight: float) -> Tensor:
    """The last factor of an item is its popularity. A user without factors goes by that alone."""
    return torch.cat([users, torch.where(users.any(1, keepdim=True), weight, 1.0)], dim=1)


def popularity(pairs: Pairs, items: int) -> Tensor:
    """[items, 1], with a norm of 1."""
    counts = torch.from_numpy(np.bincount(pairs.columns, minlength=items)).float()[:, None]
    scaled: Tensor = counts / counts.norm()
    return scaled


def _matrices(data: Interactions, pairs: Pairs, settings: Settings) -> tuple[_Matrix, _Matrix]:
    sizes = len(data.users.keys), len(data.items.keys)
    counts = [np.bincount(pairs[at], minlength=size).clip(1) for at, size in enumerate(sizes)]
    repeats = np.log2(1 + pairs.amounts / np.median(pairs.amounts))
    shares = (counts[0] / counts[0].mean())[pairs.rows] ** -settings.evenness
    parts = [(pairs.rows, pairs.columns, settings.confidence * repeats * shares, 1.0)]
    if settings.traits:
        (users, of_users, _), (items, of_items, _) = data.users.traits, data.items.traits
        for rows, columns in ((users, sizes[1] + of_users), (sizes[0] + of_items, items)):
            parts.append((rows, columns, np.full(len(rows), settings.confidence), settings.traits))
    rows, columns, confidences = (np.concatenate([part[at] for part in parts]) for at in range(3))
    targets = np.concatenate([np.full(len(part[0]), part[3]) for part in parts])
    noise = sum(np.sqrt(each.mean()) for each in counts) * (1 + settings.confidence)

    def matrix(own: np.ndarray, other: np.ndarray, side: int) -> _Matrix:
        lengths, order = np.bincount(own, minlength=sizes[side]), np.argsort(own, kind="stable")
        priors = settings.prior * noise * (lengths.clip(1) / counts[side].mean()) ** settings.tilt
        return _Matrix(
            torch.from_numpy(np.r_[0, lengths.cumsum()]),
            torch.from_numpy(other[order]),
            *(torch.from_numpy(x).float() for x in (confidences[order], targets[order], priors)),
        )

    return matrix(rows, columns, 0), matrix(columns, rows, 1)


def _solve(own: Tensor, other: Tensor, matrix: _Matrix) -> tuple[Tensor, Tensor]:
    """Improve `own`. Both come back turned so that `other` has orthogonal columns.

    The pairs that did not occur then add only a diagonal to each row's equations.
    """
    spectrum, turn = torch.linalg.eigh((other.T @ other).double())
    own, other = own @ turn.float(), other @ turn.float()
    for each in (own, other):  # Factors that the prior drives to zero would end as slow subnormals.
        each.masked_fill_(each.abs() < 1e-12, 0)
    squares = other.square()
    for start in range(0, len(own), _AT_ONCE):
        starts = matrix.starts[start : start + _AT_ONCE + 1]
        cells, rows = slice(int(starts[0]), int(starts[-1])), slice(start, start + _AT_ONCE)
        diagonal = spectrum.float().clamp(min=0) + matrix.priors[rows, None]
        columns, confidences, targets = (each[cells] for each in matrix[1:4])
        part = _Matrix(starts - starts[0], columns, confidences, targets, diagonal)
        _descend(own[rows], other, squares, part)
    return own, other


def _descend(own: Tensor, other: Tensor, squares: Tensor, matrix: _Matrix) -> None:
    """Conjugate gradients, preconditioned by the diagonal, for all rows at once and in place."""
    starts, columns, confidences, targets, diagonal = matrix
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # that it is in beta
        shape = len(own), len(other)
        pattern = torch.sparse_csr_tensor(starts, columns, targets, shape, check_invariants=False)

    def gathered(rows: Tensor, weights: Tensor) -> Tensor:
        return embedding_bag(
            columns, rows, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    def scores(rows: Tensor) -> Tensor:
        found: Tensor = torch.sparse.sampled_addmm(pattern, rows, other.T, beta=0).values()
        return found

    scale = diagonal + gathered(squares, confidences)
    residual = gathered(other, targets + confidences * (targets - scores(own))) - diagonal * own
    direction, before = torch.zeros_like(own), torch.ones(len(own), 1)
    for _ in range(_CONJUGATE_STEPS):
        size = (residual * (scaled := residual / scale)).sum(1, keepdim=True)
        direction, before = scaled + size / before * direction, size.clamp(min=1e-30)
        image = diagonal * direction + gathered(other, confidences * scores(direction))
        step = size / (direction * image).sum(1, keepdim=True).clamp(min=1e-30)
        own.addcmul_(step, direction)
        residual.addcmul_(step, image, value=-1)
