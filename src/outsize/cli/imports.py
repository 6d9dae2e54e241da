"""Import large libraries without the garbage collector."""

import contextlib
import gc
import sys
from collections.abc import Iterator

_MANY_MODULES = 100


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """The collector would spend seconds on torch's modules, as they load and again at exit."""
    before, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before + _MANY_MODULES:
            gc.freeze()
        if was_enabled:
            gc.enable()
