"""An output file, whatever its format. It is filled in a draft folder, and renamed when whole."""

import contextlib
import gzip
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from outsize.cluster import collectives, rank
from outsize.errors import ArgumentError, StorageError, UnsupportedError
from outsize.storage.commits import draft_folder, kept_on_failure, sync_folder
from outsize.volumes.files.layout import numpy_dtype
from outsize.volumes.files.raw import WORKING_BYTES, RawArray, writing
from outsize.volumes.geometry import Geometry, Matrix

NOTE = "outsize_geometry"
"""The attribute that holds `Geometry.note`, by which an earlier result is known too."""


@dataclass(frozen=True)
class Result:
    """What a format is asked to write."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    geometry: Geometry
    header: Any
    """The scan's own, which may be of another format."""
    change: Matrix
    """From the result's voxels to the scan's, along x, y and z."""

    @property
    def sizes(self) -> dict[str, int]:
        return self.geometry.sizes(self.shape)

    @property
    def note(self) -> str:
        return self.geometry.note(self.shape)

    @property
    def is_on_its_scan(self) -> bool:
        return bool(np.array_equal(self.change, np.eye(4)))

    def order(self, letters: str) -> tuple[int, ...]:
        """The tensor's axes in a file that has them as `letters`, from the slowest."""
        axes = self.geometry.axes
        return tuple(sorted(range(len(axes)), key=lambda at: letters.find(axes[at])))

    def letters(self, spatial: str | None = None) -> str:
        """The axes of an array: no batch of one, then no single channel, and the scan's order."""
        leading = "tc" if self.sizes["t"] > 1 else "c" if self.sizes["c"] > 1 else ""
        return leading + "".join(
            a for a in spatial or self.geometry.order if a in self.geometry.axes
        )

    def in_order(self, order: str, *, always: bool = False) -> Self:
        """For a format whose library gives the axes in `order`.

        X stays x, unless the scan's axes go by their position, which they then keep.
        """
        if self.geometry.named and not (self.geometry.indexed or always):
            return self
        letters = self.geometry.letters_in(order, self.shape)
        return replace(self, geometry=self.geometry.renamed(letters))

    def spatial_rank(self) -> int:
        """An image needs a third axis to say that it lies outside the plane z = 0."""
        is_flat = "z" not in self.geometry.axes and not self.geometry.affine[2, [0, 1, 3]].any()
        return 2 if is_flat and self.sizes["z"] == 1 else 3

    def check_single(self) -> None:
        if self.sizes["t"] > 1:
            raise ArgumentError(
                f"{self.path} holds one scan, not a batch of {self.sizes['t']}. Write NIfTI, TIFF, "
                "Zarr, HDF5 or .npy."
            )


class Pair(NamedTuple):
    """A header that is a file of its own, beside that of the values."""

    header: Path
    contents: bytes
    values: Path


@dataclass(frozen=True)
class Recipe:
    """How a format is written. It has either `begin` or `pack`."""

    dtype: torch.dtype
    order: tuple[int, ...]
    begin: Callable[[Path], int] | None = None
    """Make the file without its values, and return the offset at which they go."""
    pack: Callable[[RawArray, Path], None] | None = None
    """Make the file or folder from all the values."""
    is_folder: bool = False
    pair: Pair | None = None
    packing_bytes: int = 0


def after(prefix: bytes, dtype: torch.dtype, order: tuple[int, ...], *, packed: bool) -> Recipe:
    """The values follow a header. If `packed`, both are in one gzip stream."""

    def pack(array: RawArray, draft: Path) -> None:
        with draft.open("xb") as file:
            deflate(file, [prefix], array.chunks())

    if packed:
        return Recipe(dtype, order, pack=pack)
    return Recipe(dtype, order, begin=lambda draft: draft.write_bytes(prefix))


def deflate(file: BinaryIO, *parts: Iterable[bytes | memoryview]) -> None:
    # Without a name or a time in it, the same result gives the same bytes.
    with gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
        for part in parts:
            for chunk in part:
                packed.write(chunk)


class VolumeWriter:
    """Takes a result by region while it is entered. `shape` is N, C and the spatial axes."""

    working_bytes = 4 * WORKING_BYTES
    scratch_bytes = disk_bytes = 0

    def __init__(
        self, path: Path, shape: Sequence[int], dtype: torch.dtype, order: tuple[int, ...]
    ) -> None:
        self.path, self.shape, self.dtype, self.order = path, tuple(shape), dtype, order
        self.paths = [path]
        """All that it replaces."""
        self.result: Any = path
        """What the caller gets back."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        pass

    def write(self, region: Sequence[slice], tensor: Tensor) -> None:
        raise NotImplementedError

    def _check_values(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() or self.dtype.is_floating_point or not tensor.numel():
            return
        if not np.can_cast(numpy_dtype(tensor.dtype), numpy_dtype(self.dtype)):
            low, high = map(int, (tensor if tensor.is_signed() else tensor.long()).aminmax())
            held = torch.iinfo(self.dtype)
            if low < held.min or high > held.max:
                raise UnsupportedError(
                    f"{self.path} holds {held.bits}-bit integers from {held.min} to {held.max}, "
                    f"but the result goes from {low} to {high}. Write .npy or .zarr."
                )


class FileWriter(VolumeWriter):
    """Nothing touches the disk before `__enter__`, and the output appears on a clean exit only.

    With `shared`, every worker enters it and writes regions of its own.
    """

    def __init__(
        self, path: Path, result: Result, recipe: Recipe, scratch: Path, shared: bool
    ) -> None:
        super().__init__(path, result.shape, recipe.dtype, recipe.order)
        self.named, self.change = result.path, result.change
        self._recipe, self._scratch, self._shared = recipe, scratch, shared
        self._leads = not shared or rank() == 0
        self.paths = [recipe.pair.values, recipe.pair.header] if recipe.pair else [path]
        self.working_bytes += recipe.packing_bytes
        nbytes = math.prod(self.shape) * recipe.dtype.itemsize
        # Other workers cannot reach a scratch file, so then the values wait beside the output.
        self.scratch_bytes = nbytes if recipe.pack and not shared else 0
        self.disk_bytes = 2 * nbytes if recipe.pack and shared else nbytes

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack, writing(self.path):
            place: Any = self._begin(stack) if self._leads else None
            if self._shared:
                places = collectives.gather_objects(place, what=f"starting {self.path.name}")
                if not self._leads:
                    self._array = stack.enter_context(self._join(*places[0]))
            self._cleanup = stack.pop_all()
        return self

    def write(self, region: Sequence[slice], tensor: Tensor) -> None:
        self._check_values(tensor)
        self._array.write(region, tensor)

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        with self._cleanup, writing(self.path):
            if kind is not None:
                return
            if self._shared:
                os.fsync(self._array.file.fileno())
                collectives.barrier(what=f"finishing {self.path.name}")
            if self._leads:
                self._publish()
        if self._shared:
            collectives.barrier(what=f"publishing {self.path.name}")

    def _begin(self, stack: contextlib.ExitStack) -> tuple[Path, int] | None:
        """Return where other workers find the values."""
        draft = draft_folder(self.path.parent, for_a_file=not self._recipe.is_folder)
        self._draft = stack.enter_context(draft)
        if self.scratch_bytes:
            array = RawArray.scratch(self._scratch, self.shape, self.dtype, order=self.order)
            self._array = stack.enter_context(array)
            return None
        if self._recipe.begin:
            values = self._draft / "output"
            offset = self._recipe.begin(values)
        else:
            values, offset = self._draft / "values", 0
            values.touch()
        place = values.relative_to(self.path.parent), offset
        self._array = stack.enter_context(self._join(*place))
        self._array.reserve()
        return place

    def _join(self, values: Path, offset: int) -> RawArray:
        try:
            file = (self.path.parent / values).open("r+b", buffering=0)
        except FileNotFoundError:
            raise StorageError(
                f"worker {rank()} does not see the file that worker 0 began in {self.path.parent}. "
                "The output must be on a file system that all workers share."
            ) from None
        label = str(self.path)
        return RawArray(file, self.shape, self.dtype, order=self.order, offset=offset, label=label)

    def _publish(self) -> None:
        output = self._draft / "output"
        if self._recipe.pack:
            self._recipe.pack(self._array, output)
        if pair := self._recipe.pair:
            (header := self._draft / "header").write_bytes(pair.contents)
            _sync(header)
        for part in (*output.rglob("*"), output):
            _sync(part)
        with kept_on_failure(self._draft, output):
            if self.path.is_dir():  # A folder cannot be renamed over one that has contents.
                self._replace_folder(output)
            else:
                output.replace(self.paths[0])
            if pair:
                header.replace(pair.header)
        sync_folder(self.path.parent)

    def _replace_folder(self, output: Path) -> None:
        earlier = self._draft / "replaced"
        try:
            self.path.rename(earlier)
            output.replace(self.path)
        except BaseException:
            if not self.path.exists():
                earlier.rename(self.path)
            raise


def _sync(path: Path) -> None:
    if path.is_dir():
        sync_folder(path)
    else:
        with path.open("rb") as file:
            os.fsync(file.fileno())
