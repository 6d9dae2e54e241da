"""Row updates. Each optimizer is one rule, applied once to every distinct row.

A rule is `rule(job, row, key, ahead, gradient)`: `gradient` is the address of the row's summed
float32 gradient, and `ahead` is a row to prefetch. Optimizer state is float32.
"""

import math
from typing import Any

from numpy import float32

from outsize.kernels.jobs import Update
from outsize.kernels.loops.grouping import Space, open_space
from outsize.kernels.loops.intrinsics import (
    Layout,
    fma,
    jit,
    load,
    pointer_to,
    prefetch,
    splat,
    sqrt,
    store,
    stream,
    sum_lanes,
)
from outsize.kernels.loops.noise import row_writer
from outsize.kernels.loops.shares import AHEAD, key_of


def _summer(layout: Layout) -> Any:
    """Make `summed(space, group, target)`, which writes a group's gradient to `target`."""
    floats = layout.of("float32").for_sums()
    width, block = floats.width, floats.block

    @jit
    def summed(space: Space, group: int, target: int) -> None:
        for column in range(0, width, block):
            total = splat(floats, 0.0)
            entry = space.heads[group]
            while entry >= 0:
                total = fma(
                    space.scales[entry], load(floats, space.sources[entry], 0, column), total
                )
                entry = space.links[entry]
            store(floats, target, 0, column, total)

    return summed


def _each_row(layout: Layout, rule: Any) -> Any:
    summed, width = _summer(layout), layout.width
    ahead = AHEAD if width <= 64 else AHEAD // 2  # Wide rows and their state would crowd the cache.

    @jit
    def task(job: Update, part: int, parts: int) -> int:
        space = open_space(job.space)
        last = space.firsts[part] + space.counts[part]
        for group in range(space.firsts[part], last):
            row, head = space.group_rows[group], space.heads[group]
            gradient = space.sources[head]
            if space.links[head] >= 0 or space.scales[head] != 1:
                gradient = space.sums + 8 * width * part
                summed(space, group, gradient)
            key = key_of(job, row)
            rule(job, row, key, space.group_rows[min(group + ahead, last - 1)], gradient)
        return 0

    return task


def coalesce(layout: Layout) -> Any:
    """Write the distinct rows to `keys` and their gradients to `table`, with no gaps."""
    summed, row_bytes = _summer(layout), 4 * layout.width

    @jit
    def task(job: Update, part: int, parts: int) -> int:
        space = open_space(job.space)
        place = 0
        for earlier in range(part):
            place += space.counts[earlier]
        for group in range(space.firsts[part], space.firsts[part] + space.counts[part]):
            job.keys[place] = space.group_rows[group]
            summed(space, group, job.table + place * row_bytes)
            place += 1
        return 0

    return task


def _parts(layout: Layout) -> tuple[int, int, Layout, Any]:
    return layout.width, layout.block, layout.of("float32"), row_writer(layout)


def sgd(layout: Layout) -> Any:
    width, block, floats, write = _parts(layout)

    @jit
    def rule(job: Update, row: int, key: int, ahead: int, gradient: int) -> None:
        for column in range(0, width, block):
            w = stream(layout, job.table, row, column, ahead)
            g = load(floats, gradient, 0, column)
            if job.decay:  # An infinite row must not become NaN by way of 0 * inf.
                g = fma(job.decay, w, g)
            write(job, row, key, column, fma(-job.rate, g, w))

    return _each_row(layout, rule)


def momentum(layout: Layout) -> Any:
    width, block, floats, write = _parts(layout)

    @jit
    def rule(job: Update, row: int, key: int, ahead: int, gradient: int) -> None:
        for column in range(0, width, block):
            w = stream(layout, job.table, row, column, ahead)
            g = fma(job.decay, w, load(floats, gradient, 0, column))
            velocity = fma(job.first_beta, stream(floats, job.first_state, row, column, ahead), g)
            store(floats, job.first_state, row, column, velocity)
            step = fma(job.second_beta, velocity, g) if job.second_beta else velocity
            write(job, row, key, column, fma(-job.rate, step, w))

    return _each_row(layout, rule)


def adagrad(layout: Layout) -> Any:
    width, block, floats, write = _parts(layout)

    @jit
    def rule(job: Update, row: int, key: int, ahead: int, gradient: int) -> None:
        for column in range(0, width, block):
            w = stream(layout, job.table, row, column, ahead)
            g = fma(job.decay, w, load(floats, gradient, 0, column))
            squares = fma(g, g, stream(floats, job.first_state, row, column, ahead))
            store(floats, job.first_state, row, column, squares)
            write(job, row, key, column, fma(-job.rate, g / (sqrt(squares) + job.epsilon), w))

    return _each_row(layout, rule)


def rowwise_adagrad(layout: Layout) -> Any:
    width, block, floats, write = _parts(layout)

    @jit
    def rule(job: Update, row: int, key: int, ahead: int, gradient: int) -> None:
        prefetch(job.first_state + 4 * ahead)
        squares = splat(floats, 0.0)
        for column in range(0, width, block):
            w = stream(layout, job.table, row, column, ahead)
            g = fma(job.decay, w, load(floats, gradient, 0, column))
            squares = fma(g, g, squares)
        state = pointer_to(float32, job.first_state)
        state[row] += sum_lanes(squares) / float32(width)
        rate = job.rate / (math.sqrt(state[row]) + job.epsilon)
        for column in range(0, width, block):
            w = load(layout, job.table, row, column)
            g = fma(job.decay, w, load(floats, gradient, 0, column))
            write(job, row, key, column, fma(-rate, g, w))

    return _each_row(layout, rule)


def adam(layout: Layout) -> Any:
    """As `torch.optim.SparseAdam`: the caller folds the bias corrections into the rate."""
    width, block, floats, write = _parts(layout)

    @jit
    def rule(job: Update, row: int, key: int, ahead: int, gradient: int) -> None:
        for column in range(0, width, block):
            w = stream(layout, job.table, row, column, ahead)
            g = fma(job.decay, w, load(floats, gradient, 0, column))
            mean = stream(floats, job.first_state, row, column, ahead)
            square = stream(floats, job.second_state, row, column, ahead)
            mean = fma(job.first_beta, g - mean, mean)
            square = fma(job.second_beta, g * g - square, square)
            store(floats, job.first_state, row, column, mean)
            store(floats, job.second_state, row, column, square)
            step = mean / (sqrt(square) + job.epsilon)
            write(job, row, key, column, fma(-job.rate, step, fma(-job.shrink, w, w)))

    return _each_row(layout, rule)
