"""The program of a template, which `Launcher` starts, and of the children it forks."""

import contextlib
import importlib
import os
import signal
import socket
import sys
import traceback
import warnings

from outsize.forks import Template, ask_to_die_with_parent
from outsize.serve.codes import ServingError
from outsize.serve.processes.frames import LENGTH, frame, uncopied, unframe


def _run_child(_: bytes, descriptors: list[int]) -> None:
    _yield_to_server()
    with contextlib.suppress(ConnectionError):
        _answer_calls(socket.socket(fileno=descriptors[0]))
        return
    os._exit(1)


def _answer_calls(channel: socket.socket) -> None:
    channel.setblocking(True)
    incoming = channel.makefile("rb")
    while length := incoming.read(LENGTH.size):
        call = bytearray(*LENGTH.unpack(length))
        if incoming.readinto(memoryview(call)[LENGTH.size :]) < len(call) - LENGTH.size:
            return
        for piece in _answer(call):
            channel.sendall(piece)
        del call, piece


def _answer(call: bytearray) -> list[bytes | memoryview]:
    """The reply is whether the call succeeded, then its result, refusal or traceback."""
    try:
        function, args = unframe(call)
        return frame((True, uncopied(function(*args))))
    except ServingError as error:
        return frame((False, error))
    except Exception:
        return frame((False, RuntimeError(f"in a child process:\n{traceback.format_exc()}")))


def _yield_to_server() -> None:
    """Keep our share of the cores, but do not take the server's away as it hands us a call.

    It has replies to write just then, and the other cores would idle until it had.
    """
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _main(module: str, descriptor: str, server: str) -> None:
    # A service manager signals every process at once, but the server needs us while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    ask_to_die_with_parent()  # even within an import that hangs
    if os.getppid() != int(server):
        return
    # If this fails, so does each child's own import, which has a caller to tell.
    with contextlib.suppress(Exception):
        importlib.import_module(f"{__package__}.hosting")
        importlib.import_module(module)
    # Importing Arrow starts a thread for its allocator, which is safe across a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    Template(int(descriptor), int(server), _run_child, 1).serve()


if __name__ == "__main__":
    _main(*sys.argv[1:])
