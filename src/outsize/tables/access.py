"""Read and write rows directly, outside autograd. Nothing here talks to another worker."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.kernels.jobs import ABSENT
from outsize.tables import journal
from outsize.tables.parameter import Handle, draw_seed, rows_of, settle_state, store_of
from outsize.tables.placement import Placement
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows
from outsize.tables.saved import WEIGHT, SavedRows
from outsize.tables.step.pool import pool
from outsize.tables.step.resolve import resolve
from outsize.tables.step.update import Change, Numbers, Piece, private_floats, update
from outsize.tables.stores.base import Store
from outsize.tables.stores.state import StateMemory
from outsize.tables.usage import ADMIT

_CHUNK_ELEMENTS = 1 << 21


def take(request: Request) -> Tensor:
    """Copy out one row for each id. A key without a row gives its initial value."""
    [result] = pool([request], resolve([request]))
    if isinstance(request.weight, Handle):
        absent = (request.row_tensor() == ABSENT).view(request.shape)
        keys = request.ids[absent].long()
        fresh = result.new_empty(len(keys), result.shape[-1])
        request.weight.store.initial.fill(Rows(fresh, None, keys))
        result[absent] = fresh
    return result


def put(request: Request, values: Tensor) -> None:
    """Overwrite one row for each id. Of an id's duplicates, the last wins."""
    values = one_per_id(request, values).to(request.weight.dtype)
    request.sightings = ADMIT
    [rows] = resolve([request])
    distinct, places = request.row_tensor().unique(return_inverse=True)
    rows.matrix.data[distinct] = values[last_positions(places, len(distinct))]
    journal.note_places(request.weight, distinct, raises_version=True)
    torch.autograd.graph.increment_version(request.weight)


def remove(request: Request) -> None:
    """Take keys out of a keyed table. Those that it lacks are passed over."""
    keys = np.unique(request.ids.numpy(force=True)).astype(np.int64)
    settle_state(request.weight)
    store_of(request.weight).remove(keys)
    journal.note(request.weight, lambda: keys, raises_version=True)
    torch.autograd.graph.increment_version(request.weight)


def last_positions(places: Tensor, count: int) -> Tensor:
    """Where each of the numbers below `count` last appears in `places`."""
    positions = torch.arange(len(places), device=places.device)
    return places.new_zeros(count).scatter_reduce_(0, places, positions, "amax")


def rounding_seed(weight: Tensor) -> int:
    """A seed for stochastic rounding. Float32 needs none, and so draws nothing."""
    return 0 if weight.dtype == torch.float32 else draw_seed()


def add(request: Request, values: Tensor, seed: int | None = None) -> None:
    """Add to one row for each id. An id's duplicates are summed, and rounded once."""
    # A copy, because the values may be rows of this very table.
    values = private_floats(one_per_id(request, values))
    request.sightings = ADMIT
    [rows] = resolve([request])
    piece = Piece.of_rows(request.row_tensor(), values, rows.count)
    seed = rounding_seed(request.weight) if seed is None else seed
    update([Change("sgd", rows, [piece], seed, (), Numbers(rate=-1.0))])
    journal.note_places(request.weight, request.row_tensor(), raises_version=True)
    torch.autograd.graph.increment_version(request.weight)


def end_step(stepped: Sequence[tuple[Tensor, Store, Sequence[Piece]]]) -> None:
    """After an optimizer's `update` of these weights: tell autograd and any journal, and evict."""
    if journal.open_journals:
        for weight, _, pieces in stepped:
            places = (piece.row_tensor() for piece in pieces)
            journal.note_places(weight, *places, raises_version=True)
    torch.autograd.graph.increment_version([weight for weight, _, _ in stepped])
    for weight, store, _ in stepped:
        if store.usage and (evicted := store.end_step()) is not None:
            journal.note(weight, evicted.copy)


def one_per_id(request: Request, values: Tensor) -> Tensor:
    """Check that `values` has a row for each id, and return it as a matrix beside the table."""
    shape = (*request.shape, request.weight.shape[1])
    if not isinstance(values, Tensor) or values.shape != shape:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise request.error(f"rows must be a tensor of shape {shape}, one row per id, not {found}.")
    return values.detach().to(request.weight.device).reshape(-1, shape[-1])


class Share(NamedTuple):
    """What this worker holds of a table. It is valid until the table next grows.

    Row `i` of an optimizer's state belongs to `matrix[i]`.
    """

    matrix: Tensor  # a view, which may be written to
    keys: Tensor | None  # of each row, if the table is keyed
    placement: Placement  # worker 0 of 1 if every worker holds the whole table

    def ids(self, start: int = 0, stop: int | None = None) -> Tensor:
        """The ids of `matrix[start:stop]`."""
        if self.keys is not None:
            return self.keys[start:stop].clone()
        ids = self.placement.ids(len(self.matrix))[start:stop]
        return torch.arange(len(ids), device="cpu") * ids.step + ids.start


def share_of(weight: Tensor) -> Share:
    """The rows that this worker holds in memory."""
    store = store_of(weight)
    return Share(store.matrix(), store.rows().keys, store.here)


def places_of(weight: Tensor, ids: Tensor) -> Tensor:
    """Where this worker's rows of `ids` lie, or `ABSENT`. That holds until the next lookup."""
    resolve([request := Request(Settings("a table"), weight, ids)])
    return request.row_tensor()


def begin_loading(weight: Tensor) -> None:
    """Drop the gradient, which refers to rows by their old places, and tell autograd."""
    weight.grad = None
    torch.autograd.graph.increment_version(weight)


def load_table(
    weight: Tensor, shares: Sequence[SavedRows], folder: Path, wanted: Iterable[str] = ()
) -> dict[str, StateMemory]:
    """Fill any table from the `shares` that any number of workers saved of any kind of table.

    Their segments lie in `folder`. Return the `wanted` optimizer state, unless the store keeps it.
    """
    store = store_of(weight)
    shares = [share for share in shares if share.placement == store.here] or shares
    saved = {column.name: column for share in shares for column in share.layout}
    own = saved[WEIGHT]._replace(dtype=str(weight.dtype).removeprefix("torch."))
    begin_loading(weight)
    return store.load(folder, shares, (own, *(saved[name] for name in wanted if name in saved)))


def load_in_chunks(
    weight: Tensor, ids: Tensor | None, values: Tensor, used: Tensor | None = None
) -> None:
    """`load_rows` for more rows than a paged table may hold at once. Without `ids`, all of them.

    `used` is the column `USED` of a bounded table.
    """
    step = max(min(rows_of(weight).count // 2, _CHUNK_ELEMENTS // values.shape[1]), 1)
    for start in range(0, len(values), step):
        some = values.detach()[start : start + step]
        numbers = torch.arange(start, start + len(some), device="cpu")
        kept, places = load_rows(weight, numbers if ids is None else ids[numbers], some)
        if used is not None:
            store_of(weight).note_used(places.numpy(), used[numbers][kept].numpy())


def load_rows(weight: Tensor, ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Write those of the rows that belong on this worker. New keys are appended in order.

    `ids` are distinct and int64. Return the mask of those that were kept, and their places in
    `matrix`, so that optimizer state follows by `state[places] = saved[kept]`.
    """
    if values.shape != (len(ids), weight.shape[1]):
        raise ArgumentError(
            f"expected {len(ids)} rows of {weight.shape[1]}, but found {tuple(values.shape)}."
        )
    store, ids = store_of(weight), ids.cpu()
    kept = store.owns(ids)
    if store.is_spread:
        ids, values = ids[kept], values[kept]
        if not store.is_keyed and not store.is_paged:
            ids = store.here.places(ids)
    request = Request(Settings("the loaded table"), weight, ids, inserts=True)
    put(request, values)
    return kept, request.row_tensor()
