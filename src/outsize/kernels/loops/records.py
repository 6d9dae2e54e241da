"""Fingerprint rows, and read them from files."""

from typing import Any

from numpy import int64, uint8

from outsize.kernels.jobs import Fingerprint, ReadPieces
from outsize.kernels.loops.intrinsics import (
    address_of,
    call_with_words,
    jit,
    pointer_to,
    read_unaligned,
)
from outsize.kernels.loops.noise import mix
from outsize.kernels.loops.shares import share

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_WILL_NEED = 3  # POSIX_FADV_WILLNEED


@jit
def fingerprint(job: Fingerprint, part: int, parts: int) -> int:
    """Files store these sums: they must never change."""
    start, stop = share(job.rows, part, parts)
    words = job.size // 8
    for row in range(start, stop):
        base = job.data + job.stride * (job.picks[row] if address_of(job.picks) else row)
        data = pointer_to(int64, base)  # LLVM vectorises the loop only over a pointer.
        total, salt = 0, job.first_word * _GOLDEN
        for word in range(words):
            total += mix(data[word] + salt)
            salt += _GOLDEN
        if job.size % 8:
            last: Any = 0
            for byte in range(job.size % 8):
                last |= int64(read_unaligned(uint8, base + 8 * words + byte)) << 8 * byte
            total += mix(last + salt)
        job.sums[row] += total
    return 0


@jit
def read_pieces(job: ReadPieces, part: int, parts: int) -> int:
    start, stop = share(job.pieces, part, parts)
    while start < stop:
        end = start + 1
        while end < stop and job.places[end] == job.places[end - 1] + 1:
            end += 1
        offset, size = job.places[start] * job.size, (end - start) * job.size
        if not job.out:
            call_with_words(job.function, job.descriptor, offset, size, _WILL_NEED)
        else:
            out = job.out + start * job.size
            if call_with_words(job.function, job.descriptor, out, size, offset) != size:
                return 1
        start = end
    return 0
