"""What the built-in models share: tables, in memory or on disk, and a prediction made from them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outsize import cluster
from outsize.feed.encoding import Encoding, list_arguments
from outsize.tables import EmbeddingBagCollection
from outsize.tables.interface import SLOT_BYTES, is_table, store_of
from outsize.train.models.bins import Binned, Bins
from outsize.train.models.cells import Cells, table_names
from outsize.train.models.fields import Fields
from outsize.train.models.interactions import INTERACTIONS, Dense, Shape
from outsize.train.models.scaling import Head, Moments, NumericScaling

_INITIAL_SPREAD = 0.02
AT_ONCE = 4096
"""The most rows, or keys of one table, in a lookup whose size the user has not chosen.

The least budget of tables on disk has room for so many.
"""


class Footprint(NamedTuple):
    """The bytes of one key in memory, with optimizer state, in each kind of table."""

    counts: int
    biases: int
    factors: int
    anchors: int

    @classmethod
    def of(cls, dim: int, outputs: int, *, is_rowwise: bool, continues: bool) -> "Footprint":
        """Other optimizers are taken to keep as much as Adam."""
        of_bias, of_factors = (1, 1) if is_rowwise else (2 * outputs, 2 * dim)
        sizes = (1 + of_bias + of_factors, outputs + of_bias, dim + of_factors)
        counts, biases, factors = (4 * size + SLOT_BYTES for size in sizes)
        return cls(
            counts, biases, factors, 4 * (2 + outputs + dim) + SLOT_BYTES if continues else 0
        )

    def least_budget(self, keys: int) -> int:
        """With which every kind of table has room for this many keys."""
        return keys * sum(self) * 7 // 5  # The rest is for buffers and the index.


@dataclass(frozen=True)
class TableStorage:
    """This one keeps them in memory. `limits` are arguments of the biases' and factors' tables.

    Those two get the same lookups and steps, so they admit and evict the same keys.
    """

    limits: dict[str, Any] = field(default_factory=dict, kw_only=True)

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
    in_memory: tuple[str, ...] = ()  # kinds

    def options(self, kind: str) -> dict[str, Any]:
        if kind in self.in_memory:
            return super().options(kind)
        # The earlier counts are closed before the anchors are made.
        size = getattr(self.footprint, {"earlier": "anchors", "kept": "counts"}.get(kind, kind))
        memory = self.budget * size // sum(self.footprint)
        return super().options(kind) | {"path": self.folder / kind, "memory": memory}

    def adopt(self, module: nn.Module) -> None:
        for store in map(store_of, filter(is_table, module.parameters())):
            self.cleanup.callback(store.leave, is_clean=False)  # The folder is about to go.


class RecordModel(nn.Module):
    """A linear model plus an interaction.

    Every category has a bias, or one for each class, and `dim` factors. For an unseen one they are
    all zero. A list counts as the mean of its items. A number has a slope, and one in each bin.
    """

    def __init__(
        self,
        name: str,
        encoding: Encoding,
        dim: int,
        scaling: NumericScaling,
        bins: Bins | None,
        head: Head,
        members: int,
        storage: TableStorage = IN_MEMORY,
    ) -> None:
        super().__init__()
        self.encoding, self.columns, self.dim = encoding, table_names(encoding), dim
        self.outputs = count_outputs(encoding)
        self.biases, self.factors = (
            EmbeddingBagCollection(
                dict.fromkeys(self.columns, (None, width)),
                mode="mean" if encoding.lists else "sum",
                **(storage.options(kind) | storage.limits if self.columns else {}),
            )
            for kind, width in (("biases", self.outputs), ("factors", dim))
        )
        storage.adopt(self)
        for column in self.columns:
            nn.init.zeros_(self.biases[column].weight)
            nn.init.normal_(self.factors[column].weight, std=_INITIAL_SPREAD)
        each = (self.outputs,) if self.outputs > 1 else ()
        self.scaling, self.bins = scaling, bins
        self.slopes = nn.Parameter(torch.zeros(*each, scaling.width))
        self.intercept = nn.Parameter(torch.zeros(each))
        numbers, width = encoding.numeric_width, bins.width if bins else 0
        self.bends = nn.Parameter(torch.zeros(numbers * width, self.outputs)) if bins else None
        fields = len(encoding.categorical) + len(encoding.lists)
        self.interaction = INTERACTIONS[name](
            Shape(fields, dim, numbers, width, self.outputs, members)
        )
        self.head = head

    @torch.no_grad()
    def admit(self, compressed: Moments) -> None:
        """Let in the numeric features that never varied before. No prediction changes by it."""
        opened = self.scaling.open(compressed)
        interaction: Any = self.interaction
        for weight in (self.slopes, *interaction.dense_weights()):
            weight[..., opened] = 0

    def forward(self, categorical: Tensor, numeric: Tensor | None = None) -> dict[str, Tensor]:
        given = {} if numeric is None else {"numeric": numeric}
        return {"prediction": self.predict({"categorical": categorical, **given})}

    def predict(self, batch: Mapping[str, Tensor]) -> Tensor:
        """From what the encoding makes, with "numeric" on the model's device."""
        encoding, numeric = self.encoding, batch.get("numeric")
        bags: dict[str, Any] = {}
        if "categorical" in batch:
            keys = batch["categorical"].T.contiguous().unbind()
            bags |= zip(encoding.categorical, keys, strict=True)
        lists = {
            name: tuple(batch[each] for each in list_arguments(at))
            for at, name in enumerate(encoding.lists)
        }
        bags |= {name: bag for name, bag in lists.items() if name not in encoding.shared}
        if bags:
            biases, found = torch.stack(list(self.biases(bags).values()), dim=1), self.factors(bags)
            found |= {n: self.factors[table](*lists[n]) for n, table in encoding.shared.items()}
            factors = torch.stack([found[n] for n in (*encoding.categorical, *lists)], dim=1)
        else:
            rows = batch["numeric"].shape[0]
            biases, factors = (self.slopes.new_zeros(rows, 0, n) for n in (self.outputs, self.dim))
        scores = self.score(Fields(biases), Fields(factors), numeric)
        prediction: Tensor = self.head(scores)
        return prediction

    def look_up(self, cells: Cells) -> tuple[Tensor, Tensor]:
        """Biases [cells, outputs] and factors [cells, dim]."""
        if not (keys := dict(zip(self.columns, cells.keys, strict=True))):
            return self.slopes.new_zeros(0, self.outputs), self.slopes.new_zeros(0, self.dim)
        biases, factors = (
            torch.cat([*each(keys).values()]) for each in (self.biases, self.factors)
        )
        return biases, factors

    def held_cells(self, at_once: int = 0) -> Iterator[Cells]:
        """All keys that have rows, a few of one table at a time."""
        nothing = torch.empty(0, dtype=torch.int64)
        for name in self.columns:
            for keys in filter(len, self.factors[name].keys().split(at_once or AT_ONCE)):
                yield Cells([keys if each == name else nothing for each in self.columns], 0, 0, ())

    def cells(self, batch: Mapping[str, Tensor]) -> Cells:
        """Those of a batch, in the form that this model looks up fastest."""
        return (Cells.distinct if self.slopes.is_cpu else Cells.of)(batch, self.encoding)

    def score(self, biases: Fields, factors: Fields, numeric: Tensor | None) -> Tensor:
        """[rows] or [rows, classes]. While an ensemble trains, its members come before those."""
        linear = self.intercept + biases.total()
        if numeric is None:
            dense = Dense(linear.new_zeros(linear.shape[0], 0), None)
        else:
            dense = Dense(self.scaling(numeric), Binned(self.bins, numeric) if self.bins else None)
        linear = linear + (dense.features[:, None] * self.slopes).sum(2)
        if dense.bins is not None and self.bends is not None:
            linear = linear + dense.bins.weighted(self.bends)
        scores: Tensor = linear + self.interaction(factors, dense)
        return scores.squeeze(-1)


class _AnyArguments(RecordModel):
    """For an encoding with lists, or without categories."""

    def forward(self, *inputs: Tensor, **named: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        given = dict(zip(self.encoding.arguments, inputs, strict=False))
        return {"prediction": self.predict(given | named)}


def model_class(encoding: Encoding) -> type[RecordModel]:
    return _AnyArguments if encoding.lists or not encoding.categorical else RecordModel


def count_outputs(encoding: Encoding) -> int:
    return len(encoding.classes) if encoding.task == "multiclass" else 1
