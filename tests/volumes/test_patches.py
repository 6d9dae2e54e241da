"""Patches against MONAI's sliding window."""

import copy
import functools
import itertools
import json
import re
import subprocess
import sys

import nibabel
import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from monai.inferers import sliding_window_inference
from monai.networks import nets
from torch import nn
from torch.testing import assert_close

from outsize import cluster, volumes
from outsize.errors import ArgumentError, DataError, OutOfMemoryError, UnsupportedError
from outsize.volumes import patches

close = functools.partial(assert_close, atol=2e-5, rtol=1e-4)


def network(axes=3, channels=1, classes=3):
    conv, norm = getattr(nn, f"Conv{axes}d"), getattr(nn, f"InstanceNorm{axes}d")
    torch.manual_seed(0)
    layers = conv(channels, 4, 3, padding=1), norm(4, affine=True), nn.ReLU(), conv(4, classes, 1)
    return nn.Sequential(*layers).eval()


class Then(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.inner, self.function = inner or network(), function

    def forward(self, x):
        return self.function(self.inner(x))


class Opaque(Then):
    """It looks at its values, so it cannot be traced, and it spoils its input."""

    def forward(self, x):
        scores = self.inner(x) * float(x.abs().max())
        self.last = x.zero_()
        return self.function(scores)


@torch.no_grad()
def monai(model, x, patch, overlap=0.25):
    return sliding_window_inference(x, patch, 1, lambda p: model(p.clone()), overlap, "gaussian")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(patches, "_BLOCK_VALUES", 700)


@pytest.mark.parametrize(
    ("shape", "patch", "overlap"),
    [
        ((1, 1, 21, 18, 13), 8, 0.25),
        ((2, 1, 17, 8, 9), (6, 8, 4), 0.5),
        ((1, 1, 5, 19, 2), 8, 0.25),
        ((1, 1, 16, 16, 9), 8, 0),
        ((1, 1, 7, 6, 6), 5, 0.9),
        ((3, 1, 30, 11), (8, 16), 0.25),
    ],
)
@pytest.mark.parametrize("kind", [Then, Opaque])
def test_patches_give_monais_result(shape, patch, overlap, kind, small_blocks):
    model, x = kind(lambda y: y, network(len(shape) - 2)), torch.randn(shape)
    before, fractions = x.clone(), []
    found = volumes.apply(model, x, patch=patch, overlap=overlap, progress=fractions.append)
    assert not hasattr(model, "last")
    close(found, monai(model, x, patch, overlap))
    assert torch.equal(x, before)
    assert (fractions, fractions[-1]) == (sorted(fractions), 1)
    assert len(fractions) == volumes.plan(model, x, patch=patch, overlap=overlap).tiles


def onnx_session(model, x, path):
    torch.onnx.export(model, (x,), path, dynamo=False)
    return onnxruntime.InferenceSession(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["script", "onnx", "exported", "unetr", "swin"])
def test_any_network_runs_by_patches(kind, tmp_path):
    model, patch, x = network(), (8, 8, 8), torch.randn(1, 1, 12, 8, 13)
    if kind == "unetr":
        patch, x = (32, 32, 16), torch.randn(1, 1, 40, 32, 16)
        model = nets.UNETR(1, 2, patch, 4, hidden_size=24, mlp_dim=8, num_heads=2).eval()
    if kind == "swin":
        patch, x = (64, 64), torch.randn(1, 1, 70, 60)
        model = nets.SwinUNETR(1, 2, feature_size=12, spatial_dims=2).eval()
    example = torch.zeros(1, 1, *patch)
    given = {
        "script": lambda: torch.jit.script(model),
        "onnx": lambda: onnx_session(model, example, tmp_path / "model.onnx"),
        "exported": lambda: torch.export.export(model, (example,)),
    }.get(kind, lambda: model)()
    assert_close(volumes.apply(given, x, patch=patch), monai(model, x, patch), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [Then, Opaque])
def test_several_results_and_other_scales_are_blended_alike(kind, small_blocks):
    def heads(y):
        return {"a": y, "half": nn.functional.avg_pool3d(y, 2), "up": y.repeat_interleave(2, 3)}

    model, x = kind(heads), torch.randn(1, 1, 20, 4, 14)
    found = volumes.apply(model, x, patch=8)
    assert [*found] == ["a", "half", "up"]
    for name, result in found.items():  # MONAI would resize one result's weights for the next.
        close(result, monai(lambda patch, name=name: model(patch)[name], x, 8))


@pytest.mark.parametrize(("mirror", "axes"), [(True, (2, 3, 4)), ([2, 0], (2, 4))])
@pytest.mark.parametrize("kind", [Then, Opaque])
def test_mirrorings_are_averaged(mirror, axes, kind):
    model, x = kind(lambda y: y), torch.randn(1, 1, 11, 6, 8)
    flips = [some for n in range(4) for some in itertools.combinations(axes, n)]

    def averaged(patch):
        return sum(model(patch.flip(some)).flip(some) for some in flips) / len(flips)

    close(volumes.apply(model, x, patch=8, mirror=mirror), monai(averaged, x, 8))


@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.parametrize("suffix", [".npy", ".nii.gz"])
def test_files_are_normalised_as_a_whole_and_labelled_after_blending(
    spills, suffix, tmp_path, monkeypatch, small_blocks
):
    model, x = network(), (torch.randn(1, 1, 19, 6, 21) * 50 + 1000).round()
    x[..., 10:] += 100
    source, out = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    np.save(tmp_path / "in.npy", x[0, 0].short().numpy())
    nibabel.save(nibabel.Nifti1Image(x[0, 0].short().numpy(), np.eye(4)), tmp_path / "in.nii.gz")
    if spills:
        monkeypatch.setattr(patches.Blend, "ring_bytes", lambda *_: 1 << 30)
    options = {"patch": 8, "normalize": True, "argmax": True}
    assert ("on disk" in str(volumes.plan(model, source, out, **options))) == spills
    volumes.apply(model, source, out, **options)
    found = np.load(out) if suffix == ".npy" else np.asarray(nibabel.load(out).dataobj)
    expected = monai(model, (x - x.mean()) / x.std(correction=0), 8).argmax(1)[0]
    np.testing.assert_array_equal(found, expected.numpy().astype("u1"), strict=True)


@pytest.mark.parametrize("patch", [None, 8])
def test_a_flat_network_sees_slices_that_were_normalised_together(patch, tmp_path):
    model, x = network(2)[::3], torch.randn(1, 1, 3, 12, 9) + torch.arange(3.0)[:, None, None]
    planes = ((x - x.mean()) / x.std(correction=0))[0].transpose(0, 1)
    expected = monai(model, planes, patch or (12, 9)).transpose(0, 1)[None]
    close(volumes.apply(model, x, patch=patch, normalize=True), expected)
    tifffile.imwrite(tmp_path / "in.tif", x[0, 0].numpy(), imagej=True, metadata={"axes": "ZYX"})
    options = {"patch": patch, "normalize": True, "argmax": True}
    out = volumes.apply(model, tmp_path / "in.tif", tmp_path / "out.tif", **options)
    np.testing.assert_array_equal(tifffile.imread(out), expected[0].argmax(0))
    assert_close(volumes.apply(model, x, **options), expected.argmax(1, True).byte())


def test_a_whole_volume_is_normalised_by_channel():
    model, x = nn.Conv3d(2, 2, 3, padding=1), torch.randn(2, 2, 9, 8, 7) * 3 + 1e3
    x[1, 0] = 7
    mean, deviation = x.mean((2, 3, 4), True), x.std((2, 3, 4), correction=0, keepdim=True)
    expected = model(((x - mean) / deviation).nan_to_num())
    assert_close(volumes.apply(model, x, normalize=True), expected, atol=1e-4, rtol=0)
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("patch", [None, 8])
def test_integers_are_normalised_as_floats(patch):
    model, x = nn.Conv3d(1, 2, 1), torch.randint(256, (1, 1, 9, 8, 7), dtype=torch.uint8)
    expected = model((x - x.float().mean()) / x.float().std(correction=0))
    assert_close(volumes.apply(model, x, patch=patch, normalize=True), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("patch", [None, 8])
@pytest.mark.parametrize("classes", [1, 3, 256])
def test_nan_gets_no_label(patch, classes, tmp_path):
    x, out = torch.randn(1, 1, 9, 8, 7), tmp_path / "out.npy"
    x[0, 0, 8, 2, 3] = torch.nan
    out.write_bytes(b"earlier")
    for place in (None, out):
        with pytest.raises(DataError, match="scores are NaN"):
            volumes.apply(nn.Conv3d(1, classes, 1), x, place, patch=patch, argmax=True)
    assert out.read_bytes() == b"earlier"


@pytest.mark.parametrize("patch", [None, 8])
@pytest.mark.parametrize(
    "heads",
    [
        lambda y: (y, None),
        lambda y: [nn.functional.avg_pool3d(y, 2), y, -y],
        lambda y: {"aux": -y, "out": y},
        lambda y: (y.mean((2, 3, 4)), y),
    ],
)
def test_argmax_takes_the_main_result(patch, heads):
    x = torch.randn(1, 1, 12, 8, 8)
    scores = monai(network(), x, patch or x.shape[2:])
    found = volumes.apply(Then(heads), x, patch=patch, argmax=True)
    assert_close(found, scores.argmax(1, keepdim=True).byte())


@pytest.mark.parametrize("patch", [None, 8])
@pytest.mark.parametrize(("last", "threshold"), [(lambda y: y, 0), (torch.sigmoid, 0.5)])
def test_one_channel_is_logits_or_probabilities(patch, last, threshold):
    model, x = Then(last, network(classes=1)), torch.randn(1, 1, 12, 8, 8)
    expected = monai(model, x, patch or x.shape[2:]) > threshold
    assert 0 < expected.sum() < expected.numel()
    assert_close(volumes.apply(model, x, patch=patch, argmax=True), expected.byte())


def test_workers_give_the_same_bits_as_one(tmp_path):
    model, x = network(), torch.randn(1, 1, 15, 9, 20)
    nibabel.save(nibabel.Nifti1Image(x[0, 0].numpy(), np.eye(4)), source := tmp_path / "in.nii")

    def work():
        slab = x.split([11, 0, 4], 2)[cluster.rank()]
        volumes.apply(model, source, tmp_path / "three.nii", patch=8, sharded=True)
        if not cluster.rank():
            volumes.apply(model, source, tmp_path / "one.nii", patch=8)
        return volumes.apply(model, slab, patch=8, normalize=True, sharded=True)

    slabs = cluster.run(work, workers=3)
    close(torch.cat(slabs, 2), monai(model, (x - x.mean()) / x.std(correction=0), 8))
    assert (tmp_path / "one.nii").read_bytes() == (tmp_path / "three.nii").read_bytes()


def test_what_cannot_be_blended_is_refused(tmp_path):
    x, crop = torch.randn(1, 1, 12, 8, 8), (..., *[slice(1, -1)] * 3)
    spoilt = x.clone()
    spoilt[..., -1, 0, 0] = torch.nan
    late = Opaque(lambda y: y, nn.Identity())
    cases = [
        (UnsupportedError, "into [6, 6, 6]", Then(lambda y: y[crop]), x, {}),
        (UnsupportedError, "flips or permutes", Then(lambda y: y.flip(2)), x, {}),
        (UnsupportedError, "ask for argmax", Then(lambda y: y.argmax(1, True)), x, {}),
        (UnsupportedError, "gives torch.float32 [1, 3]", Then(lambda y: y.mean((2, 3, 4))), x, {}),
        (UnsupportedError, "like logits later", late, spoilt.isnan() * 9.0, {"argmax": True}),
        (DataError, "NaN", network(), spoilt, {"argmax": True}),
        (DataError, "not finite", network(), spoilt, {"normalize": True}),
        (ArgumentError, "patch must be", network(), x, {"patch": 0}),
        (ArgumentError, "patch must be", network(), x, {"patch": "8"}),
        (ArgumentError, "from 0 to below 1", network(), x, {"overlap": 25}),
        (ArgumentError, "from 0 to 2", network(), x, {"mirror": [3]}),
        (ArgumentError, "goes with patch", network(), x, {"patch": None, "mirror": True}),
        (ArgumentError, "one size", network(), [x, x[:, :, 1:]], {}),
    ]
    for kind, words, model, source, options in cases:
        with pytest.raises(kind, match=re.escape(words)):
            volumes.apply(model, source, tmp_path / "out.npy", **{"patch": 8} | options)
    assert not [*tmp_path.iterdir()]


def test_too_small_a_budget_names_one_that_does():
    model, x = network(), torch.randn(1, 1, 12, 8, 8)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(OutOfMemoryError, match=r"granted 8\.0 MiB") as refusal:
        volumes.apply(model, x, memory="8MiB", patch=8)
    enough = re.search(r"at least (\d+ MiB)", str(refusal.value))[1]
    close(volumes.apply(model, x, memory=enough, patch=8), monai(model, x, 8))
    assert_close(model.state_dict(), before)


SCRIPT = """
import json, sys
from pathlib import Path
import numpy as np, torch
from torch import nn
from outsize import volumes
from outsize.kernels.ahead import peak_bytes

folder, memory = Path(sys.argv[1]), int(sys.argv[2])
model = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.InstanceNorm3d(4), nn.Conv3d(4, 24, 1))
np.save(folder / "in.npy", np.random.default_rng(0).integers(99, size=(50, 200, 200), dtype="u1"))
added = []
for one in (model, torch.jit.script(model)):
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    volumes.apply(one, folder / "in.npy", folder / "out.npy", memory, patch=48, argmax=True)
    added.append(peak_bytes() - before)
print(json.dumps(added))
"""


def test_the_resident_size_stays_within_the_budget(tmp_path):
    memory = 160 << 20
    assert memory < 24 * 4 * 48 * 200**2  # The sums of one layer of patches would not fit.
    command = [sys.executable, "-c", SCRIPT, str(tmp_path), str(memory)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stderr
    assert max(json.loads(child.stdout)) <= memory, child.stdout
