"""Lookups: gather rows and reduce each bag, in float32."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from outsize.kernels.gpu.launching import (
    Batch,
    Work,
    address,
    alignment,
    fields,
    find_job,
    jit,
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
    Bags,
    Lookup,
    bag_spans,
    bag_words,
    rows_and_bags,
)
from outsize.kernels.gpu.rows import STORED, load_rows, store_rows, tile_columns

_TABLE, _POOLED, _WINNERS = fields(3, first=BAG_WORDS)
_DOTS = _WINNERS  # `weight_gradient` reads `_POOLED`, and writes here.
_TILE = 1024
_MOST_BAGS = 64  # Fewer than threads: Triton then reads an id in each thread that needs it.
_AT_ONCE = 4  # the rows of a bag that are on their way from memory together


def pool(lookups: Sequence[Lookup]) -> Callable[[], None]:
    """Reduce each bag's rows to one, in float32 and in order. An empty bag gives zeros."""
    kinds: defaultdict[tuple[torch.dtype, int, bool], list[Lookup]] = defaultdict(list)
    for lookup in lookups:
        kinds[lookup.table.dtype, lookup.table.shape[1], lookup.is_max].append(lookup)
    launches = []
    for (dtype, width, is_max), alike in kinds.items():
        single = all(not bags.bounds and bags.length == 1 for _, bags, *_ in alike)
        wide = tile_columns(width)
        tall = min((2 * _TILE if single else _TILE) // wide, _MOST_BAGS)
        work: list[Work] = []
        matrices: list[int] = []
        for table, bags, pooled, _, winners in alike:
            matrices += (table.data_ptr(), pooled.data_ptr(), address(winners))
            work.append(((*bag_words(bags), *matrices[-3:]), parts(bags.bags, tall)))
        shape = (width, alignment(width, matrices), tall, wide, 1 if single else _AT_ONCE)
        launches.append((Batch(alike[0].table.device, work), (is_max, STORED[dtype], *shape)))

    def run() -> None:
        for batch, constants in launches:
            batch.run(_pool, *constants)

    run()
    return run


def weight_gradient(table: Tensor, bags: Bags, gradient: Tensor) -> Tensor:
    """Return, for each id, the dot product of its row and its bag's float32 gradient."""
    dots = torch.empty(bags.size, dtype=torch.float32, device=table.device)
    width = table.shape[1]
    wide = tile_columns(width)
    tall = min(2 * _TILE // wide, _MOST_BAGS)
    matrices = (table.data_ptr(), gradient.data_ptr())
    job = (*bag_words(bags), *matrices, dots.data_ptr())
    batch = Batch(table.device, [(job, parts(bags.size, tall))])
    batch.run(_weight_gradient, STORED[table.dtype], width, alignment(width, matrices), tall, wide)
    return dots


@jit
def _pool(
    block: tl.tensor,
    is_max: tl.constexpr,
    stored: tl.constexpr,
    width: tl.constexpr,
    aligned: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    at_once: tl.constexpr,
) -> None:
    """A program walks through `tall` bags side by side."""
    job, part = find_job(block)
    bags = part * tall + tl.arange(0, tall)[:, None]
    starts, lengths = bag_spans(job, bags)
    longest = tl.max(lengths)
    table = pointer(job + _TABLE, stored, aligned)
    ids = pointer(job + ROWS, tl.int64) + starts
    weights = pointer(job + WEIGHTS, tl.float32) + starts
    weighted = tl.where(tl.load(job + WEIGHTS) != 0, lengths, 0)
    for first in range(0, width, wide):
        columns = first + tl.arange(0, wide)[None, :]
        # Adding to -0.0 changes no value, not even a zero's sign.
        result = tl.full((tall, wide), 0x80000000, tl.uint32).to(tl.float32, bitcast=True)
        winners = tl.full((tall, wide), -1, tl.int32)
        members = tl.full((tall, 1), 0, tl.int32)
        for done in range(0, longest, at_once):
            for ahead in tl.static_range(at_once):
                place = done + ahead
                rows = tl.load(ids + place, place < lengths, other=-1)
                live = rows >= 0
                value = load_rows(table + rows * width + columns, live & (columns < width))
                if is_max:
                    wins = live & ((members == 0) | (result < value))
                    result = tl.where(wins, value, result)
                    winners = tl.where(wins, place.to(tl.int32), winners)
                else:
                    weight = tl.load(weights + place, place < weighted, other=1.0)
                    result = tl.where(live, tl.fma(weight, value, result), result)
                members += live.to(tl.int32)
        if tl.load(job + MEAN) != 0:
            result = tl.div_rn(result, tl.maximum(members, 1).to(tl.float32))
        places = bags * width + columns
        mask = (bags < tl.load(job + BAGS)) & (columns < width)
        result = tl.where(members > 0, result, 0.0)
        store_rows(pointer(job + _POOLED, stored, aligned) + places, result, mask)
        if is_max and tl.load(job + _WINNERS) != 0:
            tl.store(pointer(job + _WINNERS, tl.int32, aligned) + places, winners, mask)


@jit
def _weight_gradient(
    block: tl.tensor,
    stored: tl.constexpr,
    width: tl.constexpr,
    aligned: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    job, part = find_job(block)
    positions = part * tall + tl.arange(0, tall)
    rows, bags = rows_and_bags(job, positions)
    table = pointer(job + _TABLE, stored, aligned) + rows[:, None] * width
    gradients = pointer(job + _POOLED, tl.float32, aligned) + bags[:, None] * width
    total = tl.full((tall, wide), 0, tl.float32)
    for first in range(0, width, wide):
        columns = first + tl.arange(0, wide)[None, :]
        mask = (rows[:, None] >= 0) & (columns < width)
        gradient = tl.load(gradients + columns, mask, other=0.0)
        total = tl.fma(gradient, load_rows(table + columns, mask), total)
    dots = pointer(job + _DOTS, tl.float32) + positions
    tl.store(dots, tl.sum(total, 1), positions < tl.load(job + SIZE))
