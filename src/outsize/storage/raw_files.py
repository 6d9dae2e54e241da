"""Unbuffered reads and writes whose errors name their file."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from outsize.errors import StorageError
from outsize.storage.checksums import DamagedError


class NewFile:
    """A file that is being created. If its block ends in an exception, it is removed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        os.close(self._descriptor)
        if kind is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        with self._named():
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    def sync(self) -> None:
        with self._named():
            os.fsync(self._descriptor)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = error.filename or str(self._path)
            raise


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    """A descriptor to read a saved file by. Its loss or a failed read is a `DamagedError`."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except OSError as error:
        raise DamagedError(f"{path} cannot be read: {error.strerror}.") from error


def read_into(descriptor: int, out: memoryview, offset: int) -> None:
    rest = out.cast("B") if out.nbytes else out[:0]
    while len(rest):
        if not (count := os.preadv(descriptor, [rest], offset)):
            raise OSError(errno.EIO, "it ends too early")
        rest, offset = rest[count:], offset + count


@contextlib.contextmanager
def writing(subject: str) -> Iterator[None]:
    """Turn a failure to write `subject` into a `StorageError`."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise StorageError(
            f"{subject} cannot be written: {error.strerror or error}{where}. What was saved before "
            f"is whole.{' Free some space and try again.' if full else ''}"
        ) from error
