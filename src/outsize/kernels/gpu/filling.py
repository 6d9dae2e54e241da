"""Initial values."""

import triton.language as tl
from torch import Tensor

from outsize.kernels.gpu.launching import (
    Batch,
    alignment,
    fields,
    find_job,
    jit,
    number,
    parts,
    pointer,
)
from outsize.kernels.gpu.noise import normal as normal_draw
from outsize.kernels.gpu.noise import random_bits, row_states, uniform
from outsize.kernels.gpu.rows import STORED, store_rows, tile_columns

_TABLE, _SIZE, _SEED, _NORMAL, _FIRST_KEY, _KEY_STEP, _SHIFT, _SCALE = fields(8)
_TILE = 2048


def fill(
    table: Tensor,
    seed: int,
    normal: bool,
    shift: float,
    scale: float,
    numbering: tuple[int, int] = (0, 1),
) -> None:
    """Set the rows to the very values that the CPU's `fill` gives them."""
    size, width = table.shape
    columns = tile_columns(width)
    job = (table.data_ptr(), size, seed, normal, *numbering, shift, scale)
    batch = Batch(table.device, [(job, parts(size, _TILE // columns))], floats=2)
    aligned = alignment(width, [table.data_ptr()])
    batch.run(_fill, STORED[table.dtype], width, aligned, _TILE // columns, columns)


@jit
def _fill(
    block: tl.tensor,
    stored: tl.constexpr,
    width: tl.constexpr,
    aligned: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    job, part = find_job(block)
    rows = part * tall + tl.arange(0, tall)[:, None]
    keys = tl.load(job + _FIRST_KEY) + tl.load(job + _KEY_STEP) * rows
    states = row_states(tl.load(job + _SEED), keys)
    starts = pointer(job + _TABLE, stored, aligned) + rows * width
    for first in range(0, width, wide):
        columns = first + tl.arange(0, wide)[None, :]
        bits = random_bits(states, columns)
        draw = normal_draw(bits, states) if tl.load(job + _NORMAL) != 0 else uniform(bits)
        mask = (rows < tl.load(job + _SIZE)) & (columns < width)
        store_rows(starts + columns, draw * number(job + _SCALE) + number(job + _SHIFT), mask)
