import errno
import functools
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from outsize import volumes
from outsize.errors import ArgumentError, OutOfMemoryError, StorageError
from outsize.storage import scratch


def network():
    return nn.Sequential(
        nn.Conv3d(1, 8, 3, padding=1),
        nn.BatchNorm3d(8),
        nn.Dropout(0.5),
        nn.Conv3d(8, 8, 3, padding=1),
        nn.InstanceNorm3d(8),
        nn.ReLU(inplace=True),
        nn.Conv3d(8, 8, 3, padding=1),
        nn.GroupNorm(2, 8),
        nn.Conv3d(8, 2, 1),
    )


class Labels(nn.Module):
    def forward(self, scores):
        return scores.argmax(1)


def open_in(folder):
    links = [Path(os.path.realpath(link)) for link in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.parent == folder]


def test_apply_runs_in_eval_mode_and_leaves_model_and_input_as_they_were(tight):
    model, x = nn.Sequential(nn.ReLU(inplace=True), network()), torch.randn(1, 1, 20, 21, 22)
    model[1][4].eval()
    modes, state = [m.training for m in model.modules()], torch.get_rng_state()
    before = x.clone()
    found = volumes.apply(model, x, memory="200KiB")
    assert [m.training for m in model.modules()] == modes
    assert model[1][1].num_batches_tracked == 0
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)
    assert found.is_contiguous()
    assert not found.requires_grad
    torch.testing.assert_close(found, model.eval()(x), atol=1e-4, rtol=0)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(volumes.apply(model, before.clone(), memory="200KiB"), found)


def test_integer_file_to_file_of_labels(tmp_path):
    model, voxels = network().eval(), np.random.default_rng(0).integers(9, size=(50, 60, 70))
    np.save(tmp_path / "in.npy", np.asfortranarray(voxels.astype(">i2")))
    labeller, paths = nn.Sequential(model, Labels()), (tmp_path / "in.npy", tmp_path / "out.npy")
    memory = volumes.plan(labeller, *paths).memory - (12 << 20)
    assert volumes.plan(labeller, *paths, memory).tiles > 6
    assert volumes.apply(labeller, *paths, memory) == paths[1]
    scores = model(torch.from_numpy(voxels).float()[None, None])[0]
    clear = (scores[0] - scores[1]).abs() > 1e-4
    assert torch.equal(torch.from_numpy(np.load(paths[1]))[clear], scores.argmax(0)[clear])


def test_a_file_is_an_image_if_the_model_takes_images(tmp_path):
    model, x = nn.Conv2d(3, 1, 3), torch.randn(3, 9, 8)
    np.save(tmp_path / "in.npy", x.numpy())
    torch.testing.assert_close(volumes.apply(model, str(tmp_path / "in.npy")), model(x[None]))


def test_several_inputs_and_results_each_in_its_own_place(tmp_path):
    class Both(nn.Module):
        def forward(self, a, b):
            return a + b, a * b, (a - b).amax()

    a, b, out = torch.randn(1, 1, 5, 6, 7), torch.randn(1, 1, 5, 6, 7), torch.empty(7, 6, 5, 1, 1)
    np.save(tmp_path / "b.npy", b[0, 0].numpy())
    places = [out.permute(4, 3, 2, 1, 0), tmp_path / "product.npy", None]
    total, product, largest = volumes.apply(Both(), [a, tmp_path / "b.npy"], places)
    assert total is places[0]
    assert torch.equal(total, a + b)
    assert np.array_equal(np.load(product), (a * b)[0, 0])
    assert largest == (a - b).amax()
    with pytest.raises(ArgumentError, match="gives 3 results, but out has places for 1"):
        volumes.apply(Both(), [a, b], tmp_path / "one.npy")
    with pytest.raises(ArgumentError, match="is not a volume"):
        volumes.apply(Both(), [a, b], [None, None, tmp_path / "one.npy"])
    for outs in ([tmp_path / "b.npy", None, None], [tmp_path / "one.npy"] * 2 + [None]):
        with pytest.raises(ArgumentError, match="would replace an input or another result"):
            volumes.apply(Both(), [product, tmp_path / "b.npy"], outs)


X = torch.ones(1, 1, 4, 4, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": torch.ones(4, 4, 4)}, "N, C, D, H, W"),
        ({"source": torch.ones(0, 1, 4, 4, 4)}, "must not be empty"),
        ({"source": 4}, "a tensor, an array or a path, not int"),
        ({"out": torch.ones(1, 1, 4, 4)}, r"out must be torch.float32 \[1, 1, 4, 4, 4\]"),
        ({"out": "2GiB"}, 'Write memory="2GiB"'),
        ({"device": "gpu"}, "'gpu' is not a device"),
        ({"device": 99}, "GPU 99 does not exist"),
        ({"device_memory": "lots"}, "device_memory must be a size"),
        ({"out": X}, "shares memory"),
        ({"memory": "lots"}, "must be a size"),
        ({"scratch": "no/such/folder"}, "folder that exists"),
        ({"model": torch.relu}, "must be an nn.Module"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        volumes.apply(**{"model": nn.Tanh(), "source": X} | arguments)


def test_an_exported_program_runs_only_at_the_sizes_that_it_declares(tight):
    model, example, x = network().eval(), torch.randn(1, 1, 8, 8, 8), torch.randn(1, 1, 9, 20, 8)
    fixed = torch.export.export(model, (example,))
    torch.testing.assert_close(volumes.apply(fixed, example), model(example), atol=1e-4, rtol=0)
    with pytest.raises(ArgumentError, match=r"exported for \[1, 1, 8, 8, 8\].*free sizes"):
        volumes.apply(fixed, x)
    free = torch.export.export(
        model, (example,), dynamic_shapes=[{2: Dim.AUTO, 3: Dim("h", max=20)}]
    )
    torch.testing.assert_close(volumes.apply(free, x, memory="99KiB"), model(x), atol=1e-4, rtol=0)
    with pytest.raises(ArgumentError, match=r"exported for \[1, 1, any, 1 to 20, 8\]"):
        volumes.apply(free, torch.randn(1, 1, 9, 21, 8))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm3d(1)])
def test_a_program_that_was_exported_in_training_mode_gets_a_warning(layer):
    with pytest.warns(UserWarning, match=r"Call model\.eval\(\) before"):
        volumes.plan(torch.export.export(layer, (X,)), X)


def test_too_small_a_budget_is_an_error_that_gives_one_that_is_enough():
    model, x = network(), torch.zeros(()).expand(1, 1, 700, 800, 900)
    with pytest.raises(OutOfMemoryError, match=r"at least \d+ MiB.*granted 1.0 MiB") as error:
        volumes.apply(model, x, memory="1MiB", progress=pytest.fail)
    least = int(str(error.value).split("at least ")[1].split()[0]) << 20
    assert volumes.plan(model, x, memory=least).memory <= least
    with pytest.raises(OutOfMemoryError):
        volumes.plan(model, x, memory=least - (2 << 20))


def test_too_little_disk_is_an_error_before_any_work(tight, tmp_path, monkeypatch):
    model, x = network(), torch.randn(1, 1, 32, 32, 32)
    options = {"memory": "600KiB", "scratch": tmp_path}
    plan = volumes.plan(model, x, **options)
    usage = shutil.disk_usage(tmp_path)._replace(free=plan.disk - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(
        StorageError, match=f"needs {plan.disk / 2**20:.1f} MiB of disk in {tmp_path}"
    ):
        volumes.apply(model, x, progress=pytest.fail, **options)


def test_the_plan_tells_what_the_run_does(tight, tmp_path):
    model, x, fractions, disk = network(), torch.randn(1, 1, 32, 32, 32), [], []

    def progress(fraction):
        fractions.append(fraction)
        disk.append(len(open_in(tmp_path)) * 8 * x.nbytes)
        assert not [*tmp_path.iterdir()]  # Files without a name do not outlive a kill.

    plan = volumes.plan(model, x, memory="600KiB", scratch=tmp_path)
    volumes.apply(model, x, memory="600KiB", scratch=tmp_path, progress=progress)
    assert (len(fractions), fractions[-1]) == (plan.tiles + 1, 1)
    assert fractions == sorted(fractions)
    assert max(disk) == plan.disk > 0
    assert not open_in(tmp_path)
    lines = str(plan).splitlines()
    assert lines[0].split() == ["Pass", "Volume", "Tile", "Tiles", "Result", "Operators"]
    assert len(lines) == plan.passes + 2
    assert lines[-1].startswith(f"{plan.passes} passes, {plan.tiles} tiles, ")


def test_an_interrupted_run_leaves_nothing(tight, tmp_path):
    def interrupt(_):
        if open_in(tmp_path):
            raise KeyboardInterrupt

    x, memory = torch.randn(1, 1, 32, 32, 32), (24 << 20) + (600 << 10)
    with pytest.raises(KeyboardInterrupt) as kept:
        volumes.apply(
            network(), x, tmp_path / "out.npy", memory, scratch=tmp_path, progress=interrupt
        )
    assert kept.traceback
    assert not open_in(tmp_path)
    assert not [*tmp_path.iterdir()]


def test_scratch_is_not_in_memory_by_default(tmp_path, monkeypatch):
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("there is no tmpfs to avoid")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert scratch.scratch_folder() != Path("/dev/shm")
    assert scratch.scratch_folder(given="/dev/shm") == Path("/dev/shm")


@pytest.mark.parametrize("fails", ["always", "at the end"])
def test_a_mount_that_cannot_rename_folders_costs_no_work(tmp_path, monkeypatch, fails):
    replace, done = os.replace, []

    def files_only(source, target):
        if Path(source).is_dir() and (fails == "always" or done):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        replace(source, target)

    monkeypatch.setattr(os, "replace", files_only)
    x = torch.ones(1, 1, 4, 4, 4)
    with pytest.raises(StorageError, match=r"cannot rename a folder|is kept as"):
        volumes.apply(nn.Tanh(), x, tmp_path / "out.zarr", progress=done.append)
    assert bool(done) == any(tmp_path.rglob("zarr.json")) == (fails == "at the end")
    assert volumes.apply(nn.Tanh(), x, tmp_path / "out.npy").exists()


def test_a_budget_that_suits_two_cores_suits_many(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(64)
    model, x, seen = nn.AvgPool3d(3), torch.randn(1, 1, 9, 9, 9), set()
    y = volumes.apply(
        model, x, memory="128MiB", progress=lambda _: seen.add(torch.get_num_threads())
    )
    torch.testing.assert_close(y, nn.functional.avg_pool3d(x, 3))
    assert (min(seen), torch.get_num_threads()) == (5, 64)

    model, x = nn.AvgPool3d(300), torch.zeros(()).expand(1, 1, 600, 600, 600)
    with pytest.raises(OutOfMemoryError) as error:
        volumes.plan(model, x, memory="1MiB")
    least = int(re.search(r"at least (\d+) MiB", str(error.value))[1]) << 20
    assert volumes.plan(model, x, memory=least).memory <= least
