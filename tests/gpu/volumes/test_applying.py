import copy
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from outsize import cluster, volumes
from outsize.cli.main import main
from outsize.cluster import membership
from outsize.devices import state
from outsize.devices.choice import runtime
from outsize.errors import OutOfMemoryError, UnsupportedError
from outsize.volumes import direct, jobs
from outsize.volumes.running import staging, sweeps


class Network(nn.Module):
    """It makes tensors where its input says that it lies, as models do."""

    def __init__(self, width=8):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(1, width, 3, padding=1), nn.BatchNorm3d(width))
        self.down = nn.Sequential(nn.Conv3d(width, width, 3, 2, 1), nn.InstanceNorm3d(width))
        self.up, self.last = nn.ConvTranspose3d(width, width, 2, 2), nn.Conv3d(2 * width, 2, 1)
        self.gate, self.gain = nn.Linear(width, width), nn.Parameter(torch.ones(2, 1, 1, 1))

    def forward(self, x):
        x = self.first(x.to(self.gain.device)).tanh()
        gate = self.gate(x.mean((2, 3, 4)).to(x.device)).sigmoid()[..., None, None, None]
        deep = self.up(F.silu(self.down(x))) * gate
        gain = self.gain.to(x) * torch.ones(1, device=x.device) + x.new_ones(1)
        return self.last(torch.cat([x, deep], 1)) * gain


def volume(side=12):
    return torch.randn(1, 1, side, side + 2, side + 4)


@pytest.mark.parametrize("on_gpu", ["device", "device home", "device source", "home source"])
@pytest.mark.first
def test_the_model_and_the_input_lie_on_either_device(on_gpu, check, gpu):
    places = dict.fromkeys(("home", "source", "device"), "cpu") | dict.fromkeys(on_gpu.split(), gpu)
    # The CPU's kernel, which float32 would bring in, compiles once for each kind of layer.
    model = Network() if "device" in on_gpu else nn.Conv3d(1, 1, 3)
    plan = check(model, volume(), **places)
    assert (plan.device_memory > 0) == ("device" in on_gpu)


def test_tensors_on_another_gpu(check, gpu, gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")
    with torch.autograd.set_multithreading_enabled(False):
        check(Network(), volume(), home=gpu, source=gpu, device=1, tiles=1)


def test_tiles_run_where_the_model_or_the_input_is_but_never_in_the_cpus_kernel(gpu, monkeypatch):
    model, x = nn.Conv3d(1, 1, 3), volume()
    assert "direct_conv" in str(volumes.plan(model, x))
    monkeypatch.setattr(direct, "_check", lambda *_: pytest.fail("the CPU's kernel ran"))
    for one, source in ((model, x.to(gpu)), (copy.deepcopy(model).to(gpu), x)):
        assert "on the GPU" in str(volumes.plan(one, source))
        found = volumes.apply(one, source)
        assert found.device == source.device
        torch.testing.assert_close(found.cpu(), model(x))
    with pytest.raises(UnsupportedError, match="moves a tensor to"):
        volumes.apply(Moving(gpu), x)


class Moving(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def forward(self, x):
        return x.to(self.device)


def test_stored_volumes_and_their_gradients_spill_through_the_host(check):
    plan = check(Network(32), volume(), memory=1, tiles=5)
    assert plan.disk


def test_files_and_a_result_on_the_gpu(gpu, tight, tmp_path):
    model, voxels = Network().eval(), torch.randint(9, (20, 22, 24))
    np.save(source := tmp_path / "in.npy", np.asfortranarray(voxels.numpy().astype(">i2")))
    expected, options = model(voxels.float()[None, None]), {"device": gpu, "device_memory": "4MiB"}
    assert volumes.plan(model, source, **options).tiles > 4
    written = np.load(volumes.apply(model, source, tmp_path / "out.npy", **options))
    filled = volumes.apply(model, source, torch.empty(expected.shape, device=gpu), **options)
    for found in (torch.from_numpy(written)[None], filled.cpu()):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_an_exported_program_and_a_default_device(gpu):
    model, x = Network().eval(), volume()
    program, expected = torch.export.export(model, (x,)), model(x)
    torch.testing.assert_close(volumes.apply(program, x, device=gpu), expected, atol=1e-4, rtol=0)
    model.to(gpu)
    with gpu:
        found = volumes.apply(model, x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_dropout_draws_the_same_masks_as_on_the_cpu(gpu):
    model, x, found = nn.Sequential(nn.Dropout(), nn.Dropout3d()), torch.ones(2, 8, 5, 6, 7), []
    for device in ("cpu", gpu):
        torch.manual_seed(1)
        found.append(volumes.Tiled(model, device=device)(x))
    assert found[0].any()
    assert torch.equal(*found)


def test_tf32_and_the_callers_autocast_are_off_only_inside(gpu):
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision, cudnn.benchmark, torch.is_autocast_enabled(gpu.type)

    seen = set()
    tiled = volumes.Tiled(nn.Conv3d(1, 2, 3).to(gpu), progress=lambda _: seen.add(settings()))
    with torch.autocast(gpu.type):
        before, y = settings(), tiled(volume())
        y.sum().backward()
        assert settings() == before
    assert (y.dtype, seen) == (torch.float32, {("ieee", False, False)})


def test_the_gpus_peak_stays_within_the_budget(gpu, added):
    model, x, budget = Network(16), volume(64), 112 << 20
    tiled = volumes.Tiled(model, device=gpu, device_memory=budget)
    plan = tiled.plan(x)
    assert plan.tiles > 2 * plan.passes
    assert 0 < added(lambda: tiled(x).sum().backward()) <= plan.device_memory <= budget
    assert 0 < added(lambda: volumes.apply(model, x, device=gpu, device_memory=budget)) <= budget
    with torch.no_grad():
        assert added(lambda: model.to(gpu)(x.to(gpu))) > budget - jobs._GPU_RESERVE


def test_too_small_a_budget_is_an_error_that_gives_one_that_is_enough(gpu):
    model, x = Network(), torch.zeros(()).expand(1, 1, 300, 400, 500)
    with pytest.raises(OutOfMemoryError, match=r"GPU memory of at least.*granted 1.0 MiB") as error:
        volumes.apply(model, x, device=gpu, device_memory="1MiB", progress=pytest.fail)
    least = int(re.search(r"at least (\d+) MiB", str(error.value))[1]) << 20
    assert volumes.plan(model, x, device=gpu, device_memory=least).device_memory <= least
    with pytest.raises(OutOfMemoryError):
        volumes.plan(model, x, device=gpu, device_memory=least - (2 << 20))


def test_the_budget_follows_what_is_free(gpu, monkeypatch):
    model, x = Network(), torch.zeros(()).expand(1, 1, 200, 200, 200)
    monkeypatch.setattr(state, "free_bytes", lambda _: 400 << 20)
    assert 100 << 20 < volumes.plan(model, x, device=gpu).device_memory <= 300 << 20
    with pytest.raises(OutOfMemoryError, match=r"but 400.0 MiB is free there"):
        volumes.apply(model, x, device=gpu, device_memory="60GiB", progress=pytest.fail)


def test_running_out_midway_is_a_clear_error_and_leaves_no_file(gpu, tmp_path):
    def work():  # In a new process, since the limit does not count against memory that torch keeps.
        state.limit_memory(gpu, 1e-5)
        volumes.apply(nn.Tanh(), volume(200), tmp_path / "out.npy", device=gpu)

    with pytest.raises(OutOfMemoryError, match="ran out of memory during the run"):
        cluster.run(work, workers=1)
    assert not [*tmp_path.iterdir()]


def test_a_result_leaves_after_the_next_tile_is_queued_through_one_buffer(gpu, tight, monkeypatch):
    events, pinned = [], set()
    forward, pieces = sweeps.Visit.forward, staging.Staging._pieces

    def computing(visit, *places):
        events.append("tile")
        return forward(visit, *places)

    def crossing(self, parcel):
        events.append("in" if parcel.dense.shape[1] == 1 else "out")
        for piece in pieces(self, parcel):
            pinned.add((piece[2].is_pinned(), piece[2].untyped_storage().data_ptr()))
            yield piece

    monkeypatch.setattr(sweeps.Visit, "forward", computing)
    monkeypatch.setattr(staging.Staging, "_pieces", crossing)
    volumes.apply(nn.Conv3d(1, 2, 1), volume(20), device=gpu, device_memory="1MiB")
    assert events[:8] == ["tile", "in", "tile", "in", "out", "tile", "in", "out"]
    assert [is_pinned for is_pinned, _ in pinned] == [True]


def make():
    torch.manual_seed(0)
    return Network().double(), volume().double()


def in_slabs(gpu):
    jobs.overhead, jobs.gpu_overhead = lambda graph, sharded: 0, lambda graph: 0
    (model, x), found = make(), []
    for place, budget in ((gpu, None), ("cpu", "1500KiB")):
        slab = x.tensor_split([4], 2)[cluster.rank()].to(place).clone().requires_grad_()
        model.zero_grad()
        y = volumes.Tiled(model.to(place), device=gpu, device_memory=budget, sharded=True)(slab)
        y.square().sum().backward()
        found.append([t.detach().cpu() for t in (y, slab.grad, model.first[0].weight.grad)])
    return found


def test_workers_take_a_slab_each(gpu):
    model, x = make()
    y = model(x.requires_grad_())
    y.square().sum().backward()
    for first, second in zip(*cluster.run(in_slabs, gpu, workers=2), strict=True):
        joined = [torch.cat(pair, 2) for pair in zip(first[:2], second[:2], strict=True)]
        expected = [y, x.grad, *[model.first[0].weight.grad] * 2]
        torch.testing.assert_close([*joined, first[2], second[2]], expected)


def test_the_command(gpu, gpu_count, tmp_path, monkeypatch, capfd):
    def outsize(*flags):
        monkeypatch.setattr(
            sys, "argv", ["outsize", "apply", "net.pt2", "in.npy", *flags, "--patch=whole"]
        )
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capfd.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(membership, "_device", membership.device())
    model, x = Network().eval(), volume()
    torch.export.save(torch.export.export(model, (x,)), "net.pt2")
    np.save("in.npy", x[0, 0].numpy())
    state.synchronize(gpu)  # It has no statistics until it has started.
    for gpus in ["0", "0,1"][:gpu_count]:
        runtime().reset_peak_memory_stats(gpu)
        assert outsize(f"{gpus}.npy", f"--gpu={gpus}", "--gpu-memory=200MiB")[0] == 0
        assert gpus != "0" or runtime().max_memory_allocated(gpu) > runtime().memory_allocated(gpu)
        np.testing.assert_allclose(np.load(f"{gpus}.npy"), model(x)[0].detach(), atol=1e-4)
    assert "on the GPU" in outsize("out.npy", "--gpu=all", "--plan")[1]
    assert "GPU memory of at least" in outsize("out.npy", "--gpu=0", "--gpu-memory=1MiB")[1]
    assert "Leave --workers out" in outsize("out.npy", "--gpu=0", "--workers=3")[1]


@pytest.mark.gpu
def test_a_layer_of_more_than_two_billion_elements_is_right_to_its_last_voxel(gpu):
    model = nn.Sequential(nn.Conv3d(1, 40, 3, padding=1), nn.Tanh(), nn.Conv3d(40, 1, 3, padding=1))
    x = torch.randn(1, 1, 384, 384, 384)
    y = volumes.apply(model, x, device=gpu)
    for part, kept in ((slice(6), slice(4)), (slice(-6, None), slice(-4, None))):
        with torch.no_grad():
            expected = model(x[:, :, part])[:, :, kept]
        torch.testing.assert_close(y[:, :, kept], expected, atol=1e-4, rtol=0)
