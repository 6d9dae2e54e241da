"""What a version shares with the one before."""

import json
import shutil
import subprocess

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles.manifest import inspect, read_manifest
from outsize.errors import IdError
from outsize.storage.tensor_files import map_tensor, write_tensors
from outsize.tables import Embedding, EmbeddingBag
from outsize.tables.bundled import read_table
from outsize.tables.index import build_index
from outsize.tables.interface import look_up, open_table
from outsize.tables.saved import Matrix
from outsize.train.jobs.weights import load_weights

ROWS, WIDTH = 20_000, 75
WHOLE = ROWS * WIDTH * 4
IDS = torch.arange(ROWS + 300)


class Model(nn.Module):
    """Two kinds of lookup in one table."""

    def __init__(self, length, path=None):
        super().__init__()
        self.table = Embedding(length, WIDTH, padding_idx=100, path=path)
        self.bag = EmbeddingBag(length, WIDTH, padding_idx=200)
        self.bag.weight = self.table.weight
        self.change(IDS[:ROWS])
        self.eval()

    def change(self, ids):
        self.table.add(ids, torch.rand(len(ids), WIDTH))

    def forward(self, ids):
        return self.table(ids), self.bag(ids.view(-1, 1).expand(-1, 2) // torch.tensor([1, 2]))


def du(*folders):
    return int(subprocess.check_output(["du", "-sck", *folders]).split()[-2]) * 1024


def save(model, base):
    """The new version, and the share of the table's size that it added to the disk."""
    before = du(base) if base.exists() else 0
    folder = bundles.save(model, (IDS[:2],), base)
    return folder, (du(base) - before) / WHOLE


def assert_same(folder, model):
    assert_close(bundles.load(folder)(IDS), model(IDS), rtol=0, atol=0)
    assert not next(inspect(folder)).damage


@pytest.mark.parametrize("length", [len(IDS), None], ids=["numbered", "keyed"])
@pytest.mark.parametrize("on_disk", [False, True], ids=["in memory", "on disk"])
def test_a_version_adds_only_what_changed_and_stands_alone(tmp_path, length, on_disk):
    model, base = Model(length, tmp_path / "table" if on_disk else None), tmp_path / "model"
    first, added = save(model, base)
    assert added > 1
    model.change(IDS[::100])  # With the padding rows, and some that are new.
    second, added = save(model, base)
    assert added < 0.03
    shutil.rmtree(first)
    assert_same(second, model)
    model.change(IDS[1::10])
    _, added = save(model, base)
    assert 0.11 < added < 0.15
    fourth, added = save(model, base)
    assert added < 0.02

    subprocess.run(["cp", "-r", fourth, tmp_path / "alone"], check=True)
    bundle, wanted = bundles.load(fourth), model(IDS)
    model.change(IDS[2::5])
    fifth, added = save(model, base)
    assert added > 1
    assert du(fifth) == du(base) - du(*(base / str(number) for number in (2, 3, 4))) - 4096
    assert_same(fifth, model)
    shutil.rmtree(base)
    for answers in (bundle, bundles.load(tmp_path / "alone")):
        assert_close(answers(IDS), wanted, rtol=0, atol=0)
    load_weights(other := Model(length), tmp_path / "alone", strict=True)
    assert_close(other(IDS), wanted, rtol=0, atol=0)
    if length:
        with pytest.raises(IdError, match=rf"outside \[0, {length}\)"):
            bundle(IDS + 1)


@pytest.mark.parametrize("on_disk", [False, True], ids=["in memory", "on disk"])
def test_neither_a_lost_key_nor_damage_is_inherited(tmp_path, on_disk):
    model, base = Model(None, tmp_path / "table" if on_disk else None), tmp_path / "model"
    save(model, base)
    state = {"weight": model.table.take(IDS[:ROWS]), "keys": IDS[:ROWS].clone()}
    state["keys"][5] = ROWS + 1
    model.table.load_state_dict(state | {"seed": torch.tensor(0), "initial": torch.ones(3)})
    second, _ = save(model, base)
    assert_same(second, model)
    load_weights(other := Model(None, tmp_path / "other" if on_disk else None), second, strict=True)
    assert other.table.keys().sort().values.equal(state["keys"].sort().values)

    largest = max(second.glob("*/*"), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    assert_same(save(model, base)[0], model)


def test_keys_that_changed_places_are_patched(tmp_path):
    model = Model(None)
    save(model, tmp_path / "model")
    state = model.table.state_dict()
    state["keys"] = state["keys"].clone()
    state["keys"][[5, 9]] = state["keys"][[9, 5]]
    model.table.load_state_dict(state)
    folder, added = save(model, tmp_path / "model")
    assert added < 0.02
    assert_same(folder, model)


def test_a_table_that_torch_reads_too_is_shared_only_if_unchanged(tmp_path):
    class Tied(Model):
        def forward(self, ids):
            return self.table(ids) + self.table.weight[ids]

    model, base = Tied(len(IDS)), tmp_path / "model"
    save(model, base)
    assert save(model, base)[1] < 0.02
    model.change(IDS[:1])
    assert_same(save(model, base)[0], model)


def test_the_last_of_several_patches_counts(tmp_path):
    model, base = Model(None), tmp_path / "model"
    save(model, base)
    model.change(IDS[[1, 2, -1]])
    second, wanted = save(model, base)[0], model(IDS)[0]
    [saved] = read_manifest(second).tables
    files = {"rows": torch.ones(2, WIDTH), "index": build_index(IDS[[2, 3, 1, 4]])}
    for name, tensor in files.items():
        write_tensors(second / name, {name: tensor})
    matrices = (*saved.matrices, Matrix(file="rows", index="index"))
    saved = saved.model_copy(update={"matrices": matrices})
    wanted[[2, 3]], wanted[[1, 4]] = 1, 0

    pairs = map_tensor(second / matrices[0].index)
    layout = [
        {"settings": {"label": "", "padding_idx": 100}, "tensors": ["weight", "pairs", "ids"]}
    ]
    [found] = look_up([open_table(second, saved, {}), pairs, IDS], json.dumps(layout), None)
    assert torch.equal(found, wanted)
    rows, keys = read_table(second, saved)
    assert set(keys.tolist()) == {*range(ROWS), len(IDS) - 1} - {1, 4}
    assert torch.equal(rows[keys != 100], wanted[keys[keys != 100]])
