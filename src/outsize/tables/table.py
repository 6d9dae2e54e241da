"""What `Embedding` and `EmbeddingBag` share: their rows and settings."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from outsize.errors import ArgumentError, UnsupportedError
from outsize.storage.memory import zeros
from outsize.tables import access, handle_state, ownership
from outsize.tables.disk.creation import Location, disk_weight
from outsize.tables.disk.store import disk_store
from outsize.tables.handle import Handle, is_keyed, is_spread, parameter, rows_of, store_of
from outsize.tables.keyed import KeyedStore
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Initial, check_dtype
from outsize.tables.sharding import averaging, creation, joint_access
from outsize.tables.shares import load_in_chunks, load_rows, share_of


class Table(nn.Module):
    weight: Tensor
    num_embeddings: Any  # None for a keyed table
    name: str | None = None  # for errors; a collection sets it
    sharded: bool = False
    _settings: Settings | None = None

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
        weight: Tensor | None,
        device: Any,
        dtype: torch.dtype | None,
        seed: int | None,
        sharded: bool,
        path: Location | None,
        memory: int | str | None,
    ) -> None:
        nn.Module.__init__(self)  # Not torch's embedding constructor, which would allocate.
        if scale_grad_by_freq:
            raise UnsupportedError("scale_grad_by_freq=True is not supported.")
        count = None if num_embeddings is None else _integer("num_embeddings", num_embeddings, 0)
        self.num_embeddings = count
        self.embedding_dim = _integer("embedding_dim", embedding_dim, 1)
        self.padding_idx: int | None = padding_idx
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = False, sparse
        self.seed = None if seed is None else _integer("seed", seed, -(2**63), 2**64)
        self.sharded = bool(sharded)
        if weight is None:
            device = torch.device(torch.get_default_device() if device is None else device)
            self._create(device, dtype, path, memory)
        elif tuple(weight.shape) != (count, embedding_dim):
            raise ArgumentError(
                f"_weight has shape {tuple(weight.shape)}, not ({count}, {embedding_dim})."
            )
        elif sharded or path is not None:
            self._take_rows(weight, path, memory)
        else:
            _check_placement(weight.device, weight.dtype, path, memory)
            self.weight = nn.Parameter(weight.detach().contiguous())

    def _create(
        self,
        device: torch.device,
        dtype: torch.dtype | None,
        path: Location | None,
        memory: int | str | None,
    ) -> None:
        dtype = dtype or torch.get_default_dtype()
        _check_placement(device, dtype, path, memory)
        shape = (self.num_embeddings, self.embedding_dim)
        if path is not None:
            self.weight = disk_weight(path, *shape, dtype, memory, sharded=self.sharded)
        elif self.sharded:
            self.weight = creation.sharded_weight(*shape, dtype)
        elif self.num_embeddings is None:
            self.weight = parameter(KeyedStore(self.embedding_dim, dtype, Initial(0)))
        elif device.type == "meta":
            self.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
        else:
            self.weight = nn.Parameter(zeros(shape, dtype, f"a table of {shape[0]} × {shape[1]}"))
        self.reset_parameters()

    def _take_rows(self, whole: Tensor, path: Location | None, memory: int | str | None) -> None:
        """Become sharded or go to disk, with a copy of this worker's rows of `whole`."""
        _check_placement(whole.device, whole.dtype, path, memory)
        length, width = whole.shape
        if path is not None:
            self.weight = disk_weight(
                path, length, width, whole.dtype, memory, sharded=self.sharded
            )
            if (store := disk_store(self.weight)) and not store.continues:
                try:
                    load_in_chunks(self.weight, None, whole)
                except BaseException:  # If some rows were saved, a retry would continue from them.
                    store.leave(is_clean=False)
                    raise
            return
        if whole.is_meta:
            raise ArgumentError("a sharded table cannot take its rows from a meta tensor.")
        self.weight = creation.sharded_weight(length, width, whole.dtype)
        share = share_of(self.weight)
        share.matrix.copy_(whole.detach()[share.placement.rank :: share.placement.workers])
        seed = creation.common_seed(0 if self.seed is None else _signed(self.seed))
        store_of(self.weight).initial = Initial(seed)

    @classmethod
    def from_pretrained(
        cls,
        *args: Any,
        sharded: bool = False,
        path: Location | None = None,
        memory: int | str | None = None,
        **kwargs: Any,
    ) -> Self:
        """As torch's. With `sharded=True` or `path`, rows are read piecemeal, so map a big file."""
        table: Self = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        if sharded or path is not None or memory is not None:
            whole, table.sharded = table.weight, bool(sharded)
            table._take_rows(whole, path, memory)
            table.weight.requires_grad_(whole.requires_grad)
        return table

    def _initial(self) -> Initial:
        seed = access.draw_seed() if self.seed is None else _signed(self.seed)
        return Initial(creation.common_seed(seed) if self.sharded else seed)

    def reset_parameters(self) -> None:
        """Set every row to standard normal values that depend only on the seed and the row."""
        if isinstance(self.weight, Handle):
            self.weight.store.restart(self._initial())
            has_padding_row = self.padding_idx is not None and self.num_embeddings is not None
            if has_padding_row and not self.weight.store.continues:
                zero = torch.zeros(1, self.embedding_dim, device="cpu")
                load_rows(self.weight, torch.tensor([self.padding_idx], device="cpu"), zero)
        elif not self.weight.is_meta:
            self._initial().fill(rows_of(self.weight))
            torch.autograd.graph.increment_version(self.weight)
            if self.padding_idx is not None:
                self.weight.data[self.padding_idx] = 0

    @property
    def row_count(self) -> int:
        """The number of rows; for a keyed table, of the keys that it has seen."""
        if not is_keyed(self.weight):
            return len(self.weight)
        if not is_spread(self.weight):
            return store_of(self.weight).count()
        return joint_access.row_count(self._label(), self.weight)

    def keys(self) -> Tensor:
        """The id of every row. Keys come worker by worker: by arrival, or if on disk ascending."""
        if not is_keyed(self.weight):
            return torch.arange(self.row_count)
        if is_spread(self.weight):
            return joint_access.keys(self._label(), self.weight)
        return store_of(self.weight).keys()

    def take(self, ids: Tensor) -> Tensor:
        """Copy rows out. A key not seen yet gives its initial value, and is not inserted."""
        take = joint_access.take if is_spread(self.weight) else access.take
        return take(self._bare_request(ids, inserts=False))

    def put(self, ids: Tensor, rows: Tensor) -> None:
        """Overwrite rows. Of an id's duplicates, the last wins."""
        put = joint_access.put if is_spread(self.weight) else access.put
        put(self._bare_request(ids, inserts=True), rows)

    def add(self, ids: Tensor, rows: Tensor) -> None:
        """Add to rows. An id's duplicates are summed."""
        add = joint_access.add if is_spread(self.weight) else access.add
        add(self._bare_request(ids, inserts=True), rows)

    def flush(self) -> None:
        """Save an on-disk table: its path opens as it is now, whatever happens to this process."""
        if (store := disk_store(self.weight)) is None:
            raise UnsupportedError(
                f"{self._label()} has no path= to be flushed to. Save it with outsize.train.save."
            )
        store.flush()

    def close(self) -> None:
        """Flush an on-disk table, free its memory, and let another writer open its path."""
        if store := disk_store(self.weight):
            store.close()

    def _label(self) -> str:
        if self.name is not None:
            return f'table "{self.name}"'
        return f"{type(self).__name__}({self.num_embeddings}, {self.embedding_dim})"

    def _bare_request(self, ids: Tensor, *, inserts: bool) -> Request:
        return Request(Settings(self._label()), self.weight, ids, inserts=inserts)

    def _request(self, ids: Tensor, offsets: Tensor | None, scales: Tensor | None) -> Request:
        if self._settings is None:
            given = {name: vars(self)[name] for name in Settings._fields if name in vars(self)}
            self._settings = Settings(self._label(), **given)
        own = self._parameters.get("weight")  # The attribute is slow, and this is a hot path.
        weight = self.weight if own is None else own
        pairs = self._buffers.get("index")
        return Request(self._settings, weight, ids, offsets, scales, self.training, pairs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode" and value not in ("sum", "mean", "max"):
            raise ArgumentError(f'mode must be "sum", "mean" or "max", not {value!r}.')
        if name == "padding_idx":
            value = _padding(value, self.num_embeddings)
        super().__setattr__(name, value)
        if name in Settings._fields or name == "name":
            self._settings = None

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and param is not None:
            ownership.mark_table(param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._mark()

    def _mark(self) -> None:
        if (weight := self._parameters.get("weight")) is not None:
            ownership.mark_table(weight)
            if is_spread(weight):  # A deep copy is a new table.
                averaging.enrol(weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Carry out `.to()` and its relatives."""
        handle = self._parameters.get("weight")
        if not isinstance(handle, Handle):
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            self._mark()
            return self
        moved = fn(torch.empty(0, dtype=handle.dtype, device="cpu"))
        if not moved.is_cpu or moved.is_shared():
            raise UnsupportedError(
                f"{self._label()}: {handle.store.kind} stays in this process's memory."
            )
        if moved.dtype != handle.dtype:
            check_dtype(moved.dtype)
            handle.convert(moved.dtype)
        with self._without_weight():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.weight, Handle):
            destination.update(handle_state.save(self.weight, prefix))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        handle = self._parameters.get("weight")
        if not isinstance(handle, Handle):
            super()._load_from_state_dict(state_dict, prefix, *args)
            self._mark()
            return
        *_, missing, _, errors = args
        handle_state.load(handle, state_dict, prefix, missing, errors)
        with self._without_weight():
            super()._load_from_state_dict(state_dict, prefix, *args)

    @contextlib.contextmanager
    def _without_weight(self) -> Iterator[None]:
        """Hide a handle from torch, while it sees to whatever else the module holds."""
        handle, self._parameters["weight"] = self._parameters["weight"], None
        try:
            yield
        finally:
            self._parameters["weight"] = handle


def _signed(seed: int) -> int:
    return (seed + 2**63) % 2**64 - 2**63


def _integer(name: str, value: Any, low: int, high: int = 2**63) -> int:
    if not hasattr(value, "__index__") or not low <= operator.index(value) < high:
        raise ArgumentError(f"{name} must be a 64-bit integer of at least {low}, not {value!r}.")
    return operator.index(value)


def _padding(padding_idx: int | None, count: int | None) -> int | None:
    if padding_idx is None:
        return None
    padding_idx = _integer("padding_idx", padding_idx, -(2**63))
    if count is None:
        return padding_idx
    if not -count <= padding_idx < count:
        raise ArgumentError(f"padding_idx={padding_idx} is outside a table of {count} rows.")
    return padding_idx % count


def _check_placement(
    device: torch.device, dtype: torch.dtype, path: object, memory: object
) -> None:
    check_dtype(dtype)
    if path is None and memory is not None:
        raise ArgumentError("memory= is the budget of an on-disk table. Give path= as well.")
    if path is not None and device.type == "meta":
        raise ArgumentError("an on-disk table cannot be on the meta device. Pass device='cpu'.")
    if device.type not in ("cpu", "meta"):
        raise UnsupportedError(f'device="{device}" is not supported for a table. Use the CPU.')
