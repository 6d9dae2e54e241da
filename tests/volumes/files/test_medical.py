"""NRRD, MetaImage, Analyze and MGZ, against ITK, pynrrd and nibabel."""

import itertools
import tracemalloc
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from outsize.errors import ArgumentError, DataError, UnsupportedError
from outsize.volumes.files import open_volume
from outsize.volumes.files.raw import WORKING_BYTES
from outsize.volumes.geometry import RAS

ITK = ["a.nii.gz", "a.nrrd", "a.nhdr", "a.mha", "a.mhd", "a.hdr", "a.img.gz"]
SHIPPED = Path(nibabel.__file__).parent / "tests/data"
VALUES = np.random.default_rng(0).integers(-900, 900, (5, 6, 7)).astype("i2")


def oblique(values=VALUES, **options):
    image = sitk.GetImageFromArray(values, **options)
    image.SetSpacing((0.5, 0.75, 2.5))
    image.SetOrigin((10, -20, 30.5))
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.3, -0.2, 1.9).GetMatrix())
    return image


def saved(image, path, compressed=False):
    sitk.WriteImage(image, path, compressed)
    return path


def assert_same(path, image):
    found = sitk.ReadImage(path)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(found), sitk.GetArrayFromImage(image))
    for field in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(found, field)(), getattr(image, field)(), atol=1e-5)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("name", ITK)
def test_what_itk_wrote_goes_to_every_format_and_lies_in_one_place(
    tmp_path, scan, convert, name, compressed
):
    source = saved(oblique(), tmp_path / name, compressed)
    np.testing.assert_array_equal(scan(source)[0][0, 0], VALUES.T)
    for out in ITK if compressed else [name]:
        assert_same(convert(source, f"out/{out[2:]}/{out}", dtype=torch.int64), oblique())


@pytest.mark.parametrize("via", ["a.mgz", "a.mgh", "a.zarr", "a.ome.zarr", "a.h5", "a.tif", "z"])
def test_a_place_survives_a_format_that_has_no_field_for_directions(tmp_path, convert, via):
    between = convert(saved(oblique(), tmp_path / "in.nrrd"), via)
    assert_same(convert(between, "out.mha"), oblique())


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_vectors_are_channels_and_images_stay_flat(tmp_path, scan, convert, name):
    image = oblique(values := np.stack([VALUES, -VALUES], -1), isVector=True)
    np.testing.assert_array_equal(scan(saved(image, tmp_path / name))[0][0], values.T)
    flat = sitk.GetImageFromArray(VALUES[0])
    flat.SetSpacing((0.5, 2))
    flat.SetOrigin((3, 4))
    flat.SetDirection((0, 1, -1, 0))
    for out in ("b.nrrd", "b.mha"):
        assert_same(convert(saved(image, tmp_path / name), out), image)
        assert_same(convert(saved(flat, tmp_path / name), out, axes=2), flat)
    series = sitk.JoinSeries([oblique(), oblique(-VALUES)])
    np.testing.assert_array_equal(scan(saved(series, tmp_path / name))[0][0], values.T)


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
@pytest.mark.parametrize("space", ["right-anterior-superior", "LAS", "left-posterior-superior"])
def test_kinds_of_nrrd(tmp_path, convert, encoding, space):
    header = {"encoding": encoding, "space": space, "space origin": [1, 2, 3]}
    header["space directions"] = [[0, 2, 0], [3, 0, 0], [0, 0, -4]]
    nrrd.write(str(source := tmp_path / "a.nrrd"), VALUES.astype(">i2"), header)
    image = sitk.ReadImage(source) if encoding != "bzip2" else None  # which ITK lacks
    found = nibabel.load(out := convert(source, "a.nii"))
    np.testing.assert_array_equal(found.get_fdata(), VALUES)
    if image is not None:
        assert_same(out, image)


def test_headers_typed_by_hand_for_raw_values(tmp_path, scan):
    (tmp_path / "raw values").write_bytes(b"a foreign header" + VALUES.astype(">i2").tobytes())
    (tmp_path / "a.mhd").write_bytes(
        b"\xef\xbb\xbfNDims=3\r\nDimSize =  7 6\t5\r\n\r\nElementSize = 1 2 3\r\nHeaderSize=-1\r\n"
        b"ElementByteOrderMSB = True\r\nElementType = MET_SHORT\r\nElementDataFile = raw values"
    )
    (tmp_path / "a.nhdr").write_text(
        "NRRD0001\ntype: short\ndimension: 3\nsizes: 7 6 5\nspacings: 1 2 3\nendian: big\n"
        "encoding: raw\nbyteskip: 16\ndatafile: ./raw values\n"
    )
    for name in ("a.mhd", "a.nhdr"):
        values, volume = scan(tmp_path / name)
        np.testing.assert_array_equal(values[0, 0], VALUES.T)
        assert volume.geometry.spacing == {"x": 1, "y": 2, "z": 3}
    (tmp_path / "raw values").unlink()
    for name in ("a.mhd", "a.nhdr"):
        with pytest.raises(DataError, match="raw values cannot be read: No such file"):
            scan(tmp_path / name)


@pytest.mark.parametrize(
    "name",
    ["test.mgz", "anatomical.nii", "functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz"],
)
def test_the_files_that_nibabel_ships(convert, name):
    image = nibabel.load(SHIPPED / name)
    for out in ("a.nii", "a.mgz", "a.hdr"):
        found = nibabel.load(convert(SHIPPED / name, out))
        np.testing.assert_allclose(found.get_fdata(), image.get_fdata(), rtol=1e-6)
        np.testing.assert_allclose(found.affine, image.affine, atol=1e-4)


def test_analyze_stays_analyze_since_viewers_place_it_differently(tmp_path, scan, convert):
    image = nibabel.AnalyzeImage(VALUES, np.diag([-2, 3, 4, 1]))
    image.to_filename(source := tmp_path / "in.img")
    np.testing.assert_array_equal(scan(source)[0][0, 0], VALUES)
    assert_same(convert(source, "out.hdr"), sitk.ReadImage(source))
    for out in ("out.hdr", "out.nii"):
        affine = nibabel.load(convert(source, out)).affine
        np.testing.assert_array_equal(affine, nibabel.load(source).affine)
    (tmp_path / "in.hdr").unlink()
    with pytest.raises(DataError, match=r"without its header, in\.hdr"):
        scan(source)


def test_microns_become_the_millimeters_that_viewers_assume(tmp_path, convert):
    image = nibabel.Nifti1Image(VALUES, RAS @ np.diag([2, 3, 4, 1]))
    image.header.set_xyzt_units("micron")
    image.to_filename(source := tmp_path / "in.nii")
    for out in ("a.nii", "a.nrrd", "a.mha"):
        assert_same(convert(source, out), sitk.ReadImage(source))


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.mgz", "a.mrc", "a.hdr", "a.nii"])
def test_a_plain_array_keeps_its_order_of_axes(tmp_path, scan, convert, name):
    np.save(tmp_path / "a.npy", values := np.stack([VALUES, VALUES + 1]))
    np.testing.assert_array_equal(scan(convert(tmp_path / "a.npy", name))[0][0], values)


@pytest.mark.parametrize(
    ("name", "compressed"),
    [
        *itertools.product(["a.nrrd", "a.mha"], [False, True]),
        ("a.mgz", 0),
        ("a.h5", 0),
        ("a.mrc", 0),
    ],
)
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, scan, convert, name, compressed):
    if name in ITK:
        path = saved(oblique(), tmp_path / name, compressed)
    else:
        path = convert(saved(oblique(), tmp_path / "in.nii"), name)
    whole = path.read_bytes()
    for length in {*range(0, len(whole), len(whole) // 25), len(whole) - 1}:
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match=name):
            scan(path)


def test_a_pair_replaces_neither_an_input_nor_a_strangers_values(tmp_path, convert):
    source = saved(oblique(), tmp_path / "a.nhdr")  # with a.raw
    with pytest.raises(ArgumentError, match="would replace the input"):
        convert(source, "a.mhd")
    (tmp_path / "b.raw").write_text("mine")
    with pytest.raises(ArgumentError, match=r"b\.raw exists and is not an earlier result"):
        convert(source, "b.mhd")
    for _ in range(2):
        assert_same(convert(source, "c.mhd"), oblique())


def test_a_result_that_a_format_cannot_hold_is_refused(tmp_path, convert):
    source = saved(oblique(), tmp_path / "a.nii")
    with pytest.raises(ArgumentError, match="holds one scan, not a batch of 2"):
        convert(source, "a.mha", change=lambda x: torch.cat([x, x]))
    with pytest.raises(UnsupportedError, match="holds 16-bit integers"):
        convert(source, "a.mrc", dtype=torch.int64, change=lambda x: x * 100)
    with pytest.raises(ArgumentError, match=r"DICOM is not written\. Write \.nii\.gz"):
        convert(source, "a.dcm")


@pytest.mark.parametrize("name", ["a.mha", "a.nrrd"])
def test_a_compressed_scan_is_never_held_whole(tmp_path, name):
    path = saved(sitk.Image(256, 256, 256, sitk.sitkInt16), tmp_path / name, compressed=True)
    with open_volume(path, scratch=tmp_path) as volume:
        tracemalloc.start()
        try:
            volume.read([slice(1)] * 5, torch.empty([1] * 5))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 1.5 * WORKING_BYTES < volume.layout.nbytes / 2


def test_damage_inside_a_compressed_metaimage_is_found(tmp_path, scan):
    whole = (path := saved(oblique(), tmp_path / "a.mha", compressed=True)).read_bytes()
    path.write_bytes(whole[:-60] + b"x" * 20 + whole[-40:])
    with pytest.raises(DataError, match=r"a\.mha is truncated or damaged"):
        scan(path)
