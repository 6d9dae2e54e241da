"""Files are written and checked by each format's own library."""

import gzip
import sys
from importlib import import_module

import nibabel
import numpy as np
import pytest
import tifffile
import torch
import zarr

from outsize import cluster
from outsize.errors import ArgumentError, DataError, UnsupportedError
from outsize.volumes.files import create_volume, open_volume

AFFINE = np.array([[0, -1.5, 0, 10], [2, 0, 0, -20], [0, 0, 0.5, 7], [0, 0, 0, 1]])
NAMES = ["a.npy", "a.nii", "a.nii.gz", "a.tif", "a.btf", "a.zarr", "slices"]


def numbers(shape, dtype="f4"):
    return np.random.default_rng(0).integers(0, 120, shape).astype(dtype)


def read(path, axes=3):
    """The whole volume, after checking that an inner region agrees with it."""
    with open_volume(path, scratch=path.parent, axes=axes) as volume:
        whole = torch.empty(volume.shape, dtype=torch.float64)
        volume.read([slice(None)] * whole.ndim, whole)
        region = tuple(slice(size // 3, size - size // 4) for size in volume.shape)
        volume.read(region, part := torch.empty(whole[region].shape, dtype=torch.float64))
    assert torch.equal(part, whole[region])
    return whole.numpy()


def write(path, tensor, like=None):
    with create_volume(path, tensor.shape, tensor.dtype, like=like, scratch=path.parent) as writer:
        for half in (slice(2, None), slice(2)):
            region = (*[slice(None)] * (tensor.ndim - 1), half)
            writer.write(region, tensor[region])


def save(path, array, **options):
    if ".nii" in path.name:
        header = nibabel.Nifti1Header(endianness=array.dtype.str[0].replace("|", "<"))
        nibabel.save(nibabel.Nifti1Image(array, AFFINE, header, dtype=array.dtype), path)
    elif path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".zarr":
        zarr.create_array(path, data=array, chunks=[4] * array.ndim, **options)
    elif path.suffix:
        options = {"photometric": "minisblack", "bigtiff": path.suffix == ".btf", **options}
        tifffile.imwrite(path, array, **options)
    else:
        path.mkdir()
        for index, plane in enumerate(array):
            tifffile.imwrite(path / f"scan 7 z{index + 1}.TIF", plane, **options)
    return path


def load(path):
    if ".nii" in path.name:
        return np.asarray(nibabel.load(path).dataobj)
    if not path.suffix:
        return np.stack([tifffile.imread(file) for file in sorted(path.iterdir())])
    return {".npy": np.load, ".zarr": zarr.load}.get(path.suffix, tifffile.imread)(path)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i2", ">u4", "<f4", ">f8"])
@pytest.mark.parametrize("name", NAMES)
def test_three_axes_are_one_channel(tmp_path, name, dtype):
    array = numbers((11, 6, 9), dtype)
    np.testing.assert_array_equal(read(save(tmp_path / name, array)), array[None, None])


@pytest.mark.parametrize("shape", [(5, 6, 7), (2, 5, 6, 7), (3, 2, 5, 6, 7)])
def test_fortran_order(tmp_path, shape):
    array = np.asfortranarray(numbers(shape, ">i4"))
    expected = array.reshape((1, 1, *shape)[-5:])
    np.testing.assert_array_equal(read(save(tmp_path / "a.npy", array)), expected)
    stored = save(tmp_path / "a.zarr", array, zarr_format=2, order="F")
    np.testing.assert_array_equal(read(stored), expected)


@pytest.mark.parametrize("name", NAMES)
def test_one_channel_is_saved_with_three_axes(tmp_path, name):
    for _ in range(2):  # The second replaces the first.
        tensor = torch.randn(1, 1, 5, 6, 7)
        write(tmp_path / name, tensor)
        np.testing.assert_array_equal(load(tmp_path / name), tensor[0, 0].numpy(), strict=True)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_what_is_written_reads_back(tmp_path, name, dtype):
    shapes = [(1, 3, 4, 5, 6), (1, 2, 1, 5, 3), (1, 1, 1, 5, 6), (1, 1, 5, 6), (1, 3, 5, 4)]
    shapes += [(2, 3, 5, 6), (2, 1, 5, 6)]
    if name != "slices":
        shapes += [(2, 3, 4, 5, 6), (2, 1, 4, 5, 6)]
    for shape in shapes:
        tensor = torch.randint(3, shape).to(dtype)
        write(tmp_path / name, tensor)
        found = read(tmp_path / name, len(shape) - 2)
        np.testing.assert_array_equal(found, tensor.double().numpy(), strict=True)


@pytest.mark.parametrize(
    ("name", "axes"),
    [("a.npy", (0, 1, 2, 3)), ("a.nii", (1, 2, 3, 0)), ("a.tif", (1, 0, 2, 3))],
)
def test_channels_go_where_the_format_has_them(tmp_path, name, axes):
    tensor = torch.randn(1, 2, 5, 6, 7)
    write(tmp_path / name, tensor)
    np.testing.assert_array_equal(load(tmp_path / name), tensor[0].permute(axes).numpy())


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_scaling_is_honoured_and_geometry_kept(tmp_path, kind):
    image = kind(numbers((5, 6, 7)) * 0.37 - 1000, AFFINE, dtype="i2")
    image.set_qform(AFFINE, "scanner")
    image.header.set_xyzt_units("mm")
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"before the data"))
    nibabel.save(image, source := tmp_path / "in.nii.gz")
    assert nibabel.load(source).dataobj.slope != 1
    np.testing.assert_allclose(read(source)[0, 0], nibabel.load(source).get_fdata(), rtol=1e-14)

    with open_volume(source, scratch=tmp_path) as like:
        write(tmp_path / "same.nii", tensor := torch.randn(1, 1, 5, 6, 7), like)
        write(tmp_path / "other.nii", torch.randn(1, 1, 4, 3, 14), like)
    same, other = nibabel.load(tmp_path / "same.nii"), nibabel.load(tmp_path / "other.nii")
    np.testing.assert_array_equal(same.get_fdata(), tensor[0, 0].numpy())
    np.testing.assert_array_equal(same.affine, AFFINE)
    assert same.header.get_zooms() == (2, 1.5, 0.5)
    assert (same.header["qform_code"], same.header.get_xyzt_units()[0]) == (1, "mm")
    np.testing.assert_allclose(other.affine @ [1.5, 1, 6.5, 1], AFFINE @ [2, 2.5, 3, 1])
    assert other.header.get_zooms() == (2.5, 3, 0.25)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
        {"compression": "zlib", "tile": (16, 16), "byteorder": ">"},
        {"imagej": True, "byteorder": ">", "truncate": True, "metadata": {"axes": "ZYX"}},
        {"ome": True, "metadata": {"axes": "ZYX"}},
        {"metadata": None, "compression": "packbits"},
        {"volumetric": True, "tile": (2, 16, 16)},
    ],
)
def test_kinds_of_tiff(tmp_path, options):
    array = numbers((5, 20, 37), "u2")
    np.testing.assert_array_equal(read(save(tmp_path / "a.tif", array, **options))[0, 0], array)


def test_tiff_axes_are_taken_from_their_labels(tmp_path):
    array, path = numbers((2, 3, 5, 6, 7), "u1"), tmp_path / "a.tif"
    save(path, array.transpose(0, 2, 1, 3, 4), imagej=True, metadata={"axes": "TZCYX"})
    np.testing.assert_array_equal(read(path), array)
    save(path, array[0].transpose(1, 2, 3, 0), photometric="rgb", compression="zlib")
    np.testing.assert_array_equal(read(path), array[:1])
    path.unlink()
    for plane in array[0, 0]:
        tifffile.imwrite(path, plane, append=True)
    np.testing.assert_array_equal(read(path), array[:1, :1])
    save(path, array[0, :, 0].transpose(1, 2, 0), photometric="rgb", metadata=None)
    np.testing.assert_array_equal(read(path, 2), array[:1, :, 0])
    with pytest.raises(DataError, match=r"shape \(6, 7, 3\), but the model takes 3 spatial axes"):
        read(path)


def test_ome_zarr_gives_its_finest_level_and_other_groups_name_their_arrays(tmp_path):
    group, array = zarr.create_group(tmp_path / "a.zarr"), numbers((2, 5, 6, 7))
    group.create_array("0", data=array)
    with pytest.raises(DataError, match=r"Name an array in it: .*a\.zarr/0"):
        read(tmp_path / "a.zarr")
    np.testing.assert_array_equal(read(tmp_path / "a.zarr/0")[0], array)
    axes = [{"name": name} for name in "tzyx"]
    group.attrs["ome"] = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}
    np.testing.assert_array_equal(read(tmp_path / "a.zarr")[:, 0], array)


def test_real_files(real_data, tmp_path):
    for name in ("mni152/t1.nii.gz", "tiff/beads.tif"):
        (link := tmp_path / name.split("/")[1]).symlink_to(real_data / name)
        np.testing.assert_array_equal(read(link)[0, 0], load(link))
    with open_volume(link, scratch=tmp_path) as like:
        write(tmp_path / "out.tif", torch.zeros(like.shape), like)
    with tifffile.TiffFile(link) as before, tifffile.TiffFile(tmp_path / "out.tif") as after:
        assert after.imagej_metadata["spacing"] == 0.125
        assert after.pages[0].resolution == pytest.approx(before.pages[0].resolution)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NAMES),
        ("a.tif", {"imagej": True, "metadata": {"axes": "ZYX"}}),
        ("a.tif", {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}),
        ("a.tif", {"compression": "zlib", "metadata": None}),
    ],
)
def test_a_truncated_file_is_never_misread(tmp_path, name, options):
    array = numbers((6, 20, 20), "u2")
    path = victim = save(tmp_path / name, array, **options)
    if path.is_dir():
        victim = next(file for file in sorted(path.rglob("*")) if file.is_file())
    whole, refusals = victim.read_bytes(), []
    for length in {*range(0, len(whole), len(whole) // 40), len(whole) - 1}:
        victim.write_bytes(whole[:length])
        try:
            np.testing.assert_array_equal(read(path)[0, 0], array)  # Only padding was lost.
        except DataError as error:
            refusals.append(str(error))
    assert len(refusals) >= 38
    assert all(name in text and "truncated" in text for text in refusals), refusals


def test_a_whole_gzip_stream_around_too_few_values(tmp_path):
    data = save(tmp_path / "a.nii", numbers((5, 6, 7))).read_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(data[:-4]))
    with pytest.raises(DataError, match="holds 1,188 bytes, but its header describes 1,192"):
        read(tmp_path / "a.nii.gz")


@pytest.mark.parametrize(
    "names", ["z-10 z-5 z0 z5", "-2 -1 +0 +1", "a-1_z-1 a-1_z0 a-1_z1", "z-8 z-9 z-10"]
)
def test_a_hyphen_is_a_minus_unless_every_slice_has_it(names, tmp_path):
    volume = numbers((len(names.split()), 6, 7))
    for name, plane in zip(names.split(), volume, strict=True):
        tifffile.imwrite(tmp_path / f"{name}.tif", plane)
    np.testing.assert_array_equal(read(tmp_path)[0, 0], volume)


def test_a_missing_or_odd_slice_is_named(tmp_path):
    folder = save(tmp_path / "slices", numbers((5, 6, 7)))
    (folder / "._scan 7 z1.TIF").touch()
    (folder / "notes.txt").touch()
    tifffile.imwrite(folder / "scan 7 z4.TIF", numbers((6, 8)))
    with pytest.raises(DataError, match=r"z4.TIF has shape \(6, 8\)"):
        read(folder)
    (folder / "scan 7 z2.TIF").unlink()
    with pytest.raises(DataError, match=r"z3\.TIF does not follow on from scan 7 z1\.TIF"):
        read(folder)


@pytest.mark.parametrize("name", NAMES)
def test_a_failed_run_leaves_the_earlier_output_and_nothing_else(tmp_path, name):
    def fail():
        with create_volume(path, old.shape, old.dtype, like=None, scratch=tmp_path) as writer:
            writer.write([slice(None)] * 5, old + 1)
            raise KeyboardInterrupt

    write(path := tmp_path / name, old := torch.randn(1, 1, 5, 6, 7))
    with pytest.raises(KeyboardInterrupt):
        fail()
    np.testing.assert_array_equal(read(path), old.numpy())
    assert list(tmp_path.iterdir()) == [path]


def test_nothing_but_an_earlier_result_is_replaced(tmp_path):
    tensor = torch.zeros(1, 1, 5, 6, 7)
    scans = tmp_path / "scans"
    scans.mkdir()
    tifffile.imwrite(scans / "slice_0000.tif", numbers((6, 7)))
    zarr.create_group(tmp_path / "group.zarr")
    for path in (scans, tmp_path / "group.zarr", tmp_path):
        with pytest.raises(ArgumentError, match="is not an earlier result"):
            write(path, tensor)
    with (
        open_volume(save(tmp_path / "a.npy", numbers((5, 6, 7))), scratch=tmp_path) as like,
        pytest.raises(ArgumentError, match="would replace the input"),
    ):
        write(tmp_path / "a.npy", tensor, like)


def test_what_cannot_be_done_is_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"a\.npy does not exist"):
        read(tmp_path / "a.npy")
    with pytest.raises(DataError, match="complex64, but a volume holds real numbers"):
        read(save(tmp_path / "a.npy", numbers((2, 2, 2), "c8")))
    with pytest.raises(ArgumentError, match=r"a\.vtk does not name a kind of volume"):
        write(tmp_path / "a.vtk", torch.zeros(1, 1, 3, 3, 3))
    with pytest.raises(UnsupportedError, match="holds 32-bit integers"):
        write(tmp_path / "a.nii", torch.full((1, 1, 3, 3, 3), 2**31))
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(UnsupportedError, match=r'needs nibabel\. .* "volumes" extra'):
        write(tmp_path / "a.nii", torch.zeros(1, 1, 3, 3, 3))


def test_a_missing_codec_is_not_called_damage(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", numbers((5, 6, 7), "u1"), compression="lzw")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    # The library's own stand-in for the package, and a fresh record of the codecs that it found.
    monkeypatch.setattr("tifffile.tifffile.imagecodecs", import_module("tifffile._imagecodecs"))
    codecs = type(tifffile.TIFF.DECOMPRESSORS)(encode=False)
    monkeypatch.setattr(tifffile.TIFF, "DECOMPRESSORS", codecs)
    with pytest.raises(UnsupportedError, match="pip install imagecodecs"):
        read(tmp_path / "a.tif")


def test_workers_write_one_file_together(tmp_path):
    tensor, others = torch.randn(1, 1, 6, 5, 7), ["b.mhd", "b.nhdr", "b.h5", "b.mgz", "b.mrc"]

    def work():
        region = (*[slice(None)] * 2, slice(3 * cluster.rank(), 3 * cluster.rank() + 3))
        for name in NAMES + others:
            options = {"like": None, "scratch": tmp_path, "shared": True}
            with create_volume(tmp_path / name, tensor.shape, tensor.dtype, **options) as writer:
                writer.write((*region, *[slice(None)] * 2), tensor[region])
            assert (tmp_path / name).exists()

    cluster.run(work, workers=2)
    for name in NAMES:
        np.testing.assert_array_equal(load(tmp_path / name), tensor[0, 0].numpy())
    for name in others:
        np.testing.assert_array_equal(read(tmp_path / name), tensor.numpy())
    assert len(list(tmp_path.iterdir())) == len(NAMES + others) + 2  # and two files of values
