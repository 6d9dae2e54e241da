"""A folder with one TIFF, PNG or JPEG file for each slice, in the order of their numbers."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from outsize.errors import DataError
from outsize.volumes.files import pictures, tiff
from outsize.volumes.files.layout import Request, layout_of, numpy_dtype, storable
from outsize.volumes.files.pictures import Plane
from outsize.volumes.files.raw import RawArray
from outsize.volumes.files.reading import PackedFile, VolumeFile, decoding, library
from outsize.volumes.files.writing import Recipe, Result
from outsize.volumes.geometry import Geometry

TIFFS, _PICTURES = (".tif", ".tiff"), (".png", ".jpg", ".jpeg")
_NUMBER = re.compile(r"([0-9]+)")
_SOFTWARE = "Outsize"
_STRIP_BYTES = 1 << 20


def open_file(path: Path, request: Request) -> VolumeFile:
    files = in_order(path)
    first = plane_of(files[0])
    sizes, labels = (len(files), *first.shape), "z" + first.labels
    layout = layout_of(path, sizes, labels, first.dtype, request)

    def unpack(array: RawArray) -> None:
        for index, name in enumerate(files):
            plane = plane_of(name)
            if plane[:3] != first[:3]:
                raise DataError(
                    f"{name} has shape {plane.shape} and type {plane.dtype}, but "
                    f"{files[0].name} has {first.shape} and {first.dtype}."
                )
            with decoding(name):
                if name.suffix.lower() in _PICTURES:
                    pictures.unpack(name, array, index)
                else:
                    with tiff.opened(name) as file:
                        tiff.unpack_page(name, file.pages.first, array, index)

    volume = PackedFile(path, layout, request.scratch, unpack)
    volume.working_bytes += first.working_bytes
    volume.paths = files
    if files[0].suffix.lower() in _PICTURES:
        return volume.locate(Geometry())
    with decoding(files[0]), tiff.opened(files[0]) as file:
        return volume.locate(tiff.geometry_of(file), note=tiff.note_of(file))


def plane_of(path: Path) -> Plane:
    with decoding(path):
        if path.suffix.lower() in _PICTURES:
            return pictures.plane_of(path)
        with tiff.opened(path) as file:
            page, *others = file.pages
            if not all(other.is_reduced for other in others):
                raise DataError(f"{path} has {len(file.pages)} pages, but a slice has one.")
            labels = tiff.letters_of(page.axes)
            return Plane(page.shape, labels, page.dtype, tiff.unpacking_bytes(page))


def files_in(folder: Path) -> list[Path]:
    """Those of one kind. Beside TIFF slices, a PNG or JPEG is a preview."""
    visible = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    tiffs, others = (
        [f for f in visible if f.suffix.lower() in ends] for ends in (TIFFS, _PICTURES)
    )
    return tiffs or others


def in_order(folder: Path) -> list[Path]:
    parts = _split(files_in(folder))
    files = sorted(parts, key=parts.__getitem__)
    # A gap, a second channel or a stray file would silently shift every slice after it.
    steps = [_step(parts[before], parts[after]) for before, after in itertools.pairwise(files)]
    usual = min(filter(None, steps), default=None)
    for step, (before, after) in zip(steps, itertools.pairwise(files), strict=True):
        if step is None or step != usual:
            raise DataError(
                f"{folder}: {after.name} does not follow on from {before.name}. The names of "
                "slices must differ in one number, which rises in equal steps."
            )
    return files


def _split(files: list[Path]) -> dict[Path, list[Any]]:
    """Each name as texts and numbers in turn. A hyphen is a minus, unless all the names have it."""
    names: dict[Path, list[Any]] = {file: _NUMBER.split(file.stem.lower()) for file in files}
    hyphens = [
        {text.endswith("-") for text in texts} for texts in zip(*names.values(), strict=False)
    ]
    signed = {at + 1 for at, found in enumerate(hyphens) if len(found) > 1}
    for parts in names.values():
        for at in range(1, len(parts), 2):
            parts[at] = int(parts[at])
            if at in signed and parts[at - 1].endswith(("-", "+")):
                parts[at] *= -1 if parts[at - 1].endswith("-") else 1
                parts[at - 1] = parts[at - 1][:-1]
    return names


def _step(before: list[Any], after: list[Any]) -> tuple[int, int] | None:
    """By how much one number of a name rises, and which, if nothing else changes."""
    changes = [
        (new, old, at)
        for at, (old, new) in enumerate(itertools.zip_longest(before, after))
        if old != new
    ]
    match changes:
        case [(int(new), int(old), at)]:
            return new - old, at
    return None


def is_result(folder: Path) -> bool:
    """Whether the folder holds nothing but slices that `recipe` wrote."""
    files = sorted(folder.iterdir())
    if not all(re.fullmatch(r"slice_[0-9]+\.tif", file.name) for file in files):
        return False
    with decoding(files[0]), tiff.opened(files[0]) as file:
        return bool(file.pages.first.software == _SOFTWARE)


def recipe(result: Result) -> Recipe:
    result = result.in_order("zyx")
    tifffile, dtype = library("tifffile", result.path), storable(result.dtype)
    if "z" not in result.geometry.axes:  # Any batch of images is the slices.
        geometry = replace(result.geometry, axes="z" + result.geometry.axes[1:])
        result = replace(result, geometry=geometry)
    result.check_single()
    depth, channels, height, width = (result.sizes[letter] for letter in "zcyx")
    row_bytes = width * dtype.itemsize
    rows = max(_STRIP_BYTES // row_bytes, 1)

    def strips(array: RawArray, index: int) -> Iterator[bytes]:
        for plane in range(index * channels, (index + 1) * channels):
            for top in range(0, height, rows):
                strip = memoryview(bytearray(min(rows, height - top) * row_bytes))
                array.read_bytes((plane * height + top) * row_bytes, strip)
                yield strip.tobytes()

    def pack(array: RawArray, draft: Path) -> None:
        draft.mkdir()
        digits, tags = max(len(str(depth)), 4), tiff.tags_for(result)
        for index in range(depth):
            tifffile.imwrite(
                draft / f"slice_{index:0{digits}}.tif",
                strips(array, index),
                shape=(channels, height, width) if channels > 1 else (height, width),
                dtype=numpy_dtype(dtype),
                photometric="minisblack",
                planarconfig="separate" if channels > 1 else None,
                rowsperstrip=rows,
                bigtiff=channels * height * row_bytes > 2**31,
                software=_SOFTWARE,
                metadata=None,
                **tags,
            )

    return Recipe(dtype, result.order("tzcyx"), pack=pack, is_folder=True)
