"""Send lookups to the kernels, or to the operator if something is recording a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.tables.handle import is_spread
from outsize.tables.lookup import look_up
from outsize.tables.operator import record
from outsize.tables.request import Request
from outsize.tables.serving.sources import source_of
from outsize.tables.sharding import fetching, members, replicas
from outsize.tables.table import Table

# A table, then its ids, offsets and per-sample weights.
Call = tuple[Table, Tensor, Tensor | None, Tensor | None]

_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
# Torch is removing TorchScript, and lookups must outlast it.
_is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)


def run(calls: Sequence[Call]) -> Sequence[Tensor]:
    # Under Dynamo, torch 2.11 answers `is_exporting()` with True whether it exports or compiles.
    exporting = getattr(torch.compiler, "_is_exporting_flag", False)
    if torch.compiler.is_dynamo_compiling() and not exporting:
        # A traced lookup would lose the compact gradient, so it runs between compiled graphs.
        return torch.compiler.disable(_run)(calls)  # type: ignore[no-any-return]
    return _run(calls)


def _run(calls: Sequence[Call]) -> Sequence[Tensor]:
    requests = [table._request(ids, offsets, scales) for table, ids, offsets, scales in calls]
    if is_recorded() or any(r.pairs is not None or source_of(r.weight) for r in requests):
        return record(requests)
    return _run_among_workers(requests) if members.by_identity else look_up(requests)


def _run_among_workers(requests: Sequence[Request]) -> list[Tensor]:
    results: dict[Request, Tensor] = {}
    if spread := [request for request in requests if is_spread(request.weight)]:
        results.update(zip(spread, fetching.look_up(spread), strict=True))
    if whole := [request for request in requests if request not in results]:
        results.update(zip(whole, replicas.look_up(whole), strict=True))
    return [results[request] for request in requests]


def is_recorded() -> bool:
    """A tracer would see only the allocation of a kernel's result."""
    if torch.compiler.is_exporting() or _is_jit_tracing():
        return True
    return any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
