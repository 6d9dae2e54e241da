import runpy
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from monai.inferers import sliding_window_inference
from PIL import Image
from torch.export import Dim

from outsize import bundles
from outsize.cli import applying
from outsize.volumes import precision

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


NETWORK_ONLY = ("my network.py:make", "--weights=weights.pt", '--args={"width": 6}')
FACTORY = (*NETWORK_ONLY, "--patch=whole")


def test_every_kind_of_model_gives_torchs_result(case, outsize, monkeypatch):
    model, volume, expected = case
    free = [dict.fromkeys((2, 3, 4), Dim.AUTO)]
    example = (torch.zeros(1, 1, 8, 9, 10),)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=free), "free.pt2")
    bundles.save(model, (volume,), "bundle")
    monkeypatch.setattr(applying, "_LINE_SECONDS", 0)
    for index, named in enumerate([["free.pt2"], ["bundle"], ["bundle/1"], FACTORY]):
        code, _, shown = outsize(*named, "in.nii.gz", out := f"out{index}.nii.gz", "--patch=whole")
        assert code == 0
        assert "100% after" in shown
        np.testing.assert_allclose(nibabel.load(out).get_fdata(), expected, atol=1e-5)
        np.testing.assert_array_equal(nibabel.load(out).affine, AFFINE)

    flags = "--argmax", "--workers=2", "--patch=whole"
    assert outsize("free.pt2", "in.nii.gz", "labels.tif", *flags)[0] == 0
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
        "--patch whole if it learnt on whole scans": (*NETWORK_ONLY, *files),
        'like 96,96,64 or whole, not "big"': (*NETWORK_ONLY, *files, "--patch=big"),
        "patch must be one length": (*NETWORK_ONLY, *files, "--patch=0"),
        "fails on a patch of [1, 2, 8, 8, 8]": (*NETWORK_ONLY, "two.npy", "out.npy", "--patch=8"),
        "--overlap is a fraction": (*FACTORY, *files, "--overlap=25"),
        "needs --patch SIZE": (*FACTORY, *files, "--mirror=all"),
        "a preview is a PNG file": (*FACTORY, *files, "--preview=out.jpg"),
        "would replace or join": (*FACTORY, "in.nii.gz", "out.png", "--preview=out.png"),
        "at least": (*FACTORY, *files, "--memory=1MiB"),
    }
    for cause, arguments in mistakes.items():
        code, _, message = outsize(*arguments)
        assert (code, message.count("\n")) == (1, 1)
        assert cause in message
        assert "model.strict" not in message
    assert not [*tmp_path.glob("out*"), *tmp_path.glob(".*")]


@torch.no_grad()
def by_patches(model, volume, patch=8):
    scores = sliding_window_inference(volume, patch, 1, model, 0.25, "gaussian")
    return scores[0].permute(1, 2, 3, 0).numpy()


@pytest.mark.filterwarnings("ignore")
def test_every_kind_of_model_runs_by_patches(case, outsize):
    model, volume, _ = case
    example = (torch.zeros(1, 1, 8, 8, 8),)
    torch.jit.script(model).save("script.pt")
    torch.jit.freeze(torch.jit.script(model)).save("frozen.ts")
    torch.onnx.export(model, example, "model.onnx", dynamo=False)
    torch.export.save(torch.export.export(model, example), "fixed.pt2")
    expected = by_patches(model, volume)
    for named in (["script.pt"], ["frozen.ts"], ["model.onnx"], ["fixed.pt2"], NETWORK_ONLY):
        code, _, message = outsize(*named, "in.nii.gz", "out.nii")
        assert (code, "--patch" in message) == (1, True)
        assert outsize(*named, "in.nii.gz", "out.nii", "--patch", "8x8x8")[0] == 0
        np.testing.assert_allclose(nibabel.load("out.nii").get_fdata(), expected, atol=1e-5)


def test_a_network_that_mixes_all_positions_is_asked_for_its_patch(case, outsize):
    Path("mixing.py").write_text(BRIGHT.replace("x], 1)", "x.cumsum(2)], 1)"))
    code, _, message = outsize("mixing.py:Bright", "in.nii.gz", "out.nii")
    assert (code, "--patch whole" in message) == (1, True)


def test_a_bundle_runs_as_it_was_trained(case, outsize):
    model, volume, _ = case
    record = {"volumes": {"patch": [8, 8, 8], "normalize": True}}
    bundles.save(model, (torch.zeros(1, 1, 8, 8, 8),), "bundle", metadata=record)
    normal = (volume - volume.mean()) / volume.std(correction=0)
    for named, seen in (
        (["bundle"], normal),
        (["bundle", "--no-normalize"], volume),
        ([*NETWORK_ONLY, "--weights=bundle"], normal),
    ):
        assert outsize(*named, "in.nii.gz", "out.nii")[0] == 0
        found = nibabel.load("out.nii").get_fdata()
        np.testing.assert_allclose(found, by_patches(model, seen), atol=1e-5)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_folder_of_scans_goes_on_past_those_that_fail(case, outsize, tmp_path, workers):
    (tmp_path / "sum.py").write_text(SUM)
    (scans := tmp_path / "scans").mkdir()
    (results := tmp_path / "results").mkdir()
    for number, name in enumerate(["a", "b", "c [red]"]):
        for channel in range(2):
            values = np.full((4, 5, 6 + number), 10 * number + channel + 1, "i2")
            nibabel.save(nibabel.Nifti1Image(values, AFFINE), scans / f"{name}_000{channel}.nii")
    (scans / "a_0001.nii").write_bytes((scans / "a_0001.nii").read_bytes()[:-9])
    (results / "a.nii").write_bytes(b"an earlier result")
    code, _, shown = outsize(
        "sum.py:Sum", "scans", "results", "--preview=views", f"--workers={workers}"
    )
    assert code == 1
    assert "Wrote 2 of 3 results" in shown
    assert "1 of 3 scans failed:\n  a: " in shown
    assert "a_0001.nii is truncated" in shown
    assert (results / "a.nii").read_bytes() == b"an earlier result"
    for name, depth, value in (("b", 7, 11 + 1200), ("c [red]", 8, 21 + 2200)):
        found = nibabel.load(results / f"{name}.nii").get_fdata()
        np.testing.assert_array_equal(found, np.full((4, 5, depth), value))
        assert (tmp_path / "views" / f"{name}.png").is_file()
    assert (tmp_path / "loads").read_text() == "x" * workers
    for out, cause in (("scans/out", "lies among the scans"), ("out.nii", "must be a folder too")):
        assert cause in outsize("sum.py:Sum", "scans", out)[2]


@pytest.mark.filterwarnings("ignore")
def test_numbers_count_scans_if_the_network_takes_only_one(case, outsize):
    model, volume, _ = case
    torch.onnx.export(model, (torch.zeros(1, 1, 8, 8, 8),), "model.onnx", dynamo=False)
    Path("scans").mkdir()
    for number in (0, 1, 3):
        np.save(f"scans/t_000{number}.npy", volume[0, 0].numpy() ** (number / 2))
    for out, named in enumerate((NETWORK_ONLY, ["model.onnx"])):
        code, _, shown = outsize(*named, "scans", f"out{out}", "--patch=8")
        assert (code, "Traceback" in shown) == (0, False), shown
        found = np.load(f"out{out}/t_0003.npy").transpose(1, 2, 3, 0)
        np.testing.assert_allclose(found, by_patches(model, volume**1.5), atol=1e-4)


SUM = """
from torch import nn

class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        with open("loads", "a") as file:
            file.write("x")

    def forward(self, x):
        return x[:, :1] + 100 * x[:, 1:]
"""

BRIGHT = """
import torch

class Bright(torch.nn.Module):
    def forward(self, x):
        return torch.cat([x * 0 + 150, x], 1)
"""


@pytest.mark.parametrize("out", ["out.nii.gz", "out.npy", "out.tif", "out.nrrd"])
@pytest.mark.parametrize("stored", ["RAS", "PSL"])
def test_a_preview_shows_labels_where_a_radiologist_expects_them(case, outsize, stored, out):
    """The spot lies at the patient's right, front and top."""
    values = np.indices((40, 20, 10)).sum(0).astype("i2")
    values[30:34, 15:17, 8:9] = 200
    image = nibabel.Nifti1Image(values, np.diag([1.0, 2, 4, 1]))
    turn = nibabel.orientations.ornt_transform(
        *map(nibabel.orientations.axcodes2ornt, ("RAS", stored))
    )
    nibabel.save(image.as_reoriented(turn), "spot.nii")
    Path("bright.py").write_text(BRIGHT)
    code, _, shown = outsize("bright.py:Bright", "spot.nii", out, "--argmax", "--preview=new/p.png")
    assert code == 0, shown
    pixels = np.asarray(Image.open("new/p.png")).astype(int)
    assert pixels.shape == (512, 3 * 512 + 2 * 8, 3)
    for number, expected in enumerate([(0.2, 0.2), (0.15, 0.2), (0.15, 0.2)]):
        panel = pixels[:, 520 * number :][:, :512]
        is_red = panel[..., 0] > panel[..., 1] + 50
        np.testing.assert_allclose(np.argwhere(is_red).mean(0) / 512, expected, atol=0.01)
        assert panel[is_red][:, 1].min() > 150  # The bright spot lies beneath.


def test_images_give_an_image_each_or_one_stack(case, outsize):
    Path("bright.py").write_text(
        BRIGHT + "make = lambda: torch.nn.Sequential(torch.nn.MaxPool2d(1), Bright())"
    )
    Path("images").mkdir()
    planes = np.random.default_rng(0).integers(256, size=(3, 6, 7), dtype="u1")
    for number, plane in enumerate(planes):
        Image.fromarray(plane).save(f"images/z{number}.png")
    assert outsize("bright.py:make", "images", "masks", "--argmax", "--preview=views")[0] == 0
    found = [Image.open(f"masks/z{number}.png") for number in range(3)]
    np.testing.assert_array_equal(found, planes > 150)
    assert Image.open("views/z0.png").size == (512, 439)
    assert outsize("bright.py:make", "images", "stack.tif", "--argmax", "--preview=p.png")[0] == 0
    np.testing.assert_array_equal(tifffile.imread("stack.tif"), planes > 150)


@pytest.mark.parametrize("patch", [[21, 18, 25], "whole"])
def test_a_scan_that_is_stored_another_way_is_turned_for_a_bundle(case, outsize, patch):
    model, volume, expected = case
    record = {"volumes": {"patch": patch, "orientation": "RAS"}}
    bundles.save(model, (volume,), "bundle", metadata=record)
    codes = map(nibabel.orientations.axcodes2ornt, ("RAS", "PSL"))
    turned = nibabel.load("in.nii.gz").as_reoriented(nibabel.orientations.ornt_transform(*codes))
    nibabel.save(turned, "turned.nii")
    code, _, shown = outsize("bundle", "turned.nii", "out.nii")
    assert code == 0, shown
    np.testing.assert_array_equal((found := nibabel.load("out.nii")).affine, turned.affine)
    np.testing.assert_allclose(nibabel.as_closest_canonical(found).get_fdata(), expected, atol=1e-5)


def test_bfloat16_is_asked_for_by_a_flag(case, outsize, monkeypatch):
    wide = ("my network.py:wide", "in.nii.gz", "out.nii.gz", "--patch=whole")
    with Path("my network.py").open("a") as file:
        file.write("wide = lambda: nn.Sequential(nn.Conv3d(1, 32, 1), nn.Conv3d(32, 32, 3))")
    monkeypatch.setattr(precision, "instructions", lambda: "matrices")
    assert "bfloat16_conv" in outsize(*wide, "--precision=bfloat16", "--plan")[1]
    assert "bfloat16_conv" not in outsize(*wide, "--plan")[1]
    monkeypatch.setattr(precision, "instructions", lambda: None)
    code, _, shown = outsize(*wide, "--precision=bfloat16")
    assert (code, "Running in float32" in shown) == (0, True)
    code, _, shown = outsize(*wide, "--precision=half")
    assert code
    assert '--precision must be "float32" or "bfloat16"' in shown
