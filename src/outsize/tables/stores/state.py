"""Optimizer state that has one entry for each row of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.errors import ArgumentError
from outsize.segments.records import Column, Layout
from outsize.storage.memory import GrowingTensor, require
from outsize.tables.parameter import Handle, is_keyed, rows_of
from outsize.tables.placement import Placement
from outsize.tables.rows import Rows
from outsize.tables.stores.base import Store
from outsize.tables.stores.disk.store import DiskStore, disk_store
from outsize.tables.to_device import advising_on_memory

_PURPOSE = "the optimizer's state"
_ON_DISK, _KEYED = "an on-disk table", "a keyed table"  # Saved state_dicts hold these words.


class Slot(NamedTuple):
    """One float32 tensor of state, under the name that torch's optimizer gives it."""

    name: str
    per_element: bool = True  # or else one number per row
    initial: float = 0.0


class Need(NamedTuple):
    state: dict[str, Any]
    slot: Slot
    shape: tuple[int, ...]
    grows: bool
    device: torch.device


def needs(state: dict[str, Any], slots: Sequence[Slot], rows: Rows) -> list[Need]:
    """List the slots that `state` does not yet hold in the form that a kernel can use."""
    found = []
    for slot in slots:
        shape = (rows.count, rows.width) if slot.per_element else (rows.count,)
        held = state.get(slot.name)
        if held is None or held.shape != shape or not _is_usable(held, rows):
            found.append(Need(state, slot, shape, rows.keys is not None, rows.matrix.device))
    return found


def _is_usable(held: Tensor, rows: Rows) -> bool:
    is_beside = held.is_cpu if rows.on_host else held.device == rows.matrix.device
    return is_beside and held.dtype == torch.float32 and not held.is_sparse and held.is_contiguous()


def columns(slots: Sequence[Slot], width: int) -> Layout:
    """How an on-disk table keeps these slots."""
    return tuple(
        Column(slot.name, "float32", (width,) if slot.per_element else (), float(slot.initial))
        for slot in slots
    )


def on_disk(state: dict[str, Any], slots: Sequence[Slot], store: DiskStore) -> list[Tensor]:
    """The slots of the rows in memory. The table has them, and the count of steps, from before."""
    tensors = store.state(columns(slots, store.rows().width))
    state["step"] = store.step
    return tensors


def check_fits(
    weight: Tensor, state: dict[str, Any], slots: Sequence[Slot], order: str | None
) -> None:
    """Refuse loaded state that was kept for other rows than the table's.

    `order` is what `row_order` said when it was saved. torch's optimizers and release 0.1.0 do not
    say, and then the state's own form must tell. Keys are left to `check_keys`.
    """
    store, held = disk_store(weight), [state[s.name] for s in slots if s.name in state]
    if store and not held and order in (None, _ON_DISK):
        saved, own = int(state.get("step", 0)), store.steps_of(columns(slots, weight.shape[1]))
        if slots and saved != (own or 0) and not store.resume:
            raise _misfit(f"is from step {saved}, but that on disk is from step {own or 0}")
    elif held or (slots and state.get("step") and order in (None, _ON_DISK)):
        own_order = _KEYED if is_keyed(weight) and not store else row_order(weight)
        if order is None and not held:
            order = _ON_DISK
        elif order is None:
            is_torchs = isinstance(state.get("step"), Tensor)  # Ours count in integers.
            may_be_keyed = not is_torchs and len(held[0]) <= rows_of(weight).count
            is_other = store or (own_order == _KEYED and not may_be_keyed)
            order = _numbered(Placement()) if is_other else own_order
        if (kind := order.partition(":")[0]) != own_order:
            raise _misfit(f"is that of {kind}, and cannot be given to {own_order}")


def check_keys(weight: Tensor, order: str) -> None:
    """Keys that came after the state was saved do not matter."""
    if order != row_order(weight, int(order.split(":")[1])):
        raise _misfit("was saved with other keys than its table has, or with them in another order")


def row_order(weight: Tensor, count: int | None = None) -> str:
    """What the rows of a table's state stand for. Of a keyed table's, the first `count`."""
    if disk_store(weight):
        return _ON_DISK
    if not isinstance(weight, Handle):
        return _numbered(Placement())
    if (keys := weight.store.rows().keys) is None:
        return _numbered(weight.store.placement or Placement())
    return f"{_KEYED}:{len(keys[:count])}:{xxhash.xxh3_64_hexdigest(keys[:count].numpy().data)}"


def _numbered(placement: Placement) -> str:
    if placement.workers == 1:
        return "a table with numbered rows"
    return f"the share of worker {placement.rank} of {placement.workers}"


def _misfit(fault: str) -> ArgumentError:
    return ArgumentError(
        f"{_PURPOSE} for a table {fault}. Load the state_dict of the model that it was saved with "
        "first, or start a new optimizer. outsize.train.save and load keep rows and state together."
    )


class RowState:
    """Allocates state, and extends it as keyed tables grow."""

    def __init__(self) -> None:
        self._memory: dict[tuple[int, str], GrowingTensor] = {}
        self._replacements: dict[int, int] = {}

    def adopt(self, state: dict[str, Any], memory: GrowingTensor) -> None:
        """Take over the memory behind a loaded slot, so that it grows without a copy."""
        for name, held in state.items():
            if held is memory.tensor:
                self._memory[id(state), name] = memory

    def follow(self, state: dict[str, Any], slots: Sequence[Slot], store: Store) -> None:
        """Drop the state of rows that a loaded `state_dict` gave to other keys since the last step.

        State that was itself just loaded is taken to match the table.
        """
        seen = self._replacements.get(id(state), len(store.survivors))
        self._replacements[id(state)] = len(store.survivors)
        for count in store.survivors[seen:]:
            state.update(
                {slot.name: state[slot.name][:count] for slot in slots if slot.name in state}
            )
        for slot in slots if store.is_spread else ():
            if len(state.get(slot.name, ())) > store.rows().count:
                raise ArgumentError(
                    f'{_PURPOSE} "{slot.name}" has more rows than this worker holds of its sharded '
                    "table. Use outsize.train.save and load, which deal the state with the rows."
                )

    def provide(self, wanted: Sequence[Need]) -> None:
        """Pages are free until touched, so the total is checked before any is allocated."""
        new = [n for n in wanted if n.device == HOST and n.state.get(n.slot.name) is None]
        require(4 * sum(torch.Size(need.shape).numel() for need in new), _PURPOSE)
        for need in wanted:
            self._provide(*need)

    def _provide(
        self,
        state: dict[str, Any],
        slot: Slot,
        shape: tuple[int, ...],
        grows: bool,
        device: torch.device,
    ) -> None:
        held = state.get(slot.name)
        if held is not None and (
            held.shape[1:] != shape[1:] or not (grows or len(held) == shape[0])
        ):
            raise ArgumentError(
                f'{_PURPOSE} "{slot.name}" has shape {tuple(held.shape)}, but its table '
                f"needs {shape}. Was it loaded from another model or another kind of optimizer?"
            )
        if device != HOST:  # Such a table never grows.
            with advising_on_memory():
                tensor = torch.full(shape, slot.initial, dtype=torch.float32, device=device)
            state[slot.name] = tensor if held is None else tensor.copy_(held.to_dense())
            self._memory.pop((id(state), slot.name), None)
            return
        kept = 0 if held is None else min(len(held), shape[0])
        memory = self._memory.get((id(state), slot.name))
        if memory is not None and memory.tensor is held:
            del held, state[slot.name]  # With no view left, the pages move without a copy.
            try:
                memory.resize(shape[0])
            finally:
                state[slot.name] = memory.tensor
        else:
            memory = self._memory[id(state), slot.name] = GrowingTensor(
                shape, torch.float32, _PURPOSE, grows=grows
            )
            if held is not None:
                memory.tensor[:kept].copy_(held.to_dense()[:kept])
            state[slot.name] = memory.tensor
        if slot.initial:
            memory.tensor[kept:] = slot.initial
