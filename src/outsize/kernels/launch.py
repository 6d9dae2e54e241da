"""Run a batch of jobs on one kernel."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from outsize.kernels.catalog import OPERATIONS, Kernel
from outsize.kernels.loader import load
from outsize.kernels.threads import run_everywhere

# A job, and the number of parts into which it is cut.
Work = tuple[tuple[Any, ...], int]

_HEADER = struct.Struct("qq")


def launch(kernel: Kernel, work: Sequence[Work], *, parallel: bool = True) -> list[int]:
    """Run every part of every job, in any order, and return each job's flags.

    The kernel's one argument is a block of words: the next unclaimed part, the number of parts,
    then for each job its number of parts, its flags and its fields.
    """
    record = _record(kernel.operation)
    block = bytearray(_HEADER.size)
    total = 0
    for job, parts in work:
        block += record.pack(parts, 0, *job)
        total += parts
    _HEADER.pack_into(block, 0, 0, total)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    if total > 1 and parallel:
        run_everywhere(load(kernel), address)
    elif total:
        load(kernel)(address)
    return memoryview(block).cast("q")[3 :: record.size // 8].tolist()


@functools.cache
def _record(operation: str) -> struct.Struct:
    fields = OPERATIONS[operation].job.__annotations__.values()
    return struct.Struct("qq" + "".join("d" if field is float else "q" for field in fields))
