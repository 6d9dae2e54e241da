"""What every store offers."""

import threading
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from outsize.tables.placement import Placement
from outsize.tables.rows import Initial, Rows

PAGING = threading.RLock()
"""Held while rows enter or leave the cache of a paged store, and while ids are resolved in one."""


class Holder(Protocol):
    """A lookup or a gradient, which refers to rows by their places."""

    def held_rows(self) -> Iterable[Tensor]: ...


class Store:
    """The rows that this process holds. Its lookups never talk to another worker."""

    is_paged = False
    """Whether `rows()` is only a cache, indexed by the table's own ids even if it is sharded."""
    continues = False
    """Whether it was opened with saved rows, which initialisers must leave alone."""
    has_spare_seed = False
    """Whether the program chose the seed, and no initialiser has drawn from it yet."""
    padding_idx: int | None = None
    """The one row that initialisers may reach by indexing."""
    awaits_backward = False
    """Whether `first_backward` is yet to be called."""

    def __init__(self, length: int | None, initial: Initial, placement: Placement | None) -> None:
        self.length = length  # of the whole table; None if it is keyed
        self.initial = initial
        self.placement = placement  # None unless the table is sharded
        self.is_spread = placement is not None and placement.workers > 1
        # For each time that the rows were replaced, how many leading ones kept their ids.
        self.survivors: list[int] = []

    @property
    def kind(self) -> str:
        """How errors refer to the table."""
        return "a keyed table" if self.placement is None else "a sharded table"

    def rows(self) -> Rows:
        raise NotImplementedError

    def count(self) -> int:
        """How many keys a keyed store has."""
        return self.rows().count

    def keys(self) -> Tensor:
        """A keyed store's keys, in a tensor of their own."""
        keys = self.rows().keys
        assert keys is not None
        return keys.clone()

    def hold(self, holder: Holder) -> None:
        """Keep the holder's rows in their places for as long as it lives, or until `release`."""

    def release(self, holder: Holder) -> None:
        pass

    def first_backward(self) -> None:
        """Called within the first `backward()` that reaches the table."""

    def copy(self, dtype: torch.dtype) -> "Store":
        raise NotImplementedError

    def restart(self, initial: Initial) -> None:
        """Give the present rows, and all later ones, new initial values."""
        self.initial = initial
        initial.fill(self.rows())
