"""Keep a second writer out of a folder.

POSIX locks end with their process however it ends, are not inherited by forked children, and work
over NFS. They do not exclude their own process, so this module does that.
"""

import errno
import fcntl
import os
from pathlib import Path

_held: set[tuple[int, Path]] = set()


def is_held_here(path: Path) -> bool:
    return (os.getpid(), path.resolve()) in _held


class Lock:
    """A lock file in which the workers of one job each hold a byte."""

    def __init__(self, path: Path) -> None:
        """Raise `BlockingIOError` if this process has the file already."""
        self._key = os.getpid(), path.resolve()
        if self._key in _held:
            raise BlockingIOError(errno.EAGAIN, "Locked by this process", str(path))
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self._key)

    def take_all(self) -> None:
        """Raise `BlockingIOError` if any other process holds a byte."""
        self._take(0, 0)

    def keep_first(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 0, 1)

    def take(self, byte: int) -> None:
        self._take(byte, 1)

    def _take(self, start: int, length: int) -> None:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        except PermissionError as error:  # Some systems say this for a lock that is held.
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None

    @property
    def is_orphaned(self) -> bool:
        """Whether the file has been deleted."""
        return os.fstat(self._descriptor).st_nlink == 0

    def release(self) -> None:
        os.close(self._descriptor)
        _held.discard(self._key)
