"""ITK's MetaImage: lines of `Name = value`, then the values or the name of their file.

No library is used, since each one unpacks a compressed scan whole in memory.
"""

import codecs
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from outsize.errors import DataError
from outsize.volumes.files.layout import Request, layout_of, numpy_dtype, storable
from outsize.volumes.files.reading import VolumeFile, open_values
from outsize.volumes.files.writing import Pair, Recipe, Result, after
from outsize.volumes.geometry import XYZ, Geometry

_TYPES = {
    "MET_CHAR": "i1", "MET_UCHAR": "u1", "MET_SHORT": "i2", "MET_USHORT": "u2",
    "MET_INT": "i4", "MET_UINT": "u4", "MET_LONG": "i4", "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8", "MET_ULONG_LONG": "u8", "MET_FLOAT": "f4", "MET_DOUBLE": "f8",
}  # fmt: skip
_LONGEST_LINE = 1 << 20


class _Header:
    def __init__(self, path: Path) -> None:
        self._path, self._fields = path, dict[str, str]()
        with path.open("rb") as file:
            while "elementdatafile" not in self._fields and (line := file.readline(_LONGEST_LINE)):
                text = line.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape")
                name, equals, value = text.partition("=")
                if equals:
                    self._fields[name.strip().lower()] = value.strip()
                elif "\0" in text:
                    break
            self.end = file.tell()

    def text(self, *names: str, default: str | None = None) -> str:
        """Of the first of several names for one field."""
        found = next(filter(None, (self._fields.get(name.lower()) for name in names)), default)
        if found is None:
            raise DataError(f"{self._path} is truncated or is not MetaImage: it has no {names[0]}.")
        return found

    def flag(self, *names: str, default: str = "False") -> bool:
        return self.text(*names, default=default)[0] in "Tt1"

    def numbers(self, *names: str, default: np.ndarray) -> np.ndarray:
        text = self.text(*names, default="")
        try:
            return np.array(text.split(), float).reshape(default.shape) if text else default
        except ValueError:
            raise DataError(
                f'{self._path}: {names[0]} must be {default.size} numbers, not "{text}".'
            ) from None


def open_file(path: Path, request: Request) -> VolumeFile:
    header = _Header(path)
    name, sizes = header.text("ElementDataFile"), [*map(int, header.text("DimSize").split())]
    kind = header.text("ElementType").upper().removesuffix("_ARRAY")
    values, start = (path, header.end) if name.upper() == "LOCAL" else (path.parent / name, 0)
    if name.split()[0] == "LIST" or ("%" in name and not values.exists()):
        raise DataError(f"{path} keeps its values in several files. Save it as one .mha.")
    if kind not in _TYPES or not header.flag("BinaryData", default="True"):
        raise DataError(f"{path} holds values of type {kind} or as text, which cannot be read.")
    is_big = header.flag("BinaryDataByteOrderMSB", "ElementByteOrderMSB")
    dtype = np.dtype((">" if is_big else "<") + _TYPES[kind])
    channels = int(header.text("ElementNumberOfChannels", default="1"))
    labels = ("xyzt" if channels > 1 else "xyzc").ljust(len(sizes), "-")[: len(sizes)]
    layout = layout_of(path, [*sizes[::-1], channels], labels[::-1] + "c", dtype, request, XYZ)
    is_packed = header.flag("CompressedData")
    if (skip := int(header.text("HeaderSize", default="0"))) > 0:
        start = skip
    elif skip < 0 and not is_packed:  # The values end the file.
        start = max(values.stat().st_size - layout.nbytes, start)
    geometry = _geometry(header, len(sizes))
    volume = open_values(values, layout, request.scratch, "zlib" if is_packed else None, start)
    volume.paths = [path, values]
    return volume.locate(geometry)


def _geometry(header: _Header, rank: int) -> Geometry:
    rows = header.numbers("TransformMatrix", "Orientation", "Rotation", default=np.eye(rank))
    spacing = header.numbers("ElementSpacing", "ElementSize", default=np.ones(rank))
    origin = header.numbers("Offset", "Position", "Origin", default=np.zeros(rank))
    affine, kept = np.eye(4), min(rank, 3)
    affine[:kept, :kept], affine[:kept, 3] = (rows.T * spacing)[:kept, :kept], origin[:kept]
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
        "ElementType": next(n for n, code in _TYPES.items() if code == numpy_dtype(dtype)),
        "ElementDataFile": values.name if is_pair else "LOCAL",
    }
    lines = (f"{n} = {' '.join(map(str, np.ravel(v).tolist()))}\n" for n, v in fields.items())
    text = "".join(lines).encode(errors="surrogateescape")
    written = after(b"" if is_pair else text, dtype, result.order("tzyxc"), packed=False)
    return replace(written, pair=Pair(result.path, text, values) if is_pair else None)
