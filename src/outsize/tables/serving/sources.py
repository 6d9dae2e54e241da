"""How a graph's lookups reach rows that are not in one tensor: its weight is a stand-in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from outsize.devices.choice import HOST
from outsize.tables.request import Request
from outsize.tables.resolving import resolve
from outsize.tables.rows import Rows, readable
from outsize.tables.serving.verified import probed_slots, verifier_of

_SOURCE = "_outsize_source"


class Plan(NamedTuple):
    """Resolve `requests` and call `redirect`. The first request then points into `rows`."""

    requests: list[Request]
    rows: Rows
    redirect: Callable[[], None]


class Source(Protocol):
    shape: tuple[int, int]
    dtype: torch.dtype

    def plan(self, request: Request) -> Plan: ...


def stand_in(source: Source) -> nn.Parameter:
    """A weight of one element. Without its source a lookup refuses it, as it is not contiguous."""
    zero = torch.zeros(1, 1, dtype=source.dtype, device=HOST)
    weight = nn.Parameter(zero.expand(source.shape), requires_grad=False)
    setattr(weight, _SOURCE, source)
    return weight


def source_of(weight: Tensor) -> Source | None:
    return getattr(weight, _SOURCE, None)


def resolve_served(requests: Sequence[Request]) -> tuple[list[Request], list[Rows]]:
    """The requests to pool in place of these, resolved in one launch, and the rows of each."""
    for request in requests:
        if request.pairs is not None and (verify := verifier_of(request.pairs)):
            verify(probed_slots(readable(request.ids), len(request.pairs)))
    plans = {r: source.plan(r) for r in requests if (source := source_of(r.weight))}
    pooled = [plans[r].requests[0] if r in plans else r for r in requests]
    tables = resolve([*pooled, *(r for plan in plans.values() for r in plan.requests[1:])])
    for plan in plans.values():
        plan.redirect()
    pairs = zip(requests, tables, strict=False)
    tables = [plans[r].rows if r in plans else rows for r, rows in pairs]
    for request, rows in zip(pooled, tables, strict=True):
        if verify := verifier_of(rows.matrix):
            verify(request.row_tensor().numpy())
    return pooled, tables
