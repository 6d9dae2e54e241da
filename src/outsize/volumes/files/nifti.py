"""NIfTI-1 and NIfTI-2, plain or gzipped. Axes are as nibabel gives them, and channels come last."""

import gzip
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.errors import DataError
from outsize.volumes.files import runs
from outsize.volumes.files.layout import (
    BATCH,
    CHANNELS,
    Layout,
    layout_of,
    numpy_dtype,
    viewable,
    wrong_axes,
)
from outsize.volumes.files.raw import PIECE_BYTES, RawArray, writing
from outsize.volumes.files.reading import PackedFile, PlainFile, VolumeFile, check_length, library
from outsize.volumes.files.writing import Recipe

_PLACEMENT = (
    "qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z",
    "sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units",
)  # fmt: skip


def open_file(path: Path, axes: int, scratch: Path) -> VolumeFile:
    nibabel = library("nibabel", path)
    with path.open("rb") as plain:
        is_gzipped = plain.read(2) == b"\x1f\x8b"
    with gzip.open(path) if is_gzipped else path.open("rb") as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
    kinds = (nibabel.Nifti1Header, nibabel.Nifti2Header)
    kind = next((kind for kind in kinds if kind.may_contain_header(start)), None)
    if kind is None:
        raise DataError(f"{path} is truncated or is not NIfTI: it does not begin with a header.")
    header = kind(start[: kind.sizeof_hdr])
    layout = _layout(path, header, axes)
    offset = max(int(header.get_data_offset()), kind.single_vox_offset)

    def unpack(array: RawArray) -> None:
        with gzip.open(path) as file:
            file.seek(offset)
            done = 0
            while chunk := file.read(PIECE_BYTES):  # to the end, where the checksum is
                with writing(array.label):
                    array.write_bytes(done, memoryview(chunk)[: max(array.nbytes - done, 0)])
                done += len(chunk)
        check_length(path, offset + done, offset + array.nbytes)

    volume: VolumeFile
    if is_gzipped:
        volume = PackedFile(path, layout, scratch, unpack)
    else:
        volume = PlainFile(path, layout, offset)
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        volume = _Scaled(volume, slope, intercept)
    volume.geometry = header
    return volume


def _layout(path: Path, header: Any, axes: int) -> Layout:
    sizes, dtype = header.get_data_shape(), header.get_data_dtype()
    found = [(size, 2 + axis) for axis, size in enumerate(sizes[:axes])]
    others = sizes[3:]  # A fourth axis alone is channels. With a fifth, it is the batch.
    is_flat = axes == 2 and len(sizes) > 2 and sizes[2] > 1
    if len(sizes) < axes or is_flat or len(others) > (1 if dtype.names else 2):
        raise wrong_axes(path, sizes, axes)
    if dtype.names:  # RGB
        found, dtype = [(len(dtype.names), CHANNELS), *found], dtype[0]
        found += [(size, BATCH) for size in others]
    else:
        found += zip(others, (BATCH, CHANNELS)[2 - len(others) :], strict=True)
    sizes, roles = zip(*reversed(found), strict=True)
    return layout_of(path, sizes, roles, dtype, axes)


class _Scaled(VolumeFile):
    def __init__(self, stored: VolumeFile, slope: float, intercept: float) -> None:
        dtype = torch.float64 if stored.dtype == torch.float64 else torch.float32
        super().__init__(stored.path, stored.layout._replace(dtype=dtype))
        self.scratch_bytes = stored.scratch_bytes
        self.working_bytes = stored.working_bytes + PIECE_BYTES
        self._stored, self._slope, self._intercept = stored, slope, intercept

    def read(self, region: Sequence[slice], out: Tensor) -> None:
        whole = runs.box_of(region, self.shape)
        for piece in runs.pieces(tuple(whole[axis] for axis in self.order), PIECE_BYTES // 8):
            box = tuple(piece[self.order.index(axis)] for axis in range(len(whole)))
            target = out[runs.within(box, whole)]
            exact = torch.empty(target.shape, dtype=torch.float64, device="cpu")
            self._stored.read([slice(axis.start, axis.stop) for axis in box], exact)
            target.copy_(exact.mul_(self._slope).add_(self._intercept))

    def close(self) -> None:
        self._stored.close()


def recipe(
    path: Path, shape: tuple[int, ...], dtype: torch.dtype, like: VolumeFile | None
) -> Recipe:
    dtype = viewable(dtype)
    order = (CHANNELS, BATCH, *range(len(shape) - 1, 1, -1))
    start = io.BytesIO()
    header = _header(path, shape, dtype, like)
    header.write_to(start)
    prefix = start.getvalue().ljust(header.get_data_offset(), b"\0")

    def pack(array: RawArray, draft: Path) -> None:
        buffer = memoryview(bytearray(PIECE_BYTES))
        # Without a name or a time in it, the same result gives the same bytes.
        with draft.open("xb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
            packed.write(prefix)
            for offset in range(0, array.nbytes, PIECE_BYTES):
                array.read_bytes(offset, chunk := buffer[: array.nbytes - offset])
                packed.write(chunk)

    if path.name.lower().endswith(".gz"):
        return Recipe(dtype, order, pack=pack)
    return Recipe(dtype, order, begin=lambda draft: draft.write_bytes(prefix))


def _header(path: Path, shape: tuple[int, ...], dtype: torch.dtype, like: VolumeFile | None) -> Any:
    nibabel = library("nibabel", path)
    source = like.geometry if like and isinstance(like.geometry, nibabel.Nifti1Header) else None
    batch, channels, *space = shape
    others = [batch, channels] if batch > 1 else [channels] if channels > 1 else []
    is_second = max(shape) >= 2**15 or isinstance(source, nibabel.Nifti2Header)
    header = (nibabel.Nifti2Header if is_second else nibabel.Nifti1Header)(endianness=sys.byteorder)
    header.set_data_dtype(numpy_dtype(dtype))
    header.set_data_shape([*(*space, 1)[:3], *others] if others else space)
    if like and source is not None:
        for field in _PLACEMENT:
            header[field] = source[field]
        if len(like.shape) == len(shape) and like.shape[2:] != shape[2:]:
            _regrid(path, header, like.shape[2:], space)
    return header


def _regrid(path: Path, header: Any, before: Sequence[int], after: Sequence[int]) -> None:
    """Give a result of another size the input's centre, and a voxel size by the nearest ratio."""
    change = np.eye(4)
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        step = round(old / new) if old >= new else 1 / round(new / old)
        change[axis, axis], change[axis, 3] = step, (old - 1 - step * (new - 1)) / 2
    steps = change.diagonal()[: len(after)].tolist()
    warnings.warn(
        f"{path}: the result has shape {tuple(after)} and the input {tuple(before)}. Its affine "
        f"assumes the same centre, and voxels {steps} times as long.",
        stacklevel=2,
    )
    voxel = header["pixdim"][1:4] * change.diagonal()[:3]
    if header["qform_code"]:
        header.set_qform(header.get_qform() @ change, int(header["qform_code"]))
    if header["sform_code"]:
        header.set_sform(header.get_sform() @ change, int(header["sform_code"]))
    header["pixdim"][1:4] = voxel
