"""Hold a model that trains on near what it has learnt, as firmly as its earlier rows would.

Those rows are gone, so their loss is replaced by a parabola around the weights that they led to (a
Laplace approximation), in two parts:

- Today's rows stand in for the earlier ones, and the scores that the saved model gave them may not
  move. This holds the dense weights and the common categories, also against moving all together.
- A category's earlier rows that today's do not stand for hold it alone, each by the mean curvature
  of one row.

A category that is new has only the usual prior around zero.
"""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from outsize import cluster
from outsize.feed.spool import Batch
from outsize.modes import evaluating
from outsize.train.models.memory import Categories, Memory
from outsize.train.models.record_model import RecordModel
from outsize.train.models.storage import TableStorage

_TYPICAL = 5  # rows of a category today, which are half as telling of its earlier rows as many


class Anchors:
    """Make it while `model` and `memory` are still as they were saved. All workers call it."""

    def __init__(self, model: RecordModel, storage: TableStorage, ratio: float) -> None:
        """`ratio` is the number of earlier rows for each of today's."""
        self._model, self._ratio = model, ratio
        self._start = copy.deepcopy(model, {id(model.biases): None, id(model.factors): None})
        self._start.requires_grad_(False)
        # Of today's categories: today's count, the earlier count, the bias and the factors.
        self.categories = Categories(3 + model.dim, storage, "anchors")
        self._rows = 0
        self._bias_curvature = model.intercept.new_zeros(())
        self._factor_curvature = model.intercept.new_zeros(len(model.columns), model.dim)

    def drop(self, memory: Memory, batches: Iterable[Batch]) -> None:
        """Fix an anchor for each category in `batches`, which all workers pass whole."""
        own, device = slice(cluster.rank(), None, cluster.size()), self._model.intercept.device
        for batch in batches:
            categorical = batch["categorical"]
            with evaluating(self._model), torch.no_grad():  # which adds no key
                biases, factors = self._model.look_up(categorical)
            earlier = memory.take(categorical[own])[..., :1]
            parts = [earlier * 0, earlier, biases[own, :, None].cpu(), factors[own].cpu()]
            self.categories.put(categorical[own], torch.cat(parts, 2))

            numeric = batch["numeric"].to(device) if "numeric" in batch else None
            scores = self._start.score(biases, factors.requires_grad_(), numeric)
            [slopes] = torch.autograd.grad(scores.sum(), factors)
            curvature = self._start.head.curvature(scores.detach())
            self._rows += len(curvature)
            self._bias_curvature += curvature.sum()
            self._factor_curvature += torch.einsum("r,rcd->cd", curvature, slopes.square())

    def slowed(self, anchors: Tensor, biases: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The same values. A common category's gradient is cut to today's share of its rows.

        Its anchor is steeper than today's loss by that much, and full steps would overshoot it.
        """
        today = anchors[..., 0]
        share = today / (today + self._stood_for(anchors) * today / (today + _TYPICAL))
        return biases.detach().lerp(biases, share), factors.detach().lerp(factors, share[..., None])

    def _stood_for(self, anchors: Tensor) -> Tensor:
        """How many of a category's earlier rows today's stand for."""
        today, earlier = anchors[..., 0], anchors[..., 1]
        return earlier.minimum(self._ratio * today) * today / (today + _TYPICAL)

    def penalty(
        self,
        anchors: Tensor,
        rows: tuple[Tensor, Tensor],
        priors: tuple[float, float],
        numeric: Tensor | None,
    ) -> Tensor:
        """A batch's part of it, from its rows of `categories` and its biases and factors."""
        today, earlier, old_biases = anchors[..., :3].unbind(2)
        old_factors = anchors[..., 3:]
        bias_moves, factor_moves = rows[0] - old_biases, rows[1] - old_factors
        stood_for = self._stood_for(anchors)

        part = (stood_for / (self._ratio * today)).sqrt()
        dense = self._start.dense(old_biases, numeric)
        then = self._start.combine(old_biases, old_factors, dense)
        now = self._model.combine(
            old_biases + part * bias_moves, old_factors + part[..., None] * factor_moves, dense
        )
        of_scores = self._ratio * self._start.head.curvature(then) * (now - then).square()

        rest = (earlier - stood_for) / self._rows
        of_biases = (priors[0] + rest * self._bias_curvature) * bias_moves.square()
        steepness = priors[1] + rest[..., None] * self._factor_curvature
        of_factors = (steepness * factor_moves.square()).sum(2)
        total: Tensor = (((of_biases + of_factors) / today).sum() + of_scores.sum()) / 2
        return total
