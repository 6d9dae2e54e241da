"""Real files are those that pydicom and nibabel ship. ITK reads them with GDCM, not pydicom."""

import gzip
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from outsize.errors import DataError
from outsize.volumes import places

SHIPPED = Path(pydicom.__file__).parent / "data/test_files"
NICOM = Path(nibabel.__file__).parent / "nicom/tests/data"
VALUES = np.random.default_rng(0).integers(0, 2000, (6, 8, 9)).astype("i2")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def series(folder, step=(0, 1.5, 2), uid="1.2.3"):
    """Oblique, with a slope for each slice, and with names and numbers in no order."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [folder / f"IM{uid[-1]}{number}" for number in (3, 0, 5, 1, 4, 2)]
    for at, name in enumerate(names):
        dataset = pydicom.dcmread(SHIPPED / "CT_small.dcm")
        dataset.Rows, dataset.Columns, dataset.PixelData = 8, 9, VALUES[at].tobytes()
        dataset.SeriesInstanceUID, dataset.SOPInstanceUID = uid, f"{uid}.{at}"
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 0.8, -0.6]
        dataset.ImagePositionPatient = [*np.add(np.multiply(step, at), (10, -20, 30))]
        dataset.PixelSpacing, dataset.RescaleSlope = [0.5, 0.75], 1 + at
        dataset.save_as(name)
    return names


def by_itk(path):
    if path.is_dir():
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(path), sitk.sitkFloat64)
    return sitk.ReadImage(path)


def assert_same(path, image):
    found = sitk.ReadImage(path)
    np.testing.assert_allclose(*map(sitk.GetArrayFromImage, (found, image)), rtol=1e-6)
    for field in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(found, field)(), getattr(image, field)(), atol=1e-3)


def test_a_series_is_ordered_by_position_and_rescaled_slice_by_slice(tmp_path, scan, convert):
    names = series(folder := tmp_path / "ct")
    for stray in ("rtplan.dcm", "reportsi.dcm", "dicomdirtests/DICOMDIR", "README.txt"):
        shutil.copy(SHIPPED / stray, folder)
    expected = VALUES * np.arange(1, 7)[:, None, None] - 1024
    for source in (folder, names[2]):
        np.testing.assert_array_equal(scan(source)[0][0, 0], expected.T)
    for out in ("a.nii.gz", "a.nrrd"):
        assert_same(convert(folder, out), by_itk(folder))
        assert_same(convert(folder, out, axes=2), by_itk(folder))


def test_a_real_series_and_a_real_enhanced_file(tmp_path, convert):
    folder = SHIPPED / "dicomdirtests/98892001/CT5N"
    assert_same(convert(folder, "a.nii"), by_itk(folder))
    (path := tmp_path / "a.dcm").write_bytes(
        gzip.decompress((NICOM / "philips_mprage.dcm.gz").read_bytes())
    )
    assert_same(convert(path, "a.mha"), by_itk(path))
    dose = sitk.Cast(by_itk(SHIPPED / "rtdose.dcm"), sitk.sitkFloat64) * 1e-6  # its scaling
    assert_same(convert(SHIPPED / "rtdose.dcm", "a.mha"), dose)


def test_each_slice_of_a_tilted_gantry_lies_where_it_says(tmp_path, convert):
    series(tmp_path / "ct", step=(0, 0, 2))
    affine = nibabel.load(convert(tmp_path / "ct", "a.nii")).affine
    np.testing.assert_allclose(affine @ [0, 0, 5, 1], [-10, 20, 40, 1], atol=1e-5)
    assert sitk.ReadImage(tmp_path / "a.nii").GetSize() == (9, 8, 6)


@pytest.mark.parametrize(
    "name",
    [
        *("MR_small_RLE", "MR_small_bigendian", "MR_small_implicit", "MR_small_jp2klossless"),
        *("MR_small_jpeg_ls_lossless", "JPGExtended", "SC_rgb_jpeg_gdcm", "SC_rgb_jpeg_dcmtk"),
        *("SC_rgb_jls_lossy_line", "image_dfl", "examples_palette", "SC_rgb_rle_2frame"),
        *("J2K_pixelrep_mismatch", "GDCMJ2K_TextGBR", "693_J2KI"),
    ],
)
def test_transfer_syntaxes(scan, name):
    values, volume = scan(SHIPPED / f"{name}.dcm", axes=2)
    expected = sitk.GetArrayFromImage(by_itk(SHIPPED / f"{name}.dcm"))
    found = values.transpose([volume.geometry.axes.index(letter) for letter in "yx"] + [0, 1])
    found = np.moveaxis(found, 2, 0).reshape(expected.shape)
    is_lossy = name in ("JPGExtended", "SC_rgb_jpeg_dcmtk")
    np.testing.assert_allclose(found, expected, atol=3 * is_lossy)


@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000"])
def test_signed_values_that_itk_compressed(tmp_path, scan, codec):
    values = np.random.default_rng(0).integers(-1000, 1000, (64, 64)).astype("i2")
    sitk.WriteImage(sitk.GetImageFromArray(values), tmp_path / "a.dcm", True, compressor=codec)
    assert pydicom.dcmread(tmp_path / "a.dcm").file_meta.TransferSyntaxUID.is_compressed
    found, volume = scan(tmp_path / "a.dcm", axes=2)
    np.testing.assert_array_equal(found[0, 0], values.T if volume.geometry.placed else values)


def test_a_series_that_is_not_one_whole_volume_is_refused_by_name(tmp_path, scan):
    names = series(folder := tmp_path / "ct")
    whole = names[2].read_bytes()
    for length in (0, 100, 200, 700, 3000, len(whole) - 200):
        names[2].write_bytes(whole[:length])
        with pytest.raises(DataError, match="IM35" if length > 132 else "slices are missing"):
            scan(folder)
    names[2].unlink()
    with pytest.raises(DataError, match=r"unevenly spaced\. IM30 and IM31 lie 5 mm apart"):
        scan(folder)
    names[2].write_bytes(whole)
    (folder / "copy").write_bytes(whole)
    with pytest.raises(DataError, match="two slices lie at one position, in IM35 and copy"):
        scan(folder)
    localizer = pydicom.dcmread(names[2])
    localizer.ImageOrientationPatient = [0, 1, 0, 0, 0, -1]
    localizer.save_as(folder / "copy")
    with pytest.raises(DataError, match="copy has the orientation"):
        scan(folder)
    (folder / "copy").unlink()
    series(folder, uid="1.2.4")
    with pytest.raises(DataError, match=r'2 DICOM series. Name a file of one: IM30 \("CT", 6 sl'):
        scan(folder)
    assert scan(names[0])[0].shape == (1, 1, 9, 8, 6)


def test_what_is_no_volume_is_refused(tmp_path, scan):
    for source, message in [
        (SHIPPED / "CT_small.dcm", "is a single image, but the model takes 3"),
        (SHIPPED / "rtstruct.dcm", "holds DICOM, but no image"),
        (NICOM / "0.dcm", "is a mosaic"),
    ]:
        with pytest.raises(DataError, match=message):
            scan(Path(shutil.copy(source, tmp_path)))


def test_series_are_found_at_any_depth_and_radiographs_one_by_one(tmp_path):
    series(tmp_path / "a")
    series(tmp_path / "b/study/axial")
    shutil.copy(SHIPPED / "reportsi.dcm", tmp_path)
    assert places.is_scan(tmp_path / "a")
    assert not places.is_scan(tmp_path)
    found = places.list_scans(tmp_path)
    assert found == {"a": [tmp_path / "a"], "b_study_axial": [tmp_path / "b/study/axial"]}
    assert places.result_suffix(tmp_path / "a") == ".nii.gz"
    (films := tmp_path / "films").mkdir()
    for name in ("CR1/6154", "CR2/6247"):
        shutil.copy(SHIPPED / "dicomdirtests/77654033" / name, films)
    assert not places.is_scan(films, axes=2)
    assert [*places.list_scans(films, axes=2)] == ["6154", "6247"]
