"""How the built-in models are trained, so that they need no tuning for a new file.

Each table row has a Gaussian prior, which is charged once per epoch however often the row occurs.
Rare categories thus stay near zero, the value of an unseen one, while common ones go free. The
prior on the factors starts strong and relaxes with every epoch, so early stopping chooses its
strength: noisy data stops soon, and clean data goes on.
"""

import math

import torch

from outsize import optim
from outsize.devices.transfers import link
from outsize.feed.spool import Batch
from outsize.tables import Embedding
from outsize.train.learner import Learner
from outsize.train.models.record_model import RecordModel
from outsize.train.models.storage import IN_MEMORY, TableStorage

# Precisions of the priors, for standardised labels and two categorical columns.
_BIAS_PRIOR = 3.0
_FACTOR_PRIOR = 12.0
_RELAXATION = 0.85  # of the factors' prior, per epoch

_ADAGRAD_RATE = 0.1
_ADAM_RATE = 3e-3
_ADAM_DECAY = 0.4  # per epoch, however many steps that is


class KeyCounts:
    """How often each category occurs, in one keyed table for all columns. All workers call it."""

    def __init__(self, columns: int, storage: TableStorage = IN_MEMORY) -> None:
        self._table = Embedding(None, 1, seed=0, **storage.options("counts"))
        storage.adopt(self._table)
        torch.nn.init.zeros_(self._table.weight)
        self._column = torch.arange(columns)  # keys are hashes, so a small offset parts columns

    def add(self, categorical: torch.Tensor) -> None:
        keys = (categorical ^ self._column).flatten()
        self._table.add(keys, torch.ones(len(keys), 1))

    def of(self, categorical: torch.Tensor) -> torch.Tensor:
        return self._table.take((categorical ^ self._column).flatten()).view(categorical.shape)


def choose_batch_size(rows: int) -> int:
    """About a hundred steps an epoch, until batches are large enough to be efficient."""
    return min(max(2 ** round(math.log2(rows / 100)), 32), 4096)


def make_learner(model: RecordModel, counts: KeyCounts, steps: int) -> Learner:
    """`steps` is the number of steps in an epoch. Batches come on the host, like the tables."""
    way = link(model.intercept.device)
    # The more columns add up to one score, the less each should contribute, and the slower move.
    others = max(len(model.columns) - 1, 1)
    bias_prior = _BIAS_PRIOR * others
    factor_prior = _FACTOR_PRIOR * others**0.5
    table_rate = _ADAGRAD_RATE / others**0.25

    def loss(batch: Batch, epoch: int) -> torch.Tensor:
        # These travel to a GPU while the host looks the categories up.
        coming = {name: way.up(batch[name]) for name in batch if name != "categorical"}
        biases, factors = model.look_up(batch["categorical"])
        scores = model.score(
            biases, factors, coming["numeric"].get() if "numeric" in coming else None
        )
        relaxed = factor_prior * _RELAXATION ** (epoch - 1)
        penalty = bias_prior * biases.square() + relaxed * factors.square().sum(2)
        share = way.up(0.5 / counts.of(batch["categorical"])).get()
        total: torch.Tensor = (
            model.head.loss(scores, coming["label"].get()) + (penalty * share).sum()
        )
        return total

    # Factors start with tiny gradients, which any initial accumulator would drown.
    groups = [
        {"params": model.factors.parameters(), "lr": table_rate},
        {"params": model.biases.parameters(), "lr": table_rate, "initial_accumulator_value": 0.01},
    ]
    optimizers: list[torch.optim.Optimizer] = [
        optim.RowwiseAdagrad(groups),
        torch.optim.Adagrad([model.slopes, model.intercept], _ADAGRAD_RATE),
    ]
    if weights := list(model.interaction.parameters()):
        # Decoupled, since an L2 term drives idle weights down to subnormal floats, which are slow.
        decay = _ADAM_DECAY / (_ADAM_RATE * steps)
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": decay},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0},
        ]
        optimizers.append(torch.optim.AdamW(groups, _ADAM_RATE))
    return Learner(model, loss, optimizers, summed=True)
