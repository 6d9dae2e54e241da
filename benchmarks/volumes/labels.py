"""What bfloat16 does to the labels of a trained network.

The folder is that of examples/brain_tissue.py. Torch emulates the instructions that are missing.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from examples.brain_tissue import GREY, UNSEEN, WHITE, dice, held_out_band, read
from outsize import volumes
from outsize.volumes import precision

PATCH, STEPS = 32, 150


def trained(image: Tensor, labels: Tensor) -> nn.Module:
    sys.modules["tensorflow"] = None  # MONAI would load it, for its logs.
    from monai.networks.nets import DynUNet

    model = DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], filters=(32, 64, 128))
    tiled, optimizer = volumes.Tiled(model), torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)
    some_air = (torch.rand(labels.shape) < 0.2) & (labels == 0)
    centres = ((labels > 0) | some_air).nonzero()
    for centre in centres[torch.randint(len(centres), [STEPS])]:
        corner = (centre - PATCH // 2).clamp(min=0).minimum(torch.tensor(image.shape) - PATCH)
        box = (None, *(slice(at, at + PATCH) for at in corner.tolist()))
        optimizer.zero_grad()
        nn.functional.cross_entropy(tiled(image[box][None]), labels[box]).backward()
        optimizer.step()
        schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    image, labels = read(parser.parse_args().folder)
    band, seen = held_out_band(labels), labels.clone()
    seen[:, band] = UNSEEN
    torch.manual_seed(0)
    model, wanted = trained(image, seen), labels[:, band]
    precision.instructions = lambda: "matrices"  # With these, most layers are in bfloat16.
    x, found = image[None, None, :, band], []
    for name in ("float32", "bfloat16"):
        found.append(volumes.apply(model, x, patch=PATCH, argmax=True, precision=name)[0, 0])
        grey, white = (dice(found[-1] == tissue, wanted == tissue) for tissue in (GREY, WHITE))
        print(f"{name}: Dice {grey:.4f} for grey and {white:.4f} for white matter")
    print(f"{int((found[0] != found[1]).sum()):,} of {wanted.numel():,} labels differ")


if __name__ == "__main__":
    main()
