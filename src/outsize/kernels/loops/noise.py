"""Random numbers, and the initial values of rows."""

import dataclasses
import math
from typing import Any

from numpy import int64, uint64

from outsize.kernels.jobs import Fill
from outsize.kernels.loops.intrinsics import (
    Layout,
    jit,
    lane_numbers,
    reinterpret,
    sqrt,
    store,
    to_float,
    where_less,
)
from outsize.kernels.loops.shares import key_of, share

# Random numbers as a pure function of seed, key and column, and what is made from them.
#
# Only exactly rounded operations are used, none of them fused, so every processor gets the same
# bits. Stored tables depend on these functions: their results must never change.

_ONE_BITS = 0x3F800000
_ROOT_HALF_BITS = 0x3F3504F3
_SMALLEST_NORMAL_HALF_BITS = 0x38800000


@jit
def mix(value: Any) -> Any:
    """Scramble an int64, one to one, with SplitMix64's constants."""
    x = uint64(value) + uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(x ^ (x >> uint64(31)))


@jit
def mix_lanes(x: Any) -> Any:
    """Scramble each 32-bit lane, with MurmurHash3's multipliers."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@jit
def random_bits(layout: Any, state: int, column: int) -> Any:
    """Draw one block for the row whose `state` is `mix(seed ^ mix(key))`."""
    return mix_lanes(
        mix_lanes((lane_numbers(layout) + column) * 0x9E3779B9 + state) ^ (state >> 32)
    )


@jit
def uniform(bits: Any) -> Any:
    return to_float(bits >> 8) * 2.0**-24


@jit
def normal(bits: Any, more_bits: Any) -> Any:
    """Box and Muller's transform, with series for the logarithm and the sine."""
    # Split a number in (0, 1] into 2**exponent * mantissa, with the mantissa within √2 of 1.
    shifted = reinterpret(1.0 - uniform(bits)) + (_ONE_BITS - _ROOT_HALF_BITS)
    mantissa = reinterpret((shifted & 0x7FFFFF) + _ROOT_HALF_BITS)
    s = (1.0 - mantissa) / (1.0 + mantissa)
    t = s * s
    squared = (127.0 - to_float(shifted >> 23)) * (2 * math.log(2))
    squared = squared + s * (4.0 + t * (4 / 3 + t * (4 / 5 + t * (4 / 7))))
    # Over half a period the sine is distributed as it is over a whole one.
    x = (uniform(more_bits) - 0.5) * math.pi
    y = x * x
    sine = x * (1.0 - y * (1 / 6 - y * (1 / 120 - y * (1 / 5040 - y * (1 / 362880)))))
    return sqrt(squared) * sine


def row_writer(layout: Layout) -> Any:
    """Make `write(job, row, key, column, value)`, which rounds stochastically to a 16-bit table.

    Random bits are added below the last stored place and then cut off, so a value rounds up with
    the probability that keeps its mean.
    """
    if layout.dtype == "float32":
        return jit(
            lambda job, row, key, column, value: store(layout, job.table, row, column, value)
        )

    is_half = layout.dtype == "float16"
    cut = 13 if is_half else 16

    @jit
    def write(job: Any, row: int, key: int, column: int, value: Any) -> None:
        noise = random_bits(layout, mix(job.seed ^ mix(key)), column) >> (32 - cut)
        sign = reinterpret(value) & 0x80000000
        size = reinterpret(reinterpret(value) ^ sign)
        lift = reinterpret(sign & 0)
        if is_half:  # Subnormals are evenly spaced, as are the floats just above them.
            smallest = reinterpret((sign & 0) | _SMALLEST_NORMAL_HALF_BITS)
            lift = where_less(size, smallest, smallest, lift)
        rounded = reinterpret((reinterpret(size + lift) + noise) & -(1 << cut)) - lift
        rounded = reinterpret(reinterpret(rounded) | sign)
        store(layout, job.table, row, column, where_less(size, math.inf, rounded, value))

    return write


# Initial values.


def fill(layout: Layout) -> Any:
    # A draw is a long chain of arithmetic, so many run side by side, in blocks of equal length.
    blocks = math.ceil(layout.width / (10 * layout.lanes))
    layout = dataclasses.replace(
        layout, registers=math.ceil(layout.width / (blocks * layout.lanes))
    )
    width, block = layout.width, layout.block

    @jit
    def task(job: Fill, part: int, parts: int) -> int:
        start, stop = share(job.size, part, parts)
        for row in range(job.first + start, job.first + stop):
            state = mix(job.seed ^ mix(key_of(job, row)))
            for column in range(0, width, block):
                bits = random_bits(layout, state, column)
                draw = normal(bits, mix_lanes(bits + state)) if job.normal else uniform(bits)
                store(layout, job.table, row, column, draw * job.scale + job.shift)
        return 0

    return task
