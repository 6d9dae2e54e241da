"""One local worker: what it inherits, how it runs, and how it ended."""

import atexit
import contextlib
import gc
import importlib
import mmap
import os
import pickle
import resource
import signal
import struct
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.distributed import FileStore  # type: ignore[attr-defined]

from outsize.cluster import membership, network, shipping, trust
from outsize.errors import ArgumentError, ClusterError, OutsizeError
from outsize.forks import Template, signal_name
from outsize.kernels.threads import usable_cores
from outsize.torch_private import import_compiler

# What a worker would inherit, if the caller had started it just now.

REQUEST = struct.Struct("<2q")  # to the template: a new worker's rank, and the attempt
_LIMITS = [number for name, number in vars(resource).items() if name.startswith("RLIMIT_")]


class Inheritance(NamedTuple):
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    folder: Path
    umask: int
    limits: dict[int, tuple[int, int]]
    cores: set[int]
    threads: int


def capture(workers: int) -> Inheritance:
    threads = max(1, min(torch.get_num_threads(), usable_cores()) // workers)
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        threads = max(1, int(chosen))
    os.umask(umask := os.umask(0o077))  # It cannot be read without being set.
    limits = {kind: resource.getrlimit(kind) for kind in _LIMITS}
    cores = os.sched_getaffinity(0)
    return Inheritance(
        dict(os.environ), sys.path, sys.argv, Path.cwd(), umask, limits, cores, threads
    )


def adopt(inherited: Inheritance) -> None:
    os.environ.clear()
    os.environ.update(inherited.environment, OMP_NUM_THREADS=str(inherited.threads))
    sys.path[:], sys.argv[:] = inherited.path, inherited.argv
    os.chdir(inherited.folder)
    os.umask(inherited.umask)
    sys.path_importer_cache.clear()
    importlib.invalidate_caches()
    tempfile.tempdir = None
    for kind, limit in inherited.limits.items():
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(kind, limit)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, inherited.cores)
    torch.set_num_threads(inherited.threads)
    # Or every worker of every run would draw the template's numbers.
    torch.default_generator.seed()
    np.random.seed()
    # The old streams remember what kind of file they had. Whole lines survive a kill.
    for name, number, mode in (("stdin", 0, "r"), ("stdout", 1, "w"), ("stderr", 2, "w")):
        old = getattr(sys, name)
        new = open(number, mode, 1, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new)


# How each local worker ended, and which of several failures the caller is told first.


class Failure(NamedTuple):
    when: float  # 0 for a worker that could not report: the others' errors follow from that
    summary: str
    trace: str = ""
    own_error: bytes | None = None  # pickled, if it is an OutsizeError


def raised(rank: int, error: BaseException) -> Failure:
    when, own_error = time.monotonic(), None
    if isinstance(error, OutsizeError):
        with contextlib.suppress(Exception):
            pickle.loads(pickled := pickle.dumps(error))
            own_error = pickled
    summary = f"worker {rank} failed with {type(error).__name__}: {error}".removesuffix(": ")
    return Failure(when, summary, "".join(traceback.format_exception(error)).rstrip(), own_error)


def died(rank: int, pid: int, status: int | None) -> Failure:
    """`status` is negative for a signal, and None if it is not known."""
    how = f"exited with status {status} before its function returned."
    if status is None:
        how = "was lost with the process that started it."
    elif status < 0:
        how = f"was killed by {signal_name(-status)}."
        if -status == signal.SIGKILL:
            how += " If nobody sent that, the machine may have run out of memory."
    return Failure(0, f"worker {rank} (pid {pid}) {how}")


def froze(rank: int, pid: int, timeout: float) -> Failure:
    return Failure(
        0, f"worker {rank} (pid {pid}) was frozen, and did not answer for {timeout:g} s."
    )


def root_cause(failures: Mapping[int, Failure]) -> OutsizeError:
    """The first failure as an error, with the tracebacks of the rest as its notes."""
    (rank, first), *rest = sorted(failures.items(), key=lambda item: item[1].when)
    if first.own_error is None:
        error: OutsizeError = ClusterError(f"{first.summary}\n\n{first.trace}".rstrip())
    else:
        error = pickle.loads(first.own_error)
        error.add_note(f"\nIn worker {rank}:\n{first.trace}")
    for rank, failure in rest:
        error.add_note(f"\nThen, in worker {rank}:\n{failure.trace or failure.summary}")
    return error


# The life of one local worker, from the fork to its exit.

started = False  # whether this process is a worker of `run`


def assign(
    file: IO[bytes],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    size: int,
    timeout: float,
    gpus: Sequence[torch.device],
    stores: Path,
) -> None:
    """In the caller, write what `work` reads. `stores` is a folder that is the user's alone."""
    pickle.dump((capture(size), size, timeout, gpus, stores, trust.new_key()), file)
    try:
        shipping.dump((function, args), file)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ArgumentError(
            "the function or its arguments cannot be sent to the workers: "
            f"{str(error).removesuffix('.')}. Create such objects inside the function."
        ) from error
    file.flush()


def work(rank: int, attempt: int, assignment_file: int, outcome_file: int) -> NoReturn:
    """The outcome is R and the pickled result, or F and a pickled `Failure`."""
    global started
    started = True
    pid, status = os.getpid(), 0
    with open(outcome_file, "wb") as outcome:
        try:
            result = _call(rank, attempt, assignment_file)
            if os.getpid() != pid:  # The function forked, and its child came back too.
                membership.exit_now(0)
            membership.announce(None)
            _report(outcome, b"R", result)
            del result
        except BaseException as error:
            if os.getpid() != pid:
                membership.exit_now(1)
            failure, status = raised(rank, error), 1
            sys.last_value = error  # By this, exit handlers know that the exit is not clean.
            membership.announce(error)
            _report(outcome, b"F", failure)
    # What a normal exit does for the user, without the time it takes to unload torch.
    if not status:
        threading._shutdown()  # type: ignore[attr-defined]
    gc.collect()
    atexit._run_exitfuncs()
    membership.exit_now(status)


def _call(rank: int, attempt: int, assignment_file: int) -> Any:
    # Mapped, since the workers share the file's position.
    with mmap.mmap(assignment_file, 0, access=mmap.ACCESS_READ) as pages:
        os.close(assignment_file)
        inherited, size, timeout, gpus, stores, key = pickle.load(pages)
        adopt(inherited)
        os.environ.update(
            dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
            TORCHELASTIC_RESTART_COUNT=str(attempt),
            GLOO_SOCKET_IFNAME=network.loopback_interface(),
            OUTSIZE_CLEAN_FORK=str(os.getpid()),  # tells kernels that no OpenMP thread was lost
        )
        # Whoever could write to a store on a port could send the workers to an address of theirs.
        store = FileStore(str(stores / str(attempt)), -1)
        store.set_timeout(timedelta(seconds=max(10 * timeout, 60)))
        membership.enter(lambda: store, key, rank, size, network.LOOPBACK, timeout)
        if gpus:
            membership.take_gpu(gpus[rank])
        function, args = pickle.load(pages)
    return function(*args)


def _report(file: IO[bytes], kind: bytes, value: object) -> None:
    file.seek(0)
    file.truncate()
    file.write(kind)
    shipping.dump(value, file)
    file.flush()


def be_template(control: int, caller: int) -> NoReturn:
    """The program of the process that imports torch once, and forks the local workers."""
    # Blocked, not ignored: a signal that reaches a new worker early is kept for it.
    signal.pthread_sigmask(signal.SIG_SETMASK, (signal.SIGINT, signal.SIGTERM))
    import_compiler()
    Template(control, caller, _begin, REQUEST.size).serve()


def _begin(request: bytes, descriptors: list[int]) -> None:
    *streams, assignment, outcome = descriptors
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.set_inheritable(outcome, False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank, attempt = REQUEST.unpack(request)
    with contextlib.suppress(KeyboardInterrupt):  # It came before the worker could report it.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        work(rank, attempt, assignment, outcome)
    os._exit(1)
