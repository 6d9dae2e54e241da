"""The fork server, from which a run's workers and a server's models both start.

A template is a process that imports what its children need, once, and then only forks. It never
computes, so no child inherits a thread pool in use, and a child starts in milliseconds and shares
its pages. A request is a message with descriptors, of which the last is the child's leash:

    caller to template    a signal for the child. Closing the leash kills it, with its own children.
    template to caller    the child's pid, or minus the error of the fork; later its exit status.
"""

import contextlib
import ctypes
import gc
import os
import selectors
import signal
import socket
import struct
import traceback
from collections.abc import Callable
from typing import NoReturn

NUMBER = struct.Struct("<q")
"""Each thing that crosses a leash."""
_PR_SET_PDEATHSIG = 1
_MOST_DESCRIPTORS = 8

Child = Callable[[bytes, list[int]], object]
"""All that a child does with its request's message and other descriptors."""


def ask_to_die_with_parent() -> bool:
    """The kernel sees to it, so it holds for a process that hangs in native code.

    It follows the thread that forked this process. Return whether it agreed.
    """
    return not ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def signal_name(number: int) -> str:
    """Such as SIGKILL."""
    names = {int(each): each.name for each in signal.Signals}
    return names.get(number, f"signal {number}")


class Template:
    """It outlives its `caller` just long enough to end the children, however the caller died."""

    def __init__(self, control: int, caller: int, child: Child, message_bytes: int) -> None:
        self._control: socket.socket | None = socket.socket(fileno=control)
        self._caller, self._child, self._message_bytes = caller, child, message_bytes
        self._leashes: dict[int, socket.socket] = {}
        self._deaths, self._alarm = socket.socketpair()
        self._selector = selectors.PollSelector()
        for source in (self._control, self._deaths):
            self._selector.register(source, selectors.EVENT_READ)

    def serve(self) -> NoReturn:
        """Once the caller has closed `control`, exit with the last child."""
        gc.freeze()  # Or a child's collector would touch, and so copy, every shared page.
        self._alarm.setblocking(False)
        signal.set_wakeup_fd(self._alarm.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while self._control or self._leashes:
            ready = [key for key, _ in self._selector.select(0.5)[:1]]
            # A fork of the caller may hold its end of the sockets open.
            if os.getppid() != self._caller:
                self._stop_listening()
                for pid in self._leashes:
                    _signal(pid, signal.SIGKILL)
            for key in ready:
                if key.fileobj is self._deaths:
                    self._reap()
                elif key.data:
                    self._obey(key.data)
                elif self._control:
                    self._fork(self._control)
        os._exit(0)

    def _stop_listening(self) -> None:
        if self._control:
            self._selector.unregister(self._control)
            self._control = None

    def _fork(self, control: socket.socket) -> None:
        message, descriptors, _, _ = socket.recv_fds(
            control, self._message_bytes, _MOST_DESCRIPTORS
        )
        if not descriptors:
            self._stop_listening()
            return
        leash, parent = socket.socket(fileno=descriptors.pop()), os.getpid()
        try:
            pid = os.fork()
        except OSError as error:  # Were we to end, so would every child that is at work.
            pid = -(error.errno or 1)
        if pid == 0:
            signal.set_wakeup_fd(-1)
            for inherited in (control, leash, self._deaths, self._alarm, *self._leashes.values()):
                inherited.close()
            self._become_child(message, descriptors, parent)
        for descriptor in descriptors:
            os.close(descriptor)
        if pid > 0:
            self._leashes[pid] = leash
            self._selector.register(leash, selectors.EVENT_READ, pid)
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
        with contextlib.suppress(OSError):
            leash.sendall(NUMBER.pack(pid))
        if pid < 0:
            leash.close()

    def _become_child(self, message: bytes, descriptors: list[int], parent: int) -> NoReturn:
        status = 1
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            ask_to_die_with_parent()
            if os.getppid() == parent:
                self._child(message, descriptors)
                status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _obey(self, pid: int) -> None:
        """It has not been reaped, so the number is still its own."""
        try:
            (number,) = NUMBER.unpack(self._leashes[pid].recv(NUMBER.size))
        except (OSError, struct.error):
            number = signal.SIGKILL
            self._selector.unregister(self._leashes[pid])
        _signal(pid, number)

    def _reap(self) -> None:
        self._deaths.recv(4096)
        while self._leashes and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if leash := self._leashes.pop(ended[0], None):  # Or an import had started it.
                _signal(ended[0], signal.SIGKILL)
                with contextlib.suppress(KeyError):
                    self._selector.unregister(leash)
                with leash, contextlib.suppress(OSError):
                    leash.sendall(NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        # A child that is asked to stop sees to its own children.
        (os.kill if number in (signal.SIGINT, signal.SIGTERM) else os.killpg)(pid, number)
