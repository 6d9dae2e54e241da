"""An input file, whatever its format."""

import bz2
import contextlib
import gzip
import importlib
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, Literal, Self

from torch import Tensor

from outsize.errors import DataError, OutsizeError, UnsupportedError
from outsize.volumes.files.layout import Layout
from outsize.volumes.files.raw import PIECE_BYTES, WORKING_BYTES, RawArray, writing
from outsize.volumes.geometry import Geometry

Codec = Literal["gzip", "bzip2", "zlib"]
_PACKAGES = {"nrrd": "pynrrd", "PIL": "pillow"}


class VolumeFile:
    """Opening reads only the header. `shape` is N, C and the spatial axes."""

    scratch_bytes = 0
    working_bytes = WORKING_BYTES
    header: Any = None
    """What only a writer of the same format has a use for."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self.shape, self.order, self.dtype = layout.shape, layout.order, layout.dtype
        self.geometry = Geometry(layout.axes, named=False)
        self.paths = [path]
        """All that it is read from, none of which a result may replace."""

    def locate(self, geometry: Geometry, header: Any = None, note: Any = None) -> Self:
        """Take the geometry that the format's own fields give, and a result's note if any."""
        self.geometry = replace(geometry, axes=self.layout.axes).completed(note, self.shape)
        self.header = header
        return self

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
        file = path.open("rb", buffering=0)
        self._array = RawArray(
            file, self.shape, self.dtype, order=self.order, offset=offset, swapped=layout.swapped
        )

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
        with contextlib.ExitStack() as on_failure:
            array = RawArray.scratch(self._scratch, self.shape, self.dtype, order=self.order)
            on_failure.enter_context(array)
            with decoding(self.path):
                self._unpack(array)
            on_failure.pop_all()
        array.swapped = self.layout.swapped
        return array


def open_values(
    path: Path, layout: Layout, scratch: Path, codec: Codec | None, start: int = 0, skip: int = 0
) -> VolumeFile:
    """The values follow `skip` bytes of a stream, which begins at `start` in the file."""
    if codec is None:
        return PlainFile(path, layout, start + skip)

    def unpack(array: RawArray) -> None:
        with path.open("rb") as file:
            file.seek(start)
            done = -skip
            for chunk in _inflated(file, codec):  # to the end, where the checksum is
                wanted = memoryview(chunk)[max(-done, 0) : max(array.nbytes - done, 0)]
                with writing(array.label):
                    array.write_bytes(max(done, 0), wanted)
                done += len(chunk)
        check_length(path, skip + done, skip + array.nbytes)

    path.stat()
    return PackedFile(path, layout, scratch, unpack)


def _inflated(file: BinaryIO, codec: Codec) -> Iterator[bytes]:
    if codec != "zlib":
        with gzip.open(file) if codec == "gzip" else bz2.open(file) as stream:
            yield from iter(lambda: stream.read(PIECE_BYTES), b"")
        return
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with either kind of header
    while not inflater.eof:
        packed = inflater.unconsumed_tail or file.read(1 << 18)
        chunk = inflater.decompress(packed, PIECE_BYTES)
        if not (packed or chunk or inflater.eof):
            raise EOFError("the compressed values end early")
        yield chunk


def codec_of(path: Path) -> Codec | None:
    """By its first bytes, since a browser may unpack a file and leave its name."""
    with path.open("rb") as file:
        return "gzip" if file.read(3) == b"\x1f\x8b\x08" else None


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
        is_other = error.filename and Path(error.filename) != path
        culprit = f"{path}: {error.filename}" if is_other else path
        raise DataError(f"{culprit} cannot be read: {error.strerror or error}.") from error
    except Exception as error:
        reason = str(error).rstrip(".?") or type(error).__name__
        if "imagecodecs" in reason:  # tifffile imports it only for a file that is compressed.
            library("imagecodecs", path)
        raise DataError(f"{path} is truncated or damaged: {reason}.") from error


def library(name: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = _PACKAGES.get(top := name.partition(".")[0], top)
        raise UnsupportedError(
            f"{path} needs {package}. Run pip install {package}, or install Outsize with its "
            '"volumes" extra.'
        ) from error
