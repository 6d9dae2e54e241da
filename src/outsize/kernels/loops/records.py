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
_NO_WAIT = 8  # RWF_NOWAIT
_PATIENCE = 8  # With so many more misses than hits, a part stops looking in the page cache.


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
def _take_or_announce(job: ReadPieces, start: int, stop: int) -> int:
    flags, announced, credit = 0, 0, _PATIENCE if job.preadv2 else 0
    while start < stop:
        end = start + 1
        while end < stop and job.places[end] == job.places[end - 1] + 1:
            end += 1
        offset, size = job.places[start] * job.size, (end - start) * job.size
        job.unread[2 * start], job.unread[2 * start + 1] = job.out + start * job.size, size
        if offset + size > announced:
            vector = address_of(job.unread) + 16 * start
            if (
                credit
                and call_with_words(job.preadv2, job.descriptor, vector, 1, offset, _NO_WAIT)
                == size
            ):
                job.unread[2 * start + 1] = 0
                credit += 1
            elif job.posix_fadvise:
                credit, reach = max(credit - 1, 0), max(size, job.ahead)
                call_with_words(job.posix_fadvise, job.descriptor, offset, reach, _WILL_NEED, 0)
                announced = offset + reach
        flags |= job.unread[2 * start + 1] != 0
        start = end
    return flags


@jit
def read_pieces(job: ReadPieces, part: int, parts: int) -> int:
    start, stop = share(job.pieces, part, parts)
    if not job.waits:
        return _take_or_announce(job, start, stop)  # type: ignore[no-any-return]
    for piece in range(start, stop):
        out, size = job.unread[2 * piece], job.unread[2 * piece + 1]
        offset = job.places[piece] * job.size
        if size and call_with_words(job.pread, job.descriptor, out, size, offset, 0) != size:
            return 1
    return 0
