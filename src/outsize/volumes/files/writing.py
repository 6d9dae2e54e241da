"""An output file, whatever its format. It is filled in a draft folder, and renamed when whole."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from outsize.cluster import collectives, rank
from outsize.errors import StorageError, UnsupportedError
from outsize.storage.commits import draft_folder, kept_on_failure, sync_folder
from outsize.volumes.files.raw import WORKING_BYTES, RawArray, writing


@dataclass(frozen=True)
class Recipe:
    """How a format is written. It has either `begin` or `pack`."""

    dtype: torch.dtype
    order: tuple[int, ...] | None = None
    begin: Callable[[Path], int] | None = None
    """Make the file without its values, and return the offset at which they go."""
    pack: Callable[[RawArray, Path], None] | None = None
    """Make the file or folder from all the values."""
    is_folder: bool = False


class VolumeWriter:
    """Nothing touches the disk before `__enter__`, and the output appears on a clean exit only.

    With `shared`, every worker enters it and writes regions of its own.
    """

    working_bytes = 4 * WORKING_BYTES

    def __init__(
        self, path: Path, shape: Sequence[int], recipe: Recipe, scratch: Path, shared: bool
    ) -> None:
        self.path, self.shape, self.dtype = path, tuple(shape), recipe.dtype
        self.result: Any = path
        """What the caller gets back."""
        self.order = recipe.order or tuple(range(len(shape)))
        self._recipe, self._scratch, self._shared = recipe, scratch, shared
        self._leads = not shared or rank() == 0
        nbytes = math.prod(shape) * recipe.dtype.itemsize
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
        if tensor.dtype == torch.int64 and self.dtype == torch.int32 and tensor.numel():
            low, high = map(int, tensor.aminmax())
            if low < -(2**31) or high >= 2**31:
                raise UnsupportedError(
                    f"{self.path} holds 32-bit integers, but the result goes from {low} to {high}. "
                    "Write .npy or .zarr."
                )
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
        for part in (*output.rglob("*"), output):
            _sync(part)
        with kept_on_failure(self._draft, output):
            if self.path.is_dir():  # A folder cannot be renamed over one that has contents.
                self.path.rename(self._draft / "replaced")
            output.replace(self.path)
        sync_folder(self.path.parent)


def _sync(path: Path) -> None:
    if path.is_dir():
        sync_folder(path)
    else:
        with path.open("rb") as file:
            os.fsync(file.fileno())
