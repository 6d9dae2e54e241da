import runpy
import sys

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from torch.export import Dim

from outsize import bundles
from outsize.cli import applying
from outsize.cli.main import main

NETWORK = """
from torch import nn

def make(width=4):
    layers = nn.Conv3d(1, width, 3, padding=1), nn.InstanceNorm3d(width, affine=True), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv3d(width, 3, 3, padding=1))
"""
AFFINE = np.diag([2.0, 1.0, 0.5, 1.0])


@pytest.fixture
def case(tmp_path, monkeypatch):
    """A network saved in every way, a volume, and torch's result with its channels last."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my network.py").write_text(NETWORK)
    model = runpy.run_path("my network.py")["make"](6).eval()
    volume = torch.randint(100, (1, 1, 21, 18, 25)).float()
    nibabel.save(nibabel.Nifti1Image(volume[0, 0].short().numpy(), AFFINE), "in.nii.gz")
    torch.save(model.state_dict(), "weights.pt")
    with torch.no_grad():
        return model, volume, model(volume)[0].permute(1, 2, 3, 0).numpy()


@pytest.fixture
def outsize(monkeypatch, capfd):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["outsize", "apply", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capfd.readouterr()

    return call


FACTORY = ("my network.py:make", "--weights=weights.pt", '--args={"width": 6}')


def test_every_kind_of_model_gives_torchs_result(case, outsize, monkeypatch):
    model, volume, expected = case
    free = [dict.fromkeys((2, 3, 4), Dim.AUTO)]
    example = (torch.zeros(1, 1, 8, 9, 10),)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=free), "free.pt2")
    bundles.save(model, (volume,), "bundle")
    monkeypatch.setattr(applying, "_LINE_SECONDS", 0)
    for index, named in enumerate([["free.pt2"], ["bundle"], ["bundle/1"], FACTORY]):
        code, _, shown = outsize(*named, "in.nii.gz", out := f"out{index}.nii.gz")
        assert code == 0
        assert "100% after" in shown
        np.testing.assert_allclose(nibabel.load(out).get_fdata(), expected, atol=1e-5)
        np.testing.assert_array_equal(nibabel.load(out).affine, AFFINE)

    assert outsize("free.pt2", "in.nii.gz", "labels.tif", "--argmax", "--workers=2")[0] == 0
    labels = expected.argmax(-1).astype("u1")
    np.testing.assert_array_equal(tifffile.imread("labels.tif"), labels, strict=True)


def test_a_plan_writes_nothing(case, outsize, tmp_path):
    code, printed, _ = outsize(*FACTORY, "in.nii.gz", "new/out.zarr", "--plan")
    assert code == 0
    assert all(word in printed for word in ("passes", "tiles", "of memory", "of disk"))
    assert not (tmp_path / "new").exists()


def test_mistakes_get_one_line(case, outsize, tmp_path):
    model, *_ = case
    torch.export.save(torch.export.export(model, (torch.zeros(1, 1, 8, 8, 8),)), "fixed.pt2")
    (tmp_path / "cut.nii.gz").write_bytes((tmp_path / "in.nii.gz").read_bytes()[:-100])
    np.save("two.npy", np.zeros((2, 8, 8, 8)))
    files = ("in.nii.gz", "out.npy")
    mistakes = {
        "exported for [1, 1, 8, 8, 8], but the input is [1, 1, 21, 18, 25]": ("fixed.pt2", *files),
        "none.pt2 does not exist": ("none.pt2", *files),
        "weights.pt is not an exported model": ("weights.pt", *files),
        "is a saved model. --weights": ("fixed.pt2", *files, "--weights=weights.pt"),
        "weights.pt does not fit the model": (*FACTORY[:2], *files),
        "unexpected keyword argument 'depth'": (FACTORY[0], *files, '--args={"depth": 1}'),
        "must be a JSON object": (FACTORY[0], *files, "--args=width=3"),
        'no module "nowhere"': ("nowhere:make", *files),
        "cut.nii.gz is truncated": (*FACTORY, "cut.nii.gz", "out.npy"),
        "channels": (*FACTORY, "two.npy", "out.npy"),
        "--memory must be a size": (*FACTORY, *files, "--memory=lots"),
        "write torch.nn:Tanh": ("torch.nn.Tanh", *files),
        "--gpu-memory goes with --gpu": (*FACTORY, *files, "--gpu-memory=1GiB"),
        "GPU 99 does not exist": (*FACTORY, *files, "--gpu=99"),
        "~x.npy does not exist": (FACTORY[0], "~x.npy", "out.npy"),
        "cannot be written in /proc": (*FACTORY, "in.nii.gz", "/proc/out.npy"),
        "at least": (*FACTORY, *files, "--memory=1MiB"),
    }
    for cause, arguments in mistakes.items():
        code, _, message = outsize(*arguments)
        assert (code, message.count("\n")) == (1, 1)
        assert cause in message
        assert "model.strict" not in message
    assert not [*tmp_path.glob("out*"), *tmp_path.glob(".*")]
