"""Cancel the tasks that run past their time, with one timer for them all.

`asyncio.timeout` sets and clears a timer for each, which is a tenth of the cost of a request.
"""

import asyncio
import math
import time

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
