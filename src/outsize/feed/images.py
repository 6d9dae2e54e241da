"""Images: a dataset with one folder for each class, and decoding with Pillow."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from outsize.errors import ArgumentError, DataError, UnsupportedError
from outsize.storage.paths import at_home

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


class ImageFolder(Dataset[tuple[Any, int]]):
    """`root/class/**/image.jpg`. A sample is an image and the place of its class in `.classes`.

    `transform` gets a Pillow image in `mode` ("RGB", "L" or "RGBA"), turned upright. Without
    one, the image becomes a float32 tensor C, H, W from 0 to 1. Classes are the folders' names,
    sorted, unless `classes` lists them, as it should for a validation folder that lacks some.
    """

    classes: list[str]
    targets: torch.Tensor

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        *,
        mode: str = "RGB",
        classes: list[str] | None = None,
    ) -> None:
        pillow().init()  # once here, not in every reader
        if mode not in MODES:
            raise ArgumentError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
        self.root = at_home(root).absolute()
        self.transform = transform
        self._mode = mode
        folders = [entry.name for entry in _entries(self.root) if entry.is_dir()]
        if not folders:
            raise DataError(f"{self.root} has no folders. Put each class's images in one.")
        self.classes = folders if classes is None else list(classes)
        numbers = {name: number for number, name in enumerate(self.classes)}
        paths, targets = [], []
        for folder in folders:
            if folder not in numbers:
                raise DataError(f'{self.root} has a folder "{folder}", which is not among classes.')
            found = [os.fsencode(path) for path in _images(self.root / folder, folder, ())]
            if not found and classes is None:
                raise DataError(
                    f"{self.root / folder} has no images ({', '.join(EXTENSIONS)}), yet it would "
                    "count as a class. Remove it, or list the classes with classes=."
                )
            paths += found
            targets += [numbers[folder]] * len(found)
        # Arrays, as reading a list's items would make each reader copy the pages that hold them.
        self._paths = np.array(paths, np.bytes_)
        self.targets = torch.tensor(targets, dtype=torch.int64)
        self._targets = self.targets.numpy()
        self.fingerprint = xxhash.xxh3_64_hexdigest(b"\0".join(paths) + self._targets.tobytes())

    def __len__(self) -> int:
        return len(self._paths)

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self._paths[index])

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path = self.path(index)
        image = decode(path, str(path), self._mode)
        return (self.transform or to_tensor)(image), int(self._targets[index])


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            shown = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    except OSError as error:
        raise DataError(f"{folder} cannot be listed: {error.strerror}.") from None
    return sorted(shown, key=lambda entry: entry.name)


def _images(folder: Path, shown: str, above: tuple[Path, ...]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images(Path(entry), f"{shown}/{entry.name}", (*above, real))
        elif entry.name.lower().endswith(EXTENSIONS):
            yield f"{shown}/{entry.name}"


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
