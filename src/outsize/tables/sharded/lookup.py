"""Lookups among workers.

The owners of a sharded table's rows answer `orders` with rows or with sums, which are then pooled
here. The copies of an unsharded table must stay equal though a lookup inserts keys and applies
`max_norm`, so every worker does both for the ids of all.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from outsize.cluster import averaging
from outsize.cluster.collectives import (
    Column,
    all_to_all,
    floats_for,
    send_messages,
    sharing_faults,
    to_all,
)
from outsize.cluster.membership import rank, size
from outsize.devices.choice import HOST
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import ABSENT
from outsize.kernels.launch import Work, launch
from outsize.tables.parameter import is_keyed, is_paged, is_spread, rows_of, store_of
from outsize.tables.placement import Deal, Order, deal, deal_keys
from outsize.tables.request import Request, Settings, outside_error
from outsize.tables.rows import Rows
from outsize.tables.sharded.orders import (
    Received,
    check_orders,
    damage,
    find_rows,
    may_lack_rows,
    needs_resolving,
    read_messages,
    request_for,
    write_message,
    write_orders,
)
from outsize.tables.step import lookup
from outsize.tables.step.lookup import pool_with_gradient
from outsize.tables.step.pool import limit_norms, pool
from outsize.tables.step.resolve import resolve
from outsize.tables.step.transfers import bring_inputs

_PART = 1 << 17  # elements that an owner's thread pools at a time


def look_up_sharded(requests: Sequence[Request]) -> Sequence[Tensor]:
    """Look up sharded tables in two rounds. A bad input on one worker is raised on all."""
    inserting = any(r.inserts and is_keyed(r.weight) for r in requests)
    what = describe("a training lookup in" if inserting else "a lookup in", requests)
    if inserting and (resting := [r for r in requests if is_keyed(r.weight) and not r.inserts]):
        what += describe(", and in eval mode in", resting)
    with sharing_faults(what):
        orders = write_orders(requests)
    columns: list[Column] = [
        [write_message([(n, 0, own[w]) for n, own in enumerate(orders)]) for w in range(size())]
    ]
    for request, own in zip(requests, orders, strict=True):
        if _counts(request):
            slots, sizes = request.row_tensor(), [order.size for order in own]
            columns.append(slots[slots >= 0].bincount(minlength=sum(sizes)).split_with_sizes(sizes))
    messages, *sightings = all_to_all(columns, what)
    asked = list(read_messages(messages).values())
    _holders = _find_asked_rows(requests, asked, iter(sightings))
    fetched = _fetch(requests, orders, asked, f"the answer to {what}")
    results = list(pool_with_gradient(requests, fetched))
    for number, (request, rows) in enumerate(zip(requests, fetched, strict=True)):
        if rows.dtype is not request.weight.dtype:  # Sums are rounded only once they are whole.
            results[number] = results[number].to(request.weight.dtype)
    return results


def _find_asked_rows(
    requests: Sequence[Request], asked: Sequence[Sequence[Received]], sightings: Iterator[Column]
) -> list[Request]:
    own = {}
    for request, orders in zip(requests, asked, strict=True):
        if needs_resolving(request.settings, store_of(request.weight)):
            twin = request_for(request.settings, request.weight, orders, inserts=request.inserts)
            if _counts(request):
                twin.sightings = torch.cat(tuple(next(sightings)))
            own[twin] = orders
    find_rows(own)
    return list(own)


def _fetch(
    requests: Sequence[Request],
    orders: Sequence[Sequence[Order]],
    asked: Sequence[Sequence[Received]],
    what: str,
) -> list[Rows]:
    """Answer every worker's orders, and return the answers to this one's, table by table.

    It pools for the others first, and for itself while those answers travel.
    """
    me, tables = rank(), [rows_of(request.weight) for request in requests]
    check_orders(zip(tables, asked, strict=True))
    fetched, spans = [], []
    for request, table, own in zip(requests, tables, orders, strict=True):
        counts = [order.answers for order in own]
        dtype = torch.float32 if any(order.sums for order in own) else table.dtype
        rows = Rows(torch.empty(sum(counts), table.width, dtype=dtype, device=HOST))
        request.fetched = rows, own
        fetched.append(rows)
        start, row_bytes = rows.address, table.width * dtype.itemsize
        for count in counts:
            spans.append((start, count * row_bytes))
            start += count * row_bytes
    unsure = [n for n, r in enumerate(requests) if may_lack_rows(r, store_of(r.weight))]

    messages, jobs = [], []
    for worker, received in enumerate(zip(*asked, strict=True)):
        sizes = [] if worker == me else list(map(_answer_bytes, tables, received))
        answer = floats_for(worker, sum(sizes) // 4)
        start = answer.data_ptr()
        for table, order, nbytes in zip(tables, received, sizes, strict=False):
            jobs.append((table, order, start))
            start += nbytes
        messages.append([*[received[number].ids() < 0 for number in unsure], answer])
    _pool_orders(jobs)
    jobs = [(t, o[me], s[0]) for t, o, s in zip(tables, asked, spans[me :: size()], strict=True)]
    arrived = send_messages(messages, what, meanwhile=lambda: _pool_orders(jobs), borrows=True)

    for worker, (*_, answer) in enumerate(arrived):
        start = answer.data_ptr()
        end = start + answer.nbytes
        for target, nbytes in spans[worker :: size()] if worker != me else ():
            if start + nbytes > end:
                raise damage(worker)
            ctypes.memmove(target, start, nbytes)
            start += _whole_words(nbytes)
    for place, number in enumerate(unsure):
        if (missing := torch.cat([message[place] for message in arrived])).any():
            slots = requests[number].row_tensor()
            slots.masked_fill_(missing[slots] & (slots >= 0), ABSENT)
    return fetched


def _answer_bytes(table: Rows, order: Received) -> int:
    return _whole_words(table.width * (4 * order.sums or table.dtype.itemsize * order.size))


def _whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


def _pool_orders(jobs: Sequence[tuple[Rows, Received, int]]) -> None:
    """Write the answer to each order at its address."""
    launches: defaultdict[Kernel, list[Work]] = defaultdict(list)
    elements = 0
    for table, order, target in jobs:
        widens, bags = order.sums and table.dtype is not torch.float32, order.sums or order.size
        scales = 0 if order.scales is None else order.scales.data_ptr()
        job = table.address, order.rows, order.bounds, 1, bags, scales, 0, target, 0  # a `Pool`
        parts = min(order.size * table.width // _PART + 1, bags)
        launches[table.kernel("pool_wide" if widens else "pool")].append((job, parts))
        elements += order.size * table.width
    for kernel, work in launches.items():
        launch(kernel, work, parallel=elements > _PART)


def deal_requests(requests: Sequence[Request]) -> list[Deal]:
    """Group each request's distinct ids by their owners. Raise if one is out of range."""
    bring_inputs(requests)
    deals = deal([(r.ids, store_of(r.weight).length) for r in requests], size())
    for request, dealt in zip(requests, deals, strict=True):
        if dealt is None:
            raise outside_error(request)
    return [dealt for dealt in deals if dealt is not None]


def _counts(request: Request) -> bool:
    """Whether the table must hear of every id, and of how often it comes."""
    return request.inserts and is_keyed(request.weight) and bool(store_of(request.weight).usage)


def _sightings(dealt: Deal) -> Tensor:
    return dealt.slots.view(-1).bincount(minlength=len(dealt.ids))


def _own_requests(requests: Sequence[Request], asked: Sequence[Column]) -> list[Request]:
    """`asked` has the ids of all workers for each table, and then any sightings."""
    own, sightings = [], iter(asked[len(requests) :])
    for request, ids in zip(requests, asked, strict=False):
        own.append(twin := own_request(request, ids))
        if _counts(request):
            twin.sightings = torch.cat(tuple(next(sightings)))
    return own


def own_request(request: Request, ids: Column) -> Request:
    """One row for each id that any worker sent, from the rows that are here."""
    given, weight = request.settings, request.weight
    settings = Settings(
        given.label, None, False, given.padding_idx, given.max_norm, given.norm_type
    )
    return Request(settings, weight, own_ids(weight, ids), inserts=request.inserts)


def own_ids(weight: Tensor, ids: Column) -> Tensor:
    """Join ids that belong here, and number them as this worker's store does."""
    joined = torch.cat(tuple(ids))
    if is_spread(weight) and not is_keyed(weight) and not is_paged(weight):
        return store_of(weight).here.places(joined)
    return joined


def look_up_copies(requests: Sequence[Request]) -> Sequence[Tensor]:
    """Look up unsharded tables. That takes a round only if it may write to one."""
    writing = [r for r in requests if id(r.weight) in averaging.by_identity and _writes(r)]
    if not writing:
        return lookup.look_up(requests)
    bring_inputs(requests)
    if not torch.is_grad_enabled() and not any(request.inserts for request in requests):
        # Evaluation limits copies of the rows, so that one worker may do it alone.
        tables = [
            rows if r.settings.max_norm is None else limit_norms(r, rows, in_place=False)
            for r, rows in zip(requests, resolve(requests), strict=True)
        ]
        return pool(requests, tables)

    what = describe("a training lookup in", writing)
    with sharing_faults(what):
        written = _written_ids(writing)
    everyone = all_to_all([to_all(column) for column in written], what)
    lookup.prepare(_own_requests(writing, everyone))
    for request in writing:  # A second limit could change a row's last bit on this worker alone.
        request.settings, request.sightings = request.settings._replace(max_norm=None), 0
    return lookup.look_up(requests)


def _writes(request: Request) -> bool:
    return request.settings.max_norm is not None or (request.inserts and is_keyed(request.weight))


def _written_ids(requests: Sequence[Request]) -> list[Tensor]:
    """Of each table, and then the sightings of those that count them."""
    probes = [Request(r.settings, r.weight, r.ids, r.offsets) for r in requests]
    resolve(probes)
    found, sightings = [], []
    for request, probe in zip(requests, probes, strict=True):
        ids = probe.ids.reshape(-1)
        if probe.settings.max_norm is None and not _counts(request):
            ids = ids[probe.row_tensor() == ABSENT]
        dealt = deal_keys(ids) if len(ids) else None
        found.append(dealt.ids if dealt else ids.cpu().long())
        if _counts(request):
            sightings.append(_sightings(dealt) if dealt else found[-1])
    return found + sightings


def describe(action: str, requests: Sequence[Request]) -> str:
    """Name a round, so that workers which reach different tables are told so."""
    return f"{action} {', '.join([round_name(r.settings.label, r.weight) for r in requests])}"


def round_name(label: str, weight: Tensor) -> str:
    """How rounds refer to a table, alike on every worker."""
    return f"{label} #{averaging.by_identity[id(weight)].number}"
