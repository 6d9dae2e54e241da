"""Import large libraries without the garbage collector, or beside other work."""

import contextlib
import gc
import importlib
import sys
import threading
from collections.abc import Iterable, Iterator

_MANY_MODULES = 100
_TURN_SECONDS = 5e-5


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


@contextlib.contextmanager
def importing_meanwhile(names: Iterable[str]) -> Iterator[None]:
    """On another thread, which ends with the block. The block must not fork, nor import them."""

    def work() -> None:
        with importing():
            for name in names:
                with contextlib.suppress(Exception):  # Whoever needs it will meet the error.
                    importlib.import_module(name)
        sys.setswitchinterval(usual)

    usual, thread = sys.getswitchinterval(), threading.Thread(target=work, name="outsize-imports")
    # Or the block would wait milliseconds for the interpreter after every kernel.
    sys.setswitchinterval(_TURN_SECONDS)
    thread.start()
    try:
        yield
    finally:
        thread.join()
