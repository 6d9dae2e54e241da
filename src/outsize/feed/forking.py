"""Start and end a reader's process, which obeys no signal but a kill and never outlives us."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable

import torch

from outsize.errors import OutOfMemoryError
from outsize.storage.memory import release_inherited

# Terminals and schedulers send these to the whole process group. The training process may want
# to finish its step and save, so it alone decides when its readers stop.
_LEFT_TO_THE_PARENT = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_REAPING_SECONDS = 5


def fork(work: Callable[[], None], record: Callable[[int], None]) -> None:
    """Run `work` in a child. `record` gets its pid before a Ctrl-C can come between."""
    parent, from_main = os.getpid(), threading.current_thread() is threading.main_thread()
    flush_output()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_THE_PARENT)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about torch's threads
            try:
                pid = os.fork()
            except OSError as error:
                raise OutOfMemoryError(
                    f"the system refused to start a reader: {error.strerror}. Use fewer readers."
                ) from None
        if not pid:
            try:
                _settle(parent, from_main)
                work()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        record(pid)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _settle(parent: int, from_main: bool) -> None:
    gc.freeze()  # collecting the parent's objects would copy their pages and run their finalizers
    release_inherited()
    signal.set_wakeup_fd(-1)
    for number in _LEFT_TO_THE_PARENT:
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)  # the parent's OpenMP threads are not here, and would be waited for

    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):  # keep freed memory, so that each batch need not fault it in anew
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    # Linux ties this signal to the thread that forked, so it suits the main thread alone.
    tied = (
        from_main and hasattr(libc, "prctl") and not libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    )
    if not tied:
        threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def reap(pid: int) -> str:
    """Say how a dying child ended. One that is stuck in the kernel is not waited for long."""
    deadline = time.monotonic() + _REAPING_SECONDS
    with contextlib.suppress(ChildProcessError, ValueError):
        while time.monotonic() < deadline:
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                code = os.waitstatus_to_exitcode(status)
                return signal.Signals(-code).name if code < 0 else f"exit status {code}"
            time.sleep(0.0005)
    return "an unknown cause"
