"""An input file, whatever its format."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from torch import Tensor

from outsize.errors import DataError, OutsizeError, UnsupportedError
from outsize.volumes.files.layout import Layout
from outsize.volumes.files.raw import WORKING_BYTES, RawArray


class VolumeFile:
    """Opening reads only the header. `shape` is N, C and the spatial axes."""

    scratch_bytes = 0
    working_bytes = WORKING_BYTES
    geometry: Any = None
    """Where the voxels lie, in a form that only the writer of the same format knows."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self.paths = [path]
        self.shape, self.order, self.dtype = layout.shape, layout.order, layout.dtype

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        """Fill `out`. A region is cheapest when it is long on the last axes of `order`."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class PlainFile(VolumeFile):
    """The values lie uncompressed in one stretch of the file."""

    def __init__(self, path: Path, layout: Layout, offset: int) -> None:
        super().__init__(path, layout)
        check_length(path, path.stat().st_size, offset + layout.nbytes)
        shape, order, dtype, swapped = layout
        file = path.open("rb", buffering=0)
        self._array = RawArray(file, shape, dtype, order=order, offset=offset, swapped=swapped)

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        self._array.read(region, out)

    def close(self) -> None:
        self._array.close()


class PackedFile(VolumeFile):
    """The values are compressed or scattered, so the first read unpacks them to a scratch file."""

    def __init__(
        self, path: Path, layout: Layout, scratch: Path, unpack: Callable[[RawArray], None]
    ) -> None:
        super().__init__(path, layout)
        self.scratch_bytes = layout.nbytes
        self._scratch, self._unpack = scratch, unpack
        self._array: RawArray | None = None
        self._lock = threading.Lock()

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        with self._lock:
            array = self._array = self._array or self._unpacked()
        array.read(region, out)

    def close(self) -> None:
        if self._array is not None:
            self._array.close()

    def _unpacked(self) -> RawArray:
        shape, order, dtype, swapped = self.layout
        with contextlib.ExitStack() as on_failure:
            array = RawArray.scratch(self._scratch, shape, dtype, order=order)
            on_failure.enter_context(array)
            with decoding(self.path):
                self._unpack(array)
            on_failure.pop_all()
        array.swapped = swapped
        return array


def check_length(path: Path, found: int, needed: int) -> None:
    if found < needed:
        raise DataError(
            f"{path} is truncated: it holds {found:,} bytes, but its header describes {needed:,}."
        )


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    """The libraries raise errors of every kind for a damaged file, and few of them name it."""
    try:
        yield
    except (OutsizeError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from error
    except Exception as error:
        reason = str(error).rstrip(".") or type(error).__name__
        if "imagecodecs" in reason:  # tifffile imports it only for a file that is compressed.
            library("imagecodecs", path)
        raise DataError(f"{path} is truncated or damaged: {reason}.") from error


def library(name: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(
            f'{path} needs {name}. Run pip install {name}, or install Outsize with its "volumes" '
            "extra."
        ) from error
