"""Run a batch of jobs on one kernel."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from outsize.kernels.catalog import OPERATIONS, Kernel
from outsize.kernels.jobs import LINE_WORDS, word_types
from outsize.kernels.loader import load
from outsize.kernels.threads import ALONE, current_team

# A job (its `words`, if it holds records), and the number of parts into which it is cut.
Work = tuple[tuple[Any, ...], int]

_HEADER = struct.Struct("qqq")


def launch(kernel: Kernel, work: Sequence[Work], *, parallel: bool = True) -> list[int]:
    """Run every part of every job, in any order, and return each job's flags.

    The kernel's one argument is a block of words. Its first cache line holds the number of parts,
    the number of threads, the address of a function that numbers them, and a counter that does so
    without one. Each thread's cursor follows in a line of its own, and then, for each job, its
    number of parts, its flags and its fields.
    """
    record = _record(kernel.operation)
    total = sum([parts for _, parts in work])
    team = current_team() if parallel and total > 1 else ALONE
    header_words = LINE_WORDS * (1 + team.size)
    block = bytearray(8 * header_words)
    _HEADER.pack_into(block, 0, total, team.size, team.numbering)
    for job, parts in work:
        block += record.pack(parts, 0, *job)
    if total:
        team.run(load(kernel), ctypes.addressof(ctypes.c_char.from_buffer(block)))
    return memoryview(block).cast("q")[header_words + 1 :: record.size // 8].tolist()


@functools.cache
def _record(operation: str) -> struct.Struct:
    fields = word_types(OPERATIONS[operation].job)
    return struct.Struct("qq" + "".join("d" if field is float else "q" for field in fields))
