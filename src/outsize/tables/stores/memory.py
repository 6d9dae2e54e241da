"""The stores whose rows are all in memory: a plain weight, keyed rows, and a share of a table."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.kernels.jobs import ABSENT
from outsize.storage.memory import GrowingTensor, zeros
from outsize.tables.index import build_index, insert_keys
from outsize.tables.placement import Placement
from outsize.tables.rows import Initial, Rows, checked_rows
from outsize.tables.stores.base import Store
from outsize.tables.stores.state import RowState, Slot

_PURPOSE = "a keyed table"


class PlainStore(Store):
    """A view of a weight that is an ordinary tensor, on any device.

    It holds nothing of its own, so that the weight may be moved, tied or pickled as torch's is.
    """

    initial, has_initial = Initial(0), False
    placement, here = None, Placement()
    is_keyed = is_spread = False

    def __init__(self, weight: Tensor) -> None:  # One is made for each table in each step.
        self._weight, self.length = weight, weight.shape[0]

    @property
    def kind(self) -> str:
        return "a table in memory"

    def rows(self) -> Rows:
        return checked_rows(self._weight)

    def matrix(self) -> Tensor:
        """Unlike `rows`, this also takes a weight that no kernel could, such as one of float64."""
        return self._weight.detach()

    def state(
        self, own: RowState, slots: Sequence[Slot], partners: Sequence[Tensor] = ()
    ) -> tuple[Rows, list[Tensor]]:
        rows = checked_rows(self._weight)
        return rows, own.fit(slots, rows) if slots else []

    def follow(self, own: RowState, slots: Sequence[Slot]) -> None:
        """Its rows never change their ids."""


class KeyedStore(Store):
    """Rows in order of arrival, and a hash index from key to row."""

    def __init__(
        self, width: int, dtype: torch.dtype, initial: Initial, placement: Placement | None = None
    ) -> None:
        super().__init__(None, initial, placement)
        self._matrix = GrowingTensor((0, width), dtype, _PURPOSE)
        self._keys = GrowingTensor((0,), torch.int64, _PURPOSE)
        self._pairs = build_index(self._keys.tensor, 0)
        self._lock = threading.Lock()

    def rows(self) -> Rows:
        with self._lock:
            return Rows(self._matrix.tensor, self._pairs, self._keys.tensor)

    def insert(self, keys: Tensor, places: Tensor) -> None:
        """Without memory, nothing changes."""
        keys, absent = keys.to(torch.int64).contiguous(), int((places == ABSENT).sum())
        with self._lock:
            before = len(self._keys.tensor)
            used = torch.tensor([before], device="cpu")
            try:
                if 2 * (before + absent) > len(self._pairs):
                    self._pairs = build_index(self._keys.tensor, before + absent)
                self._resize(before + absent)
                insert_keys(keys, places.data_ptr(), self._pairs, self._keys.tensor, used)
            finally:
                count = int(used)  # Smaller than reserved if a new key came twice.
                self._resize(count)
                self.initial.fill(Rows(self._matrix.tensor, None, self._keys.tensor), before)

    def reserve(self, count: int) -> None:
        """Make room in the index at once, since each doubling holds two indexes for a while."""
        with self._lock:
            if 2 * count > len(self._pairs):
                self._pairs = build_index(self._keys.tensor, count)

    def replace(self, keys: Tensor, matrix: Tensor, initial: Initial) -> None:
        keys = keys.to("cpu", copy=True, memory_format=torch.contiguous_format)
        pairs = build_index(keys)
        with self._lock:
            common = min(len(keys), len(self._keys.tensor))
            moved = (keys[:common] != self._keys.tensor[:common]).nonzero()
            self._resize(len(keys))
            self.drop_state(int(moved[0]) if len(moved) else common)
            self._keys.tensor.copy_(keys)
            self._matrix.tensor.copy_(matrix.detach())
            self._pairs, self.initial = pairs, initial

    def copy(self, dtype: torch.dtype) -> "KeyedStore":
        matrix = self._matrix.tensor
        twin = KeyedStore(matrix.shape[1], dtype, self.initial, self.placement)
        twin.replace(self._keys.tensor, matrix, self.initial)
        return twin

    def _resize(self, count: int) -> None:
        self._matrix.resize(count)  # The larger first: if it is refused, the two still agree.
        self._keys.resize(count)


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
