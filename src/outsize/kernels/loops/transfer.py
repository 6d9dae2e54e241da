"""Read or write many runs of a file on all threads. Copying from the page cache takes a core."""

from typing import Any

from outsize.kernels.jobs import Transfer
from outsize.kernels.loops.emitter import Variable, call, least, pieces, share, where, word
from outsize.kernels.target import Target

_PIECE_BYTES = 256 << 10


def transfer(target: Target, job: Transfer, part: Any, parts: Any) -> Any:
    each, failed = pieces(job.length, _PIECE_BYTES), Variable(0)
    for number in share(job.runs * each, part, parts):
        run, at = number // each, number % each * _PIECE_BYTES
        size, data = least(job.length - at, _PIECE_BYTES), job.data + run * job.length + at
        moved = call(job.function, job.descriptor, data, size, word(job.starts, run) + at)
        failed.set(where(moved == size, failed, 1))
    return failed
