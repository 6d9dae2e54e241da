"""Run requests and changes on the GPU kernels. Importing this needs Triton, so do it on use."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.devices.transfers import Arrival, link
from outsize.kernels import gpu
from outsize.tables.request import Request, words
from outsize.tables.rows import Rows, moved_error, readable
from outsize.tables.step.update import Change, Piece


def resolve(requests: Sequence[Request], tables: Sequence[Rows], device: torch.device) -> Arrival:
    """Queue the work, and start each request's flags on their way to the host."""
    memory = torch.empty(words(requests), dtype=torch.int64, device=device)
    base, start = memory.data_ptr(), 0
    jobs = []
    for request, rows in zip(requests, tables, strict=True):
        start = request.place(memory, base, start)
        offsets = None if request.offsets is None else readable(request.offsets)
        padding = request.skipped_id(keyed=False)
        bags = _bags(request, None)
        jobs.append(gpu.Ids(readable(request.ids), offsets, rows.count, padding, bags))
    return link(device).down_in_turn(gpu.resolve(jobs))


def pool(requests: Sequence[Request], tables: Sequence[Rows], results: Sequence[Tensor]) -> None:
    """Queue the pooling of resolved requests into `results`."""
    lookups = []
    for request, rows, result in zip(requests, tables, results, strict=True):
        bags, is_max = _bags(request, request.scales), request.settings.mode == "max"
        pooled = result if result.ndim == 2 else result.view(-1, rows.width)
        lookups.append(gpu.Lookup(rows.matrix, bags, pooled, is_max, request.winners))
    gpu.pool(lookups)


def scale_gradient(request: Request, rows: Rows, gradient: Tensor) -> Tensor:
    """The gradient of the per-sample weights."""
    return gpu.weight_gradient(rows.matrix, _bags(request, None), gradient).view(request.ids.shape)


def update(changes: Sequence[Change]) -> None:
    """Queue the changes, with one call for each GPU."""
    steps: defaultdict[torch.device, list[gpu.Step]] = defaultdict(list)
    for rule, rows, pieces, seed, state, numbers in changes:
        gradients = _gradients(pieces, device := rows.matrix.device)
        floats = [float(number) for number in numbers]  # The rate may be a tensor.
        steps[device].append(
            gpu.Step(rule, rows.matrix, gradients, seed, state, floats, rows.numbering)
        )
    for together in steps.values():
        gpu.update(together)


def coalesce(pieces: Sequence[Piece], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The distinct rows in ascending order, and their summed gradients."""
    limit = max((piece.limit for piece in pieces), default=0)
    return gpu.coalesce(_gradients(pieces, device), limit, width, device)


def _bags(request: Request, scales: Tensor | None) -> gpu.Bags:
    return gpu.Bags(
        request.memory,
        request.rows,
        request.count,
        math.prod(request.shape),
        request.bounds,
        request.length,
        scales,
        request.settings.mode == "mean",
    )


def _gradients(pieces: Sequence[Piece], device: torch.device) -> list[gpu.Gradient]:
    if any(piece.memory.device != device for piece in pieces):
        raise moved_error()
    return [
        gpu.Gradient(
            gpu.Bags(p.memory, p.rows, p.size, p.bags, p.bounds, p.length, p.scales, p.mean),
            p.values.matrix,
            p.factor,
        )
        for p in pieces
    ]
