"""What the built-in models share: tables, in memory or on disk, and a prediction made from them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from outsize import cluster
from outsize.tables import EmbeddingBagCollection
from outsize.tables.interface import SLOT_BYTES, is_handle, store_of
from outsize.train.models.interactions import INTERACTIONS
from outsize.train.models.scaling import BinaryHead, Moments, NumericScaling, RegressionHead

_INITIAL_SPREAD = 0.02


class Footprint(NamedTuple):
    """The bytes of one key in memory, with optimizer state, in each kind of table."""

    counts: int
    biases: int
    factors: int
    anchors: int

    @classmethod
    def of(cls, dim: int, *, is_rowwise: bool, continues: bool) -> "Footprint":
        """Other optimizers are taken to keep as much as Adam."""
        of_bias, of_factors = (1, 1) if is_rowwise else (2, 2 * dim)
        sizes = (1 + of_bias + of_factors, 1 + of_bias, dim + of_factors)
        counts, biases, factors = (4 * size + SLOT_BYTES for size in sizes)
        return cls(counts, biases, factors, 4 * (3 + dim) + SLOT_BYTES if continues else 0)

    def least_budget(self, keys: int) -> int:
        """With which every kind of table has room for this many keys."""
        return keys * sum(self) * 7 // 5  # The rest is for buffers and the index.


class TableStorage:
    """This one keeps them in memory."""

    def options(self, kind: str) -> dict[str, Any]:
        """The arguments of a table or a collection."""
        return {"sharded": cluster.size() > 1}

    def adopt(self, module: nn.Module) -> None:
        """Take care of closing the tables in `module`."""


IN_MEMORY = TableStorage()


@dataclass(frozen=True)
class DiskStorage(TableStorage):
    folder: Path
    budget: int  # this worker's
    footprint: Footprint
    cleanup: ExitStack

    def options(self, kind: str) -> dict[str, Any]:
        # The earlier counts are closed before the anchors are made.
        size = getattr(self.footprint, "anchors" if kind == "earlier" else kind)
        memory = self.budget * size // sum(self.footprint)
        return super().options(kind) | {"path": self.folder / kind, "memory": memory}

    def adopt(self, module: nn.Module) -> None:
        for store in map(store_of, filter(is_handle, module.parameters())):
            self.cleanup.callback(store.leave, is_clean=False)  # The folder is about to go.


class RecordModel(nn.Module):
    """A linear model plus an interaction.

    Every category has a bias and `dim` factors. For an unseen one they are all zero.
    """

    def __init__(
        self,
        name: str,
        columns: Sequence[str],
        dim: int,
        scaling: NumericScaling,
        head: RegressionHead | BinaryHead,
        storage: TableStorage = IN_MEMORY,
    ) -> None:
        super().__init__()
        self.columns, self.dim = tuple(columns), dim
        self.biases, self.factors = (
            EmbeddingBagCollection(
                dict.fromkeys(columns, (None, width)), mode="sum", **storage.options(kind)
            )
            for kind, width in (("biases", 1), ("factors", dim))
        )
        storage.adopt(self)
        for column in columns:
            nn.init.zeros_(self.biases[column].weight)
            nn.init.normal_(self.factors[column].weight, std=_INITIAL_SPREAD)
        self.scaling = scaling
        self.slopes = nn.Parameter(torch.zeros(scaling.width))
        self.intercept = nn.Parameter(torch.zeros(()))
        self.interaction = INTERACTIONS[name](len(columns), dim, scaling.width)
        self.head = head

    @torch.no_grad()
    def admit(self, compressed: Moments) -> None:
        """Let in the numeric features that never varied before. No prediction changes by it."""
        opened = self.scaling.open(compressed)
        interaction: Any = self.interaction
        for weight in (self.slopes, *interaction.dense_weights()):
            weight[..., opened] = 0

    def forward(
        self, categorical: torch.Tensor, numeric: torch.Tensor | None = None
    ) -> dict[str, torch.Tensor]:
        return {"prediction": self.head(self.score(*self.look_up(categorical), numeric))}

    def look_up(self, categorical: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Biases [rows, columns] and factors [rows, columns, dim]."""
        keys = dict(zip(self.columns, categorical.T.contiguous().unbind(), strict=True))
        biases = torch.cat(list(self.biases(keys).values()), dim=1)
        return biases, torch.stack(list(self.factors(keys).values()), dim=1)

    def score(
        self, biases: torch.Tensor, factors: torch.Tensor, numeric: torch.Tensor | None
    ) -> torch.Tensor:
        return self.combine(biases, factors, self.dense(biases, numeric))

    def dense(self, biases: torch.Tensor, numeric: torch.Tensor | None) -> torch.Tensor:
        return biases.new_zeros(biases.shape[0], 0) if numeric is None else self.scaling(numeric)

    def combine(
        self, biases: torch.Tensor, factors: torch.Tensor, dense: torch.Tensor
    ) -> torch.Tensor:
        linear = self.intercept + biases.sum(1) + (dense * self.slopes).sum(1)
        scores: torch.Tensor = linear + self.interaction(factors, dense)
        return scores
