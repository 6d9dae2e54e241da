"""Compute the results of resolved requests, outside autograd."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import PADDING, Pool
from outsize.kernels.launch import Work, launch
from outsize.tables.handle import rows_of
from outsize.tables.request import Request
from outsize.tables.rows import CPU, Rows, address
from outsize.tables.snapshot import private_floats

_SMALLEST_PART, _LARGEST_PART = 1 << 16, 1 << 18  # elements


def pool(
    requests: Sequence[Request], tables: Sequence[Rows], *, for_backward: bool = False
) -> list[Tensor]:
    """Run all the requests that share a kernel in one launch."""
    launches: defaultdict[Kernel, list[Work]] = defaultdict(list)
    elements = sum(
        [request.count * rows.width for request, rows in zip(requests, tables, strict=True)]
    )
    # Each part starts with nothing prefetched, so a big launch takes big parts.
    part = min(max(elements // 24, _SMALLEST_PART), _LARGEST_PART)
    results = []
    for request, rows in zip(requests, tables, strict=True):
        result = torch.empty(*request.shape, rows.width, dtype=rows.dtype, device=CPU)
        is_max = request.settings.mode == "max"
        if is_max and for_backward:
            request.winners = torch.empty_like(result, dtype=torch.int32)
        if request.scales is not None:
            request.scales = private_floats(request.scales)
        work = _work(request, rows, request.scales, result, part)
        launches[rows.kernel("pool_max" if is_max else "pool")].append(work)
        results.append(result)
    for kernel, batch in launches.items():
        launch(kernel, batch, parallel=elements > _SMALLEST_PART)
    return results


def scale_gradient(request: Request, gradient: Tensor, limit: int) -> Tensor:
    """The gradient of the per-sample weights, from the gradient of the result."""
    rows = rows_of(request.weight) if request.fetched is None else request.fetched[0]
    gradient = private_floats(gradient)
    rows.check_holds(limit, gradient.shape[1])
    result = torch.zeros(request.ids.shape, dtype=torch.float32, device=CPU)
    launch(rows.kernel("weight_gradient"), [_work(request, rows, result, gradient, _SMALLEST_PART)])
    return result


def _work(request: Request, rows: Rows, scales: Tensor | None, pooled: Tensor, part: int) -> Work:
    bags = math.prod(request.shape)
    job = Pool(
        rows.address,
        request.rows,
        request.bounds,
        request.length,
        bags,
        address(scales),
        request.settings.mode == "mean",
        pooled.data_ptr(),
        address(request.winners),
    )
    return job, min(request.count * rows.width // part + 1, bags)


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
        distinct = torch.cat([distinct, torch.tensor([request.settings.padding_idx])])
    values = matrix[distinct].float()
    norms = torch.linalg.vector_norm(values, order, dim=1, keepdim=True)
    values = torch.where(norms > limit, values * (limit / (norms + 1e-7)), values).to(matrix.dtype)
    if in_place:
        matrix.data[distinct] = values
        return table
    rows[present] = places
    return Rows(values)
