"""The staged format, where a fork warns as Python 3.12 does if a library has started a thread."""

import os
import warnings

from staged_format import load

__all__ = ["load"]

_fork = os.fork


def fork():
    text = f"This process (pid={os.getpid()}) is multi-threaded, use of fork()"
    warnings.warn(text, DeprecationWarning, stacklevel=2)
    return _fork()


os.fork = fork
