"""What a model's `forward` may change in the model itself, and how that is undone."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_SMALL = 1 << 16  # elements of a buffer, or items of a list
_ATOMS = {str, int, float, bool, type(None), set, nn.Parameter}  # most of what a module holds


class State:
    """A model's attributes, the lists and dicts among them, and its small buffers.

    Those buffers are such as batch norm's counter and spectral norm's vectors.
    """

    def __init__(self, model: nn.Module) -> None:
        small = (b for b in model.buffers() if not is_lazy(b) and b.numel() <= _SMALL)
        self._buffers = [(b, b.clone()) for b in small if b.layout == torch.strided]
        self._containers: dict[int, tuple[Any, Any]] = {}
        for module in model.modules():
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            if not any(map(is_lazy, own)):  # Its first call makes it the layer that it is.
                self._note(vars(module))

    def _note(self, holder: Any) -> None:
        if isinstance(holder, SimpleNamespace) or is_dataclass(type(holder)):
            holder = getattr(holder, "__dict__", None)
        if not isinstance(holder, dict | list | deque | tuple) or len(holder) > _SMALL:
            return
        if id(holder) not in self._containers:
            items = _items(holder)
            self._containers[id(holder)] = holder, items
            for item in items:
                if type(item) not in _ATOMS:
                    self._note(item)

    def keep(self) -> None:
        """The changes are to stay."""
        self._buffers, self._containers = [], {}

    def changed(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer that has changed, and what it held."""
        return [(now, before) for now, before in self._buffers if not torch.equal(now, before)]

    def restore(self) -> None:
        with torch.no_grad():
            for (
                buffer,
                before,
            ) in self.changed():  # Any copy would spoil a backward that is to come.
                buffer.copy_(before)
        for holder, items in self._containers.values():
            if not (items or holder) or [*map(id, _items(holder))] == [*map(id, items)]:
                continue
            holder.clear()
            if isinstance(holder, dict):
                holder.update(zip(items[::2], items[1::2], strict=True))
            else:
                holder.extend(items)


def _items(holder: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    return [x for pair in holder.items() for x in pair] if isinstance(holder, dict) else [*holder]


@contextlib.contextmanager
def undoing(model: nn.Module) -> Iterator[State]:
    state = State(model)
    try:
        yield state
    finally:
        state.restore()
