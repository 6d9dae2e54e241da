"""A bundle is the same from either device, and answers alike on both."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from outsize import bundles, optim
from outsize.bundles.archives import load_archive
from outsize.bundles.manifest import read_manifest
from outsize.bundles.program import Program
from outsize.devices.choice import runtime
from outsize.devices.transfers import Link
from outsize.errors import ArgumentError, BundleError, IdError
from outsize.tables import Embedding, EmbeddingBagCollection

ROWS, WIDTH = 11, 19
IDS, NUMBERS = tensor([[3, 1], [10, 0], [3, 7]]), torch.linspace(0, 1, 3)


class Model(nn.Module):
    def __init__(self, folder, device):
        super().__init__()
        self.many = EmbeddingBagCollection({"plain": (ROWS, WIDTH), "keyed": (None, WIDTH)})
        self.many["keyed"].put(tensor([1, 7]), torch.randn(2, WIDTH))
        self.on_disk = Embedding(10**9, WIDTH, path=folder, memory="8MiB")
        self.head = nn.Linear(WIDTH, 2)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.device, self.constants = device, [torch.randn(WIDTH).to(device)]
        self.to(device)

    def forward(self, ids, numbers):
        rows = sum(self.many({"plain": ids[:, 0], "keyed": ids[:, 1]}).values())
        with torch.no_grad():
            rows = rows + self.on_disk(ids[:, 0])
        rows = rows + self.shift * self.constants[0] + torch.arange(WIDTH, device=self.device)
        return self.head(rows * numbers.view(-1, 1))


class Stock(nn.Module):
    """Its tables go to the GPU: one is torch's, and the other is also the output layer."""

    def __init__(self):
        super().__init__()
        self.torchs, self.tied = nn.Embedding(ROWS, WIDTH), Embedding(ROWS, WIDTH)
        self.bag = nn.EmbeddingBag(ROWS, WIDTH)

    def forward(self, ids, others):
        rows = self.torchs(ids[:, 0]) + self.tied(ids[:, 1]) + self.bag(others)
        return rows @ self.tied.weight.T


class Nearest(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.scale = tables, nn.Parameter(torch.ones(WIDTH))

    def forward(self, ids):
        rows = sum(self.tables({"plain": ids, "keyed": ids}).values()) + self.scale
        return rows, self.tables["plain"].search(rows, 2)[0]


def assert_near(found, expected):
    assert_close(found, expected.detach(), rtol=1e-4, atol=1e-4, check_device=False)


def test_a_model_on_a_gpu_is_saved_for_any_device(gpu, tmp_path, monkeypatch):
    model = Model(tmp_path / "rows", gpu).eval()
    addresses = [model.many["plain"].weight.data_ptr(), model.head.weight.data_ptr()]
    folder = bundles.save(model, (IDS[:1].to(gpu), NUMBERS[:1].to(gpu)), tmp_path / "model")
    assert addresses == [model.many["plain"].weight.data_ptr(), model.head.weight.data_ptr()]
    expected = model(IDS, NUMBERS.to(gpu))
    assert expected.device == gpu

    on_host = bundles.load(folder)
    values = [node.meta.get("val") for node in on_host.program.exported.graph.nodes]
    assert all(value.is_cpu for value in values if torch.is_tensor(value))
    assert on_host(IDS.to(gpu), NUMBERS).is_cpu
    assert_near(on_host(IDS, NUMBERS), expected)

    bundle = bundles.load(folder, device=gpu)
    state = bundle.program.exported.state_dict
    assert {name for name in state if not state[name].is_cpu} == {
        "head.weight",
        "head.bias",
        "shift",
    }
    assert bundle(IDS.to(gpu), NUMBERS.to(gpu)).device == bundle.device == gpu
    monkeypatch.setattr(Link, "down", None)  # Ids from the host never leave it.
    assert_near(bundle(IDS, NUMBERS), expected)
    with pytest.raises(IdError, match='table "plain": id 11'):
        bundle(IDS + 1, NUMBERS)


def test_a_table_on_a_gpu_is_shared_and_patched_as_any_other(gpu, tmp_path):
    table = Embedding(20_000, WIDTH)
    bundles.save(table, (IDS,), tmp_path)
    table.to(gpu).put(tensor([3]), torch.ones(1, WIDTH))
    folder = bundles.save(table, (IDS,), tmp_path)
    [saved] = read_manifest(folder).tables
    entry, _patch = saved.matrices
    assert (folder / entry.file).samefile(tmp_path / "1/tables/0.safetensors")
    assert torch.equal(bundles.load(folder, gpu)(IDS), table(IDS))


def test_a_plain_archive_runs_on_a_gpu_and_survives_bad_ids(gpu, tmp_path):
    model = Stock()
    torch.export.save(torch.export.export(model, (IDS, IDS.clone())), tmp_path / "model.pt2")
    program, _ = load_archive(tmp_path / "model.pt2", gpu)
    assert all(weight.device == gpu for weight in program.exported.state_dict.values())
    for ids, others in ((IDS + 1, IDS), (IDS - 1, IDS), (IDS, IDS - 1)):
        with pytest.raises(IdError, match=r"is outside \[0, 11\)"):
            program(ids, others)
    assert program(IDS, IDS).device == gpu
    assert_near(program(IDS, IDS), model(IDS, IDS))


@pytest.mark.parametrize("saved", [False, True])
def test_a_graph_exported_on_a_gpu_runs_on_either_device(gpu, tmp_path, saved):
    model = nn.Sequential(Embedding(ROWS, WIDTH, host=True), nn.Linear(WIDTH, 2)).to(gpu)
    for device in (gpu, torch.device("cpu")):
        exported = torch.export.export(model, (IDS.to(gpu),))
        assert_near(exported.module()(IDS.to(gpu)), model(IDS))
        if saved:
            torch.export.save(exported, tmp_path / "model.pt2")
            program, _ = load_archive(tmp_path / "model.pt2", device)
        else:
            program = Program(exported, device)
        assert program(IDS).device == device
        assert_near(program(IDS), model(IDS))


def test_an_archive_from_a_gpu_is_read_without_that_gpu(gpu, tmp_path):
    model = nn.Linear(512, 512).to(gpu)
    model.register_buffer("shift", torch.ones(512, device=gpu), persistent=False)
    model.register_forward_hook(lambda model, _, y: y + model.shift + torch.ones(1, device=gpu))
    x = torch.randn(2, 512, device=gpu)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save(x, tmp_path / "x.pt")
    gc.collect()
    runtime().reset_peak_memory_stats(gpu)
    before = runtime().memory_allocated(gpu)
    program, _ = load_archive(tmp_path / "model.pt2")
    assert runtime().max_memory_allocated(gpu) == before
    assert_near(program(x), model(x))
    assert torch.load(tmp_path / "x.pt").device == gpu

    code = "import pathlib, sys; from outsize.bundles.archives import load_archive as load; "
    code += "program, _ = load(pathlib.Path(sys.argv[1])); program.run(program.example())"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt2"], env=hidden, check=True)


def test_a_model_that_insists_on_a_gpu_is_refused_and_left_as_it_was(gpu, tmp_path):
    class Insistent(nn.Linear):
        def forward(self, numbers):
            return super().forward(numbers.to(gpu))

    model = Insistent(3, 1).to(gpu)
    with pytest.raises(BundleError, match="must take devices from its inputs"):
        bundles.save(model, (NUMBERS[None],), tmp_path)
    assert model.weight.device == gpu
    assert not list(tmp_path.iterdir())


def test_a_gpu_that_does_not_exist_is_named(gpu_count, tmp_path):
    with pytest.raises(ArgumentError, match=f"GPU {gpu_count} does not exist"):
        bundles.load(tmp_path, device=gpu_count)


def test_a_gpu_may_be_the_default_device(gpu, tmp_path):
    with gpu:
        model = nn.Sequential(Embedding(None, WIDTH), nn.Linear(WIDTH, 1))
        expected = model(IDS)
        assert_near(bundles.load(bundles.save(model, (IDS,), tmp_path), gpu)(IDS), expected)


@pytest.mark.first
@pytest.mark.parametrize(("dtype", "error"), [(None, 1e-4), ("int8", 0.1), ("bfloat16", 0.1)])
def test_a_model_on_a_gpu_is_published_in_any_dtype(gpu, tmp_path, dtype, error):
    torch.manual_seed(0)
    tables = EmbeddingBagCollection({"plain": (60_000, WIDTH), "keyed": (None, WIDTH)})
    model = Nearest(tables).to(gpu)
    optimizer = optim.SGD(model.parameters(), lr=1)
    publisher = bundles.Publisher(model, (IDS.to(gpu),), tmp_path, table_dtype=dtype)
    for _ in range(2):
        optimizer.zero_grad()
        model.train()(IDS.to(gpu))[0].sum().backward()
        optimizer.step()
        folder = publisher.publish()
    assert max(len(table.matrices) for table in read_manifest(folder).tables) == 2  # a patch
    rows, scores = model.eval()(IDS.to(gpu))
    for device in (gpu, torch.device("cpu")):
        found = bundles.load(folder, device)(IDS)
        assert [part.device for part in found] == [device] * 2
        assert_close(found, (rows.detach(), scores), rtol=error, atol=error, check_device=False)
