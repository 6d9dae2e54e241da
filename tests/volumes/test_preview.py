import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch import nn

from outsize import volumes
from outsize.errors import ArgumentError

FORMATS = ["npy", "nii", "nrrd", "mha", "mgz", "tif", "mrc", "h5", "zarr", "ome.zarr", "slices"]


def bright(layer):
    """Class 1 is what exceeds 150."""
    model = layer(1, 2, 1)
    model.weight.data.view(-1).copy_(torch.tensor([0, 1]))
    model.bias.data.copy_(torch.tensor([150, 0]))
    return model


@pytest.mark.parametrize(
    ("layer", "scan", "argmax"),
    [
        (nn.Conv3d, "in.nii", True),
        (nn.Conv3d, "in.tif", False),
        (nn.Conv2d, "in.nii", False),
        (nn.Conv2d, "in.npy", True),
    ],
)
def test_labels_lie_over_their_voxels_in_every_format(layer, scan, argmax, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("outsize.volumes.preview._SIDE", 54)
    values = np.random.default_rng(0).integers(100, size=(10, 14, 18), dtype="u1")
    values[1:4, 8:12, 3:6] = 200
    nibabel.save(nibabel.Nifti1Image(values, np.diag([1, 1.5, 2, 1])), "in.nii")
    tifffile.imwrite("in.tif", values, imagej=True, metadata={"axes": "ZYX", "spacing": 2})
    np.save("in.npy", values)
    for suffix in FORMATS:
        out = "slices/" if suffix == "slices" else f"out.{suffix}"
        is_labels = argmax or suffix == "mrc"  # It has no channels.
        volumes.apply(bright(layer), scan, out, patch=18, argmax=is_labels, preview="p.png")
        red, green, _ = np.asarray(Image.open("p.png")).T
        assert (red != green).any(), suffix
        assert (red[red != green] == 255).all(), suffix  # White lies beneath,
        assert (np.minimum(red, green) == 255).sum() < 200, suffix  # and else only in letters.


def test_a_preview_needs_files(tmp_path):
    with pytest.raises(ArgumentError, match="source and out must be paths"):
        volumes.apply(nn.ReLU(), torch.ones(1, 1, 2, 2), preview=tmp_path / "p.png")
