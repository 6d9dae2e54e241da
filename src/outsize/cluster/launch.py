"""Launch local workers: the caller's side of `run`."""

import atexit
import contextlib
import logging
import math
import os
import pickle
import selectors
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from outsize.cluster import membership, worker
from outsize.cluster.courier import TICK
from outsize.cluster.worker import REQUEST, Failure
from outsize.devices import choice
from outsize.devices.lists import GpuList
from outsize.errors import ArgumentError, ClusterError
from outsize.forks import NUMBER

# The caller's handles on the template and on the workers that it forks.

# Variables that take effect when the interpreter starts or torch is imported.
_READ_AT_START = (
    *("ATEN_", "CUDA_", "DNNL_", "GLIBC_", "GOMP_", "KMP_", "LANG", "LC_", "LD_", "MALLOC_"),
    *("MKL_", "NPY_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON", "PYTORCH_", "THP_", "TORCH_"),
)
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from outsize.cluster.worker import be_template; "
    "be_template(int(sys.argv[1]), int(sys.argv[2]))"
)
_lock = threading.Lock()
_template: "_Template | None" = None


class _Template:
    def __init__(self, key: object) -> None:
        self.key, self._caller = key, os.getpid()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.control, theirs = socket.socketpair()
        # torch would print a native stack trace for each connection to a worker that died.
        defaults = {"OPENBLAS_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        # An import that asks whether there is a GPU would start the driver, which no fork can use.
        defaults["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)]
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                env=defaults | dict(os.environ),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C then reaches the workers once, through `run`.
            )
        atexit.register(self._end)

    def retire(self) -> None:
        """It exits when its last worker has."""
        self.control.close()

    def _end(self) -> None:
        if os.getpid() == self._caller:
            self.retire()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.1)
            self.process.kill()
            self.process.wait()
            self.log.close()


def _current_template() -> _Template:
    global _template
    early = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    key = os.getpid(), early
    if _template is None or _template.key != key or _template.process.poll() is not None:
        if _template is not None:
            _template.retire()
        _template = _Template(key)
    return _template


class Process:
    """One worker. The template kills it, with its children, if this handle is closed or lost."""

    def __init__(self, rank: int, attempt: int, assignment: IO[bytes]) -> None:
        self.rank, self.pid = rank, 0
        self.ended = False
        self._status: int | None = None
        self._outcome = tempfile.TemporaryFile()  # noqa: SIM115
        self.leash, theirs = socket.socketpair()
        with _lock, theirs, Path(os.devnull).open("r+") as nothing:
            self._template = _current_template()
            streams = [number if _is_open(number) else nothing.fileno() for number in range(3)]
            files = [assignment.fileno(), self._outcome.fileno(), theirs.fileno()]
            request = REQUEST.pack(rank, attempt)
            with contextlib.suppress(ConnectionError):  # `hear` reports a template that died.
                socket.send_fds(self._template.control, [request], streams + files)

    def hear(self) -> None:
        """Call this when the leash is readable."""
        number = None  # if the template has died
        with contextlib.suppress(ConnectionError, struct.error):
            (number,) = NUMBER.unpack(self.leash.recv(NUMBER.size))
        if self.pid:
            self.ended, self._status = True, number
        elif number is not None and number > 0:
            self.pid = number
        else:
            self.ended = True
            said = os.pread(self._template.log.fileno(), 1 << 16, 0).decode(errors="replace")
            reason = os.strerror(-number) if number else said or "its parent was killed."
            raise ClusterError(f"worker {self.rank} could not be started: {reason}")

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self.leash.sendall(NUMBER.pack(number))

    def is_stopped(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1] == b"T"
        return False

    def failure(self) -> Failure | None:
        """The failure that the worker has reported, or else the way it ended if that was one."""
        length = os.fstat(self._outcome.fileno()).st_size
        kind = os.pread(self._outcome.fileno(), 1, 0)
        if kind == b"F":
            with contextlib.suppress(EOFError, pickle.UnpicklingError):  # It is still writing.
                failure: Failure = pickle.loads(os.pread(self._outcome.fileno(), length, 1))
                return failure
        if not self.ended or (kind == b"R" and self._status == 0):
            return None
        return worker.died(self.rank, self.pid, self._status)

    def result(self) -> Any:
        self._outcome.seek(1)
        return pickle.load(self._outcome)

    def close(self) -> None:
        self.leash.close()
        self._outcome.close()


def _is_open(descriptor: int) -> bool:
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True


# Run a function on local workers, and see them to their end.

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
            cause = worker.root_cause(failures)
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
                failures[process.rank] = worker.froze(process.rank, process.pid, timeout)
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
