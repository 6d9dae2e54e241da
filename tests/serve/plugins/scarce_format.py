"""The staged format, on a system that has room for only one process of it."""

import errno
import os

from staged_format import load

__all__ = ["load"]

_forks = [os.fork]


def fork():
    if not _forks:
        raise OSError(errno.EAGAIN, "no room")
    return _forks.pop()()


os.fork = fork
