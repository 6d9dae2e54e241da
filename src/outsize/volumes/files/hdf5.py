"""A dataset in an HDF5 file. Where there are several, the path goes on: `cells.h5/raw`."""

import contextlib
from pathlib import Path
from typing import Any

from outsize.errors import DataError
from outsize.volumes.files import arrays
from outsize.volumes.files.layout import Request, numpy_dtype
from outsize.volumes.files.raw import RawArray
from outsize.volumes.files.reading import VolumeFile, decoding, library
from outsize.volumes.files.writing import NOTE, Recipe, Result

_DATASET = "data"


def open_file(path: Path, request: Request) -> VolumeFile:
    h5py = library("h5py", path)
    holder = next(one for one in (path, *path.parents) if one.exists())
    inner = path.relative_to(holder).as_posix()
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(h5py.File(holder, "r"))
        found = {inner: file[inner]} if isinstance(file.get(inner), h5py.Dataset) else {}
        found = found or _images(h5py, file.get(inner, file))
        if len(found) != 1 or inner not in file:
            names = ", ".join(f"{holder}{one.name}" for one in [*found.values()][:5])
            raise DataError(f"{path} is not one image. Name a dataset: {names or 'it has none'}.")
        (dataset,) = found.values()
        _check_filters(h5py, path, dataset)
        volume = arrays.open_array(dataset, request, path)
        volume.paths = [holder]
        volume.owned.push(stack.pop_all())
        return volume


def _images(h5py: Any, group: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    group.visititems(found.__setitem__)
    return {n: one for n, one in found.items() if isinstance(one, h5py.Dataset) and one.ndim > 1}


def _check_filters(h5py: Any, path: Path, dataset: Any) -> None:
    """Importing hdf5plugin adds Blosc, Zstandard and others."""
    properties = dataset.id.get_create_plist()
    codes = (properties.get_filter(at)[0] for at in range(properties.get_nfilters()))
    if not all(map(h5py.h5z.filter_avail, codes)):
        library("hdf5plugin", path)


def is_result(path: Path) -> bool:
    """A file may hold any number of other datasets."""
    h5py = library("h5py", path)
    with decoding(path), h5py.File(path, "r") as file:
        return [*file] == [_DATASET] and NOTE in file[_DATASET].attrs


def recipe(result: Result) -> Recipe:
    h5py, letters = library("h5py", result.path), result.letters()
    spacing = result.geometry.in_unit("micrometer").spacing

    def pack(values: RawArray, draft: Path) -> None:
        with h5py.File(draft, "x", locking=False) as file:
            dataset = file.create_dataset(
                _DATASET,
                [result.sizes[letter] for letter in letters],
                numpy_dtype(result.dtype),
                chunks=arrays.chunks_for(result, letters),
                compression=1,
            )
            dataset.attrs[NOTE] = result.note
            for axis, letter in zip(dataset.dims, letters * result.geometry.named, strict=False):
                axis.label = letter
            if result.geometry.unit:
                dataset.attrs[arrays.ELEMENT_SIZE] = [spacing[a] for a in letters if a in spacing]
            arrays.fill(dataset, values, result, letters)

    return Recipe(result.dtype, result.order(letters), pack=pack)
