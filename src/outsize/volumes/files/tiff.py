"""TIFF and BigTIFF stacks, with ImageJ's and OME's axes and spacing."""

import contextlib
import logging
import math
import struct
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import torch

from outsize.errors import DataError
from outsize.volumes.files.layout import Request, as_tensor, layout_of, numpy_dtype, storable
from outsize.volumes.files.raw import PIECE_BYTES, RawArray
from outsize.volumes.files.reading import PackedFile, PlainFile, VolumeFile, check_length, library
from outsize.volumes.files.writing import Recipe, Result
from outsize.volumes.geometry import SYMBOLS, XYZ, Geometry, Length, unit_named

_IMAGEJ_DTYPES = (torch.uint8, torch.uint16, torch.int16, torch.float32)
_CLASSIC_BYTES = 2**32 - 2**25  # Offsets have 32 bits, and the page headers need room too.
_LETTERS = {"T": "t", "C": "c", "S": "c", "Z": "z", "Y": "y", "X": "x", "Q": "?", "I": "?"}
_RESOLUTION_UNITS = {2: "inch", 3: "centimeter", 4: "millimeter", 5: "micrometer"}
_SCREENS = (1, 72, 96)  # dots per inch that programs write when they know none
_NOTE_TAG = 64321  # in the range that is free for private use


class _Header(NamedTuple):
    is_ome: bool
    timing: dict[str, Any]  # the time between frames, as ImageJ or OME has it


def open_file(path: Path, request: Request) -> VolumeFile:
    def unpack(array: RawArray) -> None:
        with opened(path) as file:
            for index, page in enumerate(_stack(path, file)[0]):
                unpack_page(path, page, array, index)

    with opened(path) as file:
        pages, sizes, axes, offset = _stack(path, file)
        page, labels = file.pages.first, letters_of(axes)
        # tifffile saves any array that has three or four planes or columns as colours.
        is_array = file.is_shaped and "axes" not in file.shaped_metadata[0]
        if is_array and len(sizes) == request.axes + (request.sliced and labels[-1] != "c"):
            labels = "?" * len(sizes)
        layout = layout_of(path, sizes, labels, page.dtype, request)
        placing = geometry_of(file), _header(file), note_of(file)
        volume: VolumeFile
        if offset is None:
            volume = PackedFile(path, layout, request.scratch, unpack)
            volume.working_bytes += unpacking_bytes(page) + 1024 * len(pages)
        else:
            swapped = not page.dtype.newbyteorder(file.byteorder).isnative
            volume = PlainFile(path, layout._replace(swapped=swapped), offset)
    return volume.locate(*placing)


def letters_of(axes: str) -> str:
    """Axes of other kinds, such as the tiles of a mosaic, keep letters that fit no network."""
    return "".join(_LETTERS.get(axis, axis) for axis in axes)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The library logs that a file ends early and goes on with what is there, so we check."""

    def silence(record: logging.LogRecord) -> bool:
        return False

    tifffile, logger = library("tifffile", path), logging.getLogger("tifffile")
    logger.addFilter(silence)
    try:
        with tifffile.TiffFile(path) as file:
            count = len(file.pages)
            file.filehandle.seek(file.pages.next_page_offset or 0)
            link = file.filehandle.read(file.tiff.offsetsize)
            if not count or link != struct.pack(file.tiff.offsetformat, 0):
                raise DataError(f"{path} is truncated: it breaks off after page {count}.")
            yield file
    finally:
        logger.removeFilter(silence)


def _stack(path: Path, file: Any) -> tuple[Sequence[Any], tuple[int, ...], str, int | None]:
    """The pages, the shape, its axes' labels, and the values' offset if they lie in one stretch."""
    first, *others = file.series
    kinds = {(len(one), one.shape, one.dtype) for one in file.series}
    # Pages that were appended one at a time are a stack, but OME says that they are not.
    if others and len(kinds) == len(first) == 1 and not file.is_ome:
        pages = [one[0] for one in file.series]
        return pages, (len(pages), *first.shape), "Z" + first.axes, None
    if any(not one.keyframe.is_reduced for one in others):
        shapes = ", ".join(str(one.shape) for one in file.series[:4])
        raise DataError(f"{path} holds {len(file.series)} images, not one: {shapes}.")
    declared = (file.imagej_metadata or {}).get("images", 0)
    if first.size < declared * first.keyframe.imagelength * first.keyframe.imagewidth:
        raise DataError(f"{path} is truncated: it holds fewer than its {declared} images.")
    if first.is_multifile or (first.dataoffset is None and any(page is None for page in first)):
        raise DataError(f"{path} does not hold all of its pages. Join its parts into one file.")
    return first, first.shape, first.axes, first.dataoffset


def unpacking_bytes(page: Any) -> int:
    """A strip or tile is held packed, unpacked and without its predictor."""
    return 3 * math.prod(page.chunks) * int(page.dtype.itemsize) + 2 * PIECE_BYTES


def unpack_page(path: Path, page: Any, array: RawArray, index: int) -> None:
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    check_length(path, page.parent.filehandle.size, max(ends))
    shape = page.keyframe.shaped
    target = array.part(index, shape)
    for values, corner, _ in page.segments(maxworkers=1, buffersize=PIECE_BYTES):
        if values is not None:
            # Tiles may overhang the page.
            values = values[None][tuple(map(slice, np.subtract(shape, corner)))]
            region = list(map(slice, corner, np.add(corner, values.shape)))
            target.write(region, as_tensor(values))


def geometry_of(file: Any) -> Geometry:
    if (pixels := _pixels(file)) is not None:
        spacing = _lengths(pixels, "PhysicalSize", "µm")
        origin = _lengths(pixels.find("{*}Plane[@TheZ='0']"), "Position", "reference frame")
        if spacing:
            return Geometry.upright(spacing, {a: at for a, at in origin.items() if at.unit})
    page, fields = file.pages.first, _imagej_fields(file)
    unit = _RESOLUTION_UNITS.get(page.resolutionunit)
    is_unknown = page.resolution[0] in _SCREENS if unit == "inch" else page.resolution == (1, 1)
    is_unknown &= unit in (None, "inch") and not unit_named(fields.get("unit"))
    steps = {} if is_unknown else dict(zip("xy", page.resolution, strict=True))
    steps = {axis: 1 / dots for axis, dots in steps.items() if dots > 0}
    if "spacing" in fields or (unit_named(fields.get("unit")) and fields.get("slices", 1) > 1):
        steps["z"] = abs(float(fields.get("spacing", 1)))  # ImageJ leaves out a spacing of 1.
    names = {axis: fields.get(f"{axis}unit", fields.get("unit", unit)) for axis in steps}
    spacing = {axis: Length(steps[axis], unit_named(name)) for axis, name in names.items()}
    origin = {  # ImageJ gives the voxel at which a coordinate is zero.
        axis: Length(-float(fields[f"{axis}origin"]) * step, unit)
        for axis, (step, unit) in spacing.items()
        if f"{axis}origin" in fields
    }
    return Geometry.upright(spacing, origin)


def note_of(file: Any) -> Any:
    return file.pages.first.tags.valueof(_NOTE_TAG)


def _imagej_fields(file: Any) -> Any:
    """tifffile's own description may hold anything, so only what is in ImageJ's form counts."""
    fields = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    return {
        name: value
        for name, value in fields.items()
        if isinstance(value, str if name.endswith("unit") else int | float)
    }


def _pixels(file: Any) -> ElementTree.Element | None:
    return ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels") if file.is_ome else None


def _lengths(element: ElementTree.Element | None, prefix: str, unit: str) -> dict[str, Length]:
    found = {} if element is None else element.attrib
    names = {axis: prefix + axis.upper() for axis in XYZ if prefix + axis.upper() in found}
    return {
        axis: Length(float(found[name]), unit_named(found.get(f"{name}Unit", unit)))
        for axis, name in names.items()
    }


def _header(file: Any) -> _Header:
    fields = _imagej_fields(file) if (pixels := _pixels(file)) is None else pixels.attrib
    names = ("finterval", "tunit", "TimeIncrement", "TimeIncrementUnit")
    return _Header(file.is_ome, {name: fields[name] for name in names if name in fields})


def tags_for(result: Result, *, in_own_unit: bool = False) -> dict[str, Any]:
    """The pixel's size and our note. TIFF itself knows only inches and centimeters."""
    geometry, unit = result.geometry, "NONE"
    if geometry.unit and not in_own_unit:
        geometry = geometry.in_unit("inch" if geometry.unit == "inch" else "centimeter")
        unit = str(geometry.unit).upper()
    tags: dict[str, Any] = {}
    dots = [1 / geometry.spacing[axis] for axis in "xy"]
    if {"x", "y"} & set(geometry.known_spacing) and max(dots) < 2**32:
        tags |= {"resolution": dots, "resolutionunit": unit}
    if geometry.known_spacing or geometry.placed:
        tags["extratags"] = [(_NOTE_TAG, "s", 0, result.note, True)]
    return tags


def recipe(result: Result) -> Recipe:
    result = result.in_order("zyx")
    tifffile, dtype, sizes = library("tifffile", result.path), storable(result.dtype), result.sizes
    name, spatial = result.path.name.lower(), result.geometry.axes[2:]
    letters = [letter for letter in "tzcyx" if letter in spatial or sizes[letter] > 1]
    source = result.header if isinstance(result.header, _Header) else _Header(False, {})
    is_big = math.prod(result.shape) * dtype.itemsize > _CLASSIC_BYTES
    is_big |= name.endswith((".btf", ".tf8"))
    # Neither ImageJ's description nor OME's can tell an axis of one from none.
    is_thin = 1 in result.shape[2:]
    is_ome = source.is_ome or is_big or dtype not in _IMAGEJ_DTYPES
    is_ome = Path(name).stem.endswith(".ome") or (is_ome and not is_thin)
    metadata = _ome_metadata(result) if is_ome else _imagej_metadata(result.geometry)
    metadata |= source.timing if source.is_ome == is_ome else {}

    def begin(draft: Path) -> int:
        offset, _ = tifffile.imwrite(
            draft,
            shape=[sizes[letter] for letter in letters],
            dtype=numpy_dtype(dtype),
            photometric="minisblack",
            bigtiff=is_big,
            imagej=not (is_ome or is_thin),
            ome=is_ome,
            metadata={"axes": "".join(letters).upper(), **metadata},
            returnoffset=True,
            **tags_for(result, in_own_unit=not is_ome),
        )
        return int(offset)

    return Recipe(dtype, result.order("tzcyx"), begin=begin)


def _imagej_metadata(geometry: Geometry) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    if geometry.unit:  # The description is ASCII, and ImageJ knows these spellings.
        spellings = {"micrometer": "um", "angstrom": r"\u00C5", "inch": "inch"}
        metadata["unit"] = spellings.get(geometry.unit, SYMBOLS[geometry.unit])
    if "z" in geometry.known_spacing:
        metadata["spacing"] = geometry.spacing["z"]
    if geometry.placed:
        metadata |= {
            f"{a}origin": 0 - at / geometry.spacing[a] for a, at in geometry.origin.items()
        }
    return metadata


def _ome_metadata(result: Result) -> dict[str, Any]:
    geometry, sizes = result.geometry, result.sizes
    unit = SYMBOLS[geometry.unit] if geometry.unit else "pixel"
    # The library's own identifier is made of the time and this machine's address.
    identity = uuid.uuid5(uuid.NAMESPACE_URL, result.path.name + result.note)
    metadata: dict[str, Any] = {"UUID": identity.urn}
    for axis, step in geometry.known_spacing.items():
        metadata |= {f"PhysicalSize{axis.upper()}": step, f"PhysicalSize{axis.upper()}Unit": unit}
    if geometry.placed:
        depths = np.indices([sizes[letter] for letter in "tzc"])[1].ravel()
        metadata["Plane"] = planes = {}
        for axis, start in geometry.origin.items():
            places = start + depths * geometry.spacing[axis] * (axis == "z")
            planes[f"Position{axis.upper()}"] = places.tolist()
            planes[f"Position{axis.upper()}Unit"] = [unit] * len(depths)
    return metadata
