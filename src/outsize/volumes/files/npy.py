"""NumPy's `.npy`."""

from pathlib import Path

import torch
from numpy.lib import format as npy

from outsize.volumes.files.layout import layout_of, numpy_dtype, plain_roles, plain_shape
from outsize.volumes.files.reading import PlainFile, VolumeFile
from outsize.volumes.files.writing import Recipe


def open_file(path: Path, axes: int, scratch: Path) -> VolumeFile:
    with path.open("rb") as file:
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        sizes, is_fortran, dtype = read_header(file)
        offset = file.tell()
    step = -1 if is_fortran else 1
    layout = layout_of(path, sizes[::step], plain_roles(path, sizes, axes)[::step], dtype, axes)
    return PlainFile(path, layout, offset)


def recipe(
    path: Path, shape: tuple[int, ...], dtype: torch.dtype, like: VolumeFile | None
) -> Recipe:
    header = {"descr": numpy_dtype(dtype).str, "fortran_order": False, "shape": plain_shape(shape)}

    def begin(draft: Path) -> int:
        with draft.open("xb") as file:
            npy.write_array_header_1_0(file, header)
            return file.tell()

    return Recipe(dtype, begin=begin)
