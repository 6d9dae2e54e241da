"""What training a built-in model leaves besides its weights, so that a later run can go on.

It is saved as a part of the model that `forward` never reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize import cluster
from outsize.kernels.jobs import ABSENT
from outsize.optim.base import Group, TableOptimizer
from outsize.tables import Embedding
from outsize.tables.interface import is_table, places_of, store_of
from outsize.train.models.cells import Cells
from outsize.train.models.record_model import RecordModel, TableStorage

RowLayout = tuple[tuple[str, str, int], ...]
"""The optimizer's state for one category: "biases" or "factors", the slot's name, and its width."""


class Categories(nn.Module):
    """A row of numbers for each category, in one keyed table for all columns. Rows start at zero.

    Its keys are tagged with their tables. All workers call its methods together, each with keys of
    its own.
    """

    def __init__(self, width: int, storage: TableStorage, kind: str) -> None:
        super().__init__()
        self.table = Embedding(None, width, seed=0, **storage.options(kind))
        self.table._is_exact = True
        storage.adopt(self.table)
        nn.init.zeros_(self.table.weight.requires_grad_(False))

    def take(self, keys: Tensor) -> Tensor:
        return self.table.take(keys)

    def count(self, keys: Tensor, times: Tensor | float = 1.0) -> None:
        """Add to the first number of each category."""
        rows = torch.zeros(len(keys), self.table.embedding_dim)
        rows[:, 0] = times
        self.table.add(keys, rows)


class _Trained(NamedTuple):
    optimizer: TableOptimizer
    weight: Tensor
    kind: str
    column: int
    group: Group


class Memory(Categories):
    """For each category, how often it has occurred and then the optimizer's state for its rows.

    Its buffers are the optimizers' state for the dense weights.
    """

    def __init__(self, layout: RowLayout, storage: TableStorage, kind: str = "counts") -> None:
        super().__init__(1 + sum(width for *_, width in layout), storage, kind)
        self._places, start = {}, 1
        for table, slot, width in layout:
            self._places[table, slot] = slice(start, start := start + width)

    def kept_for(self, model: RecordModel, layout: RowLayout, storage: TableStorage) -> "Memory":
        """A copy without the categories that have no rows in `model`."""
        kept = Memory(layout, storage, "kept")
        for cells in model.held_cells():
            keys = cells.tagged[cluster.rank() :: cluster.size()]
            kept.table.put(keys, self.take(keys))
        return kept

    def note_state(
        self, model: RecordModel, optimizers: Sequence[Optimizer], batches: Iterable[Cells]
    ) -> int:
        """Take down the state of these categories, which all workers pass whole, and the dense.

        Return the number of steps that the tables have taken.
        """
        tables = list(_trained_tables(model, optimizers))
        for cells in batches:
            rows, own = self.take(cells.tagged), _is_own(model, cells)
            for table in tables:
                for at, places, slot, state in _state_of(table, cells, own):
                    held = state[places].view(len(places), state.shape[1:].numel())
                    rows[at, self._places[table.kind, slot]] = held
            self.table.put(cells.tagged[own], rows[own])
        self._buffers.clear()
        for prefix, _, dense in _dense_states(model, optimizers):
            if all(map(torch.is_tensor, dense.values())):
                for name, value in dense.items():
                    self.register_buffer(prefix + name, value.detach().to("cpu", copy=True))
        return max((int(t.optimizer.state[t.weight].get("step", 0)) for t in tables), default=0)

    def give_state(
        self,
        model: RecordModel,
        optimizers: Sequence[Optimizer],
        batches: Iterable[Cells],
        steps: int,
    ) -> None:
        """The reverse of `note_state`. A category without any keeps the optimizer's first state."""
        tables = list(_trained_tables(model, optimizers))
        for cells in batches:
            rows = self.take(cells.tagged)
            own = _is_own(model, cells) & rows[:, 1:].any(1)
            for table in tables:
                for at, places, slot, state in _state_of(table, cells, own):
                    held = rows[at, self._places[table.kind, slot]]
                    state[places] = held.view(len(places), *state.shape[1:])
        for optimizer, weight, *_ in tables:
            optimizer.state[weight]["step"] = steps
            store_of(weight).note_steps(steps)
        for prefix, weight, dense in _dense_states(model, optimizers):
            for name, value in self.named_buffers(recurse=False):
                if (key := name.removeprefix(prefix)) != name:
                    dense[key] = value.to("cpu" if key == "step" else weight.device, copy=True)
        self._buffers.clear()


def row_layout(model: RecordModel, optimizers: Sequence[Optimizer]) -> RowLayout:
    slots = {
        (kind, slot.name, weight.shape[1] if slot.per_element else 1)
        for optimizer, weight, kind, _, group in _trained_tables(model, optimizers)
        for slot in optimizer._rule(group).slots
    }
    return tuple(sorted(slots))


def _trained_tables(model: RecordModel, optimizers: Sequence[Optimizer]) -> Iterator[_Trained]:
    owners = {
        id(weight): (optimizer, group)
        for optimizer in optimizers
        if isinstance(optimizer, TableOptimizer)
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    for kind, tables in (("biases", model.biases), ("factors", model.factors)):
        for column, name in enumerate(model.columns):
            if owner := owners.get(id(weight := tables[name].weight)):
                yield _Trained(owner[0], weight, kind, column, owner[1])


def _is_own(model: RecordModel, cells: Cells) -> Tensor:
    """Whether this worker holds the rows, which depends on the key alone."""
    if not model.columns:
        return torch.zeros(0, dtype=torch.bool)
    return store_of(model.biases[model.columns[0]].weight).owns(torch.cat([*cells.keys]))


def _state_of(
    table: _Trained, cells: Cells, own: Tensor
) -> Iterator[tuple[Tensor, Tensor, str, Tensor]]:
    """For each slot: the `own` cells that have a row, their places, its name, and its tensor."""
    keys, start = cells.keys[table.column], sum(cells.sizes[: table.column])
    if not len(keys):
        return
    at = own[start : start + len(keys)].nonzero()[:, 0]
    table.optimizer._state_of(table.weight, table.group)  # First, as on disk it may move rows.
    places = places_of(table.weight, keys[at])
    found = places != ABSENT
    for slot, state in table.optimizer._state_of(table.weight, table.group).items():
        yield start + at[found], places[found], slot, state


def _dense_states(
    model: RecordModel, optimizers: Sequence[Optimizer]
) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
    """With each, how the names of its buffers start."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    for optimizer in optimizers:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if not is_table(weight):
                yield f"{names[id(weight)].replace('.', '_')}__", weight, optimizer.state[weight]
