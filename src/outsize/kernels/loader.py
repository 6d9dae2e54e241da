"""Bring a kernel into this process, from the cache if possible."""

import contextlib
import ctypes
import logging
import os
import threading
from typing import Any

import llvmlite.binding as llvm

from outsize.errors import OutsizeError
from outsize.kernels import cache
from outsize.kernels.ahead import compile_ahead
from outsize.kernels.catalog import Kernel
from outsize.kernels.target import host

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
