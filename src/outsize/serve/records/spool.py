"""Write a log on a thread of its own. What a full or hung disk does not take is dropped."""

import contextlib
import logging
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

log = logging.getLogger(__name__)

_WAITING_BYTES = 32 << 20
_RECORD_BYTES = 256  # What one costs in memory, beside its own size.
_PAUSE_SECONDS = 0.05
_BATCH_BYTES = 1 << 20
_CLOSING_SECONDS = 2

Record = bytes | Callable[[], bytes]
"""A function is called on the writer's thread."""


class File:
    """It is opened when there is something to write, and again if it has been moved or deleted."""

    def __init__(self, target: int | Callable[[], Path], max_bytes: int = 0) -> None:
        """A descriptor, or what names a file. Past `max_bytes`, it is asked for another."""
        self._target, self._max_bytes = target, max_bytes
        self._open: tuple[Path, int] | None = None

    def append(self, data: bytes) -> None:
        """If it fails, no part of `data` is left in a file of ours."""
        descriptor = self._target if isinstance(self._target, int) else self._find(self._target)
        view = memoryview(data)
        try:
            while view:
                view = view[os.write(descriptor, view) :]
        except OSError:
            if self._open and stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
                os.ftruncate(descriptor, found.st_size - (len(data) - len(view)))
            raise

    def close(self) -> None:
        if self._open:
            (_, descriptor), self._open = self._open, None
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _find(self, name: Callable[[], Path]) -> int:
        if self._open:
            path, descriptor = self._open
            with contextlib.suppress(OSError):
                found = os.fstat(descriptor)
                if os.path.samestat(found, path.stat()) and not 0 < self._max_bytes < found.st_size:
                    return descriptor
            self.close()
        (path := name()).parent.mkdir(parents=True, exist_ok=True)
        self._open = path, os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        return self._open[1]


class Spool:
    def __init__(self, file: File, title: str = "") -> None:
        """With a `title`, the server's log says when records begin to be lost."""
        self._file, self._title = file, title
        self._waiting: deque[tuple[Record, int]] = deque()
        self._lock = threading.RLock()  # Never held while writing. A signal handler may log.
        self._nbytes = self.dropped = 0
        self._is_losing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def put(self, record: Record, nbytes: int) -> None:
        nbytes += _RECORD_BYTES
        with self._lock:
            if self._nbytes + nbytes <= _WAITING_BYTES:
                self._nbytes += nbytes
                self._waiting.append((record, nbytes))
                return
        self._lose(1, "they come faster than they can be written")

    def close(self) -> None:
        """The thread ends once it has written what is waiting."""
        self._closing.set()

    def join(self, since: float) -> None:
        """Wait for that, but only for a moment from `since`."""
        self.close()
        self._thread.join(max(since + _CLOSING_SECONDS - time.monotonic(), 0))

    def _work(self) -> None:
        while not self._closing.wait(_PAUSE_SECONDS) or self._waiting:
            while self._waiting:
                self._write_batch()
        self._file.close()

    def _write_batch(self) -> None:
        batch, total = [], 0
        while self._waiting and total < _BATCH_BYTES:
            record, nbytes = self._waiting.popleft()
            batch.append(record)
            total += nbytes
        try:
            self._file.append(b"".join(each() if callable(each) else each for each in batch))
            self._is_losing = False
        except Exception as error:
            self._lose(len(batch), getattr(error, "strerror", None) or type(error).__name__)
        with self._lock:
            self._nbytes -= total

    def _lose(self, count: int, cause: str) -> None:
        with self._lock:
            self.dropped += count
            was_losing, self._is_losing = self._is_losing, True
        if self._title and not was_losing:
            log.warning("%s is losing records: %s", self._title, cause)


class SpoolHandler(logging.Handler):
    """For the server's own log, on the standard error."""

    def __init__(self) -> None:
        super().__init__()
        self._spool = Spool(File(2))

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._spool.put(line, len(line))

    def close(self) -> None:
        self._spool.join(time.monotonic())
        super().close()
