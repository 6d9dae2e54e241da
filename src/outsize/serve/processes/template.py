"""The program of a template, which `Launcher` starts, and of the children it forks.

A template only imports and forks. It never computes, so no child inherits a thread pool in use.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import traceback
import warnings
from typing import NoReturn

from outsize.serve.codes import ServingError
from outsize.serve.processes.frames import LENGTH, frame, uncopied, unframe

_PR_SET_PDEATHSIG = 1


class _Template:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._leashes: dict[int, socket.socket] = {}
        self._deaths, self._alarm = socket.socketpair()
        self._selector = selectors.PollSelector()

    def serve(self) -> NoReturn:
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._control, selectors.EVENT_READ)
        self._selector.register(self._deaths, selectors.EVENT_READ)
        while True:
            key, _ = self._selector.select()[0]
            if key.fileobj is self._control:
                self._fork()
            elif key.fileobj is self._deaths:
                self._reap()
            else:
                # It has not been reaped, so the number is still its own.
                os.kill(key.data, signal.SIGKILL)
                self._selector.unregister(key.fileobj)

    def _fork(self) -> None:
        _, descriptors, _, _ = socket.recv_fds(self._control, 1, 2)
        if not descriptors:  # The server has gone.
            for pid in self._leashes:
                os.kill(pid, signal.SIGKILL)
            for pid in self._leashes:
                os.waitpid(pid, 0)
            os._exit(0)
        channel, leash = (socket.socket(fileno=descriptor) for descriptor in descriptors)
        parent = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:  # Were we to end, so would every child that is serving.
            with channel, leash, contextlib.suppress(OSError):
                leash.send(b"E%d" % (error.errno or 0))
            return
        if not pid:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self._control, self._deaths, self._alarm, leash):
                inherited.close()
            for inherited in self._leashes.values():
                inherited.close()
            _run_child(channel, parent)
        channel.close()
        self._leashes[pid] = leash
        self._selector.register(leash, selectors.EVENT_READ, pid)

    def _reap(self) -> None:
        self._deaths.recv(4096)
        while self._leashes and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with self._leashes.pop(ended[0]) as leash:
                with contextlib.suppress(KeyError):
                    self._selector.unregister(leash)
                with contextlib.suppress(OSError):
                    leash.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))


def _run_child(channel: socket.socket, parent: int) -> NoReturn:
    status = 1
    try:
        _die_with(parent)
        _yield_to_server()
        _answer_calls(channel)
        status = 0
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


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


def _die_with(parent: int) -> None:
    """The kernel sees to it, so it holds for a process that hangs in native code."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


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
    _die_with(int(server))
    # If this fails, so does each child's own import, which has a caller to tell.
    with contextlib.suppress(Exception):
        importlib.import_module(f"{__package__}.hosting")
        importlib.import_module(module)
    # Importing Arrow starts a thread for its allocator, which is safe across a fork.
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    gc.freeze()  # Or a child's collector would touch, and so copy, every shared page.
    _Template(socket.socket(fileno=int(descriptor))).serve()


if __name__ == "__main__":
    _main(*sys.argv[1:])
