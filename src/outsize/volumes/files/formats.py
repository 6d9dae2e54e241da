"""Choose a file's format by its name."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from outsize.errors import ArgumentError, DataError
from outsize.storage.paths import at_home
from outsize.volumes.files import nifti, npy, slices, tiff, zarr
from outsize.volumes.files.reading import VolumeFile, decoding
from outsize.volumes.files.writing import VolumeWriter

_BY_SUFFIX = {".npy": npy, ".nii": nifti, ".nii.gz": nifti, ".tif": tiff, ".tiff": tiff}
_BY_SUFFIX |= {".btf": tiff, ".tf8": tiff, ".zarr": zarr}
READ = ".npy, .nii, .nii.gz, .tif, .zarr or a folder of TIFF slices"


def open_volume(path: str | os.PathLike[str], *, scratch: Path, axes: int = 3) -> VolumeFile:
    """Open a file as a tensor of N, C and `axes` spatial axes."""
    path = at_home(path)
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    with decoding(path):
        module = (zarr if zarr.is_store(path) else slices) if path.is_dir() else _by_name(path)
        if module is None or not (path.is_dir() or path.is_file()):
            raise DataError(f"{path} is not a kind of volume that can be read: {READ}.")
        volume: VolumeFile = module.open_file(path, axes, scratch)
    return volume


def create_volume(
    path: str | os.PathLike[str],
    shape: Sequence[int],
    dtype: torch.dtype,
    *,
    like: VolumeFile | None,
    scratch: Path,
    shared: bool = False,
) -> VolumeWriter:
    """Prepare to write a tensor of N, C and spatial axes, with the geometry of `like`."""
    is_folder = os.fspath(path).endswith(os.sep)
    path = at_home(path)
    module = _by_name(path)
    if module is None and (is_folder or path.is_dir() or not path.suffix):
        module = slices
    if module is None:
        raise ArgumentError(f"{path} does not name a kind of volume that can be written: {READ}.")
    path = path.resolve()  # Write through a link, and not over it.
    if like is not None and like.path.resolve().is_relative_to(path):
        raise ArgumentError(f"writing {path} would replace the input. Choose another name.")
    _check_replaceable(path, module)
    if dtype.is_complex or (len(shape) not in (4, 5) and module not in (npy, zarr)):
        raise ArgumentError(f"{path} cannot hold a result of shape {tuple(shape)} and {dtype}.")
    dtype = torch.float32 if dtype == torch.bfloat16 else dtype
    return VolumeWriter(
        path, shape, module.recipe(path, tuple(shape), dtype, like), scratch, shared
    )


def split_name(path: Path) -> tuple[str, str]:
    """A scan's name, and the suffix that tells its format."""
    suffix = max((end for end in ("", *_BY_SUFFIX) if path.name.lower().endswith(end)), key=len)
    return path.name[: len(path.name) - len(suffix)], suffix


def is_one_scan(folder: Path, axes: int) -> bool:
    if zarr.is_store(folder):
        return True
    found = scans_in(folder, axes)
    if not found or any(_by_name(path) is not tiff for path in found):
        return False
    with decoding(found[0]), tiff.opened(found[0]) as file:
        return len(file.pages) == 1


def scans_in(folder: Path, axes: int) -> list[Path]:
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    return [p for p in visible if (is_one_scan(p, axes) if p.is_dir() else _by_name(p))]


def _by_name(path: Path) -> ModuleType | None:
    name = path.name.lower()
    return next((module for end, module in _BY_SUFFIX.items() if name.endswith(end)), None)


def _check_replaceable(path: Path, module: ModuleType) -> None:
    """An earlier result may be replaced, but never a folder of other things."""
    if not path.exists():
        return
    if module in (slices, zarr):
        if not path.is_dir() or (any(path.iterdir()) and not module.is_result(path)):
            raise ArgumentError(f"{path} exists and is not an earlier result. Choose another name.")
    elif not path.is_file():
        raise ArgumentError(f"{path} exists and is not a file. Choose another name.")
