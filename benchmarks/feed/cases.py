"""The workloads. Both sides shuffle, and give batches of the same size, shapes and dtypes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from outsize.feed import Feed, ImageFolder, Records

ROWS, ROW_BATCH = 1 << 20, 4096
MEAN, STD = torch.tensor([[124.0, 116, 104], [58, 57, 57]])[..., None, None]


@dataclass
class Case:
    sides: dict[str, dict[str, Iterable]]  # by side, then by setting
    target: float

    @staticmethod
    def samples(batches) -> int:
        return len(batches.dataset)


def loaders(dataset, workers: Iterable[int], prefetch=(2,), **options) -> dict[str, DataLoader]:
    found = {}
    for count in workers:
        for ahead in prefetch if count else [None]:
            name = f"{count} workers" + (f", prefetch {ahead}" if len(prefetch) > 1 else "")
            found[name] = DataLoader(
                dataset,
                num_workers=count,
                prefetch_factor=ahead,
                persistent_workers=count > 0,
                **options,
            )
    return found


def feeds(dataset, size: int, readers: Iterable[int]) -> dict[str, Feed]:
    return {f"{n} readers": Feed(dataset, size, shuffle=True, readers=n) for n in readers}


def write_images(folder: Path, count: int, width: int, height: int) -> None:
    """Smooth colour with grain, which at 500 × 375 makes JPEGs of about ImageNet's size."""
    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number % 8) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        if number >= 64:
            path.hardlink_to(folder / str(number % 8) / f"{number % 64}.jpg")
            continue
        coarse = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
        grainy = smooth + random.normal(0, 16, (height, width, 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(path, quality=92)


def augmentation(side: int) -> Callable[[Image.Image], torch.Tensor]:
    """A random crop, resized, flipped half of the time, and normalised."""

    def transform(image: Image.Image) -> torch.Tensor:
        scale, x, y, flip = torch.rand(4).tolist()
        crop = min(image.size) * (0.5 + scale / 2)
        left, top = x * (image.width - crop), y * (image.height - crop)
        box = (left, top, left + crop, top + crop)
        pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, box))
        pixels = (pixels[:, ::-1] if flip < 0.5 else pixels).transpose(2, 0, 1)
        return torch.from_numpy(pixels.copy()).float().sub_(MEAN).div_(STD)

    return transform


def image_case(folder: Path, side: int, batch: int) -> Case:
    images = ImageFolder(folder, augmentation(side))
    peer = loaders(images, (2, 3), (2, 4), batch_size=batch, shuffle=True)
    return Case({"Feed": feeds(images, batch, [2]), "DataLoader": peer}, target=1)


def photos(folder: Path) -> Case:
    write_images(folder, 3072, 500, 375)
    return image_case(folder, 224, 64)


def thumbnails(folder: Path) -> Case:
    write_images(folder, 12_288, 32, 32)
    return image_case(folder, 32, 128)


def rows(folder: Path) -> Case:
    """The feed reads its scratch file. The peer is given the same rows, encoded, in memory."""
    random = np.random.default_rng(0)
    columns = {"y": random.integers(2, size=ROWS)}
    columns |= {f"I{n}": random.integers(1000, size=ROWS) for n in range(1, 14)}
    columns |= {f"C{n}": random.integers(1 << 32, size=ROWS) for n in range(1, 27)}
    pyarrow.parquet.write_table(pa.table(columns), folder / "rows.parquet")
    records = Records(folder / "rows.parquet", label="y", numeric="I1..I13", scratch=folder)
    tensors = next(iter(Feed(records, ROWS))).values()

    # An eighth of the rows keeps the slow peer's epochs short, and only helps its caches.
    few = TensorDataset(*(tensor[: ROWS // 8] for tensor in tensors))
    whole = TensorDataset(*tensors)
    sampler = BatchSampler(RandomSampler(whole), ROW_BATCH, drop_last=False)
    sides = {
        "Feed": feeds(records, ROW_BATCH, [0]),
        "DataLoader, row by row": loaders(few, (0, 2, 3), batch_size=ROW_BATCH, shuffle=True),
        "DataLoader, indexed by batch": loaders(whole, (0, 1, 2), batch_size=None, sampler=sampler),
    }
    return Case(sides, target=10)


CASES = {"photos": photos, "thumbnails": thumbnails, "rows": rows}
