"""Run requests and changes on the GPU kernels. Importing this needs Triton, so do it on use.

A loop repeats its sizes and addresses. So each function first lists all that its launches depend
on, as plain numbers, and if it has seen that list lately, queues the same launches again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outsize.devices.transfers import Arrival, link
from outsize.kernels import gpu
from outsize.tables.request import Request, words
from outsize.tables.rows import Rows, address, moved_error, readable
from outsize.tables.step.update import Change, Piece

_MOST_PLANS = 256
_plans: dict[tuple[object, ...], Any] = {}


def _keep(key: tuple[object, ...], plan: object) -> None:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan


def resolve(requests: Sequence[Request], tables: Sequence[Rows], device: torch.device) -> Arrival:
    """Queue the work, and start each request's flags on their way to the host."""
    memory = torch.empty(words(requests), dtype=torch.int64, device=device)
    base, start = memory.data_ptr(), 0
    facts: list[object] = ["resolve", device, gpu.current_stream(device), base]
    inputs = []
    for request, rows in zip(requests, tables, strict=True):
        start = request.place(memory, base, start)
        ids, offsets, step = request.ids, request.offsets, 1
        if type(ids) is not Tensor or not (source := ids.data_ptr()):
            source = (ids := readable(ids)).data_ptr()
        if not ids.is_contiguous():
            source, step = (ids := ids.reshape(-1)).data_ptr(), ids.stride(0)
        if (padding := request.settings.padding_idx) is not None:
            padding = request.skipped_id(keyed=False)
        facts += source, ids.itemsize, step, request.count, request.bags, rows.count, padding
        if offsets is not None:
            offsets = readable(offsets)
            facts.append((offsets.data_ptr(), offsets.dtype, offsets.stride(), offsets.shape))
        inputs.append((ids, offsets, rows.count, padding))
    if again := _plans.get(key := tuple(facts)):
        flags = again()
    else:
        pairs = zip(inputs, requests, strict=True)
        flags, again = gpu.resolve([gpu.Ids(*own, _bags(request, None)) for own, request in pairs])
        _keep(key, again)
    return link(device).down_in_turn(flags)


def pool(requests: Sequence[Request], tables: Sequence[Rows], results: Sequence[Tensor]) -> None:
    """Queue the pooling of resolved requests into `results`."""
    device = results[0].device
    facts: list[object] = ["pool", device, gpu.current_stream(device)]
    for r, rows, result in zip(requests, tables, results, strict=True):
        facts += (
            rows.address, rows.dtype, rows.width, result.data_ptr(),
            r.rows, r.count, r.bags, r.bounds, r.length, r.settings.mode,
        )  # fmt: skip
        if r.scales is not None or r.winners is not None:
            facts.append((address(r.scales), address(r.winners)))
    if again := _plans.get(key := tuple(facts)):
        again()
        return
    lookups = []
    for request, rows, result in zip(requests, tables, results, strict=True):
        bags, is_max = _bags(request, request.scales), request.settings.mode == "max"
        pooled = result if result.ndim == 2 else result.view(-1, rows.width)
        lookups.append(gpu.Lookup(rows.matrix, bags, pooled, is_max, request.winners))
    _keep(key, gpu.pool(lookups))


def scale_gradient(request: Request, rows: Rows, gradient: Tensor) -> Tensor:
    """The gradient of the per-sample weights."""
    return gpu.weight_gradient(rows.matrix, _bags(request, None), gradient).view(request.ids.shape)


def update(changes: Sequence[Change]) -> None:
    """Queue the changes, with one call for each GPU."""
    devices = [change.rows.matrix.get_device() for change in changes]
    for number in dict.fromkeys(devices):
        together = [change for change, own in zip(changes, devices, strict=True) if own == number]
        _update_on(together[0].rows.matrix.device, together)


def _update_on(device: torch.device, changes: Sequence[Change]) -> None:
    facts: list[object] = ["update", device, gpu.current_stream(device)]
    varying, last = [], None
    for rule, rows, pieces, seed, state, numbers in changes:
        facts += rule, rows.address, rows.count, rows.width, rows.dtype, rows.numbering
        if state:
            facts += map(Tensor.data_ptr, state)
        for ids, start, size, _, bags, values, bounds, length, scales, mean, factor, _ in pieces:
            facts += (
                None, ids.get_device(), start, size, bags, bounds, length, mean, factor,
                values.address, values.row_bytes, 0 if scales is None else scales.data_ptr(),
            )  # fmt: skip
        if numbers is not last:  # Any of them may be a tensor. Only rounding reads the seed.
            last, floats = numbers, tuple(map(float, numbers))
        varying.append((0 if rows.dtype is torch.float32 else seed, floats))
    if again := _plans.get(key := tuple(facts)):
        again(varying)
        return
    steps = [
        gpu.Step(rule, rows.matrix, _gradients(pieces, device), seed, state, floats, rows.numbering)
        for (rule, rows, pieces, _, state, _), (seed, floats) in zip(changes, varying, strict=True)
    ]
    _keep(key, gpu.update(steps))


def coalesce(pieces: Sequence[Piece], width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The distinct rows in ascending order, and their summed gradients."""
    limit = max((piece.limit for piece in pieces), default=0)
    return gpu.coalesce(_gradients(pieces, device), limit, width, device)


def _bags(request: Request, scales: Tensor | None) -> gpu.Bags:
    return gpu.Bags(
        request.memory,
        request.rows,
        request.count,
        request.bags,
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
