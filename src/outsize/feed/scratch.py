"""A file without a name, so that the system reclaims it even if the process is killed."""

import mmap
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from outsize.errors import StorageError
from outsize.storage.raw_files import read_into


class ScratchFile:
    """Moves contiguous arrays to and from the disk without a copy.

    Forked processes can read it at once. So can one on the same host that unpickles it,
    while the process that pickled it still has it open.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._file: Any = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._error(error) from None

    def __del__(self) -> None:
        self.close()

    def __getstate__(self) -> tuple[Path, str, os.stat_result]:
        number = self._number()
        return self._folder, f"/proc/{os.getpid()}/fd/{number}", os.fstat(number)

    def __setstate__(self, state: tuple[Path, str, os.stat_result]) -> None:
        self._folder, link, original = state
        try:
            if not os.path.samestat(Path(link).stat(), original):
                raise FileNotFoundError
            self._file = Path(link).open("rb", buffering=0)  # noqa: SIM115
        except OSError:
            raise StorageError(
                "these rows are in a scratch file of a process that has closed it, or that is on "
                "another host. Read the files again in this process."
            ) from None

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def write(self, offset: int, array: npt.NDArray[Any]) -> None:
        try:
            write_at(self._number(), offset, _bytes(array))
        except OSError as error:
            raise self._error(error) from None

    def read_blocks(self, offsets: Sequence[int], into: Sequence[npt.NDArray[Any]]) -> None:
        """Fill each array with an equal piece from each offset, where the pieces lie end to end."""
        file, pieces = self._number(), []
        for data in map(_bytes, into):
            size = len(data) // len(offsets)
            pieces.append([data[at * size : (at + 1) * size] for at in range(len(offsets))])
        try:
            for offset, block in zip(offsets, zip(*pieces, strict=True), strict=True):
                read_at(file, offset, block)
        except OSError as error:
            raise StorageError(
                f"a scratch file in {self._folder} is damaged: {error.strerror}."
            ) from None

    def mapped(self) -> mmap.mmap:
        """All that was written, which must not be nothing."""
        return mmap.mmap(self._number(), 0, access=mmap.ACCESS_READ)

    def expect(self, offsets: Sequence[int], size: int) -> None:
        """Let the system start on pieces that will be read soon."""
        for offset in offsets:
            os.posix_fadvise(self._number(), offset, size, os.POSIX_FADV_WILLNEED)

    def _number(self) -> int:
        if self._file.closed:
            raise StorageError("these rows were closed, and their scratch file is gone.")
        return int(self._file.fileno())

    def _error(self, error: OSError) -> StorageError:
        return StorageError(
            f"cannot write a scratch file in {self._folder}: {error.strerror}. "
            "Set TMPDIR to a writable folder with room for the data."
        )


def write_at(file: int, offset: int, data: memoryview) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(file, data[done:], offset + done)


def read_at(file: int, offset: int, into: Sequence[memoryview]) -> None:
    """One call to the system, unless that stops short, as it does at 2 GiB."""
    if (done := os.preadv(file, into, offset)) == sum(map(len, into)):
        return
    for data in into:
        filled = min(done, len(data))
        done -= filled
        read_into(file, data[filled:], offset + filled)
        offset += len(data)


def _bytes(array: npt.NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
