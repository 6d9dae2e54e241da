"""XXH64 with seed 0, as its specification defines it."""

from typing import Any

from numpy import int64, uint32, uint64

from outsize.kernels.jobs import Hash
from outsize.kernels.loops.intrinsics import address_of, jit, read_unaligned
from outsize.kernels.loops.shares import share

_P1 = uint64(0x9E3779B185EBCA87)
_P2 = uint64(0xC2B2AE3D27D4EB4F)
_P3 = uint64(0x165667B19E3779F9)
_P4 = uint64(0x85EBCA77C2B2AE63)
_P5 = uint64(0x27D4EB2F165667C5)
_ZERO = uint64(0)


@jit
def _rotate(x: Any, bits: Any) -> Any:
    return (x << bits) | (x >> (uint64(64) - bits))


@jit
def _absorb(accumulator: Any, word: Any) -> Any:
    return _rotate(accumulator + word * _P2, uint64(31)) * _P1


@jit
def _stripes(start: int, stop: int) -> Any:
    a, b, c, d = _P1 + _P2, _P2, _ZERO, _ZERO - _P1
    for at in range(start, stop, 32):
        a = _absorb(a, read_unaligned(uint64, at))
        b = _absorb(b, read_unaligned(uint64, at + 8))
        c = _absorb(c, read_unaligned(uint64, at + 16))
        d = _absorb(d, read_unaligned(uint64, at + 24))
    state = _rotate(a, uint64(1)) + _rotate(b, uint64(7))
    state += _rotate(c, uint64(12)) + _rotate(d, uint64(18))
    for accumulator in (a, b, c, d):
        state = (state ^ _absorb(_ZERO, accumulator)) * _P1 + _P4
    return state


@jit
def is_odd(data: Any, start: int, stop: int) -> bool:
    """Blanks at an end, a plus, more than ASCII, a number that is not bare, or a capital truth."""
    first, is_number, has_point = data[start], True, False
    for at in range(start, stop):
        byte = data[at]
        if byte > 127 or byte == ord("+"):
            return True
        has_point |= byte == ord(".")
        is_number &= ord("0") <= byte <= ord("9") or byte == ord(".") or byte == ord("-")
    length = stop - start
    has_zero = length > 1 and ord("0") == (data[start + 1] if first == ord("-") else first)
    is_truth = (first == ord("T") and length == 4) or (first == ord("F") and length == 5)
    is_padded = first <= ord(" ") or data[stop - 1] <= ord(" ")
    return bool(is_padded or is_truth or (is_number and (has_zero or has_point)))


@jit
def hash_of(data: Any, start: int, stop: int) -> Any:
    base, at = address_of(data), stop - ((stop - start) & 31)
    state = (_stripes(base + start, base + at) if at > start else _P5) + uint64(stop - start)
    while at + 8 <= stop:
        state ^= _absorb(_ZERO, read_unaligned(uint64, base + at))
        state = _rotate(state, uint64(27)) * _P1 + _P4
        at += 8
    if at + 4 <= stop:
        state ^= uint64(read_unaligned(uint32, base + at)) * _P1
        state = _rotate(state, uint64(23)) * _P2 + _P3
        at += 4
    for byte in range(at, stop):
        state = _rotate(state ^ (uint64(data[byte]) * _P5), uint64(11)) * _P1
    state = (state ^ (state >> uint64(33))) * _P2
    state = (state ^ (state >> uint64(29))) * _P3
    return int64(state ^ (state >> uint64(32)))


@jit
def xxh64(job: Hash, part: int, parts: int) -> int:
    first, last = share(job.size, part, parts)
    flags = 0
    for text in range(first, last):
        start, stop = job.offsets[text], job.offsets[text + 1] - job.gap
        job.odd[text] = odd = stop > start and is_odd(job.data, start, stop)
        flags |= odd
        job.hashes[text] = hash_of(job.data, start, stop)
    return flags
