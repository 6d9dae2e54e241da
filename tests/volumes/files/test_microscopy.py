"""TIFF, OME-Zarr, HDF5, MRC and pictures, against their libraries, validators and ITK."""

import io
import json

import h5py
import imagecodecs
import mrcfile
import nibabel
import numpy as np
import ome_types
import pytest
import SimpleITK as sitk
import tifffile
import torch
import yaozarrs
import zarr
from PIL import Image, ImageOps

from outsize.errors import ArgumentError, DataError, StorageError
from outsize.volumes.files import tiff

VALUES = np.random.default_rng(0).integers(0, 200, (5, 6, 7)).astype("u1")
SPACING = {"x": 0.25, "y": 0.5, "z": 2.0}


def imagej(path, unit="um", **fields):
    metadata = {"axes": "ZYX", "spacing": 2.0, "unit": unit, **fields}
    tifffile.imwrite(path, VALUES, imagej=True, resolution=(4, 2), metadata=metadata)
    return path


def ome_zarr(path, names="zyx", zarr_format=3):
    group = zarr.create_group(path, zarr_format=zarr_format)
    group.create_array("0", data=VALUES.transpose(["zyx".index(name) for name in names]))
    steps = [{"type": "scale", "scale": [SPACING[name] for name in names]}]
    steps += [{"type": "translation", "translation": [10 * SPACING[name] for name in names]}]
    scales = {"axes": [{"name": name, "type": "space", "unit": "micrometer"} for name in names]}
    scales["datasets"] = [{"path": "0", "coordinateTransformations": steps}]
    if zarr_format == 3:
        group.attrs["ome"] = {"version": "0.5", "multiscales": [scales]}
    else:
        group.attrs["multiscales"] = [{"version": "0.4", **scales}]
    return path


def valid_ome_zarr(path):
    yaozarrs.validate_zarr_store(str(path))
    attributes = zarr.open(path, mode="r").attrs
    (scales,) = attributes.get("ome", attributes)["multiscales"]
    steps = scales["datasets"][0]["coordinateTransformations"]
    return scales["axes"], *(step[step["type"]] for step in steps)


def valid_ome_tiff(path):
    with tifffile.TiffFile(path) as file:
        return ome_types.from_xml(file.ome_metadata, validate=True).images[0].pixels


@pytest.mark.parametrize("unit", ["um", "micron", "\\u00B5m", "µm".encode(), b"\xb5m "])
def test_imagejs_spellings_of_a_micrometer(tmp_path, convert, unit):
    source = imagej(tmp_path / "in.tif", unit if isinstance(unit, str) else "QQQ")
    if isinstance(unit, bytes):
        source.write_bytes(source.read_bytes().replace(b"QQQ", unit))
    header = nibabel.load(convert(source, "a.nii")).header
    assert (header.get_zooms(), header.get_xyzt_units()[0]) == ((2, 0.5, 0.25), "micron")
    with tifffile.TiffFile(convert(source, "a.tif")) as file:
        assert (file.imagej_metadata["unit"], file.pages[0].resolution) == ("um", (4, 2))


def test_spacing_and_origin_reach_the_fields_of_every_format(tmp_path, convert):
    source = imagej(tmp_path / "in.tif", xorigin=-10, yorigin=-10, zorigin=-10)
    for name in ("a.nii", "a.nrrd", "a.mha"):
        image = sitk.DICOMOrient(sitk.ReadImage(convert(source, name)), "LPS")
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image), VALUES)
        assert image.GetSpacing() == pytest.approx((0.00025, 0.0005, 0.002))
        assert image.GetOrigin() == pytest.approx((0.0025, 0.005, 0.02))
    axes, scale, shift = valid_ome_zarr(convert(source, "a.ome.zarr"))
    assert axes == [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    assert (scale, shift) == ([2, 0.5, 0.25], [20, 5, 2.5])
    pixels = valid_ome_tiff(convert(source, "a.ome.tif"))
    assert (pixels.physical_size_x, pixels.physical_size_y, pixels.physical_size_z) == (
        0.25,
        0.5,
        2,
    )
    assert (pixels.planes[1].position_x, pixels.planes[1].position_z) == (2.5, 22)
    with h5py.File(convert(source, "a.h5")) as file:
        np.testing.assert_array_equal(file["data"], VALUES)
        assert file["data"].attrs["element_size_um"].tolist() == [2, 0.5, 0.25]
    assert mrcfile.validate(convert(source, "a.mrc"), report := io.StringIO()), report.getvalue()
    with mrcfile.open(tmp_path / "a.mrc") as file:
        np.testing.assert_array_equal(file.data, VALUES)
        assert file.voxel_size.tolist() == (2500, 5000, 20000)
        assert file.header.origin.tolist() == (25000, 50000, 200000)
    first = sitk.ReadImage(convert(source, "slices") / "slice_0000.tif")
    assert first.GetSpacing() == pytest.approx((0.00025, 0.0005))
    for name in ("a.nii", "a.ome.zarr", "a.ome.tif", "a.h5", "a.mrc", "slices"):
        with tifffile.TiffFile(convert(tmp_path / name, "back.tif")) as file:
            np.testing.assert_array_equal(file.asarray(), VALUES)
        assert valid_ome_zarr(convert(tmp_path / "back.tif", "b.ome.zarr"))[1][0] in (2, 20000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float64])
@pytest.mark.parametrize("shape", [(2, 3, 5, 6, 7), (1, 1, 1, 6, 7), (1, 2, 6, 7), (4, 1, 6, 7)])
def test_ome_results_are_valid_in_any_shape(tmp_path, convert, shape, dtype):
    np.save(source := tmp_path / "in.npy", values := np.arange(np.prod(shape)).reshape(shape))
    pixels = valid_ome_tiff(convert(source, "a.ome.tif", len(shape) - 2, dtype))
    assert (pixels.size_t, pixels.size_c, pixels.size_x) == (*shape[:2], 7)
    valid_ome_zarr(out := convert(source, "a.ome.zarr", len(shape) - 2, dtype))
    np.testing.assert_array_equal(zarr.open(out)["0"][:].reshape(shape), values)


def test_a_tiff_that_imagej_cannot_describe_is_ome(tmp_path, convert, monkeypatch):
    source = imagej(tmp_path / "in.tif")
    assert valid_ome_tiff(convert(source, "labels.tif", dtype=torch.int64)).physical_size_z == 2
    monkeypatch.setattr(tiff, "_CLASSIC_BYTES", 100)
    first = convert(source, "big.tif").read_bytes()
    assert valid_ome_tiff(convert(source, "big.tif")).physical_size_z == 2
    assert first.startswith(b"II+")
    assert first == (tmp_path / "big.tif").read_bytes()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_keeps_its_version_and_order_of_axes(tmp_path, scan, convert, zarr_format):
    source = ome_zarr(tmp_path / "in.zarr", "xzy", zarr_format)
    for level in (source, source / "0"):
        np.testing.assert_array_equal(scan(level)[0][0, 0], VALUES)
    for _ in range(2):
        axes, scale, shift = valid_ome_zarr(out := convert(source, "out.zarr"))
    assert ([axis["name"] for axis in axes], scale, shift) == (
        [*"xzy"],
        [0.25, 2, 0.5],
        [2.5, 20, 5],
    )
    assert zarr.open(out).metadata.zarr_format == zarr_format
    for found in (zarr.open(out)["0"], np.load(convert(source, "out.npy"))):
        np.testing.assert_array_equal(found[:], zarr.open(source)["0"][:])
    zarr.open(out).create_group("labels")
    with pytest.raises(ArgumentError, match="is not an earlier result"):
        convert(source, "out.zarr")


def test_a_field_that_was_edited_outweighs_our_note(tmp_path, scan, convert):
    group = zarr.open(convert(imagej(tmp_path / "in.tif"), "a.ome.zarr"))
    group.attrs["ome"] = json.loads(json.dumps(group.attrs["ome"]).replace("2.0", "3.0"))
    assert scan(tmp_path / "a.ome.zarr")[1].geometry.spacing["z"] == 3


@pytest.mark.parametrize("options", [{"ome": True}, {"imagej": True}])
@pytest.mark.parametrize(("first", "word"), [("C", "channels"), ("T", "time")])
def test_a_labelled_axis_is_never_taken_for_depth(tmp_path, scan, options, first, word):
    tifffile.imwrite(tmp_path / "a.tif", VALUES, metadata={"axes": f"{first}YX"}, **options)
    with pytest.raises(DataError, match=f"axes are {word}, y, x. If the first is really depth"):
        scan(tmp_path / "a.tif")
    assert scan(tmp_path / "a.tif", axes=2)[0].shape[:2] == ((1, 5) if first == "C" else (5, 1))


def test_separate_ome_images_are_not_a_stack(tmp_path, scan):
    with tifffile.TiffWriter(tmp_path / "wells.ome.tif") as file:
        for plane in VALUES:
            file.write(plane)
    with pytest.raises(DataError, match="holds 5 images, not one"):
        scan(tmp_path / "wells.ome.tif")


def test_hdf5_datasets_are_named_and_never_lost(tmp_path, scan, convert):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("volumes/raw", data=VALUES.astype(">u2"), compression="gzip")
        file["times"] = np.arange(3)
    np.testing.assert_array_equal(scan(path)[0][0, 0], VALUES)
    with h5py.File(path, "a") as file:
        file["ilastik"] = np.stack([VALUES, VALUES], -1)
        file["ilastik"].attrs["axistags"] = json.dumps({"axes": [{"key": key} for key in "zyxc"]})
    for source in (path, path / "typo"):
        with pytest.raises(DataError, match=r"Name a dataset: .*h5/ilastik, .*h5/volumes/raw\.$"):
            scan(source)
    np.testing.assert_array_equal(scan(path / "ilastik")[0][0, 1], VALUES)
    for _ in range(2):
        convert(path / "volumes/raw", "out.h5")
    for out, message in [("a.h5", "not an earlier result"), ("a.h5/labels", "inside an HDF5")]:
        with pytest.raises(ArgumentError, match=message):
            convert(tmp_path / "out.h5", out)


@pytest.mark.parametrize("name", ["a.mrc", "a.map.gz"])
def test_mrc_keeps_its_axes_and_its_place(tmp_path, scan, convert, name):
    with mrcfile.new(tmp_path / name, compression="gzip" if "gz" in name else None) as file:
        file.set_data(VALUES.astype(">f4"))
        file.set_extended_header(np.zeros(80, "V1"))
        file.voxel_size = 1.5, 2, 3
        file.header.mapc, file.header.mapr, file.header.maps, file.header.nxstart = 3, 1, 2, -4
    values, volume = scan(tmp_path / name)
    np.testing.assert_array_equal(values[0, 0], VALUES)
    assert (volume.geometry.affine @ [1, 1, 0, 1]).tolist() == [1.5, 0, -9, 1]
    for change in (lambda x: x, lambda x: x.expand(1, 2, -1, -1, -1)):
        found = scan(convert(tmp_path / name, f"out{name}", change=change))[1]
        np.testing.assert_array_equal(found.geometry.affine, volume.geometry.affine)
    smaller = scan(convert(tmp_path / name, "b.mrc", change=lambda x: x[..., ::2, :]))[1]
    assert (smaller.geometry.affine @ [1, 1, 0, 1]).tolist() == [3.75, 0, -9, 1]


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P", "LA", "1"])
def test_a_png_is_read_as_it_is_shown(tmp_path, scan, mode):
    image = Image.fromarray(VALUES[:3].transpose(1, 2, 0)).convert(mode)
    image.save(tmp_path / "a.png")
    shown = np.atleast_3d(image.convert("L" if mode in ("L", "LA", "1") else "RGB"))
    np.testing.assert_array_equal(scan(tmp_path / "a.png", 2)[0][0], shown.transpose(2, 0, 1))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_png_keeps_sixteen_bits(tmp_path, scan, convert, channels):
    values = VALUES[:channels].astype("u2") * 300 + 1
    (source := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values.T.copy()))
    np.testing.assert_array_equal(scan(source, 2)[0][0], values.transpose(0, 2, 1))
    found = sitk.GetArrayFromImage(sitk.ReadImage(convert(source, "b.png", 2, torch.int64)))
    np.testing.assert_array_equal(found, values.T.squeeze())


def test_labels_lie_on_a_photograph_that_was_taken_sideways(tmp_path, scan, convert):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(VALUES[0]).save(source := tmp_path / "a.JPG", exif=exif)
    with Image.open(source) as photo, Image.open(convert(source, "a.png", 2, torch.int64)) as out:
        np.testing.assert_array_equal(np.asarray(out), ImageOps.exif_transpose(photo), strict=True)
    for out, message in [("a.png", "holds one image of integers"), ("b.jpg", "JPEG would change")]:
        with pytest.raises(ArgumentError, match=message):
            convert(source, out, 2)
    with pytest.raises(DataError, match="the model takes 3 spatial axes"):
        scan(source)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_folder_of_pictures_is_a_stack(tmp_path, scan, suffix):
    names = [tmp_path / f"z{5 * at}.{suffix}" for at in range(len(VALUES))]
    for name, plane in zip(names, VALUES, strict=True):
        Image.fromarray(plane).save(name)
    expected = sitk.GetArrayFromImage(sitk.ReadImage([*map(str, names)]))
    np.testing.assert_array_equal(scan(tmp_path)[0][0, 0], expected)
    names[2].write_bytes(names[2].read_bytes()[:-30])
    with pytest.raises(DataError, match=f"z10.{suffix} is truncated"):
        scan(tmp_path)


def test_an_earlier_folder_returns_if_the_new_one_cannot_take_its_place(
    tmp_path, convert, monkeypatch
):
    def refuse(self, target):
        if self.name == "output":
            raise OSError(5, "Input/output error")
        return self.rename(target)

    out = convert(source := imagej(tmp_path / "in.tif"), "out.zarr")
    monkeypatch.setattr(type(out), "replace", refuse)
    with pytest.raises(StorageError, match="is kept as"):
        convert(source, "out.zarr", change=torch.zeros_like)
    np.testing.assert_array_equal(zarr.load(out), VALUES)


@pytest.mark.parametrize("name", ["a.tif", "a.mrc", "a.ome.zarr", "a.zarr", "a.h5", "slices"])
def test_nifti_keeps_its_order_of_axes_both_ways(tmp_path, convert, name):
    nibabel.Nifti1Image(VALUES, np.diag([-1, -2, 3, 1])).to_filename(tmp_path / "in.nii")
    path = convert(tmp_path / "in.nii", name)
    for found in (np.load(convert(path, "a.npy")), nibabel.load(convert(path, "a.nii")).dataobj):
        np.testing.assert_array_equal(found, VALUES)
    assert sitk.ReadImage(tmp_path / "a.nii").GetSpacing() == pytest.approx((1, 2, 3))


def test_imods_bytes_are_unsigned(tmp_path, scan):
    mrcfile.write(path := tmp_path / "a.rec", VALUES.view("i1"))
    np.testing.assert_array_equal(scan(path)[0][0, 0], VALUES.view("i1"))
    with path.open("r+b") as file:
        file.seek(152)
        file.write(b"IMOD")
    np.testing.assert_array_equal(scan(path)[0][0, 0], VALUES)


def test_a_spacing_in_a_form_of_ones_own_is_ignored(tmp_path, scan):
    tifffile.imwrite(tmp_path / "a.tif", VALUES, metadata={"spacing": [1, 2, 3], "unit": 5})
    assert not scan(tmp_path / "a.tif")[1].geometry.measured
