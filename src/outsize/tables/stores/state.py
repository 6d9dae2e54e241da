"""Optimizer state that has one entry for each row of a table.

The table's store owns it: the store makes it, extends it as keys arrive, and drops it with its
rows. `optimizer.state[weight]` shows the tensors, as it would for a torch optimizer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import is_gpu
from outsize.errors import ArgumentError
from outsize.segments.records import Column, Layout
from outsize.storage.memory import GrowingTensor
from outsize.tables.rows import Rows, advising_on_memory

PURPOSE = "the optimizer's state"


class Slot(NamedTuple):
    """One float32 tensor of state, under the name that torch's optimizer gives it."""

    name: str
    per_element: bool = True  # or else one number per row
    initial: float = 0.0


def columns(slots: Sequence[Slot], width: int) -> Layout:
    """How these slots lie in the records of a table of this `width`."""
    return tuple(
        Column(slot.name, "float32", (width,) if slot.per_element else (), float(slot.initial))
        for slot in slots
    )


class StateColumn(NamedTuple):
    """State to be saved with the rows, and what a new row's entry starts as."""

    tensor: Tensor
    fill: float = 0.0


class _OnGpu(NamedTuple):
    """State beside a table on a GPU, which never grows."""

    tensor: Tensor


StateMemory = GrowingTensor | _OnGpu
"""Holds the `tensor` of a loaded column."""


def zero_state(count: int, column: Column, device: torch.device) -> StateMemory:
    """Memory for a column that is about to be loaded. If `count` is 0, it is expected to grow."""
    shape, dtype = (count, *column.shape), column.torch_dtype
    if is_gpu(device):
        return _OnGpu(torch.zeros(shape, dtype=dtype, device=device))
    return GrowingTensor(shape, dtype, PURPOSE, grows=not count)


class RowState:
    """One optimizer's state for one table. The optimizer holds it, and passes it to the store."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.entry = entry  # `optimizer.state[weight]`
        # Until the store first sees it, state is taken to match the table, loaded before or after.
        self.is_followed = False
        # If the rows were replaced since then, how many leading ones have kept their ids.
        self.survivors: int | None = None
        self.slots: Sequence[Slot] = ()  # as the store last heard them
        self._memory: dict[str, GrowingTensor] = {}

    def adopt(self, memory: StateMemory) -> None:
        """Take over the memory behind a loaded slot, so that it grows without a copy."""
        for name, held in self.entry.items():
            if held is memory.tensor and isinstance(memory, GrowingTensor):
                self._memory[name] = memory

    def fit(self, slots: Sequence[Slot], rows: Rows) -> list[Tensor]:
        """Each slot's tensor, made or extended so that a kernel can use it with `rows`."""
        entry = self.entry
        for slot in slots:
            shape = (rows.count, rows.width) if slot.per_element else (rows.count,)
            held = entry.get(slot.name)
            if held is None or held.shape != shape or not _is_usable(held, rows):
                del held  # It would pin the pages in place.
                self._provide(slot, shape, rows)
        return [entry[slot.name] for slot in slots]

    def _provide(self, slot: Slot, shape: tuple[int, ...], rows: Rows) -> None:
        entry, name, grows = self.entry, slot.name, rows.keys is not None
        held = entry.get(name)
        if held is not None and (
            held.shape[1:] != shape[1:] or not (grows or len(held) == shape[0])
        ):
            raise ArgumentError(
                f'{PURPOSE} "{name}" has shape {tuple(held.shape)}, but its table '
                f"needs {shape}. Was it loaded from another model or another kind of optimizer?"
            )
        if not rows.on_host:  # Such a table never grows.
            with advising_on_memory():
                tensor = torch.full(
                    shape, slot.initial, dtype=torch.float32, device=rows.matrix.device
                )
            entry[name] = tensor if held is None else tensor.copy_(held.to_dense())
            self._memory.pop(name, None)
            return
        kept = 0 if held is None else min(len(held), shape[0])
        memory = self._memory.get(name)
        # Sending a `state_dict` to another process moves its tensors out of their memory.
        if memory is not None and memory.tensor is held and held.data_ptr() in (0, memory.address):
            del held, entry[name]  # With no view left, the pages move without a copy.
            try:
                memory.resize(shape[0])
            finally:
                entry[name] = memory.tensor
        else:
            memory = self._memory[name] = GrowingTensor(shape, torch.float32, PURPOSE, grows=grows)
            if held is not None:
                memory.tensor[:kept].copy_(held.to_dense()[:kept])
            entry[name] = memory.tensor
        if slot.initial:
            memory.tensor[kept:] = slot.initial


def _is_usable(held: Tensor, rows: Rows) -> bool:
    is_beside = held.is_cpu if rows.on_host else held.device == rows.matrix.device
    return is_beside and held.dtype == torch.float32 and not held.is_sparse and held.is_contiguous()


def misfit(fault: str) -> ArgumentError:
    """The error for loaded state that belongs to other rows."""
    return ArgumentError(
        f"{PURPOSE} for a table {fault}. Load the state_dict of the model that it was saved with "
        "first, or start a new optimizer. outsize.train.save and load keep rows and state together."
    )
