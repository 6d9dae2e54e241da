"""On-disk tables in bundles, against the same tables in memory."""

import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import bundles, optim
from outsize.bundles import manifest
from outsize.bundles.manifest import inspect
from outsize.errors import ArgumentError, BundleError, IdError
from outsize.storage.checksums import DamagedError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection
from outsize.train.jobs.weights import load_weights

ROWS, WIDTH = 30_000, 8


class Model(nn.Module):
    def __init__(self, folder=None):
        super().__init__()

        def options(name):
            return {"seed": 1} | ({"path": folder / name, "memory": "256KiB"} if folder else {})

        sizes = {"numbered": (ROWS, WIDTH), "keyed": (None, WIDTH), "unused": (None, WIDTH)}
        self.many = EmbeddingBagCollection(sizes, "mean", padding_idx=3, **options("many"))
        self.each = Embedding(ROWS, WIDTH, padding_idx=3, max_norm=2.0, **options("each"))
        self.most = EmbeddingBag(None, WIDTH, mode="max", dtype=torch.bfloat16, **options("most"))
        self.tied = EmbeddingBag(ROWS, WIDTH, mode="sum")
        self.tied.weight = self.many["numbered"].weight

    def forward(self, ids, offsets):
        parts = [*self.many({"numbered": (ids, offsets), "keyed": (ids, offsets)}).values()]
        parts += [self.most(-ids, offsets).float(), self.tied(ids, offsets, ids.float().cos())]
        return torch.cat(parts, 1), self.each(ids)


def batch(seed, count=200):
    ids = torch.randint(ROWS, (count,), generator=torch.Generator().manual_seed(seed))
    ids[1::7] = 3
    return ids, torch.arange(0, count, 4)


def train(model, optimizer, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        sum(part.square().sum() for part in model(*batch(seed))).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_every_kind_gives_the_bits_of_tables_in_memory_and_trains_on(tmp_path):
    disk, memory = Model(tmp_path / "tables"), Model()
    pairs = [(model, optim.Adam(model.parameters(), lr=0.1)) for model in (disk, memory)]
    for pair in pairs:
        train(*pair, range(6))
    folder = bundles.save(disk, batch(99, 8), tmp_path / "model")
    for pair in pairs:
        train(*pair, range(6, 8))
    assert_close(disk.eval()(*batch(7)), memory.eval()(*batch(7)), rtol=0, atol=0)
    assert {s.layout[0].name for s in manifest.read_manifest(folder).segments} == {"weight"}
    assert {len(s.layout) for s in manifest.read_manifest(folder).segments} == {1}

    bundle = bundles.load(bundles.save(disk, batch(99, 8), tmp_path / "model"))
    shutil.rmtree(tmp_path)
    for ids, offsets in (batch(0), batch(7, 1), batch(50, 3000), batch(0, 0)):
        assert_close(bundle(ids, offsets), memory(ids, offsets), rtol=0, atol=0)
    with pytest.raises(IdError, match=r'"numbered": id -1 at position 1 is outside \[0, 30000\)'):
        bundle(torch.tensor([0, -1]), torch.tensor([0]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    table = Embedding(10**9, WIDTH, path=folder / "table")
    table.add(torch.arange(ROWS) * 2, torch.ones(ROWS, WIDTH))
    return bundles.save(table, (torch.tensor([0]),), folder / "model")


@pytest.mark.parametrize("suffix", ["index", "rows"])
def test_damage_is_named_and_never_served(saved, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(manifest, "_LOAD_CHECK_BYTES", 0)
    folder = shutil.copytree(saved, tmp_path / "1")
    [path] = folder.glob(f"segments/*.{suffix}")
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[300 * (16 if suffix == "index" else 4 * WIDTH)] ^= 1  # Between the samples.
    path.write_bytes(flipped)
    damage = f"{path} is damaged: its bytes do not match their checksum."
    assert next(inspect(folder)).damage == [damage]
    with pytest.raises(DamagedError, match=damage):
        bundles.load(folder)(torch.tensor([600]))
    for half_copied in (whole[:1000], whole[:-1000] + bytes(1000)):
        path.write_bytes(half_copied)
        with pytest.raises(BundleError, match=path.name):
            bundles.load(folder)
    path.unlink()
    assert next(inspect(folder)).damage == [f"{path} is missing."]


def test_inspect_describes_it(saved):
    facts = dict(next(inspect(saved)).facts)
    assert facts["tables"].startswith("weight: on disk, 1000000000 × 8 of float32, 30,000 rows")
    assert facts["verified"].startswith("yes: 4 files")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("length", "on_disk"), [(50, 0), (None, 0), (10**12, 1), (None, 1)])
def test_its_weights_can_start_another_table(tmp_path, length, on_disk, dtype):
    table, ids = Embedding(length, WIDTH, path=tmp_path / "table"), torch.arange(50)
    table.add(ids[::3], torch.ones(17, WIDTH))
    version = bundles.save(table, (ids,), tmp_path / "model")
    other = Embedding(length, WIDTH, dtype=dtype, path=tmp_path / "other" if on_disk else None)
    other.put(ids, torch.ones(50, WIDTH))
    assert load_weights(other, version, strict=True) == []
    shutil.rmtree(version)
    assert_close(other.eval()(ids), table.eval()(ids).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize(("saved", "given"), [(None, 5), (5, None), (5, 6)])
def test_its_weights_are_refused_by_another_kind_of_table(tmp_path, saved, given):
    table, ids = Embedding(saved, WIDTH, path=tmp_path / "table"), torch.arange(5)
    table(ids)
    version = bundles.save(table, (ids,), tmp_path / "model")
    with pytest.raises(ArgumentError, match='does not fit the model: "weight"'):
        load_weights(Embedding(given, WIDTH), version, strict=True)
