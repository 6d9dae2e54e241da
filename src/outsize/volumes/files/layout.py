"""How a file's axes and numbers map onto a tensor of N, C and the spatial axes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from outsize.errors import DataError

BATCH, CHANNELS = 0, 1
VIEWABLE = (
    torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32,
    torch.float32, torch.float64,
)  # fmt: skip
"""Few viewers take booleans, half floats or 64-bit integers."""
_WORDS = {"t": "time", "c": "channels", "?": "unlabelled"}


class Request(NamedTuple):
    """How a file is to be opened."""

    axes: int
    """How many spatial axes the model takes."""
    scratch: Path
    sliced: bool = False
    """Whether a 2-D model takes an unlabelled third axis as slices, and not as channels."""


class Layout(NamedTuple):
    shape: tuple[int, ...]  # N, C, then the spatial axes
    axes: str  # a letter for each of those
    roles: tuple[int | None, ...]  # which of those each axis of the file is, from the slowest
    dtype: torch.dtype
    swapped: bool  # whether the bytes of a number are in another order than this machine's

    @property
    def order(self) -> tuple[int, ...]:
        """The tensor's axes, from the slowest in the file to the fastest."""
        stored = [role for role in self.roles if role is not None]
        return (*(axis for axis in range(len(self.shape)) if axis not in stored), *stored)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def layout_of(
    path: Path,
    sizes: Sequence[int],
    labels: str,
    dtype: np.dtype[Any],
    request: Request,
    order: str = "zyx",
) -> Layout:
    """`sizes` are the file's axes, slowest first, and `labels` has one of "tczyx?" for each.

    The model gets the spatial axes in `order`.
    """
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise DataError(f"{path} holds values of type {dtype}, but a volume holds real numbers.")
    if min(sizes, default=1) < 1:
        raise DataError(f"{path} is empty: its shape is {tuple(sizes)}.")
    letters = by_position(labels, request)
    # Of two axes with one letter, as channels and colour samples are, the longer counts.
    place = {letters[at]: at for at in sorted(range(len(sizes)), key=sizes.__getitem__)}
    size = {letter: int(sizes[at]) for letter, at in place.items()}
    if request.axes == 3:
        axes = "tc" + order
    else:
        axes = ("zc" if "z" in size and size.get("t", 1) == 1 else "tc") + order.replace("z", "")
    role_at = {place[letter]: role for role, letter in enumerate(axes) if letter in place}
    shape = tuple(size.get(letter, 1) for letter in axes)
    if math.prod(shape) != math.prod(map(int, sizes)) or not set(axes[2:]) <= set(size):
        raise _wrong_axes(path, sizes, labels, request.axes)
    roles = tuple(map(role_at.get, range(len(sizes))))
    return Layout(shape, axes, roles, getattr(torch, dtype.name), not dtype.isnative)


def by_position(labels: str, request: Request) -> str:
    """Unlabelled axes are the last ones of the tensor that no label claims."""
    wanted = "xyzct" if request.axes == 3 or request.sliced else "xyct"
    free = (letter for letter in wanted if letter not in labels)
    return "".join(next(free, "?") if label == "?" else label for label in labels[::-1])[::-1]


def _wrong_axes(path: Path, sizes: Sequence[int], labels: str, axes: int) -> DataError:
    text = (
        f"{path} has shape {tuple(map(int, sizes))}, but the model takes {axes} spatial axes, with "
        "or without one for channels and one for the batch."
    )
    if labels.strip("?"):
        text += f" The file's axes are {', '.join(_WORDS.get(label, label) for label in labels)}."
    if axes == 3 and "z" not in labels and labels[:1] in ("c", "t"):
        text += " If the first is really depth, save the file with that axis labelled Z."
    return DataError(text)


def storable(dtype: torch.dtype, kinds: Sequence[torch.dtype] = VIEWABLE) -> torch.dtype:
    """The first of `kinds` that holds every value of `dtype`, or else the widest of its sort."""
    if dtype in kinds:
        return dtype
    alike = [kind for kind in kinds if kind.is_floating_point == dtype.is_floating_point]
    holding = (kind for kind in alike if np.can_cast(numpy_dtype(dtype), numpy_dtype(kind)))
    return next(holding, max(alike, key=lambda kind: kind.itemsize))


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def as_tensor(values: Any) -> torch.Tensor:
    """Torch takes no array that is read-only, byte-swapped or has negative strides."""
    array = np.asarray(values)
    array = np.require(array, array.dtype.newbyteorder("="), ["W", "A"])
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
