"""Where a built-in model keeps its tables, and how a memory budget is divided among them."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from outsize import cluster
from outsize.tables.interface import SLOT_BYTES, is_handle, store_of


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
