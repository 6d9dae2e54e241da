"""From a user's ids and offsets to rows and bounds that the other kernels can trust."""

from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from outsize.kernels import jobs
from outsize.kernels.gpu.launching import Batch, Work, fields, find_job, jit, parts, pointer
from outsize.kernels.gpu.operands import Ids

# `_IDS` and `_OFFSETS` are each followed by the other two words of `_integer_words`.
_IDS, _, _, _OFFSETS, _, _, _OFFSET_COUNT, _NUMBER = fields(8)
_LIMIT, _PADDED, _PADDING_ID, _ROWS, _SIZE, _BAGS, _BOUNDS = fields(7, first=8)
_PADDING, _ABSENT = tl.constexpr(jobs.PADDING), tl.constexpr(jobs.ABSENT)
_BAD_ID, _BAD_OFFSETS = tl.constexpr(jobs.BAD_ID), tl.constexpr(jobs.BAD_OFFSETS)
_TILE = 512


def resolve(lookups: Sequence[Ids]) -> tuple[Tensor, Callable[[], Tensor]]:
    """Write the rows and bounds. Return each lookup's `BAD_ID | BAD_OFFSETS`, on the device.

    The other kernels stay within bounds whatever the flags say, so a caller can queue `pool` first
    and then wait once, for the flags of all its tables.
    """
    device = lookups[0].ids.device
    # A copy that `reshape` makes must live until the kernel is queued.
    flat = [ids if ids.dim() == 1 else ids.reshape(-1) for ids, *_ in lookups]
    work: list[Work] = []
    for place, (_, offsets, limit, padding, into) in enumerate(lookups):
        given = (0, 0, 0, 0) if offsets is None else (*_integer_words(offsets), offsets.numel())
        checks = (place, limit, padding is not None, padding or 0)
        target = (into.rows, into.size, into.bags, into.bounds)
        positions = max(into.size, into.bags + 1 if into.bounds else 0)
        job = (*_integer_words(flat[place]), *given, *checks, *target)
        work.append((job, parts(positions, _TILE)))
    batch, count = Batch(device, work), len(lookups)

    def run() -> Tensor:
        flags = torch.zeros(count, dtype=torch.int32, device=device)
        batch.run(_resolve, flags, _TILE)
        return flags

    return run(), run


def _integer_words(integers: Tensor) -> tuple[int, int, int]:
    return integers.data_ptr(), integers.element_size(), integers.stride(0)


@jit
def _integers(words: tl.tensor, positions: tl.tensor, mask: tl.tensor) -> tl.tensor:
    start = tl.load(words)
    places = positions * tl.load(words + 2)
    if tl.load(words + 1) == 8:
        found = tl.load(start.to(tl.pointer_type(tl.int64)) + places, mask, other=0)
    else:
        found = tl.load(start.to(tl.pointer_type(tl.int32)) + places, mask, other=0).to(tl.int64)
    return found


@jit
def _resolve(block: tl.tensor, flags: tl.tensor, tile: tl.constexpr) -> None:
    job, part = find_job(block)
    positions = part * tile + tl.arange(0, tile)
    size = tl.load(job + _SIZE)
    exists = positions < size
    ids = _integers(job + _IDS, positions, exists)
    is_padding = positions < size * tl.load(job + _PADDED)
    is_padding &= ids == tl.load(job + _PADDING_ID)
    is_bad = exists & ~is_padding & ((ids < 0) | (ids >= tl.load(job + _LIMIT)))
    rows = tl.where(is_padding, _PADDING, tl.where(is_bad, _ABSENT, ids))
    tl.store(pointer(job + _ROWS, tl.int64) + positions, rows, exists)
    found = tl.max(tl.where(is_bad, _BAD_ID, 0))

    if tl.load(job + _BOUNDS) != 0:
        bags = tl.load(job + _BAGS)
        given = positions < tl.load(job + _OFFSET_COUNT)
        bounds = _integers(job + _OFFSETS, positions, given)
        earlier = _integers(job + _OFFSETS, positions - 1, given & (positions > 0))
        is_wrong = (bounds < earlier) | (bounds > tl.where(positions > 0, size, 0))
        found |= tl.max(tl.where(given & is_wrong, _BAD_OFFSETS, 0))
        bounds = tl.where(given | (positions == 0), bounds, size)
        bounds = tl.minimum(tl.maximum(bounds, 0), size)
        tl.store(pointer(job + _BOUNDS, tl.int64) + positions, bounds, positions <= bags)
    if found != 0:
        tl.atomic_or(flags + tl.load(job + _NUMBER), found)
