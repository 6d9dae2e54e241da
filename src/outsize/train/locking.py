"""Keep two runs out of one folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from outsize.errors import StorageError
from outsize.storage.locks import Lock

LOCK = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with this process. Readers forked from it do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        lock = None
        try:
            stack.callback((lock := Lock(folder / LOCK)).release)
            lock.take_all()
        except BlockingIOError:
            raise StorageError(f"another run is training in {folder}.") from None
        except OSError:
            if lock is None:  # or else the disk has no locks
                raise
        yield
