"""Row updates: the kernel of the optimizers' rules, and its launch."""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import triton.language as tl
from torch import Tensor

from outsize.kernels.gpu.grouping import Entries, Span, plan_grouping
from outsize.kernels.gpu.launching import (
    Batch,
    Work,
    address_to_read,
    alignment,
    fields,
    find_job,
    jit,
    number,
    parts,
    pointer,
)
from outsize.kernels.gpu.noise import random_bits, round_stochastically, row_states
from outsize.kernels.gpu.operands import Gradient, Step
from outsize.kernels.gpu.rows import STORED, load_rows, store_rows, tile_columns
from outsize.kernels.gpu.summing import CHUNK, SPAN_WORDS, owned_rows, sum_carries, summed

# Row updates: the rules of `kernels.loops.rules`, each applied once to every distinct row.

NUMBERS = 6
_TABLE, _FIRST_STATE, _SECOND_STATE, _FIRST_KEY, _KEY_STEP, _SEED = fields(6, SPAN_WORDS)
_RATE, _DECAY, _SHRINK, _FIRST_BETA, _SECOND_BETA, _EPSILON = fields(NUMBERS, SPAN_WORDS + 6)


@jit
def _read(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read what will be overwritten.

    Triton may have several threads read an element and one write it, so all must read first.
    """
    value = load_rows(places, mask)
    tl.debug_barrier()
    return value


@jit
def _stepped(
    job: tl.tensor,
    rule: tl.constexpr,
    w: tl.tensor,
    g: tl.tensor,
    rate: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    aligned: tl.constexpr,
) -> tl.tensor:
    """Update the state of a tile of rows `w` with gradients `g`, and return the new rows."""
    first = pointer(job + _FIRST_STATE, tl.float32, aligned) + places
    step = tl.fma(number(job + _DECAY), w, g)
    if rule == "sgd":  # An infinite row must not become NaN by way of 0 * inf.
        step = tl.where(number(job + _DECAY) != 0, step, g)
    elif rule == "momentum":
        velocity = tl.fma(number(job + _FIRST_BETA), _read(first, mask), step)
        tl.store(first, velocity, mask)
        nesterov = number(job + _SECOND_BETA)
        step = tl.where(nesterov != 0, tl.fma(nesterov, velocity, step), velocity)
    elif rule == "adagrad":
        squares = tl.fma(step, step, _read(first, mask))
        tl.store(first, squares, mask)
        step = step / (tl.sqrt(squares) + number(job + _EPSILON))
    elif rule == "adam":
        second = pointer(job + _SECOND_STATE, tl.float32, aligned) + places
        mean = tl.load(first, mask, other=0.0)
        square = _read(second, mask)
        mean = tl.fma(number(job + _FIRST_BETA), step - mean, mean)
        square = tl.fma(number(job + _SECOND_BETA), step * step - square, square)
        tl.store(first, mean, mask)
        tl.store(second, square, mask)
        step = mean / (tl.sqrt(square) + number(job + _EPSILON))
        w = tl.fma(-number(job + _SHRINK), w, w)
    else:
        tl.static_assert(rule == "rowwise_adagrad", "no such rule")
    return tl.fma(-rate, step, w)


@jit
def _rowwise_rate(
    job: tl.tensor, rows: tl.tensor, owned: tl.tensor, squares: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    state = pointer(job + _FIRST_STATE, tl.float32) + rows
    total = _read(state, owned) + tl.sum(squares, 1) / width
    tl.store(state, total, owned)
    return (number(job + _RATE) / (tl.sqrt(total) + number(job + _EPSILON)))[:, None]


@jit
def apply_rule(
    block: tl.tensor,
    keys: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    carries: tl.tensor,
    rule: tl.constexpr,
    stored: tl.constexpr,
    width: tl.constexpr,
    aligned: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    job, chunk = find_job(block)
    rows, counts = owned_rows(job, chunk, keys)
    if tl.max(counts) == 0:
        return
    scratch = (keys, sources, scales, carries)
    owned = counts > 0
    table = pointer(job + _TABLE, stored, aligned)
    rate = number(job + _RATE)
    if rule == "rowwise_adagrad" and width > wide:  # The rate needs the whole row.
        squares = tl.full((rows.shape[0], wide), 0, tl.float32)
        for first in range(0, width, wide):
            columns = first + tl.arange(0, wide)[None, :]
            g = summed(job, chunk, scratch, rows, counts, columns, width, aligned)
            w = load_rows(
                table + rows[:, None] * width + columns, owned[:, None] & (columns < width)
            )
            g = tl.fma(number(job + _DECAY), w, g)
            squares += tl.where(columns < width, g * g, 0.0)
        rate = _rowwise_rate(job, rows, owned, squares, width)

    for first in range(0, width, wide):
        columns = first + tl.arange(0, wide)[None, :]
        places = rows[:, None] * width + columns
        mask = owned[:, None] & (columns < width)
        g = summed(job, chunk, scratch, rows, counts, columns, width, aligned)
        if rule == "assign":
            w = g
        else:
            w = _read(table + places, mask)
            row_rate = rate
            if rule == "rowwise_adagrad" and width <= wide:
                decayed = tl.where(mask, tl.fma(number(job + _DECAY), w, g), 0.0)
                row_rate = _rowwise_rate(job, rows, owned, decayed * decayed, width)
            w = _stepped(job, rule, w, g, row_rate, places, mask, aligned)
            if stored != tl.float32:
                ids = tl.load(job + _FIRST_KEY) + tl.load(job + _KEY_STEP) * rows
                bits = random_bits(row_states(tl.load(job + _SEED), ids)[:, None], columns)
                w = round_stochastically(w, bits, stored)
        store_rows(table + places, w, mask)


# Apply pending gradients to rows, each distinct row once.

# Elements of a tile for each warp.
_SUMMED_PER_WARP = 512
_UPDATED_PER_WARP = 512


Varying = Sequence[tuple[int, tuple[float, ...]]]
"""Each step's `seed` and `numbers`."""
_VARYING = struct.Struct(f"q{NUMBERS}d")  # which end its job


def update(steps: Sequence[Step]) -> Callable[[Varying], None]:
    """Sum each distinct row's gradients and apply a rule. No two steps may share a table."""
    tables = [(step.gradients, step.table.shape[0]) for step in steps]
    group, spans = plan_grouping(tables, steps[0].table.device)
    apply = _plan_rules(steps, spans)

    def run(varying: Varying) -> None:
        apply(group(), varying)

    run(_varying(steps))
    return run


def coalesce(
    gradients: Sequence[Gradient], limit: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the distinct rows below `limit`, ascending, and their summed float32 gradients."""
    group, [span] = plan_grouping([(gradients, limit)], device)
    entries = group()
    keys, places = torch.unique_consecutive(entries.keys, return_inverse=True)
    rows = keys[: int((keys < limit).sum())].long()
    values = torch.empty(len(rows), width, dtype=torch.float32, device=device)
    step = Step("assign", values, gradients, 0, (), (0.0,) * NUMBERS)
    apply = _plan_rules([step], [span._replace(limit=len(rows))])
    apply(entries._replace(keys=places), _varying([step]))
    return rows, values


def _varying(steps: Sequence[Step]) -> Varying:
    return [(step.seed, tuple(step.numbers)) for step in steps]


def _plan_rules(steps: Sequence[Step], spans: Sequence[Span]) -> Callable[[Entries, Varying], None]:
    kinds: defaultdict[tuple[str, torch.dtype, int], list[int]] = defaultdict(list)
    for place, (step, span) in enumerate(zip(steps, spans, strict=True)):
        if span.entries:
            kinds[step.rule, step.table.dtype, step.table.shape[1]].append(place)
    launches = [_Rule(steps, spans, places) for places in kinds.values()]

    def run(entries: Entries, varying: Varying) -> None:
        in_order = torch.empty_like(entries.sources), torch.empty_like(entries.scales)
        for launch in launches:
            launch.run(entries, in_order, varying)

    return run


class _Rule:
    """The two launches for the steps at some `places`, which share a rule, a dtype and a width."""

    def __init__(self, steps: Sequence[Step], spans: Sequence[Span], places: list[int]) -> None:
        rule, table, *_ = steps[places[0]]
        width, self._device = table.shape[1], table.device
        self._rounds = table.dtype is not torch.float32  # Only rounding reads the seed.
        work: list[Work] = []
        addresses: list[int] = []
        chunks = 0
        for place in places:
            step, span = steps[place], spans[place]
            matrices = (step.table.data_ptr(), *map(Tensor.data_ptr, step.state), 0, 0)[:3]
            programs = parts(span.entries, CHUNK)
            varying = step.seed * self._rounds, *step.numbers
            work.append(((*span, chunks, *matrices, *step.numbering, *varying), programs))
            chunks += programs
            addresses += matrices
            for gradient in step.gradients:
                addresses += (address_to_read(gradient.values), 4 * gradient.values.stride(0))
        wide = tile_columns(width)
        self._carries, self._rule = (chunks, width), (rule, STORED[table.dtype])
        self._shape = width, alignment(width, addresses), wide
        self._warps = parts(CHUNK * wide, _SUMMED_PER_WARP), parts(CHUNK * wide, _UPDATED_PER_WARP)
        self._batch, self._places = Batch(self._device, work, floats=NUMBERS), places
        self._last = _varying(steps)

    def run(self, entries: Entries, in_order: tuple[Tensor, Tensor], varying: Varying) -> None:
        batch, (summing, updating) = self._batch, self._warps
        if self._last != varying:
            own = [varying[place] for place in self._places]
            tails = {each: _VARYING.pack(each[0] * self._rounds, *each[1]) for each in set(own)}
            batch.amend([tails[each] for each in own])
        self._last = varying
        carries = torch.empty(*self._carries, dtype=torch.float32, device=self._device)
        batch.run(sum_carries, *entries, *in_order, carries, *self._shape, warps=summing)
        scratch = (entries.keys, *in_order, carries)
        batch.run(apply_rule, *scratch, *self._rule, *self._shape, warps=updating)
