"""Read one pass ahead of the loop, in processes that take batches in turn.

A reader talks to the training process alone, and is told exactly which batch to make. So readers
never wait for each other, and whatever one of them leaves undone another can do again.
"""

import os
import select
import struct
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from outsize.errors import DataError, OutsizeError
from outsize.feed import forking
from outsize.feed.plan import Span
from outsize.feed.slots import Slots
from outsize.feed.sources import Source
from outsize.feed.stalls import BATCH, TICKS, Cursor, culprit, stall_error

_ATTEMPTS = 3
_MOST_AHEAD = 256  # this many orders fit in the smallest pipe, so giving one never blocks
_ORDER = struct.Struct("=qI?")
_ADVICE = {
    "SIGKILL": "If memory ran out, use fewer readers or less prefetch.",
    "SIGSEGV": "If the dataset reads a big embedding table, which readers cannot, use readers=0.",
}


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
        causes = []
        while not (reply := self._reply()):
            self.kill()
            causes.append(self.bury())
            first, *others = self._orders
            index = self._cursor.index
            what = culprit(index, self._job.span(first.batch).describe())
            if reply is None and (first.singly or index != BATCH):
                raise stall_error(what, self._job.timeout)
            if len(causes) == _ATTEMPTS:
                raise DataError(
                    f"{what} ended its reader {_ATTEMPTS} times, last with {causes[-1]}. "
                    + _ADVICE.get(causes[-1], "Read it with readers=0 to see why.")
                )
            # Whether a sample or all of `__getitems__` is at fault shows when reading one by one.
            singly = first.singly or reply is None or len(causes) == _ATTEMPTS - 1
            self._orders.clear()
            for order in (first._replace(singly=singly), *others):
                self.give(order)
        return self._orders.popleft().slot

    def kill(self) -> None:
        if self._pid:
            forking.kill(self._pid)

    def bury(self) -> str:
        while self._pipes:
            os.close(self._pipes.pop())
        pid, self._pid = self._pid, 0
        return forking.reap(pid) if pid else ""

    def _reply(self) -> bytes | None:
        """A byte if a batch is ready, none if the reader has died, and None if it has stalled."""
        poll = select.poll()
        poll.register(self._pipes[2], select.POLLIN)
        while not poll.poll(self._job.timeout / TICKS * 1000):
            if self._cursor.stalled():
                return None
        return os.read(self._pipes[2], 1)

    def _start(self) -> None:
        self._cursor = Cursor()
        # The end that orders are read from stays open here too, so a write never meets SIGPIPE.
        self._pipes += os.pipe()
        self._pipes += os.pipe()
        orders, _, _, replies = self._pipes
        forking.fork(lambda: self._serve(orders, replies), lambda pid: setattr(self, "_pid", pid))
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
            forking.flush_output()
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
