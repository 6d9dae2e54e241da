"""A result lies where its scan lies. ITK is the viewer."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
import zarr
from torch import nn
from torch.nn import functional

from outsize import volumes
from outsize.errors import DataError

VALUES = np.random.default_rng(0).random((8, 12, 10), np.float32)


class Network(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def oblique(values=VALUES):
    image = sitk.GetImageFromArray(values)
    image.SetSpacing((0.5, 0.75, 2.5))
    image.SetOrigin((10, -20, 30.5))
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.3, -0.2, 0.1).GetMatrix())
    return image


def saved(image, path):
    sitk.WriteImage(image, path)
    return path


CHANGES = {
    "crop": lambda x: x[..., 1:-2, 3:, :5],
    "stride": lambda x: x[..., 1::2, ::3, :],
    "pad": lambda x: functional.pad(x, (1, 2, 0, 3, 4, 0)),
    "flip": lambda x: x[..., 1:].flip(2, 4),
    "permute": lambda x: x[:, :, 2:].permute(0, 1, 3, 4, 2),
    "resize": lambda x: functional.interpolate(x, size=(15, 7, 11), mode="trilinear"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("source", "out"), [("nii", "nii.gz"), ("mha", "nii"), ("nii", "nrrd")])
def test_geometry_follows_the_network(tmp_path, change, source, out):
    path = saved(oblique(), tmp_path / f"in.{source}")
    result = sitk.ReadImage(volumes.apply(Network(CHANGES[change]), path, tmp_path / f"a.{out}"))
    shown = sitk.GetArrayFromImage(sitk.Resample(oblique(), result))
    np.testing.assert_allclose(sitk.GetArrayFromImage(result), shown, atol=1e-4)


def test_ome_zarr_records_a_flip_and_a_swap(tmp_path):
    metadata = {"axes": "ZYX", "spacing": 2.0, "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", VALUES, imagej=True, resolution=(4, 2), metadata=metadata)
    network = Network(lambda x: x.flip(2).transpose(3, 4))
    out = volumes.apply(network, tmp_path / "a.tif", tmp_path / "a.ome.zarr")
    (scales,) = zarr.open(out).attrs["ome"]["multiscales"]
    assert [axis["name"] for axis in scales["axes"]] == [*"zxy"]
    scale, shift = scales["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([-2, 0.25, 0.5], [14, 0, 0])
    assert volumes.apply(Network(torch.sub), [tmp_path / "a.tif", out]).abs().max() == 0


@pytest.mark.parametrize("name", ["b.nii.gz", "b.mha"])
def test_inputs_are_turned_onto_the_first(tmp_path, name):
    first = saved(oblique(), tmp_path / "a.nii")
    for order, flips in zip(
        itertools.permutations(range(3)), itertools.product([True, False], repeat=3), strict=False
    ):
        other = saved(sitk.Flip(sitk.PermuteAxes(oblique(), order), flips), tmp_path / name)
        assert volumes.apply(Network(torch.sub), [first, other]).abs().max() == 0
        both = volumes.apply(nn.Identity(), [[first, other]])
        assert torch.equal(both[0], torch.from_numpy(VALUES.T).expand(2, -1, -1, -1))
        slices = volumes.apply(nn.AvgPool2d(1), [[first, other]])
        assert torch.equal(slices, both[0].permute(3, 0, 1, 2))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("Origin", (10.2, -20, 30.5)),
        ("Spacing", (0.5, 0.75, 2.4)),
        ("Direction", np.eye(3).ravel()),
    ],
)
def test_inputs_that_would_need_resampling_are_refused(tmp_path, field, value):
    getattr(other := oblique(), f"Set{field}")(value)
    paths = [saved(oblique(), tmp_path / "a.nii"), saved(other, tmp_path / "b.nrrd")]
    with pytest.raises(DataError, match=r"b\.nrrd and .*a\.nii lie on different grids: 10 × 12"):
        volumes.apply(Network(torch.sub), paths)


def test_inputs_that_say_less_are_checked_as_far_as_they_say(tmp_path):
    first, stack = saved(oblique(), tmp_path / "a.nii"), tmp_path / "b.tif"
    options = {"imagej": True, "resolution": (1 / 500, 1 / 750)}
    tifffile.imwrite(
        stack, VALUES, metadata={"axes": "ZYX", "spacing": 2500, "unit": "um"}, **options
    )
    assert volumes.apply(Network(torch.sub), [first, stack]).abs().max() == 0
    tifffile.imwrite(
        stack, VALUES, metadata={"axes": "ZYX", "spacing": 2000, "unit": "um"}, **options
    )
    with pytest.raises(DataError, match="different grids"):
        volumes.apply(Network(torch.sub), [first, stack])
    metadata = {"axes": "ZYX", "spacing": 0.5, "unit": "mm"}  # in the order of nibabel's array
    tifffile.imwrite(stack, VALUES.T, imagej=True, resolution=(0.4, 4 / 3), metadata=metadata)
    assert volumes.apply(Network(torch.sub), [first, stack]).abs().max() == 0
    out = nibabel.load(volumes.apply(Network(torch.sub), [VALUES.T, first], tmp_path / "c.nii"))
    assert not out.get_fdata().any()
    np.testing.assert_array_equal(out.affine, nibabel.load(first).affine)


@pytest.mark.parametrize("out", ["nii", "nrrd", "tif"])
def test_a_2d_network_over_slices_gives_a_volume(tmp_path, out):
    path = volumes.apply(
        nn.AvgPool2d(2), saved(oblique(), tmp_path / "in.mha"), tmp_path / f"a.{out}"
    )
    found, expected = sitk.ReadImage(path), sitk.BinShrink(oblique(), (2, 2, 1))
    np.testing.assert_allclose(*map(sitk.GetArrayFromImage, (found, expected)), atol=1e-6)
    if out != "tif":
        assert found.GetOrigin() == pytest.approx(expected.GetOrigin())
        assert found.GetSpacing() == pytest.approx(expected.GetSpacing())
