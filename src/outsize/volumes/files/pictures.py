"""PNG and JPEG images. Their libraries hold one whole, which the budget counts."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from outsize.errors import ArgumentError, DataError
from outsize.volumes.files.layout import Request, as_tensor, layout_of, storable
from outsize.volumes.files.raw import PIECE_BYTES, RawArray
from outsize.volumes.files.reading import PackedFile, VolumeFile, library
from outsize.volumes.files.writing import Recipe, Result
from outsize.volumes.geometry import Geometry

_ORIENTATION = 0x0112
_GREY = ("1", "L", "LA")


class Plane(NamedTuple):
    """What the header of one image or slice says."""

    shape: tuple[int, ...]
    labels: str
    dtype: np.dtype[Any]
    working_bytes: int


def open_file(path: Path, request: Request) -> VolumeFile:
    plane = plane_of(path)
    layout = layout_of(path, plane.shape, plane.labels, plane.dtype, request)
    volume = PackedFile(path, layout, request.scratch, lambda array: unpack(path, array, 0))
    volume.working_bytes += plane.working_bytes
    return volume.locate(Geometry())


def _opened(path: Path) -> Any:
    """Not by `Image.open`, which refuses a large image."""
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"\x89PNG":
        return library("PIL.PngImagePlugin", path).PngImageFile(path)
    if start.startswith(b"\xff\xd8"):
        return library("PIL.JpegImagePlugin", path).JpegImageFile(path)
    raise DataError(f"{path} is truncated or is neither PNG nor JPEG.")


def _plane(path: Path, image: Any) -> Plane:
    if getattr(image, "n_frames", 1) > 1:
        raise DataError(f"{path} is an animation of {image.n_frames} frames. Save it as TIFF.")
    stored = str(image.tile[0][3]) if image.format == "PNG" else image.mode
    is_grey = image.mode in _GREY or stored.startswith(("I;16", "LA"))
    if image.mode == "P":
        is_grey = not np.ptp(np.frombuffer(image.palette.palette, "u1").reshape(-1, 3), 1).any()
    shape = image.size if _orientation(image) > 4 else image.size[::-1]
    dtype = np.dtype("u2" if "16" in stored else "u1")
    # Pillow pads a colour to four bytes, and a progressive JPEG's coefficients take two each.
    copies = 1 + (_orientation(image) > 1) + 2 * bool(image.info.get("progressive"))
    pixel_bytes = dtype.itemsize * (1 if image.mode in ("1", "L", "P", "I;16") else 4)
    working_bytes = copies * math.prod(shape) * pixel_bytes
    if dtype.itemsize > 1:
        working_bytes += path.stat().st_size
    return Plane((*shape, 1 if is_grey else 3), "yxc", dtype, working_bytes)


def _orientation(image: Any) -> int:
    """Of a photograph. Asking a PNG would decode it."""
    return int(image.getexif().get(_ORIENTATION, 1)) if image.format == "JPEG" else 1


def plane_of(path: Path) -> Plane:
    with _opened(path) as image:
        return _plane(path, image)


def unpack(path: Path, array: RawArray, index: int) -> None:
    """As a viewer shows it: upright, in its palette's colours, and without transparency."""
    with _opened(path) as image:
        image.verify()  # Decoding alone skips the checksums.
    with _opened(path) as image:
        shape, _, dtype, _ = _plane(path, image)
        target, (height, width, channels) = array.part(index, shape), shape
        if dtype.itemsize > 1:  # Pillow would drop the low byte of a colour.
            values = np.atleast_3d(library("imagecodecs", path).png_decode(path.read_bytes()))
            target.write([slice(None)] * 3, as_tensor(values[..., :channels]))
            return
        if _orientation(image) > 1:
            library("PIL.ImageOps", path).exif_transpose(image, in_place=True)
        image.info.pop("transparency", None)
        rows = max(PIECE_BYTES // (8 * width), 1)
        for top in range(0, height, rows):
            strip = image.crop((0, top, width, min(top + rows, height)))
            values = np.atleast_3d(strip.convert("L" if channels == 1 else "RGB"))
            target.write([slice(top, top + len(values)), *[slice(None)] * 2], as_tensor(values))


def recipe(result: Result) -> Recipe:
    result = result.in_order("zyx")
    codecs, sizes = library("imagecodecs", result.path), result.sizes
    if sizes["t"] * sizes["z"] > 1 or sizes["c"] not in (1, 3) or result.dtype.is_floating_point:
        raise ArgumentError(
            f"{result.path} holds one image of integers in 1 or 3 channels, but the result is "
            f"{result.dtype} {list(result.shape)}. Write a .tif, or take labels with --argmax."
        )
    dtype, order = storable(result.dtype, (torch.uint8, torch.uint16)), result.order("tzyxc")

    def pack(array: RawArray, draft: Path) -> None:
        values = np.empty([sizes[letter] for letter in "yxc"], f"u{dtype.itemsize}")
        array.read_bytes(0, values.data.cast("B"))
        if result.dtype != torch.uint16 and values.max() < 256:
            values = values.astype("u1", copy=False)
        draft.write_bytes(codecs.png_encode(values))

    packing_bytes = 3 * math.prod(result.shape) * dtype.itemsize
    return Recipe(dtype, order, pack=pack, packing_bytes=packing_bytes)
