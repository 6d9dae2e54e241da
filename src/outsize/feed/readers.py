"""Read one pass ahead of the loop, in processes that take batches in turn.

A reader talks to the training process alone, and is told exactly which batch to make. So readers
never wait for each other, and whatever one of them leaves undone another can do again.
A reader's process obeys no signal but a kill, and never outlives the training process.
"""

import contextlib
import gc
import math
import os
import select
import signal
import struct
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from outsize.errors import DataError, OutOfMemoryError, OutsizeError
from outsize.feed.order import Span
from outsize.feed.slots import Slots
from outsize.feed.sources import BATCH, TICKS, Cursor, Source, culprit, stall_error
from outsize.forks import ask_to_die_with_parent, signal_name
from outsize.storage.memory import keep_freed_memory, release_inherited

_ATTEMPTS = 3
_FROZEN = "a stop signal"
_LONGEST_TICK = 1e9  # seconds, for a timeout that is infinite
_GLANCE = 0.5  # seconds between looks at whether a reader has been stopped
_MOST_AHEAD = 256  # this many orders fit in the smallest pipe, so giving one never blocks
_ORDER = struct.Struct("=qI?")
_ADVICE = {
    "SIGKILL": "If memory ran out, use fewer readers or less prefetch.",
    "SIGSEGV": "If the dataset reads a big embedding table, which readers cannot, use readers=0.",
}

# Terminals and schedulers send these to the whole process group. The training process may want
# to finish its step and save, so it alone decides when its readers stop.
_LEFT_TO_THE_PARENT = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_REAPING_SECONDS = 5


class Order(NamedTuple):
    batch: int
    slot: int
    singly: bool = False


class Job(NamedTuple):
    source: Source
    span: Callable[[int], Span]  # this worker's share of a batch
    timeout: float


class Readers:
    """Call `start`, then `take` once for each of `batches`, and `close` whatever happens."""

    def __init__(self, job: Job, batches: range, readers: int, prefetch: int) -> None:
        self._waiting = iter(batches)
        self._ahead = min(prefetch, _MOST_AHEAD)
        self._slots = Slots(readers * self._ahead)
        self._turns = deque(Reader(job, self._slots) for _ in batches[:readers])
        self._owner = os.getpid()

    def start(self) -> None:
        for reader in [*self._turns] * self._ahead:
            self._assign(reader)

    def take(self) -> Any:
        reader = self._turns[0]
        self._turns.rotate(-1)
        batch, error = self._slots.take(reader.wait())
        if error:
            raise error
        self._assign(reader)
        return batch

    def close(self) -> None:
        if os.getpid() == self._owner:
            for reader in self._turns:
                reader.kill()
            for reader in self._turns:
                reader.bury()
            self._slots.close()

    def _assign(self, reader: "Reader") -> None:
        if (batch := next(self._waiting, None)) is not None:
            reader.give(Order(batch, self._slots.claim()))


class Reader:
    """The training process's side of one reader, which outlasts any one process in that role."""

    def __init__(self, job: Job, slots: Slots) -> None:
        self._job, self._slots = job, slots
        self._orders: deque[Order] = deque()
        self._cursor = Cursor()
        self._pipes: list[int] = []
        self._pid = 0

    def give(self, order: Order) -> None:
        if not self._pid:
            self._start()
        self._orders.append(order)
        os.write(self._pipes[1], _ORDER.pack(*order))

    def wait(self) -> int:
        """The slot of the oldest order, once it is filled."""
        causes, has_stalled = [], False
        while not (reply := self._reply()):
            is_frozen = reply is None and _is_stopped(self._pid)
            self.kill()
            cause = self.bury()
            causes.append(_FROZEN if is_frozen else cause)
            first, *others = self._orders
            what = culprit(self._cursor.index, self._job.span(first.batch).describe())
            if reply is None and not is_frozen:
                if has_stalled or len(causes) == _ATTEMPTS:
                    raise stall_error(what, self._job.timeout)
                has_stalled = True
            if len(causes) == _ATTEMPTS:
                raise DataError(
                    f"{what} ended its reader {_ATTEMPTS} times, last with {causes[-1]}. "
                    + _ADVICE.get(causes[-1], "Read it with readers=0 to see why.")
                )
            # Whether a sample or all of `__getitems__` is at fault shows when reading one by one.
            singly = first.singly or has_stalled or len(causes) == _ATTEMPTS - 1
            self._orders.clear()
            for order in (first._replace(singly=singly), *others):
                self.give(order)
        return self._orders.popleft().slot

    def kill(self) -> None:
        if self._pid:
            _kill(self._pid)

    def bury(self) -> str:
        while self._pipes:
            os.close(self._pipes.pop())
        pid, self._pid = self._pid, 0
        return _reap(pid) if pid else ""

    def _reply(self) -> bytes | None:
        """A byte if a batch is ready, none if the reader has died, and None if it is stuck."""
        poll = select.poll()
        poll.register(self._pipes[2], select.POLLIN)
        tick = min(self._job.timeout / TICKS, _LONGEST_TICK)
        glances = math.ceil(tick / _GLANCE)
        count = stops = 0
        while not poll.poll(tick / glances * 1000):
            # One look could fall between a suspended job's waking and its reader's.
            count, stops = count + 1, stops + 1 if _is_stopped(self._pid) else 0
            if stops == TICKS or (count % glances == 0 and self._cursor.stalled()):
                return None
        return os.read(self._pipes[2], 1)

    def _start(self) -> None:
        self._cursor = Cursor()
        # The end that orders are read from stays open here too, so a write never meets SIGPIPE.
        self._pipes += os.pipe()
        self._pipes += os.pipe()
        orders, _, _, replies = self._pipes
        _fork(lambda: self._serve(orders, replies), lambda pid: setattr(self, "_pid", pid))
        os.close(self._pipes.pop())

    def _serve(self, orders: int, replies: int) -> None:
        """All that the reader's own process does."""
        while message := os.read(orders, _ORDER.size):
            order = Order(*_ORDER.unpack(message))
            self._cursor.move(BATCH)
            try:
                span = self._job.span(order.batch)
                self._send(order, self._job.source.read(span, self._cursor, singly=order.singly))
            except OutsizeError as error:
                if error.__cause__:
                    lines = traceback.format_exception(error.__cause__)
                    error.add_note("In the reader:\n" + "".join(lines).rstrip())
                self._slots.put(order.slot, (None, error))
            _flush_output()
            self._cursor.move(BATCH)
            os.write(replies, b"!")

    def _send(self, order: Order, batch: Any) -> None:
        try:
            self._slots.put(order.slot, (batch, None))
        except Exception as error:
            raise DataError(
                f"{self._job.span(order.batch).describe()} cannot be sent from its reader: "
                f"{error}. Return tensors and other values that pickle, or use readers=0."
            ) from error


def _fork(work: Callable[[], None], record: Callable[[int], None]) -> None:
    """Run `work` in a child. `record` gets its pid before a Ctrl-C can come between."""
    parent, from_main = os.getpid(), threading.current_thread() is threading.main_thread()
    _flush_output()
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

    keep_freed_memory(all_of_it=True)
    # Linux ties this signal to the thread that forked, so it suits the main thread alone.
    if not from_main or not ask_to_die_with_parent():
        threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _leave_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _reap(pid: int) -> str:
    """Say how a dying child ended. One that is stuck in the kernel is not waited for long."""
    deadline = time.monotonic() + _REAPING_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                code = os.waitstatus_to_exitcode(status)
                return signal_name(-code) if code < 0 else f"exit status {code}"
            time.sleep(0.0005)
    return "an unknown cause"
