"""Choose a scan's format by its name or contents, and tell scans from folders of them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from outsize.errors import ArgumentError, DataError
from outsize.storage.paths import at_home
from outsize.volumes.files import (
    arrays,
    dicom,
    hdf5,
    metaimage,
    mrc,
    nifti,
    npy,
    nrrd,
    pictures,
    slices,
    tiff,
    zarr,
)
from outsize.volumes.files.layout import Request
from outsize.volumes.files.reading import VolumeFile, decoding
from outsize.volumes.files.writing import FileWriter, Result, VolumeWriter
from outsize.volumes.geometry import Geometry, stretch

_SUFFIXES = {
    npy: ".npy",
    nifti: ".nii .nii.gz .hdr .hdr.gz .img .img.gz .mgz .mgh",
    nrrd: ".nrrd .nhdr",
    metaimage: ".mha .mhd",
    dicom: " ".join(dicom.SUFFIXES),
    tiff: ".tif .tiff .btf .tf8 .ome.tif .ome.tiff .ome.btf .ome.tf8",
    pictures: ".png .jpg .jpeg",
    mrc: ".mrc .mrc.gz .mrcs .map .map.gz .rec .ccp4 .st",
    hdf5: ".h5 .hdf5 .hdf",
    zarr: ".zarr .ome.zarr",
}
_BY_SUFFIX = {suffix: module for module, found in _SUFFIXES.items() for suffix in found.split()}
_UNWRITTEN = {
    **dict.fromkeys(
        dicom.SUFFIXES, "DICOM is not written. Write .nii.gz or .nrrd, which lie on it"
    ),
    **dict.fromkeys((".jpg", ".jpeg"), "JPEG would change the result's values. Write .png or .tif"),
}
_LIBRARY_BYTES = {
    nifti: 20 << 20,
    dicom: 16 << 20,
    hdf5: 20 << 20,
    zarr: 8 << 20,
    metaimage: 104 << 20,
}
"""What a reader's library takes once it is loaded. A writer's allowance has room for its own."""
_FEW = 4
_BOTH = ".nii, .nii.gz, .nrrd, .mha, .mgz, .hdr, .tif, .zarr, .h5, .mrc, .npy, .png"
READ = f"DICOM, {_BOTH}, .jpg or a folder of slices"


def open_volume(source: Any, *, scratch: Path, axes: int = 3, sliced: bool = False) -> VolumeFile:
    """Open a path or an array as a tensor of N, C and `axes` spatial axes.

    With `sliced`, a 2-D model takes an unlabelled third axis as slices, and not as channels.
    """
    request = Request(axes, scratch, sliced and axes == 2)
    if arrays.is_array(source):
        return arrays.open_array(source, request)
    path = at_home(source)
    with decoding(path):
        module = _reader(path)
        volume: VolumeFile = module.open_file(path, request)
    volume.working_bytes += _LIBRARY_BYTES.get(module, 0)
    return volume


def _reader(path: Path) -> ModuleType:
    if _hdf5_around(path):
        return hdf5
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if path.is_dir():
        if zarr.is_store(path):
            return zarr
        if any(dicom.files_in(path)):
            return dicom
        if slices.files_in(path):
            return slices
        raise DataError(f"{path} holds no DICOM series, slices or Zarr array.")
    if path.is_file() and not path.stat().st_size:
        raise DataError(f"{path} is truncated: it is empty.")
    module = _by_name(path)
    if module is not tiff and dicom.is_dicom(path):  # A slide may be both.
        return dicom
    if module is None or not path.is_file():
        raise DataError(f"{path} is not a kind of volume that can be read: {READ}.")
    return module


def create_volume(
    place: Any,
    shape: Sequence[int],
    dtype: torch.dtype,
    *,
    like: VolumeFile | None,
    voxel_map: ArrayLike | None = None,
    scratch: Path,
    shared: bool = False,
) -> VolumeWriter:
    """Prepare to write a tensor of N, C and spatial axes to a path or an array.

    Its voxel `v` lies at the voxel `voxel_map @ v` of `like`. By default both cover one space.
    """
    is_array = arrays.is_array(place)
    path = Path("out") if is_array else at_home(place)
    if dtype.is_complex or len(shape) not in (4, 5):
        raise ArgumentError(f"{path} cannot hold a result of shape {tuple(shape)} and {dtype}.")
    dtype = torch.float32 if dtype == torch.bfloat16 else dtype
    geometry, header, change = Geometry.plain(len(shape)), None, np.eye(4)
    if like is not None and len(like.shape) == len(shape):
        mapped = stretch(like.shape[2:], shape[2:]) if voxel_map is None else voxel_map
        change = like.geometry.change(mapped)
        geometry, header = like.geometry.following(change), like.header
    if is_array:
        if shared:
            raise ArgumentError("workers cannot fill one array together. Make out a path.")
        return arrays.ArrayWriter(
            place, Result(path, tuple(shape), dtype, geometry, header, change)
        )
    module = _writer(path, os.fspath(place).endswith(os.sep))
    named, path = path, path.resolve()  # Write through a link, and not over it.
    named = path if split_name(path)[1] == split_name(named)[1] else named
    result = Result(named, tuple(shape), dtype, geometry, header, change)
    writer = FileWriter(path, result, module.recipe(result), scratch, shared)
    inputs = [one.resolve() for one in like.paths] if like else []
    for out in map(Path.resolve, writer.paths):
        if any(one.is_relative_to(out) for one in inputs):
            raise ArgumentError(f"writing {path} would replace the input. Choose another name.")
    _check_replaceable(writer.paths, module)
    return writer


def _writer(path: Path, is_folder: bool) -> ModuleType:
    if reason := _UNWRITTEN.get(split_name(path)[1]):
        raise ArgumentError(f"{path}: {reason}.")
    if any(_by_name(holder) is hdf5 and not holder.is_dir() for holder in path.parents):
        raise ArgumentError(f"{path} lies inside an HDF5 file. A result is a file of its own.")
    if module := _by_name(path):
        return module
    if is_folder or path.is_dir() or not path.suffix:
        return slices
    raise ArgumentError(
        f"{path} does not name a kind of volume that can be written: {_BOTH} or a folder."
    )


def _check_replaceable(paths: Sequence[Path], module: ModuleType) -> None:
    """An earlier result may be replaced, but never what holds other things."""
    for path in filter(Path.exists, paths):
        if module in (slices, zarr):
            is_ours = path.is_dir() and (not any(path.iterdir()) or module.is_result(path))
        elif not path.is_file():
            raise ArgumentError(f"{path} exists and is not a file. Choose another name.")
        elif module is hdf5:
            is_ours = not path.stat().st_size or hdf5.is_result(path)
        else:  # Without its header, a file of values is someone else's.
            is_ours = paths[-1].exists()
        if not is_ours:
            raise ArgumentError(f"{path} exists and is not an earlier result. Choose another name.")


def split_name(path: Path) -> tuple[str, str]:
    """A scan's name, and the suffix that tells its format."""
    suffix = max((end for end in ("", *_BY_SUFFIX) if path.name.lower().endswith(end)), key=len)
    return path.name[: len(path.name) - len(suffix)], suffix


def result_suffix(scan: Path, labels: bool) -> str:
    """That of the scan's own format, or of a like one that can hold the result."""
    module = _by_name(scan)
    with contextlib.suppress(DataError):  # Opening the scan reports it.
        module = _reader(scan)
    if module is dicom:
        return ".nii.gz"
    if module in (slices, pictures):
        return ".png" if labels and module is pictures else ".tif"
    return split_name(scan)[1] or (".h5" if module is hdf5 else ".zarr")


def is_one_scan(folder: Path, axes: int) -> bool:
    """A 2-D network takes images one by one, unless they are numbered TIFF slices of one size."""
    if zarr.is_store(folder):
        return True
    entries, found = _visible(folder), [*dicom.files_in(folder)]
    others = (
        path for path in {*entries} - {*found} if _by_name(path) not in (None, tiff, pictures)
    )
    scans = {split_name(path)[0] for path in others}
    if len(found) > 1:  # A series may lie beside its conversions, or stray among other scans.
        return len(found) > len(scans) and dicom.holds_a_series(folder, axes)
    files = found or slices.files_in(folder)
    if not files or scans:
        return False
    # A report or a few previews may lie beside the folders of scans.
    if len(files) < _FEW and any(path.is_dir() and is_one_scan(path, axes) for path in entries):
        return False
    if found:
        return dicom.is_image(found[0])
    is_tiff = files[0].suffix.lower() in slices.TIFFS
    if axes == 3:
        return bool(_shapes(files[:_FEW])) and (is_tiff or len(files) > 1)
    with contextlib.suppress(DataError):
        return is_tiff and len(_shapes(slices.in_order(folder))) == 1
    return False


def _shapes(files: Sequence[Path]) -> set[tuple[int, ...]]:
    shapes = set()
    for file in files:
        with contextlib.suppress(DataError):  # It is damaged, or a stack.
            shapes.add(slices.plane_of(file).shape)
    return shapes


def scans_in(folder: Path, axes: int) -> Iterator[Path]:
    """Its own, and the DICOM series at any depth, as archives nest them by patient and study."""
    for path in _visible(folder):
        module = _by_name(path)
        if path.is_dir():
            yield from [path] if is_one_scan(path, axes) else _series_below(path, axes)
        elif module in (None, dicom):
            yield from [path] if dicom.is_dicom(path) and dicom.is_image(path) else []
        elif ".img" not in split_name(path)[1] and not (module is pictures and axes == 3):
            yield path


def _series_below(folder: Path, axes: int) -> Iterator[Path]:
    for path in _visible(folder):
        if path.is_dir() and not path.is_symlink() and not zarr.is_store(path):
            if any(dicom.files_in(path)) and is_one_scan(path, axes):
                yield from [path] if any(map(dicom.is_image, dicom.files_in(path))) else []
            else:
                yield from _series_below(path, axes)
        elif dicom.is_dicom(path) and dicom.is_image(path):
            yield path


def _visible(folder: Path) -> list[Path]:
    with decoding(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _by_name(path: Path) -> ModuleType | None:
    return _BY_SUFFIX.get(split_name(path)[1])


def _hdf5_around(path: Path) -> bool:
    return any(_by_name(holder) is hdf5 and holder.is_file() for holder in path.parents)
