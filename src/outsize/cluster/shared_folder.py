"""Work in a folder that every worker sees, so that all of them succeed or all of them raise."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from outsize.cluster.collectives import gather_objects
from outsize.cluster.membership import rank
from outsize.errors import OutsizeError, StorageError
from outsize.storage.raw_files import writing

T = TypeVar("T")

# A network file system may take this long to show one host what another has made.
_PATIENCE = 5.0


def together(action: Callable[[], T], *, subject: str, what: str) -> list[T]:
    """Run `action` on every worker and return all results, or raise the first failure on all.

    An `OSError` is reported as a failure to write `subject`.
    """
    result, failure = None, None
    try:
        with writing(subject):
            result = action()
    except OutsizeError as error:
        failure = error
    report = None if failure is None else (type(failure), str(failure))
    outcomes = gather_objects((result, report), what=what)
    if failure is not None:
        raise failure
    for worker, (_, report) in enumerate(outcomes):
        if report is not None:
            raise report[0](f"worker {worker}: {report[1]}")
    return [result for result, _ in outcomes]  # type: ignore[misc]


def on_first(action: Callable[[], T], *, subject: str, what: str) -> T:
    """Run `action` on worker 0 alone. Every worker gets its result or its failure."""
    is_first = rank() == 0
    results = together(lambda: action() if is_first else None, subject=subject, what=what)
    return results[0]  # type: ignore[return-value]


def require_visible(path: Path, folder: Path) -> None:
    """Raise unless this worker sees `path`, which worker 0 has made or seen in `folder`."""
    deadline = time.monotonic() + _PATIENCE
    while not path.exists():
        if time.monotonic() > deadline:
            raise not_shared(folder)
        time.sleep(0.1)
        if path.parent.is_dir():
            os.listdir(path.parent)  # noqa: PTH208 - NFS then forgets that the name was absent.


def not_shared(folder: Path) -> StorageError:
    """The error for a folder that this worker does not see as worker 0 does."""
    return StorageError(
        f"{folder} is not the same folder for worker {rank()} as for worker 0. Give all "
        "workers one path, on a file system that every host mounts, such as NFS or Lustre."
    )
