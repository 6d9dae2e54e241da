"""One table's share of a lookup: its inputs, checked for shape and type."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import HOST, is_gpu
from outsize.errors import ArgumentError, IdError
from outsize.tables.placement import Order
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
    """One table's inputs to a lookup, and once it is resolved, the places of their rows."""

    __slots__ = (
        "__weakref__", "bags", "bounds", "count", "destination", "fetched", "ids", "inserts",
        "length", "memory", "offsets", "pairs", "rows", "scales", "settings", "shape", "sightings",
        "start", "uses_gpu", "weight", "winners",
    )  # fmt: skip

    # Set by `resolve`: the addresses of the int64 rows and bag bounds, which lie in `memory`.
    # That is on the weight's device.
    memory: Tensor
    start: int
    rows: int
    bounds: int
    winners: Tensor | None  # set by `pool`, for the gradient of a maximum
    # For a sharded table: the rows that `rows` points into, and the orders that they answer.
    fetched: tuple[Rows, Sequence[Order]] | None

    def __init__(
        self,
        settings: Settings,
        weight: Tensor,
        ids: Tensor,
        offsets: Tensor | None = None,
        scales: Tensor | None = None,
        inserts: bool = False,
        pairs: Tensor | None = None,
        destination: torch.device | None = None,
    ) -> None:
        """`scales` are per-sample weights. `pairs` is the index of an exported keyed table."""
        self.settings, self.weight, self.inserts = settings, weight, inserts
        self.ids, self.offsets, self.scales = ids, offsets, scales
        self.pairs, self.length = pairs, 1
        self.winners = self.fetched = None
        self.sightings: int | Tensor = 1  # how many times each id counts towards `min_count`
        self.destination: torch.device | None = None
        self.uses_gpu = not weight.is_cpu  # for the rows, an input or the result
        if destination is not None:
            self.send_to(destination)
        self._check_integers("ids", ids)
        self.count = self.bags = ids.numel()  # of ids, and of rows in the result
        self.shape: tuple[int, ...]  # of the result, less its last dimension
        if settings.mode is None:
            self.shape = ids.shape
            return
        if offsets is not None:
            self._check_offsets(offsets)
            self.bags = offsets.shape[0] - int(settings.include_last_offset)
        elif (axes := ids.ndim) == 2:
            self.bags, self.length = ids.shape
        elif axes == 1:
            self.bags = ids.shape[0]
        else:
            raise self.error(f"ids must be 1-D or 2-D, but have shape {tuple(ids.shape)}.")
        self.shape = (self.bags,)
        if scales is not None:
            self._check_scales(scales)

    def send_to(self, device: torch.device) -> None:
        """Have the result go to this device, if the rows are on the host."""
        if is_gpu(device) and self.weight.is_cpu:
            self.destination, self.uses_gpu = device, True

    def row_tensor(self) -> Tensor:
        """The resolved rows, one for each id."""
        return self.memory[self.start : self.start + self.count]

    def place(self, memory: Tensor, base: int, start: int) -> int:
        """Have the rows and bounds lie from `start` on in `memory`, whose address is `base`."""
        self.memory, self.start, self.rows = memory, start, base + 8 * start
        if self.offsets is None:
            self.bounds = 0
            return start + self.count
        self.bounds = self.rows + 8 * self.count
        return start + self.count + self.bags + 1

    def skipped_id(self, *, keyed: bool) -> int | None:
        """torch's Embedding returns what its padding row holds; a keyed table has no such row."""
        return self.settings.padding_idx if keyed or self.settings.mode is not None else None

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
            self._check_is_on_gpu(name, value)

    def _check_is_on_gpu(self, name: str, value: Tensor) -> None:
        if not is_gpu(value.device) or value.layout is not torch.strided or value.is_nested:
            raise self.error(
                f"{name} must be a dense tensor on the CPU or a GPU, not {value.layout} on "
                f"{value.device}."
            )
        self.uses_gpu = True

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
        if not (isinstance(scales, Tensor) and scales.is_floating_point()):
            raise self.error("per_sample_weights must be a floating-point tensor.")
        if not scales.is_cpu:
            self._check_is_on_gpu("per_sample_weights", scales)
        if scales.shape != self.ids.shape:
            raise self.error(
                f"per_sample_weights have shape {tuple(scales.shape)}, "
                f"but ids have shape {tuple(self.ids.shape)}."
            )


def words(requests: Sequence[Request]) -> int:
    """The length of the `memory` that holds all their rows and bounds."""
    return sum([r.count if r.offsets is None else r.count + r.bags + 1 for r in requests])


def outside_error(request: Request) -> IdError:
    """The error for the first id that lies outside the table. There must be one."""
    count, width = request.weight.shape
    ids = request.ids.to(HOST, torch.int64)
    place = tuple(((ids < 0) | (ids >= count)).nonzero()[0].tolist())
    kind = "EmbeddingBag" if request.settings.mode else "Embedding"
    return IdError(
        f"{request.settings.label}: id {int(ids[place])} at position "
        f"{place[0] if len(place) == 1 else place} is outside [0, {count}). For unbounded ids, use "
        f"{kind}(None, {width})."
    )
