"""Decode one image with Pillow."""

from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from outsize.errors import DataError, UnsupportedError

EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".pbm",
    ".avif",
)
MODES = ("RGB", "L", "RGBA")


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError(
            "decoding images needs Pillow. Run pip install pillow, or install Outsize with its "
            '"images" extra.'
        ) from None
    return Image


def decode(file: Path | IO[bytes], name: str, mode: str | None) -> Any:
    """The upright image in `mode`. Without one, grey stays grey and all else becomes RGB."""
    module = pillow()
    from PIL import ImageOps

    try:
        with module.open(file) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:  # Pillow's decoders raise many kinds
        unknown = isinstance(error, module.UnidentifiedImageError)
        cause = "its format is unknown" if unknown else getattr(error, "strerror", None) or error
        raise DataError(f"{name} cannot be read as an image: {cause}.") from None
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        # Pillow would clip these at 255, and turn nearly all of the image white.
        image = module.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise DataError(
            f"{name} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits, or "
            "read it in a dataset of your own."
        )
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    mode = mode or ("L" if image.mode in ("1", "L", "LA") else "RGB")
    return image if image.mode == mode else image.convert(mode)


def pixels(image: Any) -> torch.Tensor:
    """uint8 C, H, W."""
    array = np.atleast_3d(np.asarray(image))
    return torch.from_numpy(array.transpose(2, 0, 1).copy())


def to_tensor(image: Any) -> torch.Tensor:
    return pixels(image).float().div_(255)
