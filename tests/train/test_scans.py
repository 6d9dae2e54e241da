import nibabel
import numpy as np
import pytest
import torch

from outsize.errors import DataError
from outsize.train.jobs.scans import Library, Samples, list_pairs
from outsize.volumes.files.reading import PackedFile


def write(path, array, affine=None):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)


def write_case(folder, name, shape=(20, 9, 5), suffix=".nii.gz"):
    """Each voxel has a value of its own, and one voxel is foreground."""
    image = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
    labels = np.zeros(shape, np.uint8)
    labels[13, 2, 1] = 2
    write(folder / f"images/{name}{suffix}", image)
    write(folder / f"labels/{name}{suffix}", labels)
    return torch.from_numpy(image), torch.from_numpy(labels).long()


@pytest.fixture
def read(tmp_path):
    with Library(3, tmp_path, normalize=False) as library:

        def read():
            pairs = list_pairs(tmp_path, 3)
            for pair in pairs:
                library.check(pair)
            return [*map(library.add, pairs)]

        yield read


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_patches_are_regions_of_the_scan_padded_on_both_sides(read, tmp_path, suffix, monkeypatch):
    write_case(tmp_path, "a", (14, 4, 4), suffix)
    image, labels = write_case(tmp_path, "b", suffix=suffix)
    scans = read()
    monkeypatch.delattr(PackedFile, "_unpacked")
    assert all(map(torch.equal, Samples(scans, None)[1], (image[None], labels)))

    grid = Samples(scans[1:], (8, 9, 8))
    padded = [torch.nn.functional.pad(one, (1, 2)) for one in (image[None], labels)]
    assert len(grid) == 3
    for at, start in enumerate((0, 6, 12)):
        wanted = (one[..., start : start + 8, :, :] for one in padded)
        assert all(map(torch.equal, grid[at], wanted))


def test_the_given_share_of_patches_is_centred_on_foreground(read, tmp_path):
    write_case(tmp_path, "a")
    scans = read()
    torch.manual_seed(0)
    for share, (low, high) in {0: (0, 5), 0.5: (80, 120), 1: (200, 200)}.items():
        samples = Samples(scans, (3, 3, 3), share)
        assert low <= sum(int(samples[0][1][1, 1, 1]) == 2 for _ in range(200)) <= high


def test_centres_come_evenly_from_all_of_a_large_scan(read, tmp_path):
    labels = np.ones((128, 128, 160), np.uint8)
    labels[5, 6, 150] = 7
    for part in ("images", "labels"):
        write(tmp_path / part / "a.nii", labels)
    [scan] = read()
    assert scan.centres[7].tolist() == [[0, 5, 6, 150]]
    assert np.histogram(scan.centres[1][:, 3], 4, (0, 160))[0] == pytest.approx([250] * 4, abs=50)


def test_numbers_are_channels_unless_the_labels_have_them_too(tmp_path):
    for name in ("imagesTr/c_0000", "imagesTr/c_0001", "labelsTr/c"):
        write(tmp_path / f"{name}.nii", np.zeros((2, 2, 2), np.uint8))
    assert [len(pair.channels) for pair in list_pairs(tmp_path, 3)] == [2]
    (tmp_path / "labelsTr/c.nii").rename(tmp_path / "labelsTr/c_0000.nii")
    write(tmp_path / "labelsTr/c_0001.nii", np.zeros((2, 2, 2), np.uint8))
    pairs = list_pairs(tmp_path, 3)
    assert [[path.name for path in pair.channels] for pair in pairs] == [
        [p.labels.name] for p in pairs
    ]
    assert len(pairs) == 2


FLIPPED = np.array([[-1, 0, 0, 19], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])


def test_labels_stored_the_other_way_round_are_turned(read, tmp_path):
    _, labels = write_case(tmp_path, "a")
    write(tmp_path / "labels/a.nii.gz", labels.flip(0).byte().numpy(), FLIPPED)
    assert torch.equal(Samples(read(), None)[0][1], labels)


ZEROS = np.zeros((20, 9, 5), np.float32)


@pytest.mark.parametrize(
    ("name", "array", "affine", "message"),
    [
        ("images/c", ZEROS, None, r"c\.nii\.gz has no labels"),
        ("labels/b", ZEROS[1:], None, r"labels/b\.nii\.gz and .* different grids"),
        ("labels/b", ZEROS + 0.5, None, r"labels/b\.nii\.gz holds 0\.5"),
        ("images/b", ZEROS, FLIPPED, r"b\.nii\.gz is stored as LAS, and .*a\.nii\.gz as RAS"),
        ("images/b", ZEROS + np.nan, None, r"b\.nii\.gz holds values that are not finite"),
        ("images/b", np.stack([ZEROS] * 2, -1), None, r"b\.nii\.gz has 2 channels"),
    ],
)
def test_an_unfit_file_is_named(read, tmp_path, name, array, affine, message):
    for case in "ab":
        write_case(tmp_path, case)
    write(tmp_path / f"{name}.nii.gz", array, affine)
    with pytest.raises(DataError, match=message):
        read()
