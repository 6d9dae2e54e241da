"""Train a small U-Net on a whole brain volume to find grey and white matter.

The folder holds t1.nii.gz, grey.nii.gz and white.nii.gz: the ICBM152 2009a template and its tissue
maps, as nilearn ships them. Copyright (C) 1993-2004 Louis Collins, McConnell Brain Imaging Centre,
Montreal Neurological Institute, McGill University.

Every step sees all of the volume, though its activations do not fit in the memory granted. The
loss never sees the labels of a band of coronal slices. The band crosses both hemispheres, because
the template is symmetric and one side would give away the other.
"""

import argparse
import time
from pathlib import Path

import nibabel
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn import functional

from outsize import volumes

FILES = ("t1.nii.gz", "grey.nii.gz", "white.nii.gz")
GREY, WHITE, UNSEEN = 1, 2, -100
COLOURS = torch.tensor([[0, 0, 0], [230, 120, 40], [90, 170, 240]], dtype=torch.uint8)


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU())


class UNet(nn.Module):
    """An ordinary module, which knows nothing of tiles."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(1, 8), block(8, 16, 2), block(16, 32, 2)])
        self.up = nn.ModuleList([nn.ConvTranspose3d(2 * n, n, 2, 2) for n in (16, 8)])
        self.join = nn.ModuleList(
            [block(16, 16), nn.Sequential(nn.LeakyReLU(), nn.Conv3d(8, 3, 1))]
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(x := down(x))
        for up, join, skip in zip(self.up, self.join, reversed(skips[:-1]), strict=True):
            depth, height, width = skip.shape[2:]
            x = join(up(x)[..., :depth, :height, :width] + skip)
        return x


def read(folder: Path) -> tuple[Tensor, Tensor]:
    """Return the image, and each voxel's likeliest tissue."""
    arrays = (nibabel.load(folder / name).get_fdata(dtype=np.float32) for name in FILES)
    image, grey, white = (torch.from_numpy(array / array.max()).contiguous() for array in arrays)
    return image, torch.stack([1 - grey - white, grey, white]).max(0).indices


def held_out_band(labels: Tensor) -> slice:
    """The middle fifth, from the back of the head to the front."""
    return slice(labels.shape[1] * 2 // 5, labels.shape[1] * 3 // 5)


def train(image: Tensor, labels: Tensor, steps: int, memory: str) -> nn.Module:
    seen = labels.clone()
    seen[:, held_out_band(labels)] = UNSEEN
    torch.manual_seed(0)
    model = UNet()
    tiled, x = volumes.Tiled(model, memory), image[None, None]
    print(str(tiled.plan(x)).splitlines()[-1])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.04, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = functional.cross_entropy(tiled(x), seen[None], ignore_index=UNSEEN)
        loss.backward()
        optimizer.step()
        schedule.step()
        if step == 1 or step % 10 == 0:
            seconds = time.perf_counter() - start
            print(f"step {step}: loss {loss.item():.4f} after {seconds:.0f} s", flush=True)
    return model


def dice(found: Tensor, wanted: Tensor) -> float:
    return (2 * (found & wanted).sum() / (found.sum() + wanted.sum())).item()


def draw(image: Tensor, labels: Tensor, found: Tensor) -> Image.Image:
    """Three held-out slices, each as the image, its labels and the prediction."""
    band = held_out_band(labels)
    rows = []
    for y in (band.start, (band.start + band.stop) // 2, band.stop - 1):
        shades = (255 * image[:, y, :, None]).byte().expand(-1, -1, 3)
        rows.append(torch.cat([shades, COLOURS[labels[:, y]], COLOURS[found[:, y]]]).rot90())
    picture = Image.fromarray(torch.cat(rows).numpy())
    for column, title in enumerate(("T1, held out", "labels", "prediction")):
        ImageDraw.Draw(picture).text((column * len(image) + 4, 2), title, fill="white")
    return picture


def main(arguments: list[str] | None = None) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--memory", default="1GiB", help="what the network may use")
    parser.add_argument("--picture", type=Path, default=Path("brain_tissue.png"))
    options = parser.parse_args(arguments)
    if missing := [name for name in FILES if not (options.folder / name).is_file()]:
        parser.error(f"{options.folder} lacks {', '.join(missing)}")
    if not options.picture.parent.is_dir():
        parser.error(f"the picture's folder, {options.picture.parent}, does not exist")
    image, labels = read(options.folder)
    model = train(image, labels, options.steps, options.memory)
    found = volumes.apply(model, image[None, None], memory=options.memory)[0].max(0).indices
    band = held_out_band(labels)
    grey, white = (dice(found[:, band] == kind, labels[:, band] == kind) for kind in (GREY, WHITE))
    print(f"Dice on the held-out band: grey matter {grey:.3f}, white matter {white:.3f}")
    draw(image, labels, found).save(options.picture, "PNG")
    print(f"saved {options.picture}")


if __name__ == "__main__":
    main()
