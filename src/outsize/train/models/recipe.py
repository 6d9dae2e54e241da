"""How the built-in models are trained, so that they need no tuning for a new file.

Each table row has a Gaussian prior, which is charged once per epoch however often the row occurs.
Rare categories thus stay near zero, the value of an unseen one, while common ones go free. The
prior on the factors starts strong and relaxes with every epoch, so early stopping chooses its
strength: noisy data stops soon, and clean data goes on. A model that trains on from a saved one has
its priors centred on that one's weights instead: see `Anchors`.

Anchors hold such a model near what it has learnt, as firmly as its earlier rows would. Those rows
are gone, so their loss is replaced by a parabola around the weights that they led to (a Laplace
approximation), in two parts:

- Today's rows stand in for the earlier ones, and the scores that the saved model gave them may not
  move. This holds the dense weights and the common categories, also against moving all together.
- A category's earlier rows that today's do not stand for hold it alone, each by the mean curvature
  of one row.

A category that is new has only the usual prior around zero.
"""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from outsize import cluster, optim
from outsize.devices.transfers import link
from outsize.feed.spool import Batch
from outsize.modes import evaluating
from outsize.train.models.memory import Categories, Memory
from outsize.train.models.record_model import RecordModel, TableStorage

_TYPICAL = 5  # rows of a category today, which are half as telling of its earlier rows as many

# Precisions of the priors, for standardised labels and two categorical columns.
_BIAS_PRIOR = 3.0
_FACTOR_PRIOR = 12.0
_RELAXATION = 0.85  # of the factors' prior, per epoch
# Stopping early held the factors back too. Training on runs until they settle, so it needs more.
_SETTLED = 5.0

_ADAGRAD_RATE = 0.1
_ADAM_RATE = 3e-3
_ADAM_DECAY = 0.4  # per epoch, however many steps that is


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


def choose_batch_size(rows: int) -> int:
    """About a hundred steps an epoch, until batches are large enough to be efficient."""
    return min(max(2 ** round(math.log2(rows / 100)), 32), 4096)


def make_loss(
    model: RecordModel, memory: Memory, anchors: Anchors | None, prior_epoch: int
) -> Callable[[Batch, int], torch.Tensor]:
    """The sum over a batch, which comes on the host. `anchors` keep the prior of `prior_epoch`."""
    way = link(model.intercept.device)
    bias_prior = _BIAS_PRIOR * _others(model)

    def loss(batch: Batch, epoch: int) -> torch.Tensor:
        # These travel to a GPU while the host looks the categories up.
        coming = {name: way.up(batch[name]) for name in batch if name != "categorical"}
        biases, factors = model.look_up(batch["categorical"])
        numeric = coming["numeric"].get() if "numeric" in coming else None
        if anchors:
            rows = way.up(anchors.categories.take(batch["categorical"])).get()
            biases, factors = anchors.slowed(rows, biases, factors)
            settled = _factor_prior(model, prior_epoch) * _SETTLED
            penalty = anchors.penalty(rows, (biases, factors), (bias_prior, settled), numeric)
        else:
            relaxed = _factor_prior(model, epoch)
            squares = bias_prior * biases.square() + relaxed * factors.square().sum(2)
            share = way.up(0.5 / memory.take(batch["categorical"])[..., 0]).get()
            penalty = (squares * share).sum()
        scores = model.score(biases, factors, numeric)
        total: torch.Tensor = model.head.loss(scores, coming["label"].get()) + penalty
        return total

    return loss


def _factor_prior(model: RecordModel, epoch: int) -> float:
    return float(_FACTOR_PRIOR * _others(model) ** 0.5 * _RELAXATION ** (epoch - 1))


def _others(model: RecordModel) -> int:
    """The more columns add up to a score, the less each should contribute, and the slower move."""
    return max(len(model.columns) - 1, 1)


def make_optimizers(
    model: RecordModel, steps: int, share: float, prior_epoch: int | None
) -> list[torch.optim.Optimizer]:
    """An epoch has `steps` steps, and holds this `share` of all the rows that the model has had.

    The dense weights serve all those rows, so they move more slowly by that share. A model that
    trains on has the `prior_epoch` of its anchors.
    """
    table_rate = _ADAGRAD_RATE / _others(model) ** 0.25
    # Factors start with tiny gradients, which any initial accumulator would drown.
    groups: list[dict[str, Any]] = [
        {"params": model.factors.parameters(), "lr": table_rate},
        {"params": model.biases.parameters(), "lr": table_rate, "initial_accumulator_value": 0.01},
    ]
    if prior_epoch is not None:
        # No step is then longer than Newton's on the prior. Rare categories would otherwise swing
        # about their anchors from epoch to epoch, by more than a day's rows can teach them.
        groups[0]["eps"] = table_rate * _factor_prior(model, prior_epoch) * _SETTLED
    optimizers: list[torch.optim.Optimizer] = [
        optim.RowwiseAdagrad(groups),
        torch.optim.Adagrad([model.slopes, model.intercept], _ADAGRAD_RATE * share),
    ]
    if weights := list(model.interaction.parameters()):
        # Decoupled, since an L2 term drives idle weights down to subnormal floats, which are slow.
        # A model that trains on decays towards its start instead: see `decay_to_start`.
        decay = _ADAM_DECAY / (_ADAM_RATE * steps) if share == 1 else 0
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": decay},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0},
        ]
        optimizers.append(torch.optim.AdamW(groups, _ADAM_RATE * share))
    return optimizers


def decay_to_start(model: RecordModel, optimizer: torch.optim.Optimizer, steps: int) -> None:
    """Decay to zero would forget the earlier rows, and without any the perceptrons overfit."""
    pairs = [(weight, weight.detach().clone()) for weight in model.interaction.parameters()]

    def decay(*_: object) -> None:
        for weight, start in pairs:
            weight.detach().lerp_(start, _ADAM_DECAY / steps)

    optimizer.register_step_post_hook(decay)
