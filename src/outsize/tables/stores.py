"""Where a handle's rows are: what every store offers, and the store of numbered rows."""

import torch

from outsize.storage.memory import zeros
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial, Rows


class Store:
    """The rows that this process holds. A store never talks to another worker."""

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

    def copy(self, dtype: torch.dtype) -> "Store":
        raise NotImplementedError

    def restart(self, initial: Initial) -> None:
        """Give the present rows, and all later ones, new initial values."""
        self.initial = initial
        initial.fill(self.rows())


class NumberedStore(Store):
    """One worker's share of `length` rows, in memory. They are zero until `restart`."""

    placement: Placement
    length: int

    def __init__(
        self, length: int, width: int, dtype: torch.dtype, initial: Initial, placement: Placement
    ) -> None:
        super().__init__(length, initial, placement)
        purpose = f"a worker's share of a table of {length} × {width}"
        self._matrix = zeros((placement.count(length), width), dtype, purpose)

    def rows(self) -> Rows:
        return Rows(self._matrix, numbering=self.placement)

    def copy(self, dtype: torch.dtype) -> "NumberedStore":
        twin = NumberedStore(
            self.length, self._matrix.shape[1], dtype, self.initial, self.placement
        )
        twin._matrix.copy_(self._matrix)
        return twin
