"""Unbuffered reads and writes whose errors name their file."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import resource
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from outsize.errors import StorageError
from outsize.storage.checksums import DamagedError

_WORTH_STARTING = 2 << 20
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_MAP_FIXED = 0x10
# Without NORESERVE the kernel wants room to copy every page. Python names it only from 3.13.
_PRIVATE = mmap.MAP_PRIVATE | 0x4000
_SPARE_DESCRIPTORS = 256
_SYNCS_AT_ONCE = 16


def _start_writing(descriptor: int) -> None:
    """Let the disk work while the rest is made, so that few pages are dirty and `sync` is short.

    This waits for nothing, and so leaves any failure for `sync` to report.
    """
    _library().sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class NewFile:
    """A file that is being created. If its block ends in an exception, it is removed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._waiting = 0  # bytes that the disk has not been told of

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        os.close(self._descriptor)
        if kind is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        rest = rest.cast("B") if rest.nbytes else memoryview(b"")
        self._waiting += len(rest)
        with self._named():
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        if self._waiting >= _WORTH_STARTING:
            self._waiting = 0
            _start_writing(self._descriptor)

    def sync(self, later: list[Path] | None = None) -> None:
        """Wait for the disk, or only start it and add the file to `later`, for `sync_files`."""
        if later is not None:
            _start_writing(self._descriptor)
            later.append(self._path)
            return
        with self._named():
            os.fsync(self._descriptor)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = error.filename or str(self._path)
            raise


def sync_files(paths: Sequence[Path]) -> None:
    """Sync files that are written already. Syncs that wait together share one flush of the disk."""
    # While Python exits, it refuses to start threads.
    with contextlib.suppress(RuntimeError), ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
        list(threads.map(_sync, paths))
        return
    for path in paths:
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        os.close(descriptor)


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


def map_files(size: int, places: Mapping[Path, int]) -> mmap.mmap:
    """Map files privately, each from its place among `size` bytes.

    Python's `mmap` cannot be told where, and would keep a descriptor open for each file.
    """
    pages = mmap.mmap(-1, size, _PRIVATE)  # Closing this unmaps the files too.
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_void_p
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE | _MAP_FIXED
    for path, place in places.items():
        with opened(path) as descriptor:
            length = min(os.fstat(descriptor).st_size, size - place)
            if function(start + place, length, access, flags, descriptor, 0) != start + place:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return pages


def held_open(descriptor: int) -> int:
    """Return a descriptor that will stay open, and raise the soft limit if it has come near that.

    Each on-disk table holds a few, and the usual limit of 1,024 is far below the hard one.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < descriptor + _SPARE_DESCRIPTORS and soft != hard:
        wanted = 2 * soft + _SPARE_DESCRIPTORS
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return descriptor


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
