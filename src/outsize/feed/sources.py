"""What a feed reads from: anything that can make the batch at given positions of an epoch.

A source's cursor shows which sample it is reading, so that one that stalls or kills its reader can
be named.
"""

import mmap
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from outsize.errors import DataError
from outsize.feed.order import Span

BATCH, COLLATING = -1, -2  # what a cursor shows when no single sample is being read
TICKS = 4  # looks at a cursor in one timeout


class Cursor:
    """Two numbers in memory that is shared across a fork: the sample, and a count of moves."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 16)).cast("q")
        self._cells[0] = BATCH
        self._seen = self._quiet = 0

    @property
    def index(self) -> int:
        return self._cells[0]

    def move(self, index: int) -> None:
        self._cells[0] = index
        self._cells[1] += 1

    def stalled(self) -> bool:
        """Call at every tick. Ticks are counted, not seconds, so a suspended job is no stall."""
        moves = self._cells[1]
        self._quiet = self._quiet + 1 if moves == self._seen else 0
        self._seen = moves
        return self._quiet >= TICKS


def culprit(index: int, batch: str) -> str:
    if index >= 0:
        return f"sample {index}"
    return f"collating {batch}" if index == COLLATING else f"reading {batch}"


def stall_error(what: str, timeout: float) -> DataError:
    return DataError(
        f"{what} has stalled for {timeout:g} s. If it is merely slow, raise the feed's `timeout`."
    )


class Stalled(BaseException):
    """Not an `Exception`, so that a dataset's own loop of retries does not swallow it."""


@contextmanager
def alarm(cursor: Cursor, timeout: float) -> Iterator[None]:
    """Raise `Stalled` in this thread. Only the main thread can, and only if the timer is free."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getitimer(signal.ITIMER_REAL)[0] or not _is_from_python():
        yield
        return

    def tick(*_: object) -> None:
        if cursor.stalled():
            raise Stalled

    before = signal.signal(signal.SIGALRM, tick)
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout / TICKS, timeout / TICKS)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _is_from_python() -> bool:
    """A handler that C code installed could not be put back."""
    return signal.getsignal(signal.SIGALRM) is not None


class Source(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, span: Span, cursor: Cursor, *, singly: bool = False) -> Any:
        """A pure function of `span`. An empty span gives a batch of the usual form without rows.

        A source that calls the user's code moves `cursor` as it goes. With `singly` it takes
        no shortcut that would hide which sample it is at.
        """

    def read_here(self, span: Span, timeout: float) -> Any:
        """`read` in the training process, which it must leave as it found it."""
        return self.read(span, _UNWATCHED)


_UNWATCHED = Cursor()
