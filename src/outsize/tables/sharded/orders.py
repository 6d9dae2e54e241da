"""What a worker asks of the owners of a sharded table's rows, and how an owner reads that.

An order lists ids. Without bags they are distinct, and the answer has a row for each. With bags the
owner pools them, and the answer has a sum for each bag. A gradient travels with the same order, and
has a row for each row of the answer. So an owner remembers nothing between the two.

One message holds the orders for all tables, which kernels read where they lie.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.cluster.membership import rank, size
from outsize.devices.choice import HOST
from outsize.errors import ClusterError
from outsize.kernels import jobs
from outsize.kernels.catalog import Kernel
from outsize.kernels.launch import Work, launch
from outsize.tables.parameter import store_of
from outsize.tables.placement import Order
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows, address, readable
from outsize.tables.step.lookup import prepare
from outsize.tables.step.resolve import check_flags
from outsize.tables.step.transfers import bring_inputs
from outsize.tables.step.update import private_floats
from outsize.tables.stores.base import Store

_ORDER, _RESOLVE = Kernel("order"), Kernel("resolve")
_WORTH_THREADS = 8192  # ids
_ENTRY_WORDS = 5


def may_sum(request: Request, store: Store) -> bool:
    """Whether the asker can do without the rows themselves."""
    settings, scales = request.settings, request.scales
    if settings.mode not in ("sum", "mean") or _fetches_padding(settings, store):
        return False
    if scales is not None and scales.requires_grad and torch.is_grad_enabled():
        return False
    return not may_lack_rows(request, store)


def may_lack_rows(request: Request, store: Store) -> bool:
    """Whether only a key's owner can tell if it counts in a mean, and has a gradient."""
    return store.is_keyed and (not request.inserts or store.usage is not None)


def _fetches_padding(settings: Settings, store: Store) -> bool:
    """torch's Embedding returns the padding row, and `max_norm` limits it even in a bag."""
    needs_row = settings.mode is None or settings.max_norm is not None
    return settings.padding_idx is not None and needs_row and not store.is_keyed


def write_orders(requests: Sequence[Request]) -> list[list[Order]]:
    """For each request, an order for each worker. Raise if an id or an offset is bad.

    Each request becomes a resolved one in the rows that will answer its orders, worker by worker.
    """
    bring_inputs(requests)
    workers = size()
    shift = workers.bit_length() - 1 if workers.bit_count() == 1 else -1
    counts = [r.count for r in requests]
    bags = [r.count if r.settings.mode is None else r.shape[0] for r in requests]
    heads = 3 * workers * len(requests)
    total = heads + 4 * sum(counts) + sum(bags) + (2 * workers + 3) * len(requests)
    memory = torch.empty(total, dtype=torch.int64, device=HOST)
    is_parallel = sum(counts) > _WORTH_THREADS and torch.get_num_threads() > 1
    spaces = [7 * count + 5 * workers + 2 for count in counts]
    scratch = np.empty(sum(spaces) if is_parallel else max(spaces), np.int64)
    base, space, start = memory.data_ptr(), scratch.ctypes.data, heads
    work: list[Work] = []
    alive, firsts = [], []
    for number, (request, count) in enumerate(zip(requests, counts, strict=True)):
        settings, store = request.settings, store_of(request.weight)
        request.place(memory, base, start)
        shares = start + count + bags[number] + 1
        firsts.append(first := shares + (count + 1) // 2)
        start += 4 * count + bags[number] + 2 * workers + 3
        ids, scales, sums = readable(request.ids), None, may_sum(request, store)
        if is_strided := not ids.is_contiguous():
            ids = ids.reshape(-1)
        if sums and request.scales is not None:
            scales = private_floats(request.scales)
        given = (0, 0, 0, 0)
        if (offsets := request.offsets) is not None:
            item = (offsets := readable(offsets)).itemsize
            given = offsets.data_ptr(), item, offsets.stride(0) * item, len(offsets)
        alive.append((ids, offsets, scales))
        job = jobs.Order(
            ids.data_ptr(),
            ids.itemsize,
            ids.itemsize * (ids.stride(0) if is_strided else 1),
            count,
            *given,
            bags[number],
            request.length if offsets is None else -1,
            address(scales),
            -1 if store.length is None else store.length,
            settings.padding_idx is not None and not _fetches_padding(settings, store),
            settings.padding_idx or 0,
            workers,
            0 if store.is_keyed or store.is_paged else shift,
            sums,
            request.weight.shape[1],
            request.weight.dtype.itemsize,
            request.rows,
            request.rows + 8 * count,
            base + 8 * shares if settings.mode == "mean" else 0,
            base + 24 * workers * number,
            base + 8 * first,
            space,
        )
        work.append((job, 1))
        space += 8 * spaces[number] * is_parallel
    found = launch(_ORDER, work, parallel=is_parallel)
    check_flags(requests, found)

    words, result = memory.numpy(), []
    listed = words[:heads].reshape(-1, workers, 3).tolist()
    for request, flags, first, own in zip(requests, found, firsts, listed, strict=True):
        if flags & jobs.SUMMED:
            _pool_sums_instead(request, first)
        elif (padding := request.settings.padding_idx) is not None:
            _mark_padding(request, padding)
        orders = []
        for count, sums, length in own:
            orders.append(Order(words[first : first + length], count, sums))
            first += length
        result.append(orders)
    return result


def _pool_sums_instead(request: Request, first: int) -> None:
    """The owners apply any weights. What is left of a mean is a weight for each sum."""
    request.bounds, request.scales = request.rows + 8 * request.count, None
    if request.settings.mode == "mean":
        request.settings = request.settings._replace(mode="sum")
        request.scales = request.memory[first - (request.count + 1) // 2 : first].view(
            torch.float32
        )


def _mark_padding(request: Request, padding: int) -> None:
    settings = request.settings
    if _fetches_padding(settings, store_of(request.weight)):
        slots, is_padding = request.row_tensor(), request.ids.reshape(-1) == padding
        if settings.mode is not None:
            slots.masked_fill_(is_padding, jobs.PADDING)
        else:
            found = slots[is_padding]
            request.settings = settings._replace(padding_idx=int(found[0]) if len(found) else None)


def write_message(entries: Sequence[tuple[int, int, Order]]) -> Tensor:
    """Join orders, each after the number of its table and where its values start, if it has any."""
    head = [len(entries)]
    for table, offset, order in entries:
        head += (table, offset, order.size, order.sums, len(order.words))
    return torch.from_numpy(np.concatenate([head, *[order.words for _, _, order in entries]]))


class Received(NamedTuple):
    """An order within a message."""

    worker: int
    table: int
    offset: int
    size: int
    sums: int
    message: Tensor
    start: int
    rows: int  # the address of the ids, or after `find_rows` of their places
    bounds: int
    scales: Tensor | None

    def ids(self) -> Tensor:
        return self.message[self.start : self.start + self.size]


def read_messages(messages: Iterable[Tensor]) -> dict[int, list[Received]]:
    """The orders in every worker's message, by the number of their table."""
    found: dict[int, list[Received]] = {}
    for worker, message in enumerate(messages):
        words, base = message.numpy(), message.data_ptr()
        start = 1 + _ENTRY_WORDS * int(words[0])
        for table, offset, count, sums, length in words[1:start].reshape(-1, _ENTRY_WORDS).tolist():
            rows, scales, bare = base + 8 * start, None, count + sums + (sums > 0)
            is_whole = length in (bare, bare + (count + 1) // 2) and start + length <= len(words)
            if not is_whole or count < 0 or sums < 0:
                raise damage(worker)
            if length > bare:
                scales = message[start + bare : start + length].view(torch.float32)
            bounds = rows + 8 * count if sums else 0
            order = Received(
                worker, table, offset, count, sums, message, start, rows, bounds, scales
            )
            found.setdefault(table, []).append(order)
            start += length
    return found


def damage(worker: int) -> ClusterError:
    return ClusterError(f"a message from worker {worker} does not fit the sharded table it is for.")


def check_orders(tables: Iterable[tuple[Rows, Sequence[Received]]]) -> None:
    """After `find_rows`. Kernels trust places and bounds, and these came over a network."""
    me, work, sources = rank(), [], []
    for rows, orders in tables:
        for order in orders:
            if order.worker != me:
                ids = order.rows, 8, 8, order.size, rows.count, 0, 0, 0, 0, order.rows
                bags = order.bounds, 8, 8, order.sums + 1, order.sums, order.bounds
                work.append((ids + bags, 1))  # a `jobs.Resolve` in place
                sources.append((order.worker, rows.pairs is not None))
    for flags, (worker, is_indexed) in zip(launch(_RESOLVE, work), sources, strict=True):
        if flags & jobs.BAD_OFFSETS or (flags and not is_indexed):
            raise damage(worker)


def needs_resolving(settings: Settings, store: Store) -> bool:
    """If not, the ids in an order are places already."""
    return store.is_keyed or store.is_paged or settings.max_norm is not None


def request_for(
    settings: Settings, weight: Tensor, orders: Sequence[Received], *, inserts: bool
) -> Request:
    """One row for each id of all the orders."""
    own = Settings(settings.label, max_norm=settings.max_norm, norm_type=settings.norm_type)
    return Request(own, weight, torch.cat([order.ids() for order in orders]), inserts=inserts)


def find_rows(requests: dict[Request, Sequence[Received]]) -> list[Rows]:
    """Turn the orders' ids into places, which hold for as long as the requests live."""
    tables = prepare(list(requests)) if requests else []
    for request, orders in requests.items():
        places = request.row_tensor().split_with_sizes([order.size for order in orders])
        for order, own in zip(orders, places, strict=True):
            order.ids().copy_(own)
    return tables
