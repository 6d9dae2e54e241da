"""Row updates: the rules of `kernels.loops.rules`, each applied once to every distinct row."""

import triton.language as tl

from outsize.kernels.gpu.launching import fields, find_job, jit, number, pointer
from outsize.kernels.gpu.noise import random_bits, round_stochastically, row_states
from outsize.kernels.gpu.rows import load_rows, store_rows
from outsize.kernels.gpu.summing import SPAN_WORDS, owned_rows, summed

NUMBERS = 6
_TABLE, _FIRST_STATE, _SECOND_STATE, _SEED, _FIRST_KEY, _KEY_STEP = fields(6, SPAN_WORDS)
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
    if rule == "assign" and tl.load(job + _FIRST_STATE) != 0:
        tl.store(pointer(job + _FIRST_STATE, tl.uint8) + rows, 1, owned)
