"""A folder with one TIFF file for each slice, in the order of the numbers in their names."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from outsize.errors import ArgumentError, DataError
from outsize.volumes.files import runs, tiff
from outsize.volumes.files.layout import labelled_layout, numpy_dtype, viewable
from outsize.volumes.files.raw import RawArray
from outsize.volumes.files.reading import PackedFile, VolumeFile, decoding, library
from outsize.volumes.files.writing import Recipe

_NUMBER = re.compile(r"([0-9]+)")
_SOFTWARE = "Outsize"
_STRIP_BYTES = 1 << 20


def open_file(path: Path, axes: int, scratch: Path) -> VolumeFile:
    files = _slices(path)
    with decoding(files[0]), tiff.opened(files[0]) as file:
        first = file.pages.first
        kind = first.shape, first.dtype
        sizes, labels = (len(files), *first.shape), "Z" + first.axes
        layout = labelled_layout(path, sizes, labels, first.dtype, axes)
        spacing, working_bytes = tiff.spacing_of(file), tiff.unpacking_bytes(first)

    def unpack(array: RawArray) -> None:
        for index, name in enumerate(files):
            with decoding(name), tiff.opened(name) as file:
                page, *others = file.pages
                if not all(other.is_reduced for other in others):
                    raise DataError(f"{name} has {len(file.pages)} pages, but a slice has one.")
                if (page.shape, page.dtype) != kind:
                    raise DataError(
                        f"{name} has shape {page.shape} and type {page.dtype}, but "
                        f"{files[0].name} has {kind[0]} and {kind[1]}."
                    )
                tiff.unpack_page(name, page, array, index)

    volume = PackedFile(path, layout, scratch, unpack)
    volume.geometry = spacing
    volume.working_bytes += working_bytes
    return volume


def _slices(folder: Path) -> list[Path]:
    visible = (file for file in folder.iterdir() if not file.name.startswith("."))
    parts = _split([file for file in visible if file.suffix.lower() in (".tif", ".tiff")])
    files = sorted(parts, key=parts.__getitem__)
    if not files:
        raise DataError(f"{folder} holds neither TIFF slices nor a Zarr array.")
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


def recipe(
    path: Path, shape: tuple[int, ...], dtype: torch.dtype, like: VolumeFile | None
) -> Recipe:
    tifffile, dtype = library("tifffile", path), viewable(dtype)
    if len(shape) == 5 and shape[0] > 1:
        raise ArgumentError(f"a folder of slices holds one volume, not a batch of {shape[0]}.")
    channels, (height, width) = shape[1], shape[-2:]
    along = 2 if len(shape) == 5 else 0
    rows = max(_STRIP_BYTES // (width * dtype.itemsize), 1)

    def strips(array: RawArray, index: int) -> Iterator[bytes]:
        box = [range(index, index + 1) if at == along else range(n) for at, n in enumerate(shape)]
        for channel in range(channels):
            box[1] = range(channel, channel + 1)
            for piece in runs.pieces(tuple(box), rows * width):
                strip = torch.empty([len(axis) for axis in piece], dtype=dtype, device="cpu")
                array.read([slice(axis.start, axis.stop) for axis in piece], strip)
                yield strip.numpy().tobytes()

    def pack(array: RawArray, draft: Path) -> None:
        draft.mkdir()
        digits = max(len(str(shape[along])), 4)
        for index in range(shape[along]):
            tifffile.imwrite(
                draft / f"slice_{index:0{digits}}.tif",
                strips(array, index),
                shape=(channels, height, width) if channels > 1 else (height, width),
                dtype=numpy_dtype(dtype),
                photometric="minisblack",
                planarconfig="separate" if channels > 1 else None,
                rowsperstrip=rows,
                bigtiff=channels * height * width * dtype.itemsize > 2**31,
                software=_SOFTWARE,
                metadata=None,
                **tiff.spacing_for(shape, like).tags,
            )

    return Recipe(dtype, pack=pack, is_folder=True)
