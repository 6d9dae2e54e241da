"""Sort the pending ids of many tables by row, with one sort for all.

An entry is one id of one lookup: a key, the address of its gradient, and a scale. Each table has a
range of keys: one for each row, and a last one for the ids that are skipped. So the host knows
where a table's entries lie after the sort without waiting for it. The sort is stable, which leaves
each row's entries in batch order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from outsize.kernels.gpu.launching import (
    Batch,
    Work,
    address_to_read,
    fields,
    find_job,
    jit,
    number,
    parts,
    pointer,
)
from outsize.kernels.gpu.operands import (
    BAG_WORDS,
    BAGS,
    MEAN,
    ROWS,
    SIZE,
    WEIGHTS,
    Gradient,
    bag_spans,
    bag_words,
    rows_and_bags,
)

_VALUES, _ROW_BYTES, _FIRST_ENTRY, _FIRST_KEY, _LIMIT, _FIRST_BAG, _FACTOR = fields(7, BAG_WORDS)
_TILE = 512
_SIDE = 32  # of a tile of bags and their ids


class Span(NamedTuple):
    """One table's share of the entries."""

    first_entry: int
    entries: int
    first_key: int
    limit: int  # the number of rows


class Entries(NamedTuple):
    keys: Tensor  # ascending
    order: Tensor  # each key's place in `sources` and `scales`
    sources: Tensor
    scales: Tensor


def plan_grouping(
    tables: Sequence[tuple[Sequence[Gradient], int]], device: torch.device
) -> tuple[Callable[[], Entries], list[Span]]:
    """Return what sorts the entries of tables, each given as its gradients and its row count."""
    spans = []
    listing: list[Work] = []
    counting: list[Work] = []
    entry = key = bag = 0
    for gradients, limit in tables:
        first = entry
        for bags, values, factor in gradients:
            source = (address_to_read(values), 4 * values.stride(0))
            job = (*bag_words(bags), *source, entry, key, limit, bag, factor)
            listing.append((job, parts(bags.size, _TILE)))
            entry += bags.size
            if bags.mean:
                counting.append((job, parts(bags.bags, _SIDE)))
                bag += bags.bags
        spans.append(Span(first, entry - first, key, limit))
        key += limit + 1

    # A radix sort's time grows with the size of a key.
    key_dtype = torch.int32 if key < 2**31 else torch.int64
    counter = Batch(device, counting, floats=1) if bag else None
    lister = Batch(device, listing, floats=1) if entry else None

    def run() -> Entries:
        keys = torch.empty(entry, dtype=key_dtype, device=device)
        sources = torch.empty(entry, dtype=torch.int64, device=device)
        members = scales = torch.empty(entry, dtype=torch.float32, device=device)
        if counter:
            members = torch.empty(bag, dtype=torch.float32, device=device)
            counter.run(_count_members, members, _SIDE)
        if lister:
            lister.run(_list_entries, keys, sources, scales, members, _TILE)
        keys, order = torch.sort(keys, stable=True)
        return Entries(keys, order, sources, scales)

    return run, spans


@jit
def _count_members(block: tl.tensor, members: tl.tensor, side: tl.constexpr) -> None:
    job, part = find_job(block)
    bags = part * side + tl.arange(0, side)
    starts, lengths = bag_spans(job, bags)
    ids = pointer(job + ROWS, tl.int64) + starts[:, None]
    counts = tl.full((side, side), 0, tl.int32)
    for done in range(0, tl.max(lengths), side):
        places = done + tl.arange(0, side)[None, :]
        counts += (tl.load(ids + places, places < lengths[:, None], other=-1) >= 0).to(tl.int32)
    target = members + tl.load(job + _FIRST_BAG) + bags
    tl.store(target, tl.sum(counts, 1).to(tl.float32), bags < tl.load(job + BAGS))


@jit
def _list_entries(
    block: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    members: tl.tensor,
    tile: tl.constexpr,
) -> None:
    job, part = find_job(block)
    positions = part * tile + tl.arange(0, tile)
    rows, bags = rows_and_bags(job, positions)
    limit = tl.load(job + _LIMIT)
    live = (rows >= 0) & (rows < limit)
    scale = tl.full((tile,), 1, tl.float32) * number(job + _FACTOR)
    if tl.load(job + MEAN) != 0:
        scale = tl.div_rn(scale, tl.load(members + tl.load(job + _FIRST_BAG) + bags, live, other=1))
    if tl.load(job + WEIGHTS) != 0:
        scale *= tl.load(pointer(job + WEIGHTS, tl.float32) + positions, live, other=0.0)
    entries = tl.load(job + _FIRST_ENTRY) + positions
    exists = positions < tl.load(job + SIZE)
    key = tl.load(job + _FIRST_KEY) + tl.where(live, rows, limit)
    tl.store(keys + entries, key.to(keys.dtype.element_ty), exists)
    tl.store(sources + entries, tl.load(job + _VALUES) + bags * tl.load(job + _ROW_BYTES), exists)
    tl.store(scales + entries, scale, exists)
