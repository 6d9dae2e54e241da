"""Snapshots of models, optimizers and tables that lie on a GPU."""

import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from outsize import optim, train
from outsize.devices.choice import runtime
from outsize.tables import Embedding

MIB = 1 << 20


class Run:
    def __init__(self, device, seed, make=torch.optim.AdamW, table=nn.Embedding):
        torch.manual_seed(seed)
        layers = [table(30, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)]
        self.model, self.device = nn.Sequential(*layers).to(device), device
        self.optimizer = make(self.model.parameters(), lr=0.05)
        self.parts = {"model": self.model, "optimizer": self.optimizer}

    def train(self, steps):
        for _ in range(steps):
            self.model(torch.randperm(30)[:12].to(self.device)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    "options", [{}, {"make": optim.Adam}, {"make": optim.RowwiseAdagrad, "table": Embedding}]
)
def test_a_loaded_run_continues_with_the_same_dropout(gpu, options, tmp_path):
    unbroken = Run(gpu, 1, **options)
    for _ in range(2):
        unbroken.train(1)
        train.save(tmp_path, **unbroken.parts)
    unbroken.train(2)

    resumed = Run(gpu, 2, **options)
    train.load(tmp_path, **resumed.parts)
    resumed.train(2)
    assert_close(resumed.state(), unbroken.state())


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_table_on_the_host_resumes_beside_a_model_on_a_gpu(gpu, on_disk, tmp_path):
    def run(seed):
        path = tmp_path / f"table-{seed}" if on_disk else None
        return Run(gpu, seed, optim.Adam, lambda _, width: Embedding(None, width, path=path))

    unbroken, ids = run(1), torch.arange(30)
    unbroken.train(2)
    train.save(tmp_path / "run", **unbroken.parts)
    unbroken.train(2)

    resumed = run(2)
    train.load(tmp_path / "run", **resumed.parts)
    resumed.train(2)
    assert_close(resumed.model[0].take(ids), unbroken.model[0].take(ids))


@pytest.mark.parametrize("is_upwards", [True, False])
@pytest.mark.first
def test_a_snapshot_crosses_between_the_host_and_a_gpu(gpu, is_upwards, tmp_path):
    devices = [torch.device("cpu"), gpu][:: 1 if is_upwards else -1]
    source, target = Run(devices[0], 1), Run(devices[1], 2)
    source.train(2)
    train.save(tmp_path, **source.parts, mean=torch.ones(2, device=source.device))
    assert_close(train.load(tmp_path, **target.parts), {"mean": torch.ones(2)})
    assert_close(target.state(), source.state(), rtol=0, atol=0, check_device=False)
    for state in target.optimizer.state.values():
        assert (state["exp_avg"].device, state["step"].device.type) == (target.device, "cpu")
    target.train(1)


def test_the_generator_follows_the_model_to_another_gpu(gpu, gpu_count, tmp_path):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")
    other = torch.device(gpu.type, 1)
    torch.rand(3, device=gpu)
    train.save(tmp_path, model=nn.Linear(2, 2).to(gpu))
    expected = torch.rand(3, device=gpu)
    train.load(tmp_path, model=nn.Linear(2, 2).to(other), random_state=False)
    assert not torch.equal(torch.rand(3, device=other).cpu(), expected.cpu())
    train.load(tmp_path, model=nn.Linear(2, 2).to(other))
    assert torch.equal(torch.rand(3, device=other).cpu(), expected.cpu())


def test_only_changed_rows_are_written(gpu, tmp_path):
    table = nn.Embedding(4000, 16).to(gpu)
    train.save(tmp_path, table=table)
    table.weight.data[::100] += 1
    sizes = sorted(p.stat().st_size for p in train.save(tmp_path, table=table).rglob("*.rows"))
    assert sizes == [40 * 64, 4000 * 64]
    train.load(tmp_path, table=(other := nn.Embedding(4000, 16).to(gpu)))
    assert torch.equal(other.weight, table.weight)


def test_an_on_disk_table_comes_to_a_gpu_and_goes_back(gpu, tmp_path):
    ids, first = torch.arange(50), Embedding(50, 4, path=tmp_path / "first")
    first.put(ids[::7], torch.ones(8, 4))
    train.load(train.save(tmp_path / "up", t=first), t=(middle := nn.Embedding(50, 4).to(gpu)))
    last = Embedding(50, 4, path=tmp_path / "last")
    train.load(train.save(tmp_path / "down", t=middle), t=last)
    assert torch.equal(last.take(ids), first.take(ids))


class LargestOnHost(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, (*args, result)):
            self.nbytes = max(self.nbytes, tensor.nbytes if tensor.is_cpu else 0)
        return result


@pytest.mark.parametrize("layer", [nn.Linear, nn.Embedding])
def test_nothing_big_is_copied_whole_on_either_side(gpu, layer, tmp_path):
    model = layer(4096, 5120, device=gpu)  # 80 MiB
    optimizer = torch.optim.SGD([model.weight], momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = torch.full_like(model.weight, 3)
    gc.collect()
    runtime().reset_peak_memory_stats(gpu)
    before = runtime().memory_allocated(gpu)
    parts = {"model": model, "optimizer": optimizer}
    with LargestOnHost() as largest:
        train.load(train.save(tmp_path, **parts), **parts)
    assert runtime().max_memory_allocated(gpu) - before < 32 * MIB
    assert 0 < largest.nbytes <= 64 * MIB
    assert (optimizer.state[model.weight]["momentum_buffer"] == 3).all()
