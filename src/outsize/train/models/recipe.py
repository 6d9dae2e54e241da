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
from outsize.train.models.cells import Cells
from outsize.train.models.fields import SharedFields
from outsize.train.models.interactions import Ensemble
from outsize.train.models.memory import Categories, Memory
from outsize.train.models.record_model import AT_ONCE, RecordModel, TableStorage

_TYPICAL = 5  # rows of a category today, which are half as telling of its earlier rows as many

# Precisions of the priors, for standardised labels and two categorical columns.
_BIAS_PRIOR = 3.0
_FACTOR_PRIOR = 12.0
_RELAXATION = 0.85  # of the factors' prior, per epoch
_BEND_PRIOR = 100.0  # of a slope in a bin, times the number of bins
# Stopping early held the factors back too. Training on runs until they settle, so it needs more.
_SETTLED = 5.0

_ADAGRAD_RATE = 0.1
_BEND_RATE = 0.01
_ADAM_RATE = 3e-3
_ADAM_DECAY = 0.4  # per epoch, however many steps that is
_ENSEMBLE_DECAY = 0.002  # per step, of up to a hundred in an epoch
_AVERAGED_EPOCHS = 2
_TRUSTED = 100  # rows of a category, with which an ensemble half trusts its factors


class Anchors:
    """Make it while `model` and `memory` are still as they were saved. All workers call it."""

    def __init__(self, model: RecordModel, storage: TableStorage, ratio: float) -> None:
        """`ratio` is the number of earlier rows for each of today's."""
        self._model, self._ratio = model, ratio
        if isinstance(model.interaction, Ensemble):
            model.interaction.settle()
        self._start = copy.deepcopy(model, {id(model.biases): None, id(model.factors): None})
        self._start.requires_grad_(False).train()
        # Of today's categories: today's count, the earlier count, the biases and the factors.
        self.categories = Categories(2 + model.outputs + model.dim, storage, "anchors")
        # For each table: its cells, and the sum of their curvatures.
        self._cells = model.slopes.new_zeros(len(model.columns), 1)
        self._curvature = model.slopes.new_zeros(len(model.columns), model.outputs + model.dim)

    def drop(self, memory: Memory, batches: Iterable[Batch]) -> None:
        """Fix an anchor for each category in `batches`, which all workers pass whole."""
        model, start = self._model, self._start
        own, device = slice(cluster.rank(), None, cluster.size()), model.slopes.device
        for batch in batches if model.columns else ():
            cells = Cells.of(batch, model.encoding)
            with evaluating(model), torch.no_grad():  # which adds no key
                rows = torch.cat(model.look_up(cells), dim=1)
            earlier = memory.take(cells.tagged[own])[:, :1]
            anchors = torch.cat([earlier * 0, earlier, rows[own].cpu()], dim=1)
            self.categories.table.put(cells.tagged[own], anchors)

            numeric = batch["numeric"].to(device) if "numeric" in batch else None
            pooled = cells.pool(*rows.requires_grad_().tensor_split([model.outputs], dim=1))
            with evaluating(start):
                scores = start.score(*pooled, numeric)
            steepened = scores * start.head.curvature(scores.detach()).sqrt()
            [slopes] = torch.autograd.grad(steepened.sum(), rows)
            self._cells += torch.tensor(cells.sizes, device=device)[:, None]
            self._curvature += torch.stack([s.sum(0) for s in slopes.square().split(cells.sizes)])

    def slowed(self, anchors: Tensor, biases: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The same values. A common category's gradient is cut to today's share of its rows.

        Its anchor is steeper than today's loss by that much, and full steps would overshoot it.
        """
        today = anchors[:, :1]
        share = today / (today + self._stood_for(anchors) * today / (today + _TYPICAL))
        return biases.detach().lerp(biases, share), factors.detach().lerp(factors, share)

    def _stood_for(self, anchors: Tensor) -> Tensor:
        """How many of a category's earlier rows today's stand for."""
        today, earlier = anchors[:, :1], anchors[:, 1:2]
        return earlier.minimum(self._ratio * today) * today / (today + _TYPICAL)

    def penalty(
        self,
        anchors: Tensor,
        cells: Cells,
        rows: tuple[Tensor, Tensor],
        priors: tuple[float, float],
        numeric: Tensor | None,
    ) -> Tensor:
        """A batch's part of it, from its rows of `categories` and its biases and factors."""
        model, start = self._model, self._start
        today, earlier, old = anchors.tensor_split([1, 2], dim=1)
        moves, stood_for = torch.cat(rows, dim=1) - old, self._stood_for(anchors)

        moved = old + (stood_for / (self._ratio * today)).sqrt() * moves
        before, after = (
            cells.pool(*each.tensor_split([model.outputs], 1)) for each in (old, moved)
        )
        then, now = start.score(*before, numeric), model.score(*after, numeric)
        of_scores = self._ratio * start.head.curvature(then) * (now - then).square()

        curvature = (self._curvature / self._cells.clamp(min=1))[cells.tables]
        prior = old.new_tensor([priors[0]] * model.outputs + [priors[1]] * model.dim)
        of_rows = (prior + (earlier - stood_for) * curvature) * moves.square() / today
        total: Tensor = (of_rows.sum() + of_scores.sum() / _members(model)) / 2
        return total


def _members(model: RecordModel) -> int:
    return model.interaction.members if isinstance(model.interaction, Ensemble) else 1


def choose_batch_size(rows: int) -> int:
    """About a hundred steps an epoch, until batches are large enough to be efficient."""
    return min(max(2 ** round(math.log2(rows / 100)), 32), AT_ONCE)


def make_loss(
    model: RecordModel,
    memory: Memory,
    anchors: Anchors | None,
    prior_epoch: int,
    rows: int,
    mean_weight: float,
    min_count: int = 1,
) -> Callable[[Batch, int], torch.Tensor]:
    """The sum over a batch, which comes on the host. `anchors` keep the prior of `prior_epoch`.

    An epoch has `rows` rows. Their weights are divided by `mean_weight`, so their unit is free.
    A category that has occurred less than `min_count` times is not looked up.
    """
    way = link(model.intercept.device)
    bias_prior = _BIAS_PRIOR * _others(model)

    def take(categories: Categories, cells: Cells) -> Tensor:
        if not model.columns:  # Then a worker with an empty share does not come here.
            return torch.zeros(0, categories.table.embedding_dim)
        return categories.take(cells.tagged)

    def loss(batch: Batch, epoch: int) -> torch.Tensor:
        # These travel to a GPU while the host looks the categories up.
        coming = {n: way.up(batch[n]) for n in ("numeric", "label", "weight") if n in batch}
        cells = Cells.of(batch, model.encoding) if anchors else model.cells(batch)
        counts = take(memory, cells)[:, 0] if min_count > 1 or not anchors else None
        is_rare = counts < min_count if counts is not None and min_count > 1 else None
        biases, factors = model.look_up(cells if is_rare is None else cells.without(is_rare))
        numeric = coming["numeric"].get() if "numeric" in coming else None
        if anchors:
            held = way.up(take(anchors.categories, cells)).get()
            biases, factors = anchors.slowed(held, biases, factors)
            priors = bias_prior, _factor_prior(model, prior_epoch) * _SETTLED
            penalty = anchors.penalty(held, cells, (biases, factors), priors, numeric)
            pooled = cells.pool(biases, factors)
        else:
            assert counts is not None
            relaxed = _factor_prior(model, epoch)
            pooled = cells.pool(biases, factors)
            norms = (
                pooled[1].of_keys
                if isinstance(pooled[1], SharedFields)
                else factors.square().sum(1)
            )
            squares = bias_prior * biases.square().sum(1) + relaxed * norms
            penalty = (squares * way.up(0.5 * cells.times / counts).get()).sum()
            if model.bins and model.bends is not None:
                precision = _BEND_PRIOR * model.bins.width * cells.rows / rows
                penalty = penalty + precision * model.bends.square().sum() / 2
        scores = model.score(*pooled, numeric)
        losses = model.head.losses(scores, coming["label"].get())
        if "weight" in coming:
            losses = losses * (coming["weight"].get() / mean_weight)
        total: torch.Tensor = losses.sum() / _members(model) + penalty
        return total

    return loss


def priors_of(model: RecordModel, epoch: int) -> tuple[float, float]:
    """The precisions for the biases, and for the factors."""
    return _BIAS_PRIOR * _others(model), _factor_prior(model, epoch)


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
    linear: list[dict[str, Any]] = [{"params": [model.slopes, model.intercept]}]
    if model.bends is not None:
        linear.append({"params": [model.bends], "lr": _BEND_RATE * share})
    optimizers: list[torch.optim.Optimizer] = [
        *([optim.RowwiseAdagrad(groups)] if model.columns else []),
        torch.optim.Adagrad(linear, _ADAGRAD_RATE * share),
    ]
    if weights := list(model.interaction.parameters()):
        # Decoupled, since an L2 term drives idle weights down to subnormal floats, which are slow.
        # A model that trains on decays towards its start instead: see `decay_to_start`.
        is_ensemble = isinstance(model.interaction, Ensemble)
        per_epoch = _ENSEMBLE_DECAY * min(steps, 100) if is_ensemble else _ADAM_DECAY
        decay = per_epoch / (_ADAM_RATE * steps) if share == 1 else 0
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": decay},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0},
        ]
        optimizers.append(torch.optim.AdamW(groups, _ADAM_RATE * share, fused=is_ensemble or None))
    return optimizers


def set_trust(model: RecordModel, memory: Categories, batch: Batch) -> None:
    """Tell an ensemble how common each column's values are. All workers pass one random batch."""
    if isinstance(model.interaction, Ensemble) and model.columns:
        cells = Cells.of(batch, model.encoding)
        counts = memory.take(cells.tagged)[:, :1]
        trust = counts / (counts + _TRUSTED)
        model.interaction.trust.copy_(cells.pool(trust, trust)[1].each().mean((0, 2)))


def keep_averaging(model: RecordModel, optimizer: torch.optim.Optimizer, steps: int) -> None:
    """Have an ensemble's running mean follow the steps of `optimizer`, `steps` to an epoch."""
    if isinstance(ensemble := model.interaction, Ensemble):
        optimizer.register_step_post_hook(lambda *_: ensemble.average(_AVERAGED_EPOCHS * steps))


def decay_to_start(model: RecordModel, optimizer: torch.optim.Optimizer, steps: int) -> None:
    """Decay to zero would forget the earlier rows, and without any the perceptrons overfit."""
    pairs = [(weight, weight.detach().clone()) for weight in model.interaction.parameters()]

    def decay(*_: object) -> None:
        for weight, start in pairs:
            weight.detach().lerp_(start, _ADAM_DECAY / steps)

    optimizer.register_step_post_hook(decay)
