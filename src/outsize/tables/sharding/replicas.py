"""Keep the copies of an unsharded table equal through lookups that write to it.

A lookup inserts keys, and applies `max_norm` to rows. Every worker does both for the ids of all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.kernels.jobs import ABSENT
from outsize.tables import lookup
from outsize.tables.crossing import bring_inputs
from outsize.tables.handle import is_keyed
from outsize.tables.pooling import limit_norms, pool
from outsize.tables.request import Request
from outsize.tables.resolving import resolve
from outsize.tables.sharding import members
from outsize.tables.sharding.dealing import deal_keys
from outsize.tables.sharding.fetching import own_request
from outsize.tables.sharding.rounds import all_to_all, describe, sharing_faults, to_all


def look_up(requests: Sequence[Request]) -> Sequence[Tensor]:
    writing = [r for r in requests if id(r.weight) in members.by_identity and _writes(r)]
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
    everyone = all_to_all([to_all(ids) for ids in written], what)
    lookup.prepare([own_request(*pair) for pair in zip(writing, everyone, strict=True)])
    for request in writing:  # A second limit could change a row's last bit on this worker alone.
        request.settings = request.settings._replace(max_norm=None)
    return lookup.look_up(requests)


def _writes(request: Request) -> bool:
    return request.settings.max_norm is not None or (request.inserts and is_keyed(request.weight))


def _written_ids(requests: Sequence[Request]) -> list[Tensor]:
    probes = [Request(r.settings, r.weight, r.ids, r.offsets) for r in requests]
    resolve(probes)
    found = []
    for probe in probes:
        ids = probe.ids.reshape(-1)
        if probe.settings.max_norm is None:
            ids = ids[probe.row_tensor() == ABSENT]
        found.append(deal_keys(ids).ids if len(ids) else ids.cpu().long())
    return found
