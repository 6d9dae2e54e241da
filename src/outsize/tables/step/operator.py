"""`outsize::lookup`, the operator that stands for table lookups in an exported graph.

Bundles store it by name, so its schema and its `layout` are a file format. `layout` is JSON: for
each table, its settings and the roles of the tensors that it takes, in order, from `tensors`.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from outsize.errors import BundleError, UnsupportedError
from outsize.tables.index import probed_slots
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows, readable
from outsize.tables.step.pool import limit_norms, pool
from outsize.tables.step.resolve import resolve
from outsize.tables.step.transfers import bring_inputs
from outsize.tables.stores.read_only import source_of, verifier_of

_T = TypeVar("_T")
_ROLES = ("weight", "pairs", "ids", "offsets", "scales")
_TABLES_IN_A_CALL = 256  # Torch saves and loads a call in the square of its number of tensors.


def record(requests: Sequence[Request]) -> list[Tensor]:
    """Perform the requests through the operator, so that an export sees them."""
    starts = range(0, len(requests), _TABLES_IN_A_CALL)
    return [result for at in starts for result in _call(requests[at : at + _TABLES_IN_A_CALL])]


def _call(requests: Sequence[Request]) -> list[Tensor]:
    tensors, layout = [], []
    for request in requests:
        roles = [role for role in _ROLES if getattr(request, role) is not None]
        tensors += [getattr(request, role) for role in roles]
        layout.append({"settings": request.settings._asdict(), "tensors": roles})
    results: list[Tensor] = torch.ops.outsize.lookup(tensors, json.dumps(layout))
    return [
        result if request.destination is None else result.to(request.destination)
        for request, result in zip(requests, results, strict=True)
    ]


@functools.lru_cache(maxsize=1024)
def _parse(layout: str) -> list[tuple[Settings, list[str]]]:
    return [(Settings(**table["settings"]), table["tensors"]) for table in json.loads(layout)]


def _requests(tensors: list[Tensor], layout: str) -> list[Request]:
    remaining = iter(tensors)
    return [
        Request(settings, **dict(zip(roles, remaining, strict=False)))  # type: ignore[arg-type]
        for settings, roles in _parse(layout)
    ]


def _check_index(request: Request, pairs: Tensor) -> None:
    size = pairs.shape[0] if pairs.dim() == 2 and pairs.shape[1] == 2 else 0
    if not (pairs.is_cpu and request.weight.is_cpu):
        raise UnsupportedError(
            f"{request.settings.label}: a keyed table's rows and index must stay on the host. "
            "Load the model with outsize.bundles.load(path, device=...)."
        )
    if size.bit_count() != 1 or pairs.dtype != torch.int64 or not pairs.is_contiguous():
        raise BundleError(
            f"{request.settings.label}: its index must hold a power of two of int64 pairs, "
            f"but has shape {tuple(pairs.shape)} and dtype {pairs.dtype}."
        )


def look_up(tensors: list[Tensor], layout: str, destination: torch.device | None) -> list[Tensor]:
    """What the operator does. Tables on the host send their results to any `destination`."""
    requests = _requests(tensors, layout)
    bring_inputs(requests)
    for request in requests:
        if request.pairs is not None:
            _check_index(request, request.pairs)
    requests, resolved = resolve_served(requests)
    tables = [
        rows if request.settings.max_norm is None else limit_norms(request, rows, in_place=False)
        for request, rows in zip(requests, resolved, strict=True)
    ]
    if destination is not None:
        for request in requests:
            request.send_to(destination)
    results = pool(requests, tables)
    for place, request in enumerate(requests):
        if results[place].dtype is not request.weight.dtype:  # Packed rows give float32.
            results[place] = results[place].to(request.weight.dtype)
    return results


@torch.library.custom_op("outsize::lookup", mutates_args=())
def _lookup(tensors: list[Tensor], layout: str) -> list[Tensor]:
    return look_up(tensors, layout, None)


@_lookup.register_fake
def _lookup_shapes(tensors: list[Tensor], layout: str) -> list[Tensor]:
    return [r.weight.new_empty(*r.shape, r.weight.shape[1]) for r in _requests(tensors, layout)]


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


def lookups_in(tensors: Sequence[_T], layout: str) -> Iterator[tuple[Settings, dict[str, _T]]]:
    """Each table's share of one call of the operator, with its tensors by their roles."""
    remaining = iter(tensors)
    for settings, roles in _parse(layout):
        yield settings, dict(zip(roles, remaining, strict=False))
