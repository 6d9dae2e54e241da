"""Load a kernel, and launch it on a batch of jobs."""

import contextlib
import ctypes
import functools
import logging
import os
import struct
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from outsize.errors import OutsizeError
from outsize.kernels import cache
from outsize.kernels.ahead import compile_ahead
from outsize.kernels.catalog import OPERATIONS, Kernel
from outsize.kernels.jobs import LINE_WORDS, word_types
from outsize.kernels.target import host
from outsize.kernels.threads import ALONE, current_team

# Bring a kernel into this process, from the cache if possible.

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_functions: dict[Kernel, Any] = {}
_lock = threading.Lock()
_warned = False

# A child forked in the middle of a compile would inherit locks that nobody releases.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def load(kernel: Kernel, *, apart: bool = False) -> Any:
    """Return the kernel as a C function of one pointer, which releases the GIL while it runs.

    With `apart`, any compiling is left to a child process, so that this one does not grow.
    """
    if kernel not in _functions:
        with _lock:
            if kernel not in _functions:
                code = cache.read(kernel) or (_compile_apart(kernel) if apart else None)
                _functions[kernel] = _link(code or _compile(kernel))
    return _functions[kernel]


def _compile_apart(kernel: Kernel) -> bytes | None:
    # If the child fails, compiling here either works or gives the reason.
    with contextlib.suppress(OutsizeError, OSError):
        compile_ahead(kernel)
    return cache.read(kernel)


def _compile(kernel: Kernel) -> bytes:
    global _warned
    from outsize.kernels.compiler import compile_object

    code = compile_object(kernel, host())
    try:
        cache.write(kernel, code)
    except OSError as error:
        if not _warned:
            _warned = True
            logging.getLogger(__name__).warning(
                "Kernels will be compiled again on every start, because the cache cannot be "
                "written (%s). Set OUTSIZE_CACHE to a writable folder.",
                error,
            )
    return code


def _link(code: bytes) -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function: Any = _ENTRY(engine.get_function_address("kernel"))
    function.engine = engine  # It owns the memory that holds the code.
    return function


# Run a batch of jobs on one kernel.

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
