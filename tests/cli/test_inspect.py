import shutil
import sys

import pytest
import torch
from torch import nn

from outsize import bundles, optim
from outsize.cli.main import main
from outsize.tables import EmbeddingBagCollection
from outsize.train.snapshots import save


@pytest.fixture
def inspect(monkeypatch, capsys):
    def run(path):
        """Return 0 or the error, and the output."""
        monkeypatch.setattr(sys, "argv", ["outsize", "inspect", str(path)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, error = capsys.readouterr()
        return ended.value.code and error, out

    return run


@pytest.fixture
def first(tmp_path):
    model = nn.Sequential(nn.Embedding(1000, 8), nn.Linear(8, 1))
    return bundles.save(model, (torch.tensor([1]),), tmp_path, metadata={"epochs": 3})


def test_a_bundle_is_described(inspect, first):
    code, out = inspect(first)
    assert code == 0
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert lines[0] == str(first)
    assert lines[2:-1] == [
        "inputs input: int64 [?]",
        "outputs output_0: float32 [?, 1]",
        "tables 0.weight: float32 [1000, 8], 35.2 KiB in tables/0.safetensors",
        "weights 9 outside the tables",
        "metadata epochs: 3",
    ]
    assert lines[-1].startswith("verified yes: 3 files")


def test_every_version_is_verified_and_every_bad_file_is_named(inspect, first, tmp_path):
    for name in "23":
        shutil.copytree(first, tmp_path / name)
    table = first / "tables/0.safetensors"
    table.write_bytes(table.read_bytes()[:-4] + b"oops")
    (first / "graph.pt2").unlink()
    (tmp_path / "2/bundle.json").write_text("{")
    error, out = inspect(tmp_path)
    assert f"{table} is damaged" in error
    assert f"{first / 'graph.pt2'} is missing" in error
    assert f"{tmp_path / '2/bundle.json'} is damaged" in error
    verdicts = [line.split()[1] for line in out.splitlines() if line.startswith("  verified")]
    assert verdicts == ["NO:", "NO:", "yes:"]


def test_a_folder_without_a_bundle_is_an_error(inspect, tmp_path):
    assert "holds neither bundle.json nor a numbered version" in inspect(tmp_path)[0]


def test_snapshots_and_tables_are_described_and_verified(inspect, tmp_path):
    tables = EmbeddingBagCollection({"item": (10**9, 8)}, path=tmp_path / "tables")
    optimizer = optim.Adagrad(tables.parameters())
    for step in range(2):
        tables({"item": torch.tensor([5, step])})["item"].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        snapshot = save(tmp_path / "run", model=tables, optimizer=optimizer, step=step)
    code, out = inspect(snapshot)
    assert code == 0
    assert [" ".join(line.split()) for line in out.splitlines()][2:-1] == [
        "workers 1",
        "parts model: EmbeddingBagCollection, 0 numbers outside the tables",
        "optimizer: Adagrad",
        "step: 1",
        "tables model.embedding_bags.item.weight: float32 [1000000000, 8], sum; 3 rows, 2 segments",
    ]
    code, out = inspect(tmp_path / "tables")
    assert code == 0
    assert "1000000000 × 8 of float32" in out
    assert "sum, after 2 steps" in out

    save(tmp_path / "job/snapshots", step=7)
    assert "step: 7" in inspect(tmp_path / "job")[1]

    [path] = (path for path in snapshot.glob("segments/*.rows") if path.stat().st_nlink == 2)
    with path.open("r+b") as file:
        file.write(b"oops")
    error, out = inspect(tmp_path / "run")
    assert f"{path} is damaged" in error
    assert [line.split()[1] for line in out.splitlines() if "verified" in line] == ["yes:", "NO:"]
    (lost := tmp_path / "tables/item/segments" / path.name).unlink()
    assert f"{lost} is missing" in inspect(tmp_path / "tables/item")[0]
