"""Run a function on local workers, and see them to their end."""

import contextlib
import logging
import math
import os
import selectors
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from outsize.cluster import membership, outcomes, worker
from outsize.cluster.courier import TICK
from outsize.cluster.outcomes import Failure
from outsize.cluster.processes import Process
from outsize.devices import choice
from outsize.devices.lists import GpuList
from outsize.errors import ArgumentError

T = TypeVar("T")
_AFTER_FAILURE = 3.0  # seconds in which the other workers may see the error and clean up
_AFTER_SIGNAL = 10  # timeouts in which workers may save their work
_ECHO = 0.5  # seconds
_log = logging.getLogger("outsize.cluster")


def run(
    function: Callable[..., T],
    *args: Any,
    workers: int | None = None,
    gpus: GpuList | None = None,
    timeout: float = 30,
    max_restarts: int = 0,
) -> list[T]:
    """Call `function(*args)` in each of `workers` new processes, and return their results.

    There are two by default. With `gpus`, such as "0,1,3" or "all", there is one for each GPU,
    which is its `cluster.device()`.

    A worker that is frozen for `timeout` seconds counts as failed. After a failure all workers
    are ended. If one died or froze, they start again, up to `max_restarts` times. Otherwise the
    first failure is raised: an `OutsizeError` as itself, and anything else as a `ClusterError`
    that holds its traceback.

    SIGINT and SIGTERM are passed on. If every worker handles the signal and returns, so does
    `run`. Otherwise it raises KeyboardInterrupt, or exits with status 143.
    """
    devices = [] if gpus is None else choice.gpus(gpus)
    if workers is None:
        workers = len(devices) or 2
    elif devices and workers != len(devices):
        raise ArgumentError(
            f"workers is {workers!r}, but each GPU gets one worker, and {gpus!r} means "
            f"{len(devices)}. Leave workers out."
        )
    for name, value, least in (("workers", workers, 1), ("max_restarts", max_restarts, 0)):
        if isinstance(value, bool) or not isinstance(value, int) or value < least:
            raise ArgumentError(f"{name} must be a whole number from {least} up, not {value!r}.")
    membership.check_timeout(timeout)
    if not callable(function):
        raise ArgumentError(f"cluster.run needs a function to call, not {function!r}.")
    if worker.started or (membership.joined() and membership.size() > 1):
        raise ArgumentError(
            "cluster.run was called in a process that is already a worker. If a module calls it "
            'when imported, move the call under `if __name__ == "__main__":`.'
        )
    with (
        tempfile.TemporaryFile() as assignment,
        tempfile.TemporaryDirectory(prefix="outsize-") as stores,
    ):
        worker.assign(assignment, function, args, workers, timeout, devices, Path(stores))
        attempt = 0
        while True:
            signals: list[int] = []
            results, failures = _attempt(assignment, workers, timeout, attempt, signals)
            if results is not None:
                return results
            if signals:
                raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(143)
            cause = outcomes.root_cause(failures)
            # An exception would only be raised again.
            if attempt == max_restarts or all(failure.trace for failure in failures.values()):
                raise cause
            attempt += 1
            _log.warning("%s\nRestarting the workers (%d of %d).", cause, attempt, max_restarts)


def _attempt(
    assignment: IO[bytes], workers: int, timeout: float, attempt: int, signals: list[int]
) -> tuple[list[Any] | None, dict[int, Failure]]:
    processes: list[Process] = []
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    with _passing_signals(processes, signals), contextlib.ExitStack() as stack:
        stack.callback(_end, processes)
        processes.extend(Process(rank, attempt, assignment) for rank in range(workers))
        failures = _supervise(processes, timeout, signals)
        if failures or not all(process.ended for process in processes):
            return None, failures
        return [process.result() for process in processes], {}


def _supervise(processes: list[Process], timeout: float, signals: list[int]) -> dict[int, Failure]:
    """Return when every worker has ended, or when those that remain are to be killed."""
    failures: dict[int, Failure] = {}
    stopped = dict.fromkeys(processes, 0.0)
    deadline, passed, now = math.inf, False, time.monotonic()
    while now < deadline and len(signals) < 2:
        # Nothing more is to be heard from one that is frozen.
        if all(p.ended or (p.rank in failures and stopped[p]) for p in processes):
            break
        _listen(processes)
        elapsed, now = min(time.monotonic() - now, 5 * TICK), time.monotonic()
        if signals and not passed:
            if not all(process.pid for process in processes):
                break
            deadline, passed = min(deadline, now + _AFTER_SIGNAL * timeout), True
            for process in processes:
                process.signal(signals[0])
        for process in (process for process in processes if process.rank not in failures):
            stopped[process] = stopped[process] + elapsed if process.is_stopped() else 0
            if failure := process.failure():
                failures[process.rank] = failure
            # The others' clocks run ahead of ours: they count from its last answer.
            elif stopped[process] >= (timeout / 2 if failures else timeout):
                failures[process.rank] = outcomes.froze(process.rank, process.pid, timeout)
        if failures:
            deadline = min(deadline, now + _AFTER_FAILURE)
    return failures


def _listen(processes: list[Process]) -> None:
    with selectors.PollSelector() as selector:
        for process in processes:
            if not process.ended:
                selector.register(process.leash, selectors.EVENT_READ, process)
        for key, _ in selector.select(TICK):
            key.data.hear()


def _end(processes: list[Process]) -> None:
    """Wait until they are gone, so that their locks and memory are free for what comes next."""
    for process in processes:
        process.signal(signal.SIGKILL)
    deadline = time.monotonic() + 60  # A process that is stuck in a device's driver cannot die.
    try:
        while time.monotonic() < deadline and (
            dying := [process for process in processes if process.pid and not process.ended]
        ):
            _listen(dying)
    finally:
        for process in processes:
            process.close()


@contextlib.contextmanager
def _passing_signals(processes: list[Process], signals: list[int]) -> Iterator[None]:
    first = math.inf

    def note(number: int, frame: object) -> None:
        nonlocal first
        # One request may come twice, to the process and to its group.
        if not signals or time.monotonic() > first + _ECHO:
            first = time.monotonic()
            signals.append(number)

    def suspend(number: int, frame: object) -> None:
        for process in processes:
            process.signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for process in processes:
            process.signal(signal.SIGCONT)

    handlers = {signal.SIGINT: note, signal.SIGTERM: note, signal.SIGTSTP: suspend}
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
