"""How a file's axes and numbers map onto a tensor of N, C and the spatial axes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from outsize.errors import DataError

BATCH, CHANNELS = 0, 1
_VIEWABLE = {torch.bool: torch.uint8, torch.float16: torch.float32, torch.int64: torch.int32}


class Layout(NamedTuple):
    shape: tuple[int, ...]  # N, C, then the spatial axes
    order: tuple[int, ...]  # those axes, from the slowest in the file to the fastest
    dtype: torch.dtype
    swapped: bool  # whether the bytes of a number are in another order than this machine's

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def layout_of(
    path: Path, sizes: Sequence[int], roles: Sequence[int], dtype: np.dtype[Any], axes: int
) -> Layout:
    """`sizes` are the file's axes, slowest first, and `roles` the tensor's axis for each."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise DataError(f"{path} holds values of type {dtype}, but a volume holds real numbers.")
    if 0 in sizes:
        raise DataError(f"{path} is empty: its shape is {tuple(sizes)}.")
    size_of = dict(zip(roles, sizes, strict=True))
    return Layout(
        tuple(int(size_of.get(axis, 1)) for axis in range(axes + 2)),
        (*(axis for axis in range(axes + 2) if axis not in roles), *roles),
        getattr(torch, dtype.name),
        not dtype.isnative,
    )


def labelled_layout(
    path: Path, sizes: Sequence[int], labels: str, dtype: np.dtype[Any], axes: int
) -> Layout:
    """Channels and colour samples are C, time is N, and unknown axes go by their place."""
    plain = plain_roles(path, sizes, axes)
    known = {"C": CHANNELS, "S": CHANNELS, "T": BATCH, "Z": 2 if axes == 3 else BATCH}
    roles = [(known | {"Y": axes, "X": axes + 1}).get(label) for label in labels]
    free = [role for role in range(axes + 2) if role not in roles]
    filled = [free.pop() if role is None else role for role in reversed(roles)][::-1]
    if len(sizes) == axes:
        return layout_of(path, sizes, plain, dtype, axes)
    if 2 not in filled and "T" in labels:  # A film, for a model that looks along time.
        filled[labels.index("T")] = 2
    if len(set(filled)) < len(filled) or 2 not in filled:
        raise wrong_axes(path, sizes, axes)
    return layout_of(path, sizes, filled, dtype, axes)


def plain_roles(path: Path, sizes: Sequence[int], axes: int) -> range:
    """Unlabelled axes are the tensor's last ones."""
    if not axes <= len(sizes) <= axes + 2:
        raise wrong_axes(path, sizes, axes)
    return range(axes + 2 - len(sizes), axes + 2)


def wrong_axes(path: Path, sizes: Sequence[int], axes: int) -> DataError:
    return DataError(
        f"{path} has shape {tuple(sizes)}, but the model takes {axes} spatial axes, with or "
        "without one for channels and one for the batch."
    )


def plain_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Leave out a batch of one, and then a single channel."""
    return tuple(shape[0 if shape[BATCH] > 1 else 1 if shape[CHANNELS] > 1 else 2 :])


def viewable(dtype: torch.dtype) -> torch.dtype:
    """Few readers of NIfTI or TIFF take booleans, half floats or 64-bit integers."""
    return _VIEWABLE.get(dtype, dtype)


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))
