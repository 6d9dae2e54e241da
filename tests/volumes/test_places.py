import shutil
from pathlib import Path

import dask.array
import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import torch
import zarr
from PIL import Image
from torch import nn

from outsize import volumes
from outsize.errors import ArgumentError, DataError, UnsupportedError
from outsize.volumes import places


def touch(folder, names):
    for name in names.split():
        (folder / name).touch()


def names_in(folder, axes=3):
    found = places.list_scans(folder, axes)
    return {name: [path.name for path in paths] for name, paths in found.items()}


def test_a_list_inside_the_list_is_the_channels_of_one_input(tmp_path):
    model, x = nn.Conv3d(3, 1, 3), torch.randint(99, (1, 3, 5, 6, 7)).float()
    np.save(tmp_path / "a.npy", x[0, 0].numpy().astype("i2"))
    np.save(tmp_path / "b.npy", x[0, 1:].numpy())
    source = [[tmp_path / "a.npy", tmp_path / "b.npy"]]
    torch.testing.assert_close(volumes.apply(model, source), model(x))
    with pytest.raises(ArgumentError, match="would replace the input"):
        volumes.apply(model, source, tmp_path / "b.npy")
    np.save(tmp_path / "b.npy", x[0, 1:, 1:].numpy())
    with pytest.raises(DataError, match=r"b\.npy has shape .* cannot be channels of one input"):
        volumes.apply(model, source)


def test_modalities_are_grouped_by_nnunets_names(tmp_path):
    touch(tmp_path, "b_0000.nii.gz b_0001.nii.gz a_1_0000.nii a_1_0001.nii ._a.nii dataset.json")
    assert not places.is_scan(tmp_path)
    assert names_in(tmp_path) == {
        "a_1": ["a_1_0000.nii", "a_1_0001.nii"],
        "b": ["b_0000.nii.gz", "b_0001.nii.gz"],
    }
    touch(tmp_path, "atlas.nii")
    assert [*map(len, names_in(tmp_path).values())] == [2, 1, 2]
    touch(tmp_path, "c_0001.nii")
    touch(tmp_path, "b_0003.nii.gz")
    assert names_in(tmp_path)["c"] == ["c_0000.nii", "c_0001.nii"]
    assert names_in(tmp_path)["b"][2] == "b_0002.nii.gz"


def test_numbers_that_start_at_one_count_scans(tmp_path):
    touch(tmp_path, "scan_0001.npy scan_0002.npy")
    assert names_in(tmp_path) == {"scan_0001": ["scan_0001.npy"], "scan_0002": ["scan_0002.npy"]}
    touch(tmp_path, "scan_0001.nii")
    with pytest.raises(DataError, match="would give results of one name"):
        names_in(tmp_path)


def test_stray_dicom_slices_do_not_hide_the_scans_beside_them(tmp_path):
    for name in ("0.dcm", "1.dcm"):
        shutil.copy(Path(nibabel.__file__).parent / "tests/data" / name, tmp_path)
    touch(tmp_path, "a.nii")
    assert places.is_scan(tmp_path)
    touch(tmp_path, "b.nii c.nii")
    assert not places.is_scan(tmp_path)
    assert {*"abc"} <= names_in(tmp_path).keys()


def test_a_folder_of_slices_is_one_scan_and_a_folder_of_stacks_is_not(tmp_path):
    (slices := tmp_path / "slices").mkdir()
    for index in range(2):
        tifffile.imwrite(slices / f"z{index}.tif", np.zeros((6, 7), "u1"))
        tifffile.imwrite(tmp_path / f"s{index}.tif", np.zeros((5, 6, 7), "u1"))
    assert places.is_scan(slices)
    assert not places.is_scan(tmp_path)
    assert [*names_in(tmp_path)] == ["s0", "s1", "slices"]


def test_a_2d_network_takes_images_one_by_one_but_numbered_tiffs_as_a_stack(tmp_path):
    for index in range(9):
        Image.new("L", (6, 7)).save(tmp_path / f"frame_{index:04}.png")
    assert places.is_scan(tmp_path)
    assert not places.is_scan(tmp_path, axes=2)
    assert len(names_in(tmp_path, axes=2)) == 9
    assert places.result_suffix(tmp_path / "frame_0000.png", 2, labels=True) == ".png"
    assert places.result_suffix(tmp_path / "a broken link.nii.gz") == ".nii.gz"
    for index in range(3):
        tifffile.imwrite(tmp_path / f"z{index}.tif", np.zeros((6, 7), "u1"))
    assert places.is_scan(tmp_path, axes=2)
    tifffile.imwrite(tmp_path / "z3.tif", np.zeros((7, 7), "u1"))
    assert not places.is_scan(tmp_path, axes=2)


def test_any_array_that_can_be_sliced_is_read_or_filled(tmp_path):
    model, values = nn.Conv3d(2, 1, 3), np.random.default_rng(0).integers(99, size=(2, 7, 8, 9))
    expected = model(torch.from_numpy(values)[None].float()).detach()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        sources = [
            values.astype(">i2"),
            np.flip(np.flip(values).copy()),
            file.create_dataset("in", data=values, chunks=(1, 3, 3, 4)),
            zarr.create_array({}, data=values, chunks=(2, 4, 4, 4)),
            dask.array.from_array(values - 1, chunks=3) + 1,
            [[*values]],
        ]
        for source in sources:
            torch.testing.assert_close(volumes.apply(model, source), expected)
        for out in (
            np.empty((1, 1, 5, 6, 7)),
            file.create_dataset("out", (5, 6, 7), "f4"),
            zarr.create_array(tmp_path / "out.zarr", shape=(5, 6, 7), dtype="f4", chunks=(2, 2, 2)),
        ):
            assert volumes.apply(model, file["in"], out) is out
            np.testing.assert_allclose(out[:].squeeze(), expected[0, 0], rtol=1e-4, atol=1e-4)
        with pytest.raises(ArgumentError, match="out shares memory with an input"):
            volumes.apply(nn.Tanh(), file["out"], file["out"])
    with pytest.raises(ArgumentError, match="would replace the input"):
        volumes.apply(nn.Tanh(), out, tmp_path / "out.zarr")


def test_an_array_that_cannot_take_the_result_is_refused():
    class Labels(nn.Module):
        def forward(self, x):
            return x.long()

    values = np.full((3, 4, 5), 300, "f4")
    for out, message in [
        (np.empty((3, 4, 6), "f4"), r"must hold float32 in the shape \(3, 4, 5\)"),
        (np.empty((3, 4, 5), "i4"), "must hold float32"),
        (dask.array.zeros((3, 4, 5)), "the dask array, which cannot be written"),
        (values[::-1], "shares memory"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            volumes.apply(nn.Tanh(), values, out)
    with pytest.raises(UnsupportedError, match="holds 8-bit integers from 0 to 255"):
        volumes.apply(Labels(), values, np.empty((3, 4, 5), "u1"))


def test_a_2d_network_takes_a_plain_arrays_third_axis_as_slices_unless_it_fits(tmp_path):
    class Mean(nn.Module):
        def forward(self, x):
            return x.mean(1, keepdim=True)

    model, x = nn.Conv2d(1, 2, 3), torch.randn(5, 6, 7)
    out = np.load(volumes.apply(model, x.numpy(), tmp_path / "a.npy"))
    torch.testing.assert_close(torch.from_numpy(out), model(x[:, None]).transpose(0, 1))
    mixing = nn.Sequential(Mean(), model)
    torch.testing.assert_close(volumes.apply(mixing, x.numpy()), mixing(x[None]))
