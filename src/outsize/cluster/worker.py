"""The life of one local worker, from the fork to its exit."""

import atexit
import contextlib
import gc
import importlib
import mmap
import os
import pickle
import sys
import threading
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np
import torch

from outsize.cluster import membership, network, outcomes, shipping

started = False  # whether this process is a worker of `run`


class Setting(NamedTuple):
    """What a process that the caller started just now would have inherited."""

    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    folder: str
    cores: set[int] | None


class Assignment(NamedTuple):
    setting: Setting
    size: int
    port: int
    threads: int
    timeout: float
    call: bytes


def work(rank: int, assignment_file: int, outcome_file: int) -> NoReturn:
    """The outcome is R and the pickled result, or F and a pickled `Failure`."""
    global started
    started = True
    pid, status = os.getpid(), 0
    with open(outcome_file, "wb") as outcome:
        try:
            result = _call(rank, assignment_file)
            if os.getpid() != pid:  # The function forked, and its child came back too.
                membership.exit_now(0)
            membership.announce(None)
            _report(outcome, b"R", result)
            del result
        except BaseException as error:
            if os.getpid() != pid:
                membership.exit_now(1)
            failure, status = outcomes.raised(rank, error), 1
            sys.last_value = error  # By this, exit handlers know that the exit is not clean.
            membership.announce(error)
            _report(outcome, b"F", failure)
    # What a normal exit does for the user, without the time it takes to unload torch.
    if not status:
        threading._shutdown()  # type: ignore[attr-defined]
    gc.collect()
    atexit._run_exitfuncs()
    membership.exit_now(status)


def _call(rank: int, assignment_file: int) -> Any:
    with mmap.mmap(assignment_file, 0, access=mmap.ACCESS_READ) as pages:
        setting, size, port, threads, timeout, call = pickle.loads(pages)
    os.close(assignment_file)
    _adopt(setting)
    # The last tells kernels that this fork inherited no OpenMP threads.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OUTSIZE_CLEAN_FORK=str(os.getpid()))
    torch.set_num_threads(threads)
    # Or every worker of every run would draw the template's numbers.
    torch.default_generator.seed()
    np.random.seed()
    membership.enter(
        lambda: network.reach_store(network.LOOPBACK, port, max(10 * timeout, 60)),
        *(rank, size, network.LOOPBACK, timeout),
    )
    function, args = pickle.loads(call)
    del call
    return function(*args)


def _adopt(setting: Setting) -> None:
    os.environ.clear()
    os.environ.update(setting.environment)
    sys.path[:], sys.argv[:] = setting.path, setting.argv
    os.chdir(setting.folder)
    sys.path_importer_cache.clear()
    importlib.invalidate_caches()
    if tempfile := sys.modules.get("tempfile"):
        tempfile.tempdir = None  # type: ignore[attr-defined]
    if setting.cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, setting.cores)
    # The old streams remember what kind of file they had. Whole lines survive a kill.
    for name, number, mode in (("stdin", 0, "r"), ("stdout", 1, "w"), ("stderr", 2, "w")):
        old = getattr(sys, name)
        new = open(number, mode, 1, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new)


def _report(file: IO[bytes], kind: bytes, value: object) -> None:
    file.seek(0)
    file.truncate()
    file.write(kind)
    shipping.dump(value, file)
    file.flush()
