"""Random numbers, and the initial values of rows."""

import math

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
from outsize.kernels.gpu.rows import STORED, store_rows, tile_columns

# The random numbers of `kernels.loops.noise`, bit for bit. That module explains the formulas.

_PI, _LOG_4 = tl.constexpr(math.pi), tl.constexpr(2 * math.log(2))
_ONE_BITS, _ROOT_HALF_BITS = tl.constexpr(0x3F800000), tl.constexpr(0x3F3504F3)
_SMALLEST_NORMAL_HALF = tl.constexpr(2.0**-14)


@jit
def _mix(value: tl.tensor) -> tl.tensor:
    x = value + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@jit
def _mix_lanes(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@jit
def row_states(seed: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return _mix(seed.to(tl.uint64) ^ _mix(keys.to(tl.uint64)))


@jit
def random_bits(states: tl.tensor, columns: tl.tensor) -> tl.tensor:
    first = _mix_lanes(columns.to(tl.uint32) * 0x9E3779B9 + states.to(tl.uint32))
    return _mix_lanes(first ^ (states >> 32).to(tl.uint32))


@jit
def uniform(bits: tl.tensor) -> tl.tensor:
    return (bits >> 8).to(tl.float32) * (1 / 16777216)


@jit
def normal(bits: tl.tensor, states: tl.tensor) -> tl.tensor:
    shifted = (1.0 - uniform(bits)).to(tl.uint32, bitcast=True) + (_ONE_BITS - _ROOT_HALF_BITS)
    mantissa = ((shifted & 0x7FFFFF) + _ROOT_HALF_BITS).to(tl.float32, bitcast=True)
    s = tl.div_rn(1.0 - mantissa, 1.0 + mantissa)  # `/` and `sqrt` are approximate on a GPU.
    t = s * s
    squared = (127.0 - (shifted >> 23).to(tl.float32)) * _LOG_4
    squared = squared + s * (4.0 + t * (4 / 3 + t * (4 / 5 + t * (4 / 7))))
    x = (uniform(_mix_lanes(bits + states.to(tl.uint32))) - 0.5) * _PI
    y = x * x
    sine = x * (1.0 - y * (1 / 6 - y * (1 / 120 - y * (1 / 5040 - y * (1 / 362880)))))
    return tl.sqrt_rn(squared) * sine


@jit
def round_stochastically(value: tl.tensor, bits: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """Return one of the two nearest values of a 16-bit type, as float32."""
    cut: tl.constexpr = 13 if stored == tl.float16 else 16
    sign = value.to(tl.uint32, bitcast=True) & 0x80000000
    size = tl.abs(value)
    lift = tl.where(size < _SMALLEST_NORMAL_HALF, _SMALLEST_NORMAL_HALF, 0.0) if cut == 13 else 0.0
    noisy = (size + lift).to(tl.uint32, bitcast=True) + (bits >> (32 - cut))
    rounded = (noisy >> cut << cut).to(tl.float32, bitcast=True) - lift
    signed = (rounded.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(size.to(tl.uint32, bitcast=True) < 0x7F800000, signed, value)


# Initial values.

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
        draw = normal(bits, states) if tl.load(job + _NORMAL) != 0 else uniform(bits)
        mask = (rows < tl.load(job + _SIZE)) & (columns < width)
        store_rows(starts + columns, draw * number(job + _SCALE) + number(job + _SHIFT), mask)
