"""Arrays that are read or filled by slicing, as those of NumPy, h5py, zarr, dask and xarray are."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.errors import ArgumentError
from outsize.volumes.files import runs
from outsize.volumes.files.layout import Request, as_tensor, layout_of, numpy_dtype
from outsize.volumes.files.raw import PIECE_BYTES, RawArray
from outsize.volumes.files.reading import VolumeFile, decoding
from outsize.volumes.files.writing import NOTE, Result, VolumeWriter
from outsize.volumes.geometry import XYZ, Geometry, Length

ELEMENT_SIZE = "element_size_um"
"""The attribute in which Fiji and ilastik keep an HDF5 dataset's spacing."""
_LETTERS = {letter: letter for letter in "tczyx"} | {"channel": "c", "channels": "c", "time": "t"}
_CHUNK_SIDES = {2: 512, 3: 64}


def is_array(thing: object) -> bool:
    has_all = all(hasattr(thing, name) for name in ("shape", "dtype", "__getitem__"))
    return has_all and not isinstance(thing, Tensor)


def open_array(array: Any, request: Request, path: Path | None = None) -> "ArrayFile":
    """Spatial axes stay in the array's order. Its own names, if any, say which they are."""
    labels, attributes = _labels(array), getattr(array, "attrs", {})
    order = spatial_order(labels)
    volume = ArrayFile(path or _name(array), array, labels, request, order)
    volume.paths = [path] if path else _files(array)
    steps = np.ravel(attributes.get(ELEMENT_SIZE, [])).tolist()
    if steps or labels.strip("?"):
        stored = [axis for axis in order if axis in volume.layout.axes]
        pairs = zip(stored[::-1], steps[::-1], strict=False)
        spacing = {axis: Length(float(step), "micrometer") for axis, step in pairs}
        volume.locate(Geometry.upright(spacing, {}, order), note=attributes.get(NOTE))
    return volume


def letters_of(names: Sequence[Any]) -> str:
    return "".join(_LETTERS.get(str(name).lower(), "?") for name in names)


def spatial_order(labels: str) -> str:
    found = [label for label in labels if label in XYZ]
    return "".join(dict.fromkeys([*(axis for axis in "zyx" if axis not in found), *found]))


def _labels(array: Any) -> str:
    attributes = getattr(array, "attrs", {})
    names = getattr(getattr(array, "metadata", None), "dimension_names", None)  # Zarr 3
    names = names or attributes.get("_ARRAY_DIMENSIONS")  # Zarr 2
    if "axistags" in attributes:  # ilastik
        names = [axis["key"] for axis in json.loads(attributes["axistags"])["axes"]]
    names = names or [getattr(one, "label", one) for one in getattr(array, "dims", ())]
    labels, rank = letters_of(names), len(array.shape)
    return labels if len(labels) == rank and {"x", "y"} <= set(labels) else "?" * rank


def _name(array: Any) -> Path:
    """Stands for a path in messages."""
    return Path(f"the {type(array).__module__.partition('.')[0]} array")


def _files(array: Any) -> list[Path]:
    """Those behind a mapped array, an HDF5 dataset or a Zarr array."""
    if root := getattr(getattr(array, "store", None), "root", None):
        return [Path(root, array.path)]
    name = getattr(getattr(array, "file", array), "filename", None)
    return [Path(name)] if name else []


class ArrayFile(VolumeFile):
    def __init__(
        self, path: Path, array: Any, labels: str, request: Request, order: str = "zyx"
    ) -> None:
        dtype = np.dtype(array.dtype)
        super().__init__(path, layout_of(path, array.shape, labels, dtype, request, order))
        self.array, self._blocks = array, _Blocks(array, self.layout.roles)
        self.working_bytes = self._blocks.working_bytes
        self.owned = contextlib.ExitStack()
        """What was opened to reach the array. A caller's own array is left open."""

    def close(self) -> None:
        self.owned.close()

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        for where, part in self._blocks.of(runs.box_of(region, self.shape), out):
            with decoding(self.path):
                values = as_tensor(self.array[where])
            part.copy_(values)


class ArrayWriter(VolumeWriter):
    """Fills an array of the caller's, which has the shape of a `.npy` result or of the tensor."""

    def __init__(self, array: Any, result: Result) -> None:
        letters = result.letters()
        plain, name = tuple(result.sizes[letter] for letter in letters), _name(array)
        if tuple(array.shape) != plain:
            letters = result.geometry.axes
        dtype, wanted = np.dtype(array.dtype), numpy_dtype(result.dtype)
        holds = dtype.kind == "f" or (dtype.kind in "iu" and wanted.kind != "f") or dtype == wanted
        if tuple(array.shape) not in (plain, result.shape) or not holds:
            raise ArgumentError(
                f"out must hold {wanted} in the shape {plain}, not {dtype} in {tuple(array.shape)}."
            )
        is_lazy = hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None
        is_locked = isinstance(array, np.ndarray) and not array.flags.writeable
        is_locked |= getattr(getattr(array, "file", None), "mode", "") == "r"
        if is_lazy or is_locked or getattr(array, "read_only", False):
            raise ArgumentError(f"out is {name}, which cannot be written to.")
        super().__init__(name, result.shape, getattr(torch, dtype.name), result.order(letters))
        self.result, self.paths = array, []
        self._blocks = _Blocks(array, _roles(result, letters))
        self.working_bytes = self._blocks.working_bytes

    def write(self, region: Sequence[slice], tensor: Tensor) -> None:
        self._check_values(tensor)
        for where, part in self._blocks.of(runs.box_of(region, self.shape), tensor.detach()):
            self.result[where] = part.to("cpu", self.dtype).numpy()


def chunks_for(result: Result, letters: str) -> tuple[int, ...]:
    side = _CHUNK_SIDES[len(set(letters) & set(XYZ))]
    return tuple(min(side, result.sizes[letter]) if letter in XYZ else 1 for letter in letters)


def fill(array: Any, values: RawArray, result: Result, letters: str) -> None:
    """Copy a whole result to a chunked array, and touch each chunk once."""
    roles = _roles(result, letters)
    blocks = _Blocks(array, roles)
    sides = dict(zip(roles, blocks.sides, strict=True))
    whole = tuple(map(range, result.shape))
    for box in runs.blocks(whole, [sides.get(axis, 1) for axis in range(len(whole))]):
        held = torch.empty([len(axis) for axis in box], dtype=values.dtype, device="cpu")
        values.read(runs.region_of(box), held)
        for where, part in blocks.of(box, held):
            array[where] = part.numpy()


def _roles(result: Result, letters: str) -> list[int | None]:
    axes = result.geometry.axes
    return [axes.index(letter) if letter in axes else None for letter in letters]


class _Blocks:
    """Cuts regions into slices of bounded size, which follow the array's chunks if it has any."""

    def __init__(self, array: Any, roles: Sequence[int | None]) -> None:
        self._roles, itemsize = roles, np.dtype(array.dtype).itemsize
        chunks = getattr(array, "chunks", None) or [1] * len(roles)
        self.sides = [max(side) if isinstance(side, tuple) else int(side) for side in chunks]
        # Several small chunks are taken in one call, which decodes them side by side.
        most = 64 if getattr(array, "chunks", None) else PIECE_BYTES
        count = max(min(PIECE_BYTES // (math.prod(self.sides) * itemsize), most), 1)
        for axis in reversed(range(len(roles))):
            taken = min(count, -(-array.shape[axis] // self.sides[axis]))
            self.sides[axis], count = self.sides[axis] * taken, count // taken
        # A block is held packed, unpacked, assembled and in this machine's byte order.
        self.working_bytes = 6 * math.prod(self.sides) * itemsize

    def of(self, box: runs.Box, tensor: Tensor) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Each slice of the array within a box of the tensor's axes, and its part of `tensor`."""
        if not tensor.numel():
            return
        stored = [role for role in self._roles if role is not None]
        absent = [axis for axis in range(len(box)) if axis not in stored]
        tensor = tensor.permute(*absent, *stored)[(0,) * len(absent)]
        tensor = tensor[tuple(None if role is None else slice(None) for role in self._roles)]
        whole = tuple(range(1) if role is None else box[role] for role in self._roles)
        for block in runs.blocks(whole, self.sides):
            yield runs.region_of(block), tensor[runs.within(block, whole)]
