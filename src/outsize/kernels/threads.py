"""Run one C function on several threads at once.

After any parallel operator torch's OpenMP threads spin for a while, and threads of our own would
compete with them. So kernels borrow those threads where they can, and use a pool elsewhere.
"""

import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

_FORKED_WITHOUT_EXEC = 0x40  # in the flags field of /proc/self/stat


def thread_count() -> int:
    """Follow `torch.set_num_threads` if torch is loaded."""
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads()) if torch else os.cpu_count() or 1


def run_everywhere(function: Any, argument: int) -> None:
    """Call `function(argument)` on every thread, and return when all have finished."""
    threads = thread_count()
    if threads == 1:
        function(argument)
    elif "torch" in sys.modules and (parallel := _openmp(os.getpid())):
        # Always the whole team: libgomp ends the threads that a smaller one leaves out.
        parallel(function, argument, threads, 0)
    else:
        pool = _pool(os.getpid(), threads - 1)
        calls = [pool.submit(function, argument) for _ in range(threads - 1)]
        try:
            function(argument)
        finally:  # Also on Ctrl-C, since the others still use the caller's memory.
            wait([call for call in calls if not call.cancel()])


@functools.lru_cache(maxsize=1)
def _openmp(pid: int) -> Any:
    """Find `GOMP_parallel`, unless this is a forked child, where it awaits the parent's threads."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        parallel = ctypes.CDLL(None).GOMP_parallel
    except (OSError, AttributeError):
        return None
    if flags & _FORKED_WITHOUT_EXEC or pid != _IMPORTED_BY:
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@functools.lru_cache(maxsize=1)
def _pool(pid: int, size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix="outsize-kernel")


_IMPORTED_BY = os.getpid()
