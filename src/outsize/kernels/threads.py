"""Run one C function on several threads at once.

After any parallel operator torch's OpenMP threads spin for a while, and threads of our own would
compete with them. So kernels borrow those threads where they can, and use a pool elsewhere.
"""

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

_FORKED_WITHOUT_EXEC = 0x40  # in the flags field of /proc/self/stat
_IMPORTED_BY = os.getpid()


class Team(NamedTuple):
    size: int
    # Calls `function(argument)` on up to `size` threads, and returns when all have finished.
    run: Callable[[Any, int], None]
    numbering: int = 0  # the address of a C function that gives the calling thread's number


ALONE = Team(1, lambda function, argument: function(argument))


@functools.cache
def usable_cores(root: Path = Path("/")) -> int:
    """Those that this process may run on, within its container's CPU quota."""
    limits = [len(os.sched_getaffinity(0))]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            mount, own = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            for folder in (mount / group for group in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # No limit reads as "max" or -1.
                    text = " ".join((folder / file).read_text() for file in files)
                    quota, period = map(int, text.split())
                    limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits)


def current_team() -> Team:
    """Follow `torch.set_num_threads` if torch is loaded."""
    torch = sys.modules.get("torch")
    size = torch.get_num_threads() if torch else usable_cores()
    return ALONE if size == 1 else _team(size, torch is not None, os.getpid())


@functools.lru_cache(maxsize=4)
def _team(size: int, with_torch: bool, pid: int) -> Team:
    return (_openmp_team(size, pid) if with_torch else None) or _pool_team(size)


def _openmp_team(size: int, pid: int) -> Team | None:
    """Use `GOMP_parallel`, except in a forked child, where it awaits the parent's threads."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        process = ctypes.CDLL(None)
        parallel, numbering = process.GOMP_parallel, process.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    is_forked = pid != _IMPORTED_BY or flags & _FORKED_WITHOUT_EXEC
    # A cluster's worker says so when it was forked from a process that never started any.
    if is_forked and os.environ.get("OUTSIZE_CLEAN_FORK") != str(pid):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None

    def run(function: Any, argument: int) -> None:
        # Always the whole team: libgomp ends the threads that a smaller one leaves out.
        parallel(function, argument, size, 0)

    return Team(size, run, ctypes.cast(numbering, ctypes.c_void_p).value or 0)


def _pool_team(size: int) -> Team:
    pool = ThreadPoolExecutor(size - 1, thread_name_prefix="outsize-kernel")

    def run(function: Any, argument: int) -> None:
        calls = []
        try:
            for _ in range(size - 1):
                calls.append(pool.submit(function, argument))
            function(argument)
        finally:  # Also on Ctrl-C, since the others still use the caller's memory.
            wait([call for call in calls if not call.cancel()])

    return Team(size, run)
