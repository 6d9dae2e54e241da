"""A batch's categories laid end to end, table by table, so that lists need no case of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from outsize.feed.encoding import Encoding, list_arguments
from outsize.train.models.fields import Fields, Repeats, SharedFields, find_repeats, suits_kernels

NO_KEY = -(2**63)
"""The padding of tables that leave rare categories out."""


def table_names(encoding: Encoding) -> tuple[str, ...]:
    return (*encoding.categorical, *(n for n in encoding.lists if n not in encoding.shared))


@dataclass(frozen=True)
class Cells:
    """A table's keys are those of its own column, and then those of the lists that share it."""

    keys: Sequence[Tensor]
    rows: int
    columns: int  # that have one key in each row. Their tables come first.
    lists: Sequence[tuple[int, Tensor, bool]]  # where its keys start, its lengths, and if it shares
    repeats: Repeats | None = None  # if `keys` has each only once

    @classmethod
    def distinct(cls, batch: Mapping[str, Tensor], encoding: Encoding) -> "Cells":
        """With each key only once, if there are many and no lists. It pools only on the host."""
        if encoding.lists or not (encoding.categorical and suits_kernels(batch["categorical"])):
            return cls.of(batch, encoding)
        keys, repeats = find_repeats(batch["categorical"])
        return cls(keys, len(batch["label"]), len(keys), (), repeats)

    @classmethod
    def of(cls, batch: Mapping[str, Tensor], encoding: Encoding) -> "Cells":
        names = table_names(encoding)
        keys = list(batch["categorical"].T.contiguous()) if "categorical" in batch else []
        columns, found = len(keys), []
        keys += [torch.empty(0, dtype=torch.int64)] * (len(names) - columns)
        for at, name in enumerate(encoding.lists):
            ids, offsets = (batch[each] for each in list_arguments(at))
            table = names.index(encoding.shared.get(name, name))
            lengths = offsets.diff(append=torch.tensor([len(ids)]))
            found.append((table, len(keys[table]), lengths, name in encoding.shared))
            keys[table] = torch.cat([keys[table], ids])
        lists = [(sum(map(len, keys[:table])) + start, *rest) for table, start, *rest in found]
        return cls(keys, len(batch["label"]), columns, lists)  # type: ignore[arg-type]

    @cached_property
    def sizes(self) -> list[int]:
        return [len(keys) for keys in self.keys]

    @cached_property
    def tables(self) -> Tensor:
        """The number of each cell's table."""
        return torch.from_numpy(np.arange(len(self.sizes)).repeat(self.sizes))

    @cached_property
    def tagged(self) -> Tensor:
        """Every key, as `tag` makes it."""
        return tag(torch.cat([torch.empty(0, dtype=torch.int64), *self.keys]), self.tables)

    @property
    def times(self) -> Tensor:
        """The number of cells that each key stands for."""
        return self.repeats.times if self.repeats else torch.ones(sum(self.sizes))

    def without(self, cells: Tensor) -> "Cells":
        """With `NO_KEY` in the marked cells."""
        pairs = zip(self.keys, cells.split(self.sizes), strict=True)
        return replace(self, keys=[keys.masked_fill(marks, NO_KEY) for keys, marks in pairs])

    def pool(self, biases: Tensor, factors: Tensor) -> tuple[Fields, Fields]:
        """From [cells, width] to [rows, columns and lists, width]. A list gets its items' mean.

        A list has no bias from a table that it shares: that is the item's as a candidate.
        """
        if self.repeats:
            return SharedFields(biases, self.repeats), SharedFields(factors, self.repeats)
        own = [place for place in self.lists if not place[2]]
        return Fields(self._pool(biases, own)), Fields(self._pool(factors, self.lists))

    def _pool(self, values: Tensor, lists: Sequence[tuple[int, Tensor, bool]]) -> Tensor:
        width = values.shape[1]
        if not self.lists:
            return values.view(self.columns, self.rows, width).transpose(0, 1).contiguous()
        parts = [part[: self.rows] for part in values.split(self.sizes)[: self.columns]]
        for start, lengths, _ in lists:
            rows = torch.repeat_interleave(lengths).to(values.device)
            sums = values.new_zeros(self.rows, width).index_add(
                0, rows, values[start:][: len(rows)]
            )
            parts.append(sums / lengths.clamp(min=1).to(values.device)[:, None])
        return torch.stack(parts, dim=1)


def tag(keys: Tensor, table: int | Tensor) -> Tensor:
    """Keys are hashes, so a small change parts those of different tables."""
    return keys ^ table
