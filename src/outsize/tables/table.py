"""What `Embedding` and `EmbeddingBag` share: their rows, their settings and the way to a lookup."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from outsize.cluster import averaging
from outsize.devices.choice import is_gpu
from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables import access, search, to_device
from outsize.tables.home import Home, Location, blank, common_seed, device_of, holding
from outsize.tables.parameter import (
    Handle,
    draw_seed,
    is_keyed,
    is_spread,
    mark_table,
    rows_of,
    store_of,
)
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Initial
from outsize.tables.sharded import access as joint
from outsize.tables.sharded.gradients import enrol
from outsize.tables.sharded.lookup import look_up_copies, look_up_sharded
from outsize.tables.state_dict import (
    AlsoEntry,
    AnyRows,
    check_saving,
    entries_of,
    is_entry,
    keyed_entry,
    load_entries,
    take_entry,
)
from outsize.tables.step.lookup import look_up
from outsize.tables.step.operator import record
from outsize.tables.stores.base import Store
from outsize.tables.stores.disk import store as disk
from outsize.tables.stores.read_only import source_of
from outsize.torch_private import (
    convert_tensors,
    is_compiling,
    is_traced,
    outside_tracing,
    own_parameters,
)


class Table(nn.Module):
    """The base of both modules: all but their constructors' arguments and `forward`."""

    weight: Tensor
    num_embeddings: Any  # None for a keyed table
    name: str | None = None  # for errors; a collection sets it
    sharded: bool = False
    host: bool = False  # whether the rows stay on the host, wherever the model goes
    _destination: torch.device | None = None  # the GPU that then gets the results
    _settings: Settings | None = None
    _is_exact = False  # whether a bundle must keep its dtype
    _is_listed = False  # whether the last export holds its keys or their number as a constant
    _exported: Store | None = None  # while an export has put a tensor in place of the weight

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
        home: Home,
    ) -> None:
        nn.Module.__init__(self)  # Not torch's embedding constructor, which would allocate.
        if scale_grad_by_freq:
            raise UnsupportedError("scale_grad_by_freq=True is not supported.")
        count = None if num_embeddings is None else _integer("num_embeddings", num_embeddings, 0)
        home.limits.check(count)
        self.num_embeddings = count
        self.embedding_dim = _integer("embedding_dim", embedding_dim, 1)
        self.padding_idx: int | None = padding_idx
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = False, sparse
        self.seed = seed
        if weight is None:
            device, dtype = device_of(device), dtype or torch.get_default_dtype()
            self._adopt(blank(count, self.embedding_dim, dtype, device, home), home, device)
            self.reset_parameters()
            if store := disk.disk_store(self.weight):
                store.ignored = None  # The program did not ask for that one.
        elif tuple(weight.shape) != (count, embedding_dim):
            raise ArgumentError(
                f"_weight has shape {tuple(weight.shape)}, not ({count}, {embedding_dim})."
            )
        else:
            self._adopt(holding(weight, home, _signed(self._seed or 0)), home, weight.device)

    def _adopt(self, weight: nn.Parameter, home: Home, device: torch.device) -> None:
        self.weight, self.sharded = weight, bool(home.sharded)
        self.host = bool(home.host) or isinstance(weight, Handle)
        self._destination = device if self.host and is_gpu(device) else None
        if is_keyed(weight) and device.type == "meta":
            vars(weight)["shape"] = AnyRows(weight.shape)

    @property
    def _seed(self) -> int | None:
        """As it was given."""
        return vars(self)["seed"]  # type: ignore[no-any-return]

    @property
    def seed(self) -> Any:
        """As it was given; of a keyed table in memory, the `state_dict`'s entry."""
        entry = keyed_entry(own_parameters(self).get("weight"), "seed")
        return self._seed if entry is None else entry

    @seed.setter
    def seed(self, seed: int | None) -> None:
        vars(self)["seed"] = None if seed is None else _integer("seed", seed, -(2**63), 2**64)

    @property
    def initial(self) -> Tensor | None:
        """Of a keyed table in memory, the `state_dict`'s entry."""
        return keyed_entry(own_parameters(self).get("weight"), "initial")

    @classmethod
    def from_pretrained(
        cls,
        *args: Any,
        host: bool = False,
        sharded: bool = False,
        path: Location | None = None,
        memory: int | str | None = None,
        resume: bool = False,
        **kwargs: Any,
    ) -> Self:
        """As torch's. With `sharded=True` or `path`, rows are read piecemeal, so map a big file."""
        table: Self = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        if (home := Home(host, sharded, path, memory, resume)) != Home():
            whole = table.weight
            table._adopt(holding(whole, home, _signed(table._seed or 0)), home, whole.device)
            table.weight.requires_grad_(whole.requires_grad)
        return table

    def _initial(self) -> Initial:
        seed = draw_seed() if self._seed is None else _signed(self._seed)
        return Initial(common_seed(seed) if self.sharded else seed)

    def reset_parameters(self) -> None:
        """Set every row to standard normal values that depend only on the seed and the row."""
        if isinstance(self.weight, Handle):
            self.weight.store.restarts += 1
            self.weight.store.restart(self._initial())
            self.weight.store.has_spare_seed = self._seed is not None
            self.weight.clear_padding()
        elif not self.weight.is_meta:
            self._initial().fill(rows_of(self.weight))
            torch.autograd.graph.increment_version(self.weight)
            if self.padding_idx is not None:
                self.weight.data[self.padding_idx] = 0

    @property
    def row_count(self) -> int:
        """The number of rows; for a keyed table, of the keys that it has seen."""
        store = self._exported or store_of(self.weight)
        if store.length is not None:
            return store.length
        store.is_listed |= is_recorded()
        return joint.row_count(self._label(), self.weight) if store.is_spread else store.count()

    @AlsoEntry
    def keys(self) -> Tensor:
        """The id of every row. Keys come worker by worker: by arrival, or if on disk ascending."""
        store = self._exported or store_of(self.weight)
        if store.length is not None:
            return torch.arange(store.length)
        if store.is_spread:
            return joint.keys(self._label(), self.weight)
        store.is_listed |= is_recorded()
        with outside_tracing():  # A graph holds them as a constant.
            return store.keys()

    def take(self, ids: Tensor) -> Tensor:
        """Copy rows out. A key not seen yet gives its initial value, and is not inserted."""
        take = joint.take if is_spread(self.weight) else access.take
        rows = take(self._bare_request(ids, inserts=False))
        return rows if self._destination is None else rows.to(self._destination)

    def put(self, ids: Tensor, rows: Tensor) -> None:
        """Overwrite rows. Of an id's duplicates, the last wins."""
        put = joint.put if is_spread(self.weight) else access.put
        put(self._bare_request(ids, inserts=True), rows)

    def add(self, ids: Tensor, rows: Tensor) -> None:
        """Add to rows. An id's duplicates are summed."""
        add = joint.add if is_spread(self.weight) else access.add
        add(self._bare_request(ids, inserts=True), rows)

    def remove(self, ids: Tensor) -> None:
        """Take keys out of a keyed table, with their optimizer state.

        Nothing that is saved from then on holds their rows. A key that comes again starts afresh.
        """
        if not is_keyed(self.weight):
            raise UnsupportedError(
                f"{self._label()} has a row for every id, so none can be removed. Overwrite them "
                "with put, or give None as its number of rows."
            )
        remove = joint.remove if is_spread(self.weight) else access.remove
        remove(self._bare_request(ids, inserts=False))

    def search(self, queries: Tensor, k: int = 10) -> tuple[Tensor, Tensor]:
        """The `k` rows that have the largest dot products with each query: scores and ids.

        It is exact, and the best come first. Of equal scores the smaller id comes first, and the
        padding row is never found. Scores are float32, and have no gradient.
        """
        if is_compiling():
            return torch.compiler.disable(self.search)(queries, k)  # type: ignore[no-any-return]
        label, weight, pairs = self._label(), self.weight, self._buffers.get("index")
        search.check(label, self.embedding_dim, queries, k)
        if is_recorded() or pairs is not None or source_of(weight):
            scores, ids = search.search_operator(weight, pairs, queries, k, self.padding_idx, label)
            return scores.detach(), ids
        return search.search(label, weight, queries, k, self.padding_idx)

    def flush(self) -> None:
        """Save an on-disk table: its path opens as it is now, whatever happens to this process."""
        disk.flush([self._flushable()])

    def _flushable(self) -> disk.DiskStore:
        if (store := disk.disk_store(self.weight)) is None:
            raise UnsupportedError(
                f"{self._label()} has no path= to be flushed to. Save it with outsize.train.save."
            )
        return store

    def close(self) -> None:
        """Flush an on-disk table, free its memory, and let another writer open its path."""
        disk.close(disk.disk_stores([self.weight]))

    def _needs_every_worker(self) -> bool:
        """Whether a lookup, in the present mode, may need every worker to take part."""
        return (
            is_spread(self.weight)
            or (self.training and is_keyed(self.weight))
            or (self.max_norm is not None and (self.training or torch.is_grad_enabled()))
        )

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
        own = own_parameters(self).get("weight")  # The attribute is slow, and this is a hot path.
        weight = self.weight if own is None else own
        pairs = self._buffers.get("index")
        return Request(
            self._settings, weight, ids, offsets, scales, self.training, pairs, self._destination
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode" and value not in ("sum", "mean", "max"):
            raise ArgumentError(f'mode must be "sum", "mean" or "max", not {value!r}.')
        if name == "padding_idx":
            value = _padding(value, self.num_embeddings)
        handle = own_parameters(self).get("weight")
        if isinstance(handle, Handle) and is_entry(handle, name, value):
            take_entry(handle, name, value)
            return
        super().__setattr__(name, value)
        if name in ("weight", "padding_idx"):
            self._note_padding()
        if name in Settings._fields or name == "name":
            self._settings = None

    def _note_padding(self) -> None:
        if isinstance(weight := own_parameters(self).get("weight"), Handle):
            weight.store.padding_idx = self.padding_idx

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and param is not None:
            mark_table(param)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if self._destination is not None:  # As a tensor, it follows `map_location`.
            state["_destination"] = torch.empty(1, device=self._destination)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(marker := state.get("_destination"), Tensor):
            state = state | {"_destination": marker.device if is_gpu(marker.device) else None}
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._mark()

    def _mark(self) -> None:
        if (weight := own_parameters(self).get("weight")) is not None:
            mark_table(weight)
            if is_spread(weight):  # A deep copy is a new table.
                enrol(weight)

    def _apply(self, fn: to_device.Conversion, recurse: bool = True) -> Self:
        """Carry out `.to()` and its relatives."""

        def apply(convert: to_device.Conversion) -> Tensor:
            convert_tensors(self, convert, recurse)
            self._mark()
            return own_parameters(self).get("weight")  # type: ignore[return-value]

        def all_but_rows(tensor: Tensor) -> Tensor:
            # Under pruning or a parametrisation, whatever the module holds makes up its rows.
            is_rows = weight is None or tensor is weight or tensor is weight.grad
            return to_device.keep_on_host(fn, tensor) if is_rows else fn(tensor)

        weight = own_parameters(self).get("weight")
        stays = self.host or isinstance(weight, Handle)
        destination = to_device.destination_after(fn, self._destination) if stays else None
        if isinstance(weight, Handle):
            to_device.convert_handle(fn, weight, self._label())
            with self._without_weight():
                apply(fn)
        elif stays or weight is None:
            apply(all_but_rows if stays else fn)
        else:
            to_device.move(fn, weight, apply)
        self._destination = destination
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.weight, Handle):
            check_saving(self.weight)
            destination.update(entries_of(self.weight, prefix))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        handle = own_parameters(self).get("weight")
        if not isinstance(handle, Handle):
            super()._load_from_state_dict(state_dict, prefix, *args)
            self._mark()
            return
        *_, missing, _, errors = args
        load_entries(handle, state_dict, prefix, missing, errors)
        with self._without_weight():
            super()._load_from_state_dict(state_dict, prefix, *args)

    @contextlib.contextmanager
    def _without_weight(self) -> Iterator[None]:
        """Hide a handle from torch, while it sees to whatever else the module holds."""
        handle, own_parameters(self)["weight"] = own_parameters(self)["weight"], None
        try:
            yield
        finally:
            own_parameters(self)["weight"] = handle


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


# A table, then its ids, offsets and per-sample weights.
Call = tuple[Table, Tensor, Tensor | None, Tensor | None]


def run(calls: Sequence[Call]) -> Sequence[Tensor]:
    """Look up several tables together: by the kernels, or by the operator if a graph records it."""
    if is_compiling():
        # A traced lookup would lose the compact gradient, so it runs between compiled graphs.
        return torch.compiler.disable(_run)(calls)  # type: ignore[no-any-return]
    return _run(calls)


def _run(calls: Sequence[Call]) -> Sequence[Tensor]:
    requests = [table._request(ids, offsets, scales) for table, ids, offsets, scales in calls]
    if is_recorded() or any(r.pairs is not None or source_of(r.weight) for r in requests):
        return record(requests)
    return _run_among_workers(requests) if averaging.by_identity else look_up(requests)


def _run_among_workers(requests: Sequence[Request]) -> list[Tensor]:
    results: dict[Request, Tensor] = {}
    if spread := [request for request in requests if is_spread(request.weight)]:
        results.update(zip(spread, look_up_sharded(spread), strict=True))
    if whole := [request for request in requests if request not in results]:
        results.update(zip(whole, look_up_copies(whole), strict=True))
    return [results[request] for request in requests]


def is_recorded() -> bool:
    """A tracer would see only the allocation of a kernel's result."""
    return torch.compiler.is_exporting() or is_traced()
