"""A file without a name, so that the system reclaims it even if the process is killed."""

import os
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from outsize.errors import OutsizeError


def scratch_folder(output: Path) -> Path:
    """$TMPDIR if set, else the disk that `output` goes to, because /tmp is often held in RAM."""
    if os.environ.get("TMPDIR"):
        return Path(os.environ["TMPDIR"])
    output = output.absolute()
    return next(folder for folder in (output, *output.parents) if folder.exists())


class ScratchFile:
    """Moves contiguous arrays to and from the disk without a copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise self._error(error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.raw.close()  # nothing is worth flushing, and on a full disk that would raise

    def write(self, offset: int, array: npt.NDArray[Any]) -> None:
        try:
            self._file.seek(offset)
            self._file.write(_bytes(array))
            self._file.flush()
        except OSError as error:
            raise self._error(error) from None

    def read(self, offset: int, into: npt.NDArray[Any]) -> None:
        self._file.seek(offset)
        if self._file.readinto(_bytes(into)) != into.nbytes:
            raise OutsizeError(f"a scratch file in {self._folder} was cut short.")

    def _error(self, error: OSError) -> OutsizeError:
        return OutsizeError(
            f"cannot write a scratch file in {self._folder}: {error.strerror}. "
            "Set TMPDIR to a writable folder with room for the data."
        )


def _bytes(array: npt.NDArray[Any]) -> memoryview:
    return array.view(np.uint8).data
