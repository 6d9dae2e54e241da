"""NRRD, with the values attached or in a file of their own. pynrrd reads the header."""

import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

from outsize.errors import DataError
from outsize.volumes.files.layout import Layout, Request, layout_of, numpy_dtype, storable
from outsize.volumes.files.raw import RawArray
from outsize.volumes.files.reading import Codec, PackedFile, VolumeFile, library, open_values
from outsize.volumes.files.writing import Pair, Recipe, Result, deflate
from outsize.volumes.geometry import SYMBOLS, XYZ, Geometry, Length, unit_named

_CODECS: dict[str, Codec | None] = {"raw": None, "gzip": "gzip", "gz": "gzip"}
_CODECS |= {"bzip2": "bzip2", "bz2": "bzip2"}
_TO_LPS = {"right-anterior-superior": (-1, -1), "ras": (-1, -1), "rast": (-1, -1)}
_TO_LPS |= {"left-anterior-superior": (1, -1), "las": (1, -1), "last": (1, -1)}


class _Header(dict[str, Any]):
    """The fields by their names without spaces, since the format allows both spellings."""


def open_file(path: Path, request: Request) -> VolumeFile:
    nrrd = library("nrrd", path)
    with path.open("rb") as file:
        fields, start = nrrd.read_header(file), file.tell()
    header = _Header({name.replace(" ", ""): value for name, value in fields.items()})
    if missing := [name for name in ("type", "sizes", "encoding") if name not in header]:
        raise DataError(f"{path} is truncated or damaged: its header has no {missing[0]}.")
    # The library reads all values or none, so it is shown a single one to tell their type.
    one = {"endian": sys.byteorder} if header["encoding"] not in _CODECS else {}
    one = one | fields | {"encoding": "raw", "dimension": 1, "sizes": np.ones(1, int)}
    kept = ("type", "endian", "encoding", "dimension", "sizes")
    dtype = nrrd.read_data({n: one[n] for n in kept if n in one}, io.BytesIO(bytes(8))).dtype
    labels = _labels(header)
    layout = layout_of(path, header["sizes"][::-1], labels[::-1], dtype, request, XYZ)
    values = path
    if name := header.get("datafile"):
        values, start = path.parent / name, 0
        if name.startswith("LIST") or ("%" in name and not values.exists()):
            raise DataError(f"{path} keeps its values in several files. Save it as one .nrrd.")
    if header["encoding"] in _CODECS:
        volume = _open_binary(values, start, header, layout, request)
    else:
        volume = _open_text(nrrd, path, layout, request)
    volume.paths = [path, values]
    return volume.locate(_geometry(header, labels), header)


def _open_binary(
    values: Path, start: int, header: _Header, layout: Layout, request: Request
) -> VolumeFile:
    with values.open("rb") as file:
        file.seek(start)
        for _ in range(header.get("lineskip", 0)):
            file.readline()
        start = file.tell()
    codec, skip = _CODECS[header["encoding"]], header.get("byteskip", 0)
    if skip < 0 and codec:
        raise DataError(f"{values} is compressed, so NRRD allows it no byte skip of {skip}.")
    if skip < 0:  # The values end the file.
        skip = max(values.stat().st_size - start - layout.nbytes, 0)
    return open_values(values, layout, request.scratch, codec, start, skip)


def _open_text(nrrd: Any, path: Path, layout: Layout, request: Request) -> VolumeFile:
    def unpack(array: RawArray) -> None:
        array.write_bytes(0, nrrd.read(str(path), index_order="C")[0].data.cast("B"))

    volume = PackedFile(path, layout, request.scratch, unpack)
    volume.working_bytes += 2 * layout.nbytes
    return volume


def _directions(header: _Header) -> list[Any]:
    """For each axis, or None where it is not one of space."""
    rows = header.get("spacedirections", ())
    return [None if row is None or np.isnan(row).all() else np.asarray(row) for row in rows]


def _labels(header: _Header) -> str:
    """From the fastest axis. One of space beyond the third is channels, as in NIfTI."""
    kinds = header.get("kinds", ["domain"] * len(header["sizes"]))
    in_space = [row is not None for row in _directions(header)]
    in_space = in_space or [kind in ("domain", "space", "???", "none") for kind in kinds]
    space = iter(XYZ)
    found = [next(space, "") if flag else "" for flag in in_space]
    found = [a or "t" * (kind == "time") for a, kind in zip(found, kinds, strict=True)]
    others = iter(letter for letter in "ct" if letter not in found)
    return "".join(letter or next(others, "-") for letter in found)


def _geometry(header: _Header, labels: str) -> Geometry:
    if not (directions := _directions(header)):
        units = map(unit_named, header.get("units", [None] * len(labels)))
        steps = map(Length, map(float, header.get("spacings", ())), units)
        return Geometry.upright(dict(zip(labels, steps, strict=False)), {}, XYZ)
    affine = np.diag([0.0, 0, 0, 1])
    columns = {XYZ.index(a): row for a, row in zip(labels, directions, strict=True) if a in XYZ}
    for column, vector in (columns | {3: header.get("spaceorigin", ())}).items():
        affine[: len(vector[:3]), column] = np.nan_to_num(vector[:3])
    space = header.get("space", "").lower().removesuffix("-time")
    unit = unit_named(header.get("spaceunits", ["mm"])[0]) or "millimeter"
    return Geometry.oriented(np.diag([*_TO_LPS.get(space, (1, 1)), 1, 1]) @ affine, unit)


def recipe(result: Result) -> Recipe:
    nrrd, result = library("nrrd", result.path), result.in_order(XYZ)
    result.check_single()
    dtype, rank, geometry = storable(result.dtype), result.spatial_rank(), result.geometry
    if not isinstance(result.header, _Header):  # Viewers take any unit for millimeters.
        geometry = geometry.in_unit("millimeter")
    channels = int(result.sizes["c"] > 1)
    sizes = [result.sizes[letter] for letter in "c" * channels + XYZ[:rank]]
    *directions, origin = map(nrrd.format_vector, geometry.affine[:rank, [*range(rank), 3]].T + 0.0)
    name = numpy_dtype(dtype).name
    fields = {
        "type": {"float32": "float", "float64": "double"}.get(name, name),
        "dimension": len(sizes),
        **({"space": "left-posterior-superior"} if rank == 3 else {"space dimension": 2}),
        "sizes": " ".join(map(str, sizes)),
        "space directions": " ".join(["none"] * channels + directions),
        "kinds": " ".join(["vector"] * channels + ["domain"] * rank),
        "endian": sys.byteorder,
        "encoding": "gzip",
        "space origin": origin,
    }
    if geometry.unit:
        symbol = SYMBOLS[geometry.unit].replace("µ", "u").replace("Å", "angstrom")
        fields["space units"] = " ".join([f'"{symbol}"'] * rank)
    values = result.path.with_suffix(".raw.gz")
    if is_pair := result.path.suffix.lower() == ".nhdr":
        fields["data file"] = values.name
    lines = ["NRRD0004", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    text = "\n".join(lines).encode()

    def pack(array: RawArray, draft: Path) -> None:
        with draft.open("xb") as file:
            file.write(b"" if is_pair else text)
            deflate(file, array.chunks())

    pair = Pair(result.path, text, values) if is_pair else None
    return Recipe(dtype, result.order("tzyxc"), pack=pack, pair=pair)
