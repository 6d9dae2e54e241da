import numpy as np
import pytest
import tifffile
import torch
from torch import nn

from outsize import volumes
from outsize.errors import ArgumentError, DataError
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
    with pytest.raises(ArgumentError, match="would replace an input"):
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
    touch(tmp_path, "b_0003.nii.gz")
    with pytest.raises(DataError, match="has b_0003, but not b_0002"):
        names_in(tmp_path)


def test_numbers_that_start_at_one_count_scans(tmp_path):
    touch(tmp_path, "scan_0001.npy scan_0002.npy")
    assert names_in(tmp_path) == {"scan_0001": ["scan_0001.npy"], "scan_0002": ["scan_0002.npy"]}
    touch(tmp_path, "scan_0001.nii")
    with pytest.raises(DataError, match="would give results of one name"):
        names_in(tmp_path)


def test_a_folder_of_slices_is_one_scan_and_a_folder_of_stacks_is_not(tmp_path):
    (slices := tmp_path / "slices").mkdir()
    for index in range(2):
        tifffile.imwrite(slices / f"z{index}.tif", np.zeros((6, 7), "u1"))
        tifffile.imwrite(tmp_path / f"s{index}.tif", np.zeros((5, 6, 7), "u1"))
    assert places.is_scan(slices)
    assert not places.is_scan(tmp_path)
    assert [*names_in(tmp_path)] == ["s0", "s1", "slices"]
