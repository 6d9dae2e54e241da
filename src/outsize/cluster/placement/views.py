"""A view that is made on another worker than its base is a view of a copy.

In one process, a change in place to either shows in both. Here it leaves the other out of date,
which matters only if that one is used again.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from outsize.errors import UnsupportedError


@dataclass
class _Memory:
    """What would be one block of memory in one process."""

    changes: int = 0
    copied_by: str = ""


@dataclass
class _Copy:
    of: _Memory
    changes: int = 0


class Views:
    """Every worker makes the same calls, so all refuse together."""

    def __init__(self) -> None:
        self._copies: Any = WeakIdKeyDictionary()

    def add(self, view: Tensor, base: Tensor, copied_by: str | None) -> None:
        """`copied_by` names the operation, if it did not have the only copy of `base`."""
        copy = self._copies.setdefault(base, _Copy(_Memory()))
        if copied_by is not None:
            copy.of.copied_by = copied_by
            copy = _Copy(copy.of, copy.changes)
        self._copies[view] = copy

    def note_change(self, tensor: Tensor) -> None:
        if copy := self._copies.get(tensor):
            copy.changes = copy.of.changes = copy.of.changes + 1

    def require_current(self, tensor: Tensor) -> None:
        if (copy := self._copies.get(tensor)) and copy.changes != copy.of.changes:
            raise UnsupportedError(
                f"{copy.of.copied_by} returned a view of another worker's tensor. One of the two "
                "was changed in place, and the other is used afterwards. Place it on that worker, "
                "or make the change out of place."
            )
