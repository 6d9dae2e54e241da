"""TIFF and BigTIFF stacks, with ImageJ's and OME's axes."""

import contextlib
import logging
import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from outsize.errors import DataError
from outsize.volumes.files.layout import (
    CHANNELS,
    labelled_layout,
    numpy_dtype,
    viewable,
    wrong_axes,
)
from outsize.volumes.files.raw import PIECE_BYTES, RawArray
from outsize.volumes.files.reading import PackedFile, PlainFile, VolumeFile, check_length, library
from outsize.volumes.files.writing import Recipe

_IMAGEJ_DTYPES = (torch.uint8, torch.uint16, torch.int16, torch.float32)
_CLASSIC_BYTES = 2**32 - 2**25  # Offsets have 32 bits, and the page headers need room too.


class Spacing(NamedTuple):
    tags: dict[str, Any]  # the pixel's size
    metadata: dict[str, Any]  # the slices' distance and the unit, as ImageJ has them


def open_file(path: Path, axes: int, scratch: Path) -> VolumeFile:
    def unpack(array: RawArray) -> None:
        with opened(path) as file:
            for index, page in enumerate(_stack(path, file)[0]):
                unpack_page(path, page, array, index)

    with opened(path) as file:
        pages, sizes, labels, offset = _stack(path, file)
        page = file.pages.first
        if labels[-1] == "S" and len(sizes) == axes and not file.is_shaped:
            raise wrong_axes(path, sizes, axes)  # a colour photograph
        layout = labelled_layout(path, sizes, labels, page.dtype, axes)
        volume: VolumeFile
        if offset is None:
            volume = PackedFile(path, layout, scratch, unpack)
            volume.working_bytes += unpacking_bytes(page) + 1024 * len(pages)
        else:
            swapped = not page.dtype.newbyteorder(file.byteorder).isnative
            volume = PlainFile(path, layout._replace(swapped=swapped), offset)
        volume.geometry = spacing_of(file)
    return volume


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
    if others and len(kinds) == len(first) == 1:  # pages that were appended one at a time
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
    offset = index * math.prod(shape) * array.dtype.itemsize
    target = RawArray(array.file, shape, array.dtype, offset=offset, label=array.label)
    for values, corner, _ in page.segments(maxworkers=1, buffersize=PIECE_BYTES):
        if values is not None:
            # Tiles may overhang the page.
            values = values[None][tuple(map(slice, np.subtract(shape, corner)))]
            values = np.require(values, values.dtype.newbyteorder("="), "W")
            region = list(map(slice, corner, np.add(corner, values.shape)))
            target.write(region, torch.from_numpy(values))


def spacing_of(file: Any) -> Spacing:
    page, imagej = file.pages.first, file.imagej_metadata or {}
    tags = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
    metadata = {name: imagej[name] for name in ("spacing", "unit") if name in imagej}
    return Spacing(tags if min(page.resolution) > 0 else {}, metadata)


def spacing_for(shape: tuple[int, ...], like: VolumeFile | None) -> Spacing:
    if like and isinstance(like.geometry, Spacing) and like.shape[2:] == shape[2:]:
        return like.geometry
    return Spacing({}, {})


def recipe(
    path: Path, shape: tuple[int, ...], dtype: torch.dtype, like: VolumeFile | None
) -> Recipe:
    tifffile, dtype = library("tifffile", path), viewable(dtype)
    order, labels = ((0, 2, 1, 3, 4), "TZCYX") if len(shape) == 5 else ((0, 1, 2, 3), "TCYX")
    kept = [at for at, axis in enumerate(order) if axis > CHANNELS or shape[axis] > 1]
    is_big = math.prod(shape) * dtype.itemsize > _CLASSIC_BYTES
    is_big |= path.suffix.lower() in (".btf", ".tf8")
    # ImageJ's description cannot tell an axis of one from none.
    for_imagej = dtype in _IMAGEJ_DTYPES and not is_big and 1 not in shape[2:]
    spacing = spacing_for(shape, like)

    def begin(draft: Path) -> int:
        offset, _ = tifffile.imwrite(
            draft,
            shape=[shape[order[at]] for at in kept],
            dtype=numpy_dtype(dtype),
            photometric="minisblack",
            bigtiff=is_big,
            imagej=for_imagej,
            metadata={"axes": "".join(labels[at] for at in kept), **spacing.metadata},
            returnoffset=True,
            **spacing.tags,
        )
        return int(offset)

    return Recipe(dtype, order, begin=begin)
