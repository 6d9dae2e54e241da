"""`outsize apply` with an nnU-Net checkpoint, against nnU-Net's steps on the whole scan."""

import itertools
import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

from outsize.volumes.nnunet import preparation

NETWORK = """
import torch
from torch import nn

def make(channels=1, axes=3):
    torch.manual_seed(0)
    conv, norm = (getattr(nn, f"{name}{axes}d") for name in ("Conv", "InstanceNorm"))
    return nn.Sequential(conv(channels, 4, 3, padding=1), nn.Tanh(), norm(4), conv(4, 3, 1))
"""
CT = {"mean": 110.0, "std": 40.0, "percentile_00_5": 50.0, "percentile_99_5": 190.0}
HOW = {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None}
PLANS = {
    "image_reader_writer": "SimpleITKIO",
    "transpose_forward": [0, 1, 2],
    "foreground_intensity_properties_per_channel": {"0": CT},
    "label_manager": "LabelManager",
}
CONFIGURATION = {
    "preprocessor_name": "DefaultPreprocessor",
    "patch_size": [8, 14, 12],
    "spacing": [1.7, 1.1, 0.9],
    "normalization_schemes": ["CTNormalization"],
    "use_mask_for_norm": [False],
    "resampling_fn_data": "resample_data_or_seg_to_shape",
    "resampling_fn_data_kwargs": HOW,
    "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
    "resampling_fn_probabilities_kwargs": HOW | {"order": 1},
}
DATASET = {"labels": {"background": 0, "a": 1, "b": 2}}
REGIONS = {
    "labels": {"background": 0, "all": [1, 2, 4], "core": [2, 4], "rim": 4},
    "regions_class_order": [1, 2, 4],
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "unet.py").write_text(NETWORK)
    (tmp_path / "scans").mkdir()


def checkpoint(plans=(), dataset=DATASET, mirror=(1,), **own):
    """Return the network, its settings, and the arguments that name it."""
    plans = PLANS | dict(plans)
    settings = plans | CONFIGURATION | own | {"mirror": mirror or ()}
    sizes = {"channels": len(settings["use_mask_for_norm"]), "axes": len(settings["patch_size"])}
    model = runpy.run_path("unet.py")["make"](**sizes).eval()
    plans["configurations"] = {"base": CONFIGURATION, "own": {"inherits_from": "base", **own}}
    contents = {
        "network_weights": model.state_dict(),
        "_best_ema": np.float64(0.5),
        "init_args": {"plans": plans, "configuration": "own", "dataset_json": dataset},
        "inference_allowed_mirroring_axes": mirror,
    }
    torch.save(contents, "final.pth")
    return model, settings, ["unet.py:make", "--weights=final.pth", f"--args={json.dumps(sizes)}"]


def scan(name, spacing=(1.5, 1, 1), channels=1, shape=(13, 22, 25)):
    """A hollow ball among zeros, with its axes turned in the patient."""
    radii = sum(
        x**2 for x in np.meshgrid(*(np.linspace(-1.3, 1.2, n) for n in shape), indexing="ij")
    )
    images = []
    for channel in range(channels):
        values = np.random.default_rng(channel).integers(1, 255, shape) * (abs(radii - 0.55) < 0.45)
        images.append(image := sitk.GetImageFromArray(values.astype("i2")))
        image.SetSpacing(spacing[::-1])
        image.SetDirection((0, 1, 0, 0, 0, -1, -1, 0, 0))
        sitk.WriteImage(image, f"scans/{name}_{channel:04}.nii.gz")
    return images


def resized(x, shape, order, coarse):
    def zoomed(values, shape, order):
        zoom = np.divide(shape, values.shape)
        result = ndimage.zoom(values, zoom, order=order, mode="nearest", grid_mode=True)
        return result.clip(values.min(), values.max())

    if coarse is None:
        return np.stack([zoomed(one, shape, order) for one in x])
    flat = np.delete(shape, coarse)
    planes = ([zoomed(plane, flat, order) for plane in np.moveaxis(one, coarse, 0)] for one in x)
    return np.stack([zoomed(np.stack(some, coarse), shape, 0) for some in planes])


def normalised(x, scheme, inside):
    if scheme == "CTNormalization":
        return (x.clip(50, 190) - 110) / 40
    if scheme == "ZScoreNormalization":
        return (x - x[inside].mean()) / x[inside].std() * inside
    return (x - x.min()) / np.ptp(x) if scheme == "RescaleTo01Normalization" else x


@torch.no_grad()
def windowed(model, x, patch, mirror):
    if len(patch) < x.ndim - 1:
        return np.stack([windowed(model, one, patch, mirror) for one in x.swapaxes(0, 1)], 1)
    weights = np.zeros(patch)
    weights[tuple(side // 2 for side in patch)] = 1
    weights = ndimage.gaussian_filter(weights, np.divide(patch, 8), mode="constant")
    weights = (10 * weights / weights.max()).astype("f2").astype("f8")
    weights[weights == 0] = weights[weights > 0].min()
    rooms = np.subtract(x.shape[1:], patch)
    starts = (
        np.linspace(0, r, -(-2 * r // p) + 1).round() for r, p in zip(rooms, patch, strict=True)
    )
    flips = [some for n in range(4) for some in itertools.combinations(np.add(mirror, 2), n)]
    sums, total = np.zeros((3, *x.shape[1:])), np.zeros(x.shape[1:])
    for corner in itertools.product(*starts):
        where = (..., *(slice(int(a), int(a) + n) for a, n in zip(corner, patch, strict=True)))
        tile = torch.from_numpy(x[where]).float()[None]
        sums[where] += np.mean([model(tile.flip(f)).flip(f)[0].numpy() for f in flips], 0) * weights
        total[where] += weights
    return sums / total


def logits(model, settings, images, coarse):
    """On the scan's grid, as Z, Y, X. They are NaN where it was cropped."""
    if turns := settings["image_reader_writer"].endswith("Reorient"):
        images = [sitk.DICOMOrient(image, "RAS") for image in images]
    axes = settings["transpose_forward"]
    x = np.stack([sitk.GetArrayFromImage(one).transpose(axes) for one in images]).astype(float)
    spacing, target = np.array(images[0].GetSpacing()[::-1])[axes], settings["spacing"]
    inside = ndimage.binary_fill_holes(x.any(0))
    (box,) = ndimage.find_objects(inside.astype(int))
    schemes = zip(x, settings["normalization_schemes"], settings["use_mask_for_norm"], strict=True)
    crop = np.stack([normalised(v[box], s, inside[box] | (not masked)) for v, s, masked in schemes])
    shape = (spacing / [*spacing[: 3 - len(target)], *target] * crop.shape[1:]).round().astype(int)
    scores = windowed(
        model, resized(crop, shape, 3, coarse), settings["patch_size"], settings["mirror"]
    )
    result = np.full((3, *x.shape[1:]), np.nan)
    result[:, *box] = resized(scores, crop.shape[1:], 1, coarse)
    found = [sitk.GetImageFromArray(one.transpose(np.argsort(axes))) for one in result]
    for one in found:
        one.CopyInformation(images[0])
    return np.stack(
        [sitk.GetArrayFromImage(sitk.DICOMOrient(one, "ILA") if turns else one) for one in found]
    )


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


MASKED = {"normalization_schemes": ["ZScoreNormalization"] * 2, "use_mask_for_norm": [True, False]}
PLAIN = MASKED | {"normalization_schemes": ["RescaleTo01Normalization", "NoNormalization"]}
TURNED = {"image_reader_writer": "NibabelIOWithReorient", "transpose_forward": [2, 0, 1]}


@pytest.mark.parametrize(
    ("spacing", "coarse", "changes"),
    [
        ((1.5, 1, 1), None, {"mirror": (0, 2)}),
        (
            (5, 1, 1),
            1,
            MASKED | {"plans": {"transpose_forward": [1, 0, 2]}, "spacing": [1.2, 3, 1]},
        ),
        ((2, 1, 1.2), None, PLAIN | {"plans": TURNED, "spacing": [1.4, 1.1, 1.5]}),
        ((4, 1, 1), 0, {"patch_size": [14, 12], "spacing": [0.8, 1.3], "mirror": None}),
    ],
    ids=["CT", "masked thick slices", "reoriented", "2-D"],
)
def test_the_result_is_nnunets(outsize, monkeypatch, spacing, coarse, changes):
    monkeypatch.setattr(preparation, "_BLOCK_VALUES", 4000)
    model, settings, named = checkpoint(**changes)
    images = scan("a", spacing, len(settings["use_mask_for_norm"]))
    code, _, shown = outsize(*named, "scans", "out")
    assert code == 0, shown
    expected = torch.from_numpy(logits(model, settings, images, coarse)).softmax(0).nan_to_num()
    expected[0][expected.sum(0) == 0] = 1
    np.testing.assert_allclose(read("out/a.nii.gz"), expected, atol=2e-4)


@pytest.mark.parametrize("dataset", [DATASET, REGIONS])
def test_labels_lie_on_their_scan(outsize, dataset):
    model, settings, named = checkpoint(dataset=dataset)
    scores = np.nan_to_num(logits(model, settings | {"mirror": ()}, images := scan("a"), None))
    flags = "--argmax", "--mirror=none", "--preview=a.png"
    assert outsize(*named, "scans/a_0000.nii.gz", "a.nrrd", *flags)[0] == 0
    by_regions = np.select(scores[::-1] > 0, [4, 2, 1])
    np.testing.assert_array_equal(
        read("a.nrrd"), scores.argmax(0) if dataset is DATASET else by_regions
    )
    assert sitk.ReadImage("a.nrrd").IsSameImageGeometryAs(images[0])
    assert "8×14×12" in outsize(*named, "scans", "out", "--plan")[1]


def test_a_scan_that_lacks_a_modality_fails_alone(outsize, tmp_path):
    named = checkpoint(**MASKED, mirror=None)[2]
    for name in "abc":
        scan(name, channels=2)
    (tmp_path / "scans/a_0000.nii.gz").unlink()
    (tmp_path / "scans/c_0001.nii.gz").unlink()
    code, _, shown = outsize(*named, "scans", "out", "--argmax")
    assert (code, [path.name for path in (tmp_path / "out").iterdir()]) == (1, ["b.nii.gz"])
    assert "a_0000.nii.gz does not exist" in shown
    assert "take 2 channels, but scans/c_0000.nii.gz has 1" in shown


def test_what_is_not_followed_is_refused_by_name(outsize):
    scan("a")
    np.save("plain.npy", np.ones((8, 8, 8)))
    for words, changes, *arguments in [
        ('a cascade, which needs the labels of "3d_lowres"', {"previous_stage": "3d_lowres"}),
        ("\"preprocessor_name\" is 'Mine'", {"preprocessor_name": "Mine"}),
        ("is 'Mine'", {"normalization_schemes": ["Mine"]}),
        ("resample_torch_fornnunet", {"resampling_fn_data": "resample_torch_fornnunet"}),
        ('"resampling_fn_data_kwargs.mode"', {"resampling_fn_data_kwargs": {"mode": "x"}}),
        ("\"image_reader_writer\" is 'Mine'", {"plans": {"image_reader_writer": "Mine"}}),
        ('"transpose_forward" does not fit', {"plans": {"transpose_forward": [0, 0, 1]}}),
        ("they are damaged", {"inherits_from": "own"}),
        ("but the model gives", {"dataset": {"labels": {"background": 0, "a": 1}}}),
        ("settle --patch", {}, "scans", "out", "--patch=8"),
        ("settle --normalize", {}, "scans", "out", "--no-normalize"),
        ("give --mirror none", {}, "scans", "out", "--mirror=0"),
        ("plain.npy does not give its own", {}, "plain.npy", "out.npy"),
        ("needs memory of at least", {}, "scans", "out", "--memory=64MiB"),
    ]:
        code, _, shown = outsize(*checkpoint(**changes)[2], *arguments or ("scans", "out"))
        assert code
        assert words in shown


MEASURED = """
import sys
from outsize.cli import applying, main
from outsize.kernels.ahead import peak_bytes
before = peak_bytes()
try:
    main.main()
finally:
    print(peak_bytes() - before)
"""


@pytest.mark.big
def test_the_budget_holds_on_a_scan_that_is_larger():
    named = checkpoint(**MASKED, patch_size=[64] * 3, spacing=[1.4, 1.2, 0.9], mirror=None)[2]
    scan("a", channels=2, shape=(300, 400, 400))
    flags = "--argmax", "--memory=320MiB", "--overlap=0"
    command = [sys.executable, "-c", MEASURED, "apply", *named, "scans", "out", *flags]
    child = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stderr
    assert int(child.stdout) <= 320 << 20
