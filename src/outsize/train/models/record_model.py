"""What the built-in models share: tables at one end and a prediction at the other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from outsize.tables import EmbeddingBagCollection
from outsize.train.models.interactions import INTERACTIONS
from outsize.train.models.scaling import BinaryHead, NumericScaling, RegressionHead
from outsize.train.models.storage import IN_MEMORY, TableStorage
from outsize.train.statistics import Moments

_INITIAL_SPREAD = 0.02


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
