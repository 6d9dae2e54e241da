import re
import runpy
from pathlib import Path

import nibabel
import pytest
import torch
from PIL import Image

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "brain_tissue.py"))


def run(folder, picture, capsys, *options):
    EXAMPLE["main"]([str(folder), "--picture", str(picture), *options])
    scores = re.search(r"grey matter (\S+), white matter (\S+)", capsys.readouterr().out)
    return [float(score) for score in scores.groups()]


def test_it_learns_tissues_on_a_crop(real_data, tmp_path, capsys):
    for name in EXAMPLE["FILES"]:
        whole = nibabel.load(real_data / "mni152" / name)
        nibabel.save(whole.slicer[25:58, 80:130, 85:120], tmp_path / name)
    assert min(run(tmp_path, tmp_path / "slices.png", capsys, "--steps", "30")) > 0.8
    with Image.open(tmp_path / "slices.png") as picture:
        assert picture.size == (3 * 33, 3 * 35)


def test_the_held_out_labels_have_no_say():
    image, labels = torch.rand(9, 10, 11), torch.randint(3, (9, 10, 11))

    def weights_after_changing(rows):
        changed = labels.clone()
        changed[:, rows] = 0
        return EXAMPLE["train"](image, changed, 2, "1GiB").down[0][0].weight

    expected = weights_after_changing(slice(0))
    assert torch.equal(weights_after_changing(EXAMPLE["held_out_band"](labels)), expected)
    assert not torch.equal(weights_after_changing(slice(0, 2)), expected)


def test_a_folder_without_the_volumes_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        EXAMPLE["main"]([str(tmp_path)])
    assert "lacks t1.nii.gz, grey.nii.gz, white.nii.gz" in capsys.readouterr().err


@pytest.mark.big
def test_it_learns_tissues_on_the_whole_brain(real_data, tmp_path, capsys):
    assert min(run(real_data / "mni152", tmp_path / "slices.png", capsys)) > 0.85
