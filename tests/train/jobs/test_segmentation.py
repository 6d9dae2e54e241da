"""Jobs on scans, from the folder to what `outsize apply` makes of their bundle."""

import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from torch.nn.functional import one_hot
from torch.testing import assert_close

from outsize import bundles, volumes
from outsize.bundles.tensors import read_weights
from outsize.cli.main import main
from outsize.cli.networks import Network
from outsize.errors import ArgumentError, DataError
from outsize.train.jobs.job_file import job_from_file
from outsize.train.jobs.keys import Loss
from outsize.train.jobs.losses import make_loss
from outsize.train.jobs.running import run_job
from outsize.train.metrics import Dice
from outsize.volumes.processing import Training

CODE = """\
import torch
from torch import nn
from outsize import volumes

def make(classes=3):
    layers = nn.Conv3d(2, 8, 3, padding=1), nn.InstanceNorm3d(8), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv3d(8, classes, 1))

class Cropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv3d(2, 4, 3, 2, 1), nn.ConvTranspose3d(4, 4, 2, 2)
        self.skip, self.last = nn.Conv3d(2, 4, 1), nn.Conv3d(4, 3, 1)

    def forward(self, x):
        depth, height, width = x.shape[2:]
        return self.last(self.up(self.down(x))[..., :depth, :height, :width] + self.skip(x))

class Branching(Cropping):
    def forward(self, x):
        return super().forward(x if x.shape[2] % 2 else -x)

def flat():
    return nn.Conv2d(2, 3, 1)

def tiled():
    return volumes.Tiled(make(), "256MiB")

def data(depths):
    return [(torch.randn(2, d, 8, 40), torch.randint(3, (d, 8, 40))) for d in depths]

def flip(image, labels):
    return (image.flip(1), labels.flip(0)) if torch.rand(()) < 0.5 else (image, labels)
"""
JOB = """\
out = "out"
steps = 40
batch_size = 2
loss = "dice_cross_entropy"
model = { name = "scan net.py:make" }
data = { source = "scans", path = "set", patch = 12 }
valid = { fraction = 0.3, every = 100 }
optimizer = { name = "adam", lr = 0.05 }
"""
WHOLE = JOB.replace("12", '"whole"').replace("batch_size = 2", "batch_size = 1")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """nnU-Net's layout, with two channels far from a mean of 0, each of which shows one class."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scan net.py").write_text(CODE)
    random = np.random.default_rng(0)
    for case, shape in enumerate([(16, 14, 10), (13, 36, 12), (18, 12, 15)]):
        labels = random.integers(3, size=shape, dtype=np.uint8)
        files = {f"labelsTr/case{case}": labels}
        for channel in (0, 1):
            noise = random.normal(900, 10, shape) + 100 * (labels == channel + 1)
            files[f"imagesTr/case{case}_000{channel}"] = noise.astype(np.int16)
        for name, array in files.items():
            (path := tmp_path / f"set/{name}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)

    def run(text, resume=False):
        (tmp_path / "job.toml").write_text(text)
        return run_job(job_from_file(tmp_path / "job.toml", {}), resume=resume, folder=tmp_path)

    return run


@pytest.mark.parametrize(
    ("job", "patch"),
    [
        (JOB, [12] * 3),
        (WHOLE.replace(":make", ":Cropping"), "whole"),
        (JOB.replace(":make", ":flat"), [12] * 2),
    ],
    ids=["patches", "whole", "slices"],
)
def test_it_learns_and_outsize_apply_needs_no_flags(run, job, patch, monkeypatch):
    outcome = run(job)
    assert outcome.report.metrics["dice"] > 0.9
    record = {
        "patch": patch,
        "normalize": True,
        "orientation": "RA" if patch == [12] * 2 else "RAS",
    }
    assert bundles.load("out").metadata["volumes"] == record
    monkeypatch.setattr(
        sys, "argv", ["outsize", "apply", "out", "set/imagesTr", "found", "--argmax"]
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    for case in range(3):
        found, wanted = (
            nibabel.load(f"{folder}/case{case}.nii.gz").get_fdata()
            for folder in ("found", "set/labelsTr")
        )
        assert (found == wanted).mean() > 0.9
    assert Network(job.split('"')[5], Path("out/runs/1"), None).load(0)[1] == Training(**record)


def test_numbered_images_are_applied_one_by_one_as_they_were_learnt(run, monkeypatch):
    labels = np.random.default_rng(0).integers(3, size=(3, 12, 12), dtype="u1")
    for folder in ("images", "labels"):
        Path("cells", folder).mkdir(parents=True)
    for at, own in enumerate(labels):
        image = np.stack([own == 1, own == 2]).astype("f4") + 100 * at  # Each has its own light.
        tifffile.imwrite(f"cells/images/c{at}.tif", image, planarconfig="separate")
        tifffile.imwrite(f"cells/labels/c{at}.tif", own)
    run(JOB.replace(":make", ":flat").replace('"set"', '"cells"'))
    monkeypatch.setattr(sys, "argv", ["outsize", "apply", "out", "cells/images", "y", "--argmax"])
    with pytest.raises(SystemExit, match="0"):
        main()
    np.testing.assert_array_equal([tifffile.imread(f"y/c{at}.tif") for at in range(3)], labels)


def test_resuming_and_readers_change_no_bit_and_workers_only_the_rounding(run, tmp_path):
    job = JOB.replace("40", "6").replace("12", '12, transform = "scan net.py:flip"')
    job = job.replace('"adam"', '"sgd"')
    wanted = read_weights(run(job).version)
    other = job.replace('"out"', '"other"').replace("12", "12, readers = 1")
    run(other.replace("steps = 6", "steps = 3").replace(':make"', ':make", bundle = false'))
    assert_close(read_weights(run(other, resume=True).version), wanted, rtol=0, atol=0)
    assert_close(read_weights(run(f"workers = 2\n{job}").version), wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (
            JOB.replace(':make"', ':make", args = { classes = 2 }'),
            DataError,
            r"case.\.nii\.gz holds the label 2",
        ),
        (WHOLE.replace("batch_size = 1", "batch_size = 2"), ArgumentError, "Set batch_size = 1"),
        (WHOLE.replace(":make", ":Branching"), ArgumentError, r"once saved, would not take .*case"),
        (JOB.replace(", patch = 12", ""), ArgumentError, r"data\.patch is missing"),
        (JOB.replace("12", "[12]"), ArgumentError, r"data\.patch must be like 96"),
        (JOB.replace("12", "1"), ArgumentError, r"fails on a sample of \[1, 2, 1, 1, 1\]"),
        (JOB.replace('"set"', '"set/imagesTr"'), DataError, "must hold the folders images and"),
        (JOB.replace('"scans"', '"images"'), ArgumentError, 'patch is for source = "scans"'),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_wrong_is_refused_before_the_training(run, tmp_path, job, error, message):
    with pytest.raises(error, match=message):
        run(job)
    assert not (tmp_path / "out/runs").exists()


@pytest.mark.parametrize(("name", "depths"), [("tiled", [8, 8]), ("make", [8, 8, 9])])
def test_a_tiled_model_or_samples_of_several_sizes_are_saved_for_any_size(run, name, depths):
    head = WHOLE.partition("data =")[0].replace("40", "2").replace(":make", f":{name}")
    data = f'data = {{ source = "scan net.py:data", args = {{ depths = {depths} }} }}'
    bundle = bundles.load(run(f'{head}{data}\noptimizer = "adam"').version)
    assert bundle.metadata["volumes"] == {"patch": "whole", "normalize": False}
    names = {}
    exec(CODE, names)
    (model := names["make"]()).load_state_dict(read_weights(bundle.path))
    x = torch.randn(1, 2, 11, 35, 7)
    assert_close(volumes.apply(bundle.program.exported, x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("classes", "ours", "theirs"),
    [
        (4, {}, {}),
        (4, {"background": False}, {"include_background": False}),
        (3, {"weight": [0.2, 1, 3]}, {"weight": torch.tensor([0.2, 1, 3])}),
        (1, {}, {"sigmoid": True, "softmax": False, "to_onehot_y": False}),
    ],
)
def test_the_loss_and_its_gradient_are_monais(classes, ours, theirs):
    torch.manual_seed(0)
    scores = torch.randn(2, classes, 5, 6, 7, requires_grad=True)
    labels = torch.randint(max(classes, 2), (2, 5, 6, 7))
    labels[0][labels[0] == 2] = 0
    found = make_loss(Loss(name="dice_cross_entropy", **ours))(scores, labels)
    wanted = DiceCELoss(**{"softmax": True, "to_onehot_y": True} | theirs)(scores, labels[:, None])
    assert_close(found, wanted)
    assert_close(torch.autograd.grad(found, scores), torch.autograd.grad(wanted, scores))


def test_ignored_voxels_count_for_neither_the_loss_nor_the_metric():
    torch.manual_seed(0)
    scores, labels = torch.randn(1, 3, 8, 9), torch.randint(3, (1, 8, 9))
    labels[:, 5:] = 255
    loss = make_loss(Loss(name="dice_cross_entropy", ignore_index=255))
    assert_close(loss(scores, labels), loss(scores[:, :, :5], labels[:, :5]))
    (dice := Dice()).add(scores, labels)
    found, wanted = (one_hot(x[:, :5]).movedim(-1, 1) for x in (scores.argmax(1), labels))
    theirs = compute_dice(found, wanted, include_background=False).mean()
    assert dice.result() == {"dice": pytest.approx(float(theirs))}
