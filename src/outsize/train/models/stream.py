"""Train a built-in model on rows that it sees only once."""

from collections.abc import Sequence

import torch
from torch import nn

from outsize import optim
from outsize.feed.spool import Batch
from outsize.tables import EmbeddingBagCollection
from outsize.train.models.cells import Cells
from outsize.train.models.memory import Memory
from outsize.train.models.recipe import keep_averaging, make_optimizers, priors_of
from outsize.train.models.record_model import RecordModel, TableStorage

PRIOR_EPOCH = 6
"""A new model's factors get the prior that this epoch has in a run over files."""

_EPOCH_STEPS = 1000  # over which the perceptrons decay as in an epoch
_AVERAGED_STEPS = 25


class Stream:
    """A category's prior is spread over the rows that it has had so far.

    Those are counted in tables that get the model's lookups, steps and limits, and so admit and
    evict the same keys as the model's do.
    """

    def __init__(
        self, model: RecordModel, storage: TableStorage, prior_epoch: int, mean_weight: float
    ) -> None:
        self.model, self._mean_weight = model, mean_weight
        self._priors = priors_of(model, prior_epoch)
        options = storage.options("counts") | storage.limits if model.columns else {}
        self.counts = EmbeddingBagCollection(dict.fromkeys(model.columns, (None, 1)), **options)
        storage.adopt(self.counts)
        for weight in self.counts.parameters():
            nn.init.zeros_(weight)
        self.optimizers = make_optimizers(model, _EPOCH_STEPS, 1, None)
        keep_averaging(model, self.optimizers[-1], _AVERAGED_STEPS)
        if model.columns:
            factors = self.optimizers[0].param_groups[0]
            factors["eps"] = factors["lr"] * self._priors[1]  # No step is longer than Newton's.
            self.optimizers.append(optim.SGD(self.counts.parameters(), lr=1))

    @property
    def trainers(self) -> Sequence[torch.optim.Optimizer]:
        """The optimizers of the model itself."""
        return self.optimizers[: -1 if self.model.columns else None]

    def inherit(self, memory: Memory, steps: int | None) -> None:
        """Take the counts of the model's keys, and with `steps` the optimizers' state too."""
        for cells in self.model.held_cells():
            name = self.model.columns[int(cells.tables[0])]
            self.counts[name].put(torch.cat([*cells.keys]), memory.take(cells.tagged)[:, :1])
        if steps is not None:
            memory.give_state(self.model, self.trainers, self.model.held_cells(), steps)

    def step(self, batch: Batch) -> float:
        """Return the sum of the rows' losses, from before the model has learnt from them."""
        model = self.model
        cells = Cells.of(batch, model.encoding)
        biases, factors = model.look_up(cells)
        scores = model.score(*cells.pool(biases, factors), batch.get("numeric"))
        losses = model.head.losses(scores, batch["label"]).view(-1, cells.rows).mean(0)
        total = loss = (losses * (batch.get("weight", self._mean_weight) / self._mean_weight)).sum()
        if model.columns:
            found = self.counts(dict(zip(model.columns, cells.keys, strict=True)))
            counts = torch.cat([*found.values()])[:, 0]
            _, places, times = cells.tagged.unique(return_inverse=True, return_counts=True)
            squares = self._priors[0] * biases.square().sum(1)
            squares = squares + self._priors[1] * factors.square().sum(1)
            penalty = (squares / (counts.detach() + times[places])).sum() / 2
            total = loss + penalty - counts.sum()  # whose step adds one for each cell
        total.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return float(loss.detach())
