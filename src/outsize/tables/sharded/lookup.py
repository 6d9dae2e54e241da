"""Lookups among workers.

A sharded table's distinct rows are fetched from their owners, and pooled here, so every mode gives
the bits that it gives in one process. The copies of an unsharded table must stay equal though a
lookup inserts keys and applies `max_norm`, so every worker does both for the ids of all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.cluster import averaging
from outsize.cluster.collectives import Column, all_to_all, sharing_faults, to_all
from outsize.cluster.membership import size
from outsize.devices.choice import HOST
from outsize.kernels.jobs import ABSENT, PADDING
from outsize.tables.parameter import is_keyed, is_paged, is_spread, store_of
from outsize.tables.placement import Deal, deal, deal_keys
from outsize.tables.request import Request, Settings, outside_error
from outsize.tables.step import lookup
from outsize.tables.step.lookup import pool_with_gradient, prepare
from outsize.tables.step.pool import limit_norms, pool
from outsize.tables.step.resolve import resolve
from outsize.tables.step.transfers import bring_inputs


def look_up_sharded(requests: Sequence[Request]) -> Sequence[Tensor]:
    """Look up sharded tables in two rounds. A bad input on one worker is raised on all."""
    inserting = any(r.inserts and is_keyed(r.weight) for r in requests)
    what = describe("a training lookup in" if inserting else "a lookup in", requests)
    with sharing_faults(what):
        deals = deal_requests(requests)
        twins = [_over_fetched_rows(*pair) for pair in zip(requests, deals, strict=True)]
        tables = resolve(twins)
    columns = [dealt.split(dealt.ids) for dealt in deals]
    columns += [d.split(_sightings(d)) for r, d in zip(requests, deals, strict=True) if _counts(r)]
    own = _own_requests(requests, all_to_all(columns, what))
    answers = iter(all_to_all(_answer(own), f"the answer to {what}"))

    for request, twin, rows, dealt in zip(requests, twins, tables, deals, strict=True):
        torch.cat(tuple(next(answers)), out=rows.matrix)
        if is_keyed(request.weight):
            missing = torch.cat(tuple(next(answers)))
            if missing.any():
                slots = dealt.slots.view(-1)
                twin.row_tensor().masked_fill_(missing[slots], ABSENT)
                if (padding := request.settings.padding_idx) is not None:
                    twin.row_tensor().masked_fill_(dealt.ids[slots] == padding, PADDING)
        twin.weight, twin.fetched, twin.inserts = request.weight, (rows, dealt), request.inserts
    return pool_with_gradient(twins, tables)


def deal_requests(requests: Sequence[Request]) -> list[Deal]:
    """Group each request's distinct ids by their owners. Raise if one is out of range."""
    bring_inputs(requests)
    deals = deal([(r.ids, store_of(r.weight).length) for r in requests], size())
    for request, dealt in zip(requests, deals, strict=True):
        if dealt is None:
            raise outside_error(request)
    return [dealt for dealt in deals if dealt is not None]


def _over_fetched_rows(request: Request, dealt: Deal) -> Request:
    """The same lookup in a table of the distinct rows, which are yet to arrive."""
    settings, weight = request.settings, request.weight
    if settings.padding_idx is not None:
        # The owner of a keyed table reports the padding key as missing instead.
        slots = (dealt.ids == settings.padding_idx).nonzero()
        has_row = len(slots) and not is_keyed(weight)
        settings = settings._replace(padding_idx=int(slots) if has_row else None)
    rows = torch.empty(len(dealt.ids), weight.shape[1], dtype=weight.dtype, device=HOST)
    inputs = dealt.slots, request.offsets, request.scales
    return Request(settings, rows, *inputs, destination=request.destination)


def _counts(request: Request) -> bool:
    """Whether the table must hear of every id, and of how often it comes."""
    return request.inserts and is_keyed(request.weight) and bool(store_of(request.weight).usage)


def _sightings(dealt: Deal) -> Tensor:
    return dealt.slots.view(-1).bincount(minlength=len(dealt.ids))


def _own_requests(requests: Sequence[Request], asked: Sequence[Column]) -> dict[Request, list[int]]:
    """With how many ids each worker sent. `asked` has all their ids, and then any sightings."""
    own, sightings = {}, iter(asked[len(requests) :])
    for request, ids in zip(requests, asked, strict=False):
        own[twin := own_request(request, ids)] = [part.shape[0] for part in ids]
        if _counts(request):
            twin.sightings = torch.cat(tuple(next(sightings)))
    return own


def _answer(asked: dict[Request, list[int]]) -> list[Column]:
    """For each table the rows that each worker asked for, and if it is keyed, which are missing."""
    own = list(asked)
    columns: list[Column] = []
    for (request, counts), rows in zip(asked.items(), pool(own, prepare(own)), strict=True):
        columns.append(rows.split_with_sizes(counts))
        if is_keyed(request.weight):
            columns.append((request.row_tensor() < 0).split_with_sizes(counts))
    return columns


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
    lookup.prepare(list(_own_requests(writing, everyone)))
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
