"""Whether this program, or one of its threads, is ending in failure.

Python tells exit handlers and finalizers nothing of the exit status, so each way to fail is watched
for, from the moment that a process first opens an on-disk table. What goes unseen, such as a bare
`raise SystemExit(1)`, counts as a clean end.
"""

import atexit
import builtins
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

_failed_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
_has_failed = False
_watched: int | None = None  # the process
_starter: FrameType | None = None  # In a child of multiprocessing, what runs its target.


def has_failed(thread: threading.Thread) -> bool:
    """Whether the program is failing, or `thread` has died of an exception."""
    is_uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    child_status = _starter and _starter.f_locals.get("exitcode")
    return bool(_has_failed or is_uncaught or child_status or thread in _failed_threads)


def watch(at_exit: Callable[[], None]) -> None:
    """Look out for failures from now on, and call `at_exit` when this process ends."""
    global _watched, _starter, _has_failed
    if _watched == os.getpid():
        return
    _watched, _starter, _has_failed = os.getpid(), None, False
    _wrap_hooks()
    atexit.register(at_exit)  # Again in a child, which may have cleared its parent's.
    if multiprocessing.parent_process() is None:
        return
    main = sys._current_frames()[threading.main_thread().ident or 0]
    for frame, _ in traceback.walk_stack(main):
        if _starter is None and frame.f_code.co_qualname == "BaseProcess._bootstrap":
            _starter = frame

    def after_target() -> None:
        """Before Python 3.12 such a child runs no exit handler, and has no status yet."""
        global _has_failed
        _has_failed |= _is_failure(sys.exception())
        at_exit()

    multiprocessing.util.Finalize(None, after_target, exitpriority=0)


def _is_failure(error: BaseException | None) -> bool:
    return error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None


class _Witness:
    """Goes with a `SystemExit`. If no code is running when that is freed, none has caught it."""

    def __del__(self) -> None:
        global _has_failed
        is_main = threading.current_thread() is threading.main_thread()
        _has_failed |= is_main and sys._getframe().f_back is None


def _watched_exit(exit_: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    @functools.wraps(exit_, updated=())
    def watched(*args: Any, **kwargs: Any) -> NoReturn:
        try:
            exit_(*args, **kwargs)
        except SystemExit as error:
            if _is_failure(error):
                vars(error)["_witness"] = _Witness()
            raise

    return watched


@functools.cache
def _wrap_hooks() -> None:
    report = threading.excepthook

    def watched_report(failure: threading.ExceptHookArgs) -> None:
        if failure.thread is not None and _is_failure(failure.exc_value):
            _failed_threads.add(failure.thread)
        report(failure)

    threading.excepthook = watched_report
    # A script that began with `from sys import exit` holds the function itself.
    script = vars(sys.modules.get("__main__", sys))
    places = [(script, name) for name, value in list(script.items()) if value is sys.exit]
    places += [(vars(sys), "exit"), (vars(builtins), "exit"), (vars(builtins), "quit")]
    for names, name in places:
        if name in names:
            names[name] = _watched_exit(names[name])
