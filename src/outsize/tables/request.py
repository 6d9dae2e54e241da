"""One table's share of a lookup: its inputs, checked for shape and type."""

from typing import NamedTuple

import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.tables.placement import Deal
from outsize.tables.rows import Rows

_ID_DTYPES = (torch.int64, torch.int32)


class Settings(NamedTuple):
    """What a module contributes to a lookup. Exported graphs store these fields by name."""

    label: str  # how errors refer to the table
    mode: str | None = None  # None gives one row per id
    include_last_offset: bool = False
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    sparse: bool = False


class Request:
    __slots__ = (
        "__weakref__", "bounds", "count", "fetched", "ids", "inserts", "length", "memory",
        "offsets", "pairs", "rows", "scales", "settings", "shape", "start", "weight", "winners",
    )  # fmt: skip

    # Set by `resolve`: the addresses of the int64 rows and bag bounds, which lie in `memory`.
    memory: Tensor
    start: int
    rows: int
    bounds: int
    winners: Tensor | None  # set by `pool`, for the gradient of a maximum
    # For a sharded table: the rows that `rows` points into, and whose they are.
    fetched: tuple[Rows, Deal] | None

    def __init__(
        self,
        settings: Settings,
        weight: Tensor,
        ids: Tensor,
        offsets: Tensor | None = None,
        scales: Tensor | None = None,
        inserts: bool = False,
        pairs: Tensor | None = None,
    ) -> None:
        """`scales` are per-sample weights. `pairs` is the index of an exported keyed table."""
        self.settings, self.weight, self.inserts, self.pairs = settings, weight, inserts, pairs
        self.ids, self.offsets, self.scales, self.length = ids, offsets, scales, 1
        self._check_integers("ids", ids)
        shape, self.count = ids.shape, ids.numel()
        self.winners = self.fetched = None
        self.shape: tuple[int, ...] = shape  # of the result, less its last dimension
        if settings.mode is None:
            return
        if offsets is not None:
            self._check_offsets(offsets)
            self.shape = (offsets.shape[0] - int(settings.include_last_offset),)
        elif len(shape) == 2:
            self.shape, self.length = (shape[0],), shape[1]
        elif len(shape) != 1:
            raise self.error(f"ids must be 1-D or 2-D, but have shape {tuple(ids.shape)}.")
        if scales is not None:
            self._check_scales(scales)

    def row_tensor(self) -> Tensor:
        """The resolved rows, one for each id."""
        return self.memory[self.start : self.start + self.count]

    def held_rows(self) -> list[Tensor]:
        return [self.row_tensor()]

    def error(self, message: str) -> ArgumentError:
        return ArgumentError(f"{self.settings.label}: {message}")

    def _check_integers(self, name: str, value: object) -> None:
        if not isinstance(value, Tensor):
            raise self.error(f"{name} must be a tensor, not {type(value).__name__}.")
        if value.dtype not in _ID_DTYPES:
            raise self.error(f"{name} must be int64 or int32, not {value.dtype}.")
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            raise self.error(
                f"{name} must be a dense tensor on the CPU, not {value.layout} on {value.device}."
            )

    def _check_offsets(self, offsets: Tensor) -> None:
        self._check_integers("offsets", offsets)
        if self.ids.dim() != 1 or offsets.dim() != 1:
            raise self.error(
                "with offsets, ids and offsets must both be 1-D, but have shapes "
                f"{tuple(self.ids.shape)} and {tuple(offsets.shape)}."
            )
        if self.settings.include_last_offset and offsets.shape[0] == 0:
            raise self.error("with include_last_offset, offsets must hold at least the leading 0.")

    def _check_scales(self, scales: Tensor) -> None:
        if self.settings.mode != "sum":
            raise self.error(f'per_sample_weights need mode="sum", not "{self.settings.mode}".')
        if not (isinstance(scales, Tensor) and scales.is_floating_point() and scales.is_cpu):
            raise self.error("per_sample_weights must be a floating-point tensor on the CPU.")
        if scales.shape != self.ids.shape:
            raise self.error(
                f"per_sample_weights have shape {tuple(scales.shape)}, "
                f"but ids have shape {tuple(self.ids.shape)}."
            )
