"""The program of the template: a process that imports torch once, and forks the local workers.

It never computes, so no worker inherits a thread pool in use. It also outlives its caller just
long enough to end the workers, and whatever they started, however the caller died.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import struct
import traceback
from typing import NoReturn

from outsize.cluster import worker
from outsize.torch_private import import_compiler

REQUEST = struct.Struct("<2q")  # a new worker's rank, and the attempt
NUMBER = struct.Struct("<q")  # a signal on the way in; a pid, then a status, on the way out
_PR_SET_PDEATHSIG = 1


class _Template:
    def __init__(self, control: socket.socket, caller: int) -> None:
        self._control: socket.socket | None = control
        self._caller = caller
        self._leashes: dict[int, socket.socket] = {}
        self._deaths, self._alarm = socket.socketpair()

    def serve(self) -> NoReturn:
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while self._control or self._leashes:
            sockets = [self._deaths, *self._leashes.values(), *filter(None, [self._control])]
            poll = select.poll()
            for one in sockets:
                poll.register(one, select.POLLIN)
            ready = {descriptor for descriptor, _ in poll.poll(500)}
            # A fork of the caller may hold its end of the sockets open.
            orphaned = os.getppid() != self._caller
            for pid, leash in self._leashes.items():
                if orphaned or leash.fileno() in ready:
                    _obey(pid, None if orphaned else leash)
            if self._deaths.fileno() in ready:
                self._reap()
            if orphaned:
                self._control = None
            elif self._control and self._control.fileno() in ready:
                self._fork(self._control)
        os._exit(0)

    def _fork(self, control: socket.socket) -> None:
        message, descriptors, _, _ = socket.recv_fds(control, REQUEST.size, 6)
        if not descriptors:
            self._control = None
            return
        leash, parent = socket.socket(fileno=descriptors.pop()), os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            pid = -(error.errno or 1)
        if pid == 0:
            signal.set_wakeup_fd(-1)
            for inherited in (control, leash, self._deaths, self._alarm, *self._leashes.values()):
                inherited.close()
            _become_worker(REQUEST.unpack(message), descriptors, parent)
        for descriptor in descriptors:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            if pid > 0:
                self._leashes[pid] = leash
                os.setpgid(pid, pid)
            leash.sendall(NUMBER.pack(pid))

    def _reap(self) -> None:
        self._deaths.recv(4096)
        while self._leashes and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with self._leashes.pop(ended[0]) as leash:
                _obey(ended[0], None)
                with contextlib.suppress(OSError):
                    leash.sendall(NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))


def _obey(pid: int, leash: socket.socket | None) -> None:
    """Pass on the signal that the caller asks for. A dropped leash means SIGKILL."""
    number: int = signal.SIGKILL
    with contextlib.suppress(OSError, struct.error):
        if leash:
            (number,) = NUMBER.unpack(leash.recv(NUMBER.size))
    with contextlib.suppress(OSError):
        # A worker that is asked to stop sees to its own children.
        (os.kill if number in (signal.SIGINT, signal.SIGTERM) else os.killpg)(pid, number)


def _become_worker(request: tuple[int, int], descriptors: list[int], parent: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        *streams, assignment, outcome = descriptors
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.set_inheritable(outcome, False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if os.getppid() == parent:
            worker.work(*request, assignment, outcome)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(control: int, caller: int) -> NoReturn:
    # Blocked, not ignored: a signal that reaches a new worker early is kept for it.
    signal.pthread_sigmask(signal.SIG_SETMASK, (signal.SIGINT, signal.SIGTERM))
    import_compiler()
    gc.freeze()  # Or a worker's collector would touch, and so copy, every shared page.
    _Template(socket.socket(fileno=control), caller).serve()
