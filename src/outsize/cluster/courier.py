"""A thread that makes the calls which cannot be interrupted."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
TICK = 0.1


class Courier:
    """Gloo's waits ignore signals, outlast a dead peer, and break the link if they time out."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        self.busy = False
        threading.Thread(target=self._serve, name="outsize-courier", daemon=True).start()

    def call(self, job: Callable[[], T], check: Callable[[], None]) -> T:
        """Return `job()`, and call `check` every tick until then.

        If `check` raises, the job is abandoned with its buffers, and the courier is of no more use.
        """
        self.busy = True
        self._jobs.put(job)
        while True:
            try:
                result, error = self._results.get(timeout=TICK)
                break
            except queue.Empty:
                pass
            check()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def _serve(self) -> None:
        while True:
            self._results.put(self._attempt(self._jobs.get()))

    def _attempt(self, job: Callable[[], Any]) -> tuple[Any, Exception | None]:
        try:
            return job(), None
        except Exception as error:
            return None, error
        finally:
            self.busy = False
