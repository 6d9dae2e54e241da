"""The caller's handles on the template and on the workers that it forks."""

import atexit
import contextlib
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

from outsize.cluster import outcomes
from outsize.cluster.outcomes import Failure
from outsize.cluster.template import NUMBER, REQUEST
from outsize.errors import ClusterError

# Variables that take effect when the interpreter starts or torch is imported.
_READ_AT_START = (
    *("ATEN_", "CUDA_", "DNNL_", "GLIBC_", "GOMP_", "KMP_", "LANG", "LC_", "LD_", "MALLOC_"),
    *("MKL_", "NPY_", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTHON", "PYTORCH_", "THP_", "TORCH_"),
)
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from outsize.cluster.template import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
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
        return outcomes.died(self.rank, self.pid, self._status)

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
