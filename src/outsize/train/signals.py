"""Turn Ctrl-C and SIGTERM into a request that the loop honours between two steps."""

import signal
import threading
import time
from pathlib import Path
from typing import Any, Self

# One Ctrl-C can reach a worker twice: from the terminal, and from the process that launched it.
_ECHO_SECONDS = 1.0


class Stopped(BaseException):
    """All workers have stopped after the same step, which `snapshot` holds if there is one."""

    def __init__(self, number: int, step: int, snapshot: Path | None) -> None:
        super().__init__(number, step, snapshot)
        self.number, self.step, self.snapshot = number, step, snapshot

    def __str__(self) -> str:
        saved = f", and saved {self.snapshot}" if self.snapshot else ""
        return f"Stopped by {signal.Signals(self.number).name} after step {self.step:,}{saved}."


def usual_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class StopRequest:
    """While entered, `number` is the first signal to arrive, or 0. A later one ends the run."""

    def __init__(self) -> None:
        self.number = 0
        self._time = 0.0
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (usual := signal.getsignal(number)) is not None:
                    self._usual[number] = usual
                    signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, usual in self._usual.items():
            signal.signal(number, usual)

    def _receive(self, number: int, _: object) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()
        elif time.monotonic() - self._time > _ECHO_SECONDS:
            raise usual_exception(number)
