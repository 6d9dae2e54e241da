"""What the server tracks of the requests in progress: their memory, deadlines and number."""

import asyncio
import contextlib
import math
import time

from outsize.serve.codes import Code, ServingError

# Bound the memory that all the requests in progress hold between them.


class Allowance:
    def __init__(self, nbytes: int) -> None:
        self.left = nbytes

    def take(self, nbytes: int) -> None:
        if nbytes > self.left:
            raise _full()
        self.left -= nbytes

    def check(self, nbytes: int) -> None:
        """Refuse what is announced and would not fit. To reserve it would let words use it up."""
        if nbytes > self.left:
            raise _full()

    def overdraw(self, nbytes: int) -> None:
        """For what exists already, such as a reply that its client is slow to take."""
        self.left -= nbytes

    def give_back(self, nbytes: int) -> None:
        self.left += nbytes


def _full() -> ServingError:
    return ServingError(Code.UNAVAILABLE, "the server is at its --max_queued_bytes.")


# Cancel the tasks that run past their time, with one timer for them all.
#
# `asyncio.timeout` sets and clears a timer for each, which is a tenth of the cost of a request.

# Deadlines that fall this close together are enforced together.
_GRAIN_SECONDS = 0.002


class Deadlines:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._due: dict[asyncio.Task[object], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def add(self, task: asyncio.Task[object], due: float) -> None:
        """`due` is by `time.monotonic`."""
        self._due[task] = due
        if due < self._next:
            self._set_timer(due)

    def remove(self, task: asyncio.Task[object]) -> bool:
        """Whether it was cancelled for being late."""
        return self._due.pop(task, None) is None

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        delay = max(due - time.monotonic(), _GRAIN_SECONDS)
        self._timer, self._next = self.loop.call_later(delay, self._enforce), due

    def _enforce(self) -> None:
        self._timer, self._next, now = None, math.inf, time.monotonic()
        for task in [task for task, due in self._due.items() if due <= now]:
            del self._due[task]
            task.cancel()
        if self._due:
            self._set_timer(min(self._due.values()))


# Count the requests that are using something, so that it can be closed after the last.


class Occupancy:
    def __init__(self) -> None:
        self._count = 0
        self._vacated: asyncio.Event | None = None

    def enter(self) -> None:
        self._count += 1

    def leave(self) -> None:
        self._count -= 1
        if self._vacated and not self._count:
            self._vacated.set()

    async def drain(self, seconds: float) -> None:
        """Return when nobody is left, or after `seconds`."""
        if self._count:
            self._vacated = asyncio.Event()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._vacated.wait()
