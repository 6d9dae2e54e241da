"""Zarr arrays of format 2 and 3, and the finest level of an OME-Zarr image."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.errors import DataError
from outsize.volumes.files import runs
from outsize.volumes.files.layout import (
    labelled_layout,
    layout_of,
    numpy_dtype,
    plain_roles,
    plain_shape,
)
from outsize.volumes.files.raw import PIECE_BYTES, RawArray
from outsize.volumes.files.reading import VolumeFile, decoding, library
from outsize.volumes.files.runs import Box
from outsize.volumes.files.writing import Recipe

_CHUNK_SIDES = {2: 512, 3: 64}


def is_store(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_result(folder: Path) -> bool:
    """A group may hold any number of other arrays, so only an array may be replaced."""
    zarr = library("zarr", folder)
    with decoding(folder):
        return is_store(folder) and isinstance(zarr.open(folder, mode="r"), zarr.Array)


def open_file(path: Path, axes: int, scratch: Path) -> VolumeFile:
    zarr = library("zarr", path)
    node = zarr.open(path, mode="r")
    if isinstance(node, zarr.Array):
        return _ZarrFile(path, node, "", axes)
    if levels := node.attrs.get("ome", node.attrs).get("multiscales"):
        names = [
            axis if isinstance(axis, str) else axis["name"] for axis in levels[0].get("axes", ())
        ]
        labels = "".join(name[0].upper() for name in names)
        return _ZarrFile(path, node[levels[0]["datasets"][0]["path"]], labels, axes)
    found = ", ".join(str(path / name) for name in sorted(node.keys())[:5])
    raise DataError(f"{path} is a Zarr group. Name an array in it: {found or 'it has none'}.")


class _ZarrFile(VolumeFile):
    def __init__(self, path: Path, array: Any, labels: str, axes: int) -> None:
        dtype = np.dtype(array.dtype)
        if labels:
            layout = labelled_layout(path, array.shape, labels, dtype, axes)
        else:
            layout = layout_of(path, array.shape, plain_roles(path, array.shape, axes), dtype, axes)
        super().__init__(path, layout)
        self._array, self._block = array, _block(array.chunks, dtype.itemsize)
        # A block is held packed, unpacked, assembled and in this machine's byte order.
        self.working_bytes = 6 * math.prod(self._block) * dtype.itemsize

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        whole = runs.box_of(region, self.shape)
        absent = len(self.shape) - self._array.ndim
        box = tuple(whole[axis] for axis in self.order[absent:])
        if not out.numel():
            return
        out = out.permute(self.order)[(0,) * absent]
        for block in _blocks(box, self._block):
            with decoding(self.path):
                values = self._array[tuple(slice(axis.start, axis.stop) for axis in block)]
            values = np.require(values, values.dtype.newbyteorder("="), "W")
            out[runs.within(block, box)].copy_(torch.from_numpy(values))


def _block(chunks: Sequence[int], itemsize: int) -> list[int]:
    """Several small chunks are taken in one call, which decodes them side by side."""
    count = max(PIECE_BYTES // (math.prod(chunks) * itemsize), 1)
    return [*chunks[:-1], chunks[-1] * min(count, 64)]


def _blocks(box: Box, sides: Sequence[int]) -> Iterator[Box]:
    """Cut a box along the lines of a grid."""
    cuts = [
        [
            range(max(start, axis.start), min(start + side, axis.stop))
            for start in range(axis.start - axis.start % side, axis.stop, side)
        ]
        for axis, side in zip(box, sides, strict=True)
    ]
    return itertools.product(*cuts)


def recipe(
    path: Path, shape: tuple[int, ...], dtype: torch.dtype, like: VolumeFile | None
) -> Recipe:
    zarr, sizes = library("zarr", path), plain_shape(shape)
    side = _CHUNK_SIDES.get(len(shape) - 2, 64)
    chunks = (1, 1, *(min(side, size) for size in shape[2:]))
    absent = len(shape) - len(sizes)

    def pack(values: RawArray, draft: Path) -> None:
        array = zarr.create_array(
            draft, shape=sizes, chunks=chunks[absent:], dtype=numpy_dtype(dtype)
        )
        for block in _blocks(tuple(map(range, shape)), _block(chunks, dtype.itemsize)):
            region = tuple(slice(axis.start, axis.stop) for axis in block)
            held = torch.empty([len(axis) for axis in block], dtype=dtype, device="cpu")
            values.read(region, held)
            array[region[absent:]] = held[(0,) * absent].numpy()

    return Recipe(dtype, pack=pack, is_folder=True)
