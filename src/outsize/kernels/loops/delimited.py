"""Split delimited text into cells, and read those that are plainly written.

A mask has a bit for each of 64 bytes, the first in the lowest place. So the text needs that many
readable bytes after its end.
"""

from typing import Any

from numpy import float32, float64, int64, nan

from outsize.kernels.jobs import ReadCells, Split
from outsize.kernels.loops.hashing import hash_of, is_odd
from outsize.kernels.loops.intrinsics import (
    address_of,
    atomic_or,
    bytes_between,
    jit,
    lowest_bit,
    pointer_to,
)
from outsize.kernels.loops.shares import share

_EXACT_DIGITS = 15  # that float64 holds, so that one division rounds as a full parser does


@jit
def _equal(address: int, byte: int) -> Any:
    return bytes_between(address, byte, byte)


@jit
def _digits(address: int) -> Any:
    return bytes_between(address, ord("0"), ord("9"))


@jit
def _first(count: int) -> int:
    """The mask of so many bytes, or of 63."""
    return ~(-1 << min(count, 63))


@jit
def split(job: Split, part: int, parts: int) -> int:
    base, cell, cells, start = address_of(job.data), 0, job.rows * job.width, 0
    for at in range(0, job.size, 64):
        ends = _equal(base + at, job.delimiter) | _equal(base + at, ord("\n"))
        while ends:
            if cell == cells:
                return 1
            stop = at + lowest_bit(ends)
            job.bounds[2 * cell], job.bounds[2 * cell + 1] = start, stop
            cell, start, ends = cell + 1, stop + 1, ends & (ends - 1)
    if cell < cells:
        return 1
    for row in range(job.rows):
        if job.data[job.bounds[2 * (row + 1) * job.width - 1]] != ord("\n"):
            return 1
    return 0


@jit
def _span(job: ReadCells, row: int, at: int) -> tuple[int, int]:
    cell = row * job.width + job.columns[at]
    return int64(job.bounds[2 * cell]), int64(job.bounds[2 * cell + 1])  # type: ignore[return-value]


@jit
def cell_keys(job: ReadCells, part: int, parts: int) -> int:
    first, last = share(job.rows, part, parts)
    base, keys, flags = address_of(job.data), pointer_to(int64, job.out), 0
    for row in range(first, last):
        for at in range(job.size):
            start, stop = _span(job, row, at)
            address, own, byte = base + start, _first(stop - start), job.data[start]
            # Most cells are cleared without a look at each byte: words, and bare whole numbers.
            is_word = bytes_between(address, ord(":"), 127) & own != 0
            is_whole = (~_digits(address) & own == 0) & (byte != ord("0"))
            is_tame = (~bytes_between(address, ord(","), 127) & own == 0) & (stop - start < 64)
            is_clear = (is_word | is_whole) & is_tame & (byte != ord("T")) & (byte != ord("F"))
            if not is_clear and stop > start and is_odd(job.data, start, stop):
                job.odd[row * job.size + at] = flags = 1
            keys[row * job.size + at] = hash_of(job.data, start, stop)
    return flags


@jit
def cell_numbers(job: ReadCells, part: int, parts: int) -> int:
    first, last = share(job.rows, part, parts)
    numbers, flags = pointer_to(float32, job.out), 0
    for row in range(first, last):
        for at in range(job.size):
            start, stop = _span(job, row, at)
            is_negative = job.data[start] == ord("-")
            whole, digits, scale, points, is_other = 0, 0, 1.0, 0, False
            for place in range(start + is_negative, stop):
                digit = int64(job.data[place]) - ord("0")
                if (digit >= 0) & (digit <= 9):
                    whole, digits = 10 * whole + digit, digits + 1  # type: ignore[assignment]
                    scale *= 10.0 if points else 1.0
                elif job.data[place] == ord("."):
                    points += 1
                else:
                    is_other = True
            if is_other | (points > 1) | (digits > _EXACT_DIGITS) | ((stop > start) & (not digits)):
                job.odd[row * job.size + at] = flags = 1
            number = float64(whole) / (-scale if is_negative else scale)
            numbers[row * job.size + at] = float32(number if digits else nan)
    return flags


@jit
def cell_widths(job: ReadCells, part: int, parts: int) -> int:
    first, last = share(job.rows, part, parts)
    base, seen = address_of(job.data), pointer_to(int64, job.out)
    for row in range(first, last):
        for at in range(job.size):
            start, stop = _span(job, row, at)
            while start < stop and (job.data[start] == ord("-") or job.data[start] == ord("+")):
                start += 1
            address, width, own = base + start, stop - start, _first(stop - start)
            marks = bytes_between(address, 0, ord(" ")) | _equal(address, ord("|"))
            marks |= _equal(address, ord(";")) | _equal(address, ord(","))
            marks |= _equal(address, ord("["))
            if marks & own or width > 63:
                word, bit = 0, 1
            else:
                word = max(width - lowest_bit(~_equal(address, ord("0"))), 1)
                bit = int((~_digits(address) & own == 0) & (width > 0)) << width
            if bit & ~seen[64 * at + word]:
                atomic_or(seen, 64 * at + word, bit)
    return 0
