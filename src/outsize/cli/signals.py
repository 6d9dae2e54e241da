"""Let a command clean up when it is told to end."""

import contextlib
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Make SIGTERM an exception. By default it would leave drafts and child processes behind."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
