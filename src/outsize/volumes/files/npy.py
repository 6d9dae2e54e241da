"""NumPy's `.npy`."""

import io
from pathlib import Path

from numpy.lib import format as npy

from outsize.volumes.files.layout import Request, layout_of, numpy_dtype
from outsize.volumes.files.reading import PlainFile, VolumeFile
from outsize.volumes.files.writing import Recipe, Result, after


def open_file(path: Path, request: Request) -> VolumeFile:
    with path.open("rb") as file:
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        sizes, is_fortran, dtype = read_header(file)
        offset = file.tell()
    layout = layout_of(path, sizes, "?" * len(sizes), dtype, request)
    return PlainFile(path, layout._replace(roles=layout.roles[:: -1 if is_fortran else 1]), offset)


def recipe(result: Result) -> Recipe:
    letters, header = result.letters(), io.BytesIO()
    shape = tuple(result.sizes[letter] for letter in letters)
    fields = {"descr": numpy_dtype(result.dtype).str, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header, fields)
    return after(header.getvalue(), result.dtype, result.order(letters), packed=False)
