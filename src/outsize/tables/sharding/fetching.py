"""Look up sharded tables: fetch each distinct row from its owner, and pool the rows here.

Since pooling is local, every mode gives the bits that it gives in one process.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.cluster.membership import size
from outsize.devices.choice import HOST
from outsize.kernels.jobs import ABSENT, PADDING
from outsize.tables.crossing import bring_inputs
from outsize.tables.handle import is_keyed, is_paged, is_spread, store_of
from outsize.tables.lookup import pool_with_gradient, prepare
from outsize.tables.placement import Deal
from outsize.tables.pooling import pool
from outsize.tables.request import Request, Settings
from outsize.tables.resolving import outside_error, resolve
from outsize.tables.sharding.dealing import deal
from outsize.tables.sharding.rounds import Column, all_to_all, describe, sharing_faults


def look_up(requests: Sequence[Request]) -> Sequence[Tensor]:
    inserting = any(r.inserts and is_keyed(r.weight) for r in requests)
    what = describe("a training lookup in" if inserting else "a lookup in", requests)
    with sharing_faults(what):
        deals = deal_requests(requests)
        twins = [_over_fetched_rows(*pair) for pair in zip(requests, deals, strict=True)]
        tables = resolve(twins)
    asked = all_to_all([dealt.split(dealt.ids) for dealt in deals], what)
    answers = iter(all_to_all(_answer(requests, asked), f"the answer to {what}"))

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


def _answer(requests: Sequence[Request], asked: Sequence[Column]) -> list[Column]:
    """For each table the rows that each worker asked for, and if it is keyed, which are missing."""
    own = [own_request(request, ids) for request, ids in zip(requests, asked, strict=True)]
    columns: list[Column] = []
    for request, ids, rows in zip(own, asked, pool(own, prepare(own)), strict=True):
        counts = [part.shape[0] for part in ids]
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
        return joined.div_(size(), rounding_mode="trunc")
    return joined
