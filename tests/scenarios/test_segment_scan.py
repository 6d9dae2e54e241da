import re
import runpy
from pathlib import Path

import nibabel
import pytest
from PIL import Image

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "segment_scan.py"))


def run(folder, out, capsys, *options):
    EXAMPLE["main"]([str(folder), "--out", str(out), *options])
    scores = re.search(r"grey matter (\S+), white matter (\S+)", capsys.readouterr().out)
    return [float(score) for score in scores.groups()]


def test_it_segments_a_crop_alike_from_nifti_and_dicom(real_data, tmp_path, capsys):
    for name in EXAMPLE["FILES"]:
        whole = nibabel.load(real_data / "mni152" / name)
        nibabel.save(whole.slicer[25:58, 80:130, 85:120], tmp_path / name)
    assert min(run(tmp_path, tmp_path / "out", capsys, "--steps=100", "--patch=16")) > 0.75
    with Image.open(tmp_path / "out/from_nifti.png") as picture:
        assert len(picture.getcolors(1 << 24)) > 100
    assert (tmp_path / "out/from_dicom.png").read_bytes() == Path(picture.filename).read_bytes()


@pytest.mark.big
def test_it_segments_the_whole_brain(real_data, tmp_path, capsys):
    assert min(run(real_data / "mni152", tmp_path / "out", capsys)) > 0.85
