"""Compute the results of resolved requests, outside autograd."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import PADDING
from outsize.kernels.launch import Work, launch
from outsize.tables.journal import note_places
from outsize.tables.parameter import rows_of
from outsize.tables.request import Request
from outsize.tables.rows import Rows
from outsize.tables.step.transfers import deliver
from outsize.tables.step.update import private_floats

_SMALLEST_PART, _LARGEST_PART = 1 << 16, 1 << 18  # elements


def pool(
    requests: Sequence[Request], tables: Sequence[Rows], *, for_backward: bool = False
) -> list[Tensor]:
    """Run all the requests that share a kernel in one launch."""
    uses_gpu = False
    for request, rows in zip(requests, tables, strict=True):
        uses_gpu |= request.uses_gpu
        if for_backward and request.settings.mode == "max":
            request.winners = rows.matrix.new_empty(*request.shape, rows.width, dtype=torch.int32)
        if request.scales is not None:
            request.scales = private_floats(request.scales)
    if uses_gpu:
        return _pool_with_gpus(requests, tables)
    results = _results(requests, tables, HOST)
    _pool_on_host(requests, tables, results)
    return results


def _results(
    requests: Sequence[Request], tables: Sequence[Rows], device: torch.device
) -> list[Tensor]:
    return [
        torch.empty(*request.shape, rows.width, dtype=rows.dtype, device=device)
        for request, rows in zip(requests, tables, strict=True)
    ]


def _pool_with_gpus(requests: Sequence[Request], tables: Sequence[Rows]) -> list[Tensor]:
    groups: defaultdict[tuple[torch.device, torch.device | None, torch.dtype], dict[Request, Rows]]
    groups = defaultdict(dict)
    for request, rows in zip(requests, tables, strict=True):
        groups[rows.matrix.device, request.destination, rows.dtype][request] = rows
    found: dict[Request, Tensor] = {}
    for (device, destination, dtype), group in groups.items():
        some, their_tables = list(group), list(group.values())
        if destination is not None:
            shapes = [(*request.shape, rows.width) for request, rows in group.items()]
            write = functools.partial(_pool_on_host, some, their_tables)
            results = deliver(shapes, dtype, destination, write)
        elif device == HOST:
            _pool_on_host(some, their_tables, results := _results(some, their_tables, device))
        else:
            from outsize.tables.step import on_gpu

            on_gpu.pool(some, their_tables, results := _results(some, their_tables, device))
        found.update(zip(some, results, strict=True))
    return [found[request] for request in requests]


def _pool_on_host(
    requests: Sequence[Request], tables: Sequence[Rows], results: Sequence[Tensor]
) -> None:
    launches: defaultdict[Kernel, list[Work]] = defaultdict(list)
    elements = sum(
        [request.count * rows.width for request, rows in zip(requests, tables, strict=True)]
    )
    # Each part starts with nothing prefetched, so a big launch takes big parts.
    part = min(max(elements // 24, _SMALLEST_PART), _LARGEST_PART)
    for request, rows, result in zip(requests, tables, results, strict=True):
        kernel = rows.kernel("pool_max" if request.settings.mode == "max" else "pool")
        launches[kernel].append(_work(request, rows, request.scales, result, part))
    for kernel, batch in launches.items():
        launch(kernel, batch, parallel=elements > _SMALLEST_PART)


def scale_gradient(request: Request, gradient: Tensor, limit: int) -> Tensor:
    """The gradient of the per-sample weights, from the gradient of the result."""
    rows = rows_of(request.weight) if request.fetched is None else request.fetched[0]
    gradient = private_floats(gradient)
    rows.check_holds(limit, gradient.shape[1])
    if not rows.on_host:
        from outsize.tables.step import on_gpu

        return on_gpu.scale_gradient(request, rows, gradient)
    result = torch.zeros(request.ids.shape, dtype=torch.float32, device=HOST)
    launch(rows.kernel("weight_gradient"), [_work(request, rows, result, gradient, _SMALLEST_PART)])
    return result


def _work(request: Request, rows: Rows, scales: Tensor | None, pooled: Tensor, part: int) -> Work:
    bags, winners = request.bags, request.winners
    job = (  # a `jobs.Pool`
        rows.address, request.rows, request.bounds, request.length, bags,
        0 if scales is None else scales.data_ptr(), request.settings.mode == "mean",
        pooled.data_ptr(), 0 if winners is None else winners.data_ptr(),
    )  # fmt: skip
    parts = request.count * rows.width // part + 1
    return job, parts if parts < bags else bags


@torch.no_grad()
def limit_norms(request: Request, table: Rows, *, in_place: bool) -> Rows:
    """Apply `max_norm` to the rows looked up: in the table as torch does, or in a copy of them."""
    limit, order = request.settings.max_norm, request.settings.norm_type
    assert limit is not None
    matrix, rows = table.matrix, request.row_tensor()
    present = rows >= 0
    distinct, places = rows[present].unique(return_inverse=True)
    if in_place and table.pairs is None and (rows == PADDING).any():
        # torch limits a bag's padding row too, though it never adds it.
        distinct = torch.cat([distinct, distinct.new_tensor([request.settings.padding_idx])])
    values = table.floats(distinct)
    norms = torch.linalg.vector_norm(values, order, dim=1, keepdim=True)
    values = torch.where(norms > limit, values * (limit / (norms + 1e-7)), values).to(table.dtype)
    if in_place:
        matrix.data[distinct] = values
        note_places(request.weight, distinct)
        return table
    rows[present] = places
    return Rows(values)
