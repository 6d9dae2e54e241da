"""Snapshots that several workers write, and that another number of them reads."""

import errno
import json
import os
import random

import pytest
import torch
from torch import nn

from outsize import cluster, optim
from outsize.cluster import shared_folder
from outsize.errors import StorageError
from outsize.tables import Embedding, EmbeddingBagCollection
from outsize.train.parallel import parallel
from outsize.train.snapshots import load, save

IDS = torch.arange(101)


class Model(nn.Module):
    def __init__(self, sharded, folder):
        super().__init__()
        self.numbered = Embedding(101, 8, sharded=sharded)
        self.keyed = Embedding(None, 8, sharded=sharded)
        shapes = {"numbered": (101, 8), "keyed": (None, 8)}
        self.disk = EmbeddingBagCollection(shapes, sharded=sharded, path=folder, memory="50KiB")
        self.copied = Embedding(101, 8)
        self.top = nn.Linear(8, 1)

    def forward(self, ids):
        first, second = self.disk({"numbered": ids, "keyed": ids * -7919}).values()
        rows = self.numbered(ids) * self.keyed(ids * -7919) + self.copied(ids)
        return self.top(rows + first * second)

    def values(self):
        rows = [self.numbered.take(IDS), self.keyed.take(IDS * -7919), self.copied.take(IDS)]
        rows += [self.disk["numbered"].take(IDS), self.disk["keyed"].take(IDS * -7919)]
        return [*rows, self.top.weight.detach().clone()]


def build(folder, sharded=True):
    torch.manual_seed(cluster.rank())
    model = parallel(Model(sharded, folder))
    optimizer = optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)
    return {"model": model, "optimizer": optimizer, "own": nn.BatchNorm1d(1)}


def train(parts, steps, noise=0.0):
    for step in steps:
        ids = torch.randint(101, (12,), generator=torch.Generator().manual_seed(step))
        parts["optimizer"].zero_grad()
        output = parts["model"](ids[cluster.rank() :: cluster.size()])
        parts["own"](output.detach())
        (output + noise * torch.randn(output.shape)).square().mean().backward()
        nn.utils.clip_grad_norm_(parts["model"].parameters(), 1.0)
        parts["optimizer"].step()
    return parts["model"].values()


def resumes_exactly(folder):
    parts, results = build(folder / "tables"), []
    train(parts, range(3), noise=1)
    save(folder, **parts)
    for _ in range(2):
        results.append([*train(parts, range(3, 6), noise=1), parts["own"].running_mean])
        parts["model"].disk.close()
        parts = build(folder / "tables")
        load(folder, **parts)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def agrees_on_faults(folder):
    save(folder, step=1)
    snapshot = save(folder, step=2)
    if cluster.rank() == 1:
        (snapshot / "worker-1.safetensors").write_bytes(b"")
    assert load(folder) == {"step": 1}

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if cluster.rank() == 1:
            patch.setattr(os, "fsync", fail)
        with pytest.raises(StorageError, match=r"No space left on device.*worker-1"):
            save(folder, step=3)
        assert not (folder / "3").exists()
        patch.setattr(shared_folder, "_PATIENCE", 0)
        for act in (save, load):
            with pytest.raises(StorageError, match="not the same folder for worker 1"):
                act(folder / "elsewhere" if cluster.rank() else folder)


def two_layers():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def step_layers(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 3)).square().sum().backward()
    optimizer.step()
    return model(torch.ones(2, 3)).detach()


def saves_split(folder):
    torch.manual_seed(0)
    model = cluster.split(two_layers(), {"0": 0, "2": 1})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    step_layers(model, optimizer)
    save(folder, model=model, optimizer=optimizer)
    expected = step_layers(model, optimizer)
    model = cluster.split(two_layers(), {"0": 1, "2": 0})
    optimizer = torch.optim.Adam(model.parameters())
    load(folder, model=model, optimizer=optimizer)
    assert torch.equal(step_layers(model, optimizer), expected)
    return expected


def on_two(folder):
    resumes_exactly(folder / "exact")
    agrees_on_faults(folder / "faults")
    parts = build(folder / "tables")
    load(folder / "run", **parts)
    train(parts, range(2, 4))
    torch.rand(1)
    snapshot = save(folder / "run", **parts)
    first, second = (json.loads(path.read_text()) for path in snapshot.glob("worker-*.json"))
    assert first["tables"]["model.copied.weight"] == second["tables"]["model.copied.weight"]
    assert second["tensors"]["model.top.weight"]["worker"] == 0  # Copies are written once.
    return saves_split(folder / "split")


def on_three(folder):
    parts = build(folder / "tables")
    reopened = parts["model"].values()[3:5]
    random.seed(0)
    seeded_by_rank, seeded_alike = torch.get_rng_state(), random.getstate()
    load(folder / "run", **parts)
    assert torch.equal(torch.get_rng_state(), seeded_by_rank) == (cluster.rank() == 2)
    assert random.getstate() != seeded_alike
    torch.testing.assert_close(parts["model"].values()[3:5], reopened, rtol=0, atol=0)
    train(parts, range(4, 6))
    save(folder / "run", **parts)
    parts["cycle"] = parts  # Only the end of the process flushes the next step.
    return train(parts, [6])[3:5]


def test_a_run_passes_through_one_two_and_three_workers(tmp_path):
    parts = build(tmp_path / "tables", sharded=False)
    train(parts, range(2))
    save(tmp_path / "run", **parts)
    expected = train(parts, range(2, 8))
    parts["model"].disk.close()

    of_split, _ = cluster.run(on_two, tmp_path, workers=2)
    at_exit, *_ = cluster.run(on_three, tmp_path, workers=3)
    parts = build(tmp_path / "tables", sharded=False)
    torch.testing.assert_close(parts["model"].values()[3:5], at_exit, rtol=0, atol=0)
    load(tmp_path / "run", **parts)
    torch.testing.assert_close(train(parts, range(6, 8)), expected)

    model = two_layers()
    optimizer = torch.optim.Adam(model.parameters())
    load(tmp_path / "split", model=model, optimizer=optimizer)
    torch.testing.assert_close(step_layers(model, optimizer), of_split)
