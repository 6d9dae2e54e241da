"""ITK's MetaImage: lines of `Name = value`, then the values or the name of their file.

SimpleITK reads the header. The values are read as those of any other format are, since SimpleITK
unpacks a compressed scan whole in memory, and returns wrong voxels for a damaged one. It does not
tell where they are stored, so those few fields are looked up here.
"""

import codecs
import os
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from outsize.errors import DataError
from outsize.volumes.files.layout import Request, layout_of, numpy_dtype, storable
from outsize.volumes.files.reading import VolumeFile, library, open_values
from outsize.volumes.files.writing import Pair, Recipe, Result, after
from outsize.volumes.geometry import XYZ, Geometry

_TYPES = {
    "i1": "MET_CHAR", "u1": "MET_UCHAR", "i2": "MET_SHORT", "u2": "MET_USHORT", "i4": "MET_INT",
    "u4": "MET_UINT", "i8": "MET_LONG_LONG", "u8": "MET_ULONG_LONG", "f4": "MET_FLOAT",
    "f8": "MET_DOUBLE",
}  # fmt: skip
_LONGEST_HEADER = 1 << 20


def open_file(path: Path, request: Request) -> VolumeFile:
    with path.open("rb") as file:
        header = file.read(_LONGEST_HEADER)
    if not (last := _field(header, "ElementDataFile", "[^\r\n]*[^\\s]")):
        raise DataError(f"{path} is truncated or is not MetaImage: it has no ElementDataFile.")
    header, name = header[: last.end()], os.fsdecode(last[1])
    values, start = (path, len(header)) if name.upper() == "LOCAL" else (path.parent / name, 0)
    if name.split()[0] == "LIST" or ("%" in name and not values.exists()):
        raise DataError(f"{path} keeps its values in several files. Save it as one .mha.")
    if _field(header, "BinaryData", "[Ff0]"):
        raise DataError(f"{path} holds its values as text, which cannot be read.")
    image, dtype = _described(path, header)
    if _field(header, "(?:BinaryData|Element)ByteOrderMSB", "[Tt1]"):
        dtype = dtype.newbyteorder(">")
    sizes, channels = image.GetSize(), image.GetNumberOfComponents()
    labels = ("xyzt" if channels > 1 else "xyzc").ljust(len(sizes), "-")[: len(sizes)]
    layout = layout_of(path, [*sizes[::-1], channels], labels[::-1] + "c", dtype, request, XYZ)
    is_packed = _field(header, "CompressedData", "[Tt1]")
    if skip := _field(header, "HeaderSize", r"[1-9]\d*"):
        start = int(skip[1])
    elif _field(header, "HeaderSize", "-1") and not is_packed:  # The values end the file.
        start = max(values.stat().st_size - layout.nbytes, start)
    volume = open_values(values, layout, request.scratch, "zlib" if is_packed else None, start)
    volume.paths = [path, values]
    return volume.locate(_geometry(image))


def _field(header: bytes, name: str, value: str) -> re.Match[bytes] | None:
    line = rf"^(?:\xef\xbb\xbf)?[ \t]*{name}[ \t]*[=:][ \t]*({value}).*\n?"
    return re.search(line.encode(), header, re.MULTILINE)


def _described(path: Path, header: bytes) -> tuple[Any, np.dtype[Any]]:
    """SimpleITK gets a copy, since it takes no byte order mark, and no name that is not UTF-8."""
    itk = library("SimpleITK", path)
    reader = itk.ImageFileReader()
    with tempfile.NamedTemporaryFile(suffix=".mhd", buffering=0) as copy:
        copy.write(header.removeprefix(codecs.BOM_UTF8))
        reader.SetImageIO("MetaImageIO")
        reader.SetFileName(copy.name)
        try:
            reader.ReadImageInformation()
        except RuntimeError:  # It has printed the cause, and its message names the copy.
            raise DataError(f"{path} has a header that SimpleITK cannot read.") from None
    voxel = itk.GetArrayFromImage(itk.Image([1, 1], reader.GetPixelID()))
    return reader, voxel.dtype.newbyteorder("<")


def _geometry(image: Any) -> Geometry:
    rank = image.GetDimension()
    steps = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    affine, kept = np.eye(4), min(rank, 3)
    affine[:kept, :kept], affine[:kept, 3] = steps[:kept, :kept], image.GetOrigin()[:kept]
    return Geometry.oriented(affine)


def recipe(result: Result) -> Recipe:
    result = result.in_order(XYZ)
    result.check_single()
    dtype, rank = storable(result.dtype), result.spatial_rank()
    geometry = result.geometry.in_unit("millimeter")
    spacing = [*geometry.spacing.values()][:rank]
    values, is_pair = result.path.with_suffix(".raw"), result.path.suffix.lower() == ".mhd"
    fields: dict[str, Any] = {
        "ObjectType": "Image",
        "NDims": rank,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": sys.byteorder == "big",
        "CompressedData": False,
        "TransformMatrix": (geometry.affine[:rank, :rank] / spacing).T,
        "Offset": geometry.affine[:rank, 3],
        "ElementSpacing": spacing,
        "DimSize": [result.sizes[axis] for axis in XYZ[:rank]],
        "ElementNumberOfChannels": result.sizes["c"],
        "ElementType": _TYPES[numpy_dtype(dtype).str[1:]],
        "ElementDataFile": values.name if is_pair else "LOCAL",
    }
    lines = (f"{n} = {' '.join(map(str, np.ravel(v).tolist()))}\n" for n, v in fields.items())
    text = "".join(lines).encode(errors="surrogateescape")
    written = after(b"" if is_pair else text, dtype, result.order("tzyxc"), packed=False)
    return replace(written, pair=Pair(result.path, text, values) if is_pair else None)
