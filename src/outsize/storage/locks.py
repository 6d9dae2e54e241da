"""Keep a second writer out of a folder.

Byte-range locks end with their process however it ends, and work over NFS. These belong to one
open file, so closing another descriptor of that file does not release them.
"""

import errno
import fcntl
import os
import struct
from pathlib import Path

from outsize.storage.raw_files import held_open

_RANGE = struct.Struct("hhqqi4x")  # struct flock
_held: dict[Path, int] = {}


def is_held_here(path: Path) -> bool:
    return path.resolve() in _held


def _leave_to_parent() -> None:
    """A forked child must not keep a lock alive after its holder has died."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_leave_to_parent)


class Lock:
    """A lock file in which the workers of one job each hold a byte."""

    def __init__(self, path: Path) -> None:
        """Raise `BlockingIOError` if this process has the file already."""
        self._path = path.resolve()
        if self._path in _held and os.fstat(_held[self._path]).st_nlink:
            raise BlockingIOError(errno.EAGAIN, "Locked by this process", str(path))
        self._descriptor = held_open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        _held[self._path] = self._descriptor

    def take_all(self) -> None:
        """Raise `BlockingIOError` if any other process holds a byte."""
        self._set(0, 0, locked=True)

    def keep_first(self) -> None:
        self._set(1, 0, locked=False)

    def take(self, byte: int) -> None:
        self._set(byte, 1, locked=True)

    def _set(self, start: int, length: int, *, locked: bool) -> None:
        """A length of 0 has no end."""
        span = _RANGE.pack(fcntl.F_WRLCK if locked else fcntl.F_UNLCK, 0, start, length, 0)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, span)
        except PermissionError as error:  # Some file systems say this for a lock that is held.
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None

    @property
    def is_orphaned(self) -> bool:
        """Whether the file has been deleted."""
        return os.fstat(self._descriptor).st_nlink == 0

    def release(self) -> None:
        if _held.get(self._path) == self._descriptor:
            del _held[self._path]
        os.close(self._descriptor)
