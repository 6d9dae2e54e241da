"""Every published version answers as the model did, and costs what had changed."""

import dataclasses
import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from outsize import bundles, cluster, optim
from outsize.bundles import publisher as publishing
from outsize.bundles.manifest import inspect, read_manifest
from outsize.errors import ArgumentError
from outsize.storage.commits import hold
from outsize.tables import Embedding, EmbeddingBag, bundled, journal
from outsize.train.parallel import parallel

ROWS, WIDTH = 1500, 23
EVERY = torch.arange(ROWS)


class Model(nn.Module):
    def __init__(self, folder, **options):
        super().__init__()
        self.tables = nn.ModuleList(
            Embedding(length, WIDTH, path=on_disk and folder / str(length), **limits, **options)
            for on_disk in (None, True)
            for length, limits in [(ROWS, {}), (None, {"max_rows": 1000, "min_count": 2})]
        )
        self.top, self.factor = nn.Linear(WIDTH, 2), 2.0
        for table in self.tables:
            table.add(EVERY[:990], torch.zeros(990, WIDTH))

    def forward(self, ids):
        rows = torch.stack([table(ids) for table in self.tables])
        return rows, self.top(rows) * self.factor + tensor([1.0, 2.0])


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(bundled, "WORTH_SHARING", 1)
    monkeypatch.setattr(
        publishing, "write_version", spy := mock.Mock(wraps=publishing.write_version)
    )
    return spy


def step(model, optimizer, count=8):
    optimizer.zero_grad()
    model.train()(torch.randint(ROWS, (count,)).repeat(2))[1].square().mean().backward()
    optimizer.step()


def added_bytes(folder):
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum(file.st_size for file in files if file.st_nlink == 1)


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_each_version_is_the_model_as_it_was_without_a_second_trace(dtype, tmp_path, traces):
    model, base = Model(tmp_path), tmp_path / "model"
    optimizer = optim.Adagrad(model.parameters(), lr=0.5)
    publisher = bundles.Publisher(model, (EVERY[:1],), base, keep=2, table_dtype=dtype)
    bundle = bundles.load(publisher.publish())
    whole, added, lengths, answers = added_bytes(bundle.path), [], set(), []
    for number in range(2, 45):
        step(model, optimizer)
        if number == 20:
            model.tables[1].remove(EVERY[900:903]), model.tables[3].remove(EVERY[900:903])
            model.tables[0].put(EVERY[:2], torch.ones(2, WIDTH))
        folder = publisher.publish()
        added.append(added_bytes(folder))
        lengths |= {len(each.matrices or each.segments) for each in read_manifest(folder).tables}
        bundle = bundle._with_values_of(folder)
        answers.append((bundle, model.eval()(EVERY)))
        assert sorted(path.name for path in base.iterdir()) == sorted(
            map(str, (number - 1, number))
        )
    assert traces.call_count == 1
    assert sorted(added)[len(added) // 2] < whole / 4
    assert 1 in lengths
    assert max(lengths) <= 12
    assert not next(inspect(folder)).damage
    shutil.copytree(folder, tmp_path / "alone")
    answers.append((bundles.load(tmp_path / "alone"), answers[-1][1]))
    for bundle, wanted in answers:
        found = bundle(EVERY)
        assert_close(found[0], wanted[0], rtol=0, atol=0.03 if dtype else 0)
        assert torch.equal(found[0].any(2), wanted[0].any(2))
        assert_close(found[1], wanted[1], rtol=0, atol=0.2 if dtype else 0)


def test_a_change_that_no_journal_saw_is_published_too(tmp_path, traces, monkeypatch):
    monkeypatch.setattr(journal, "CHUNK_BYTES", ROWS * WIDTH * 4 // 2)
    model = nn.Sequential(Embedding(ROWS, WIDTH), nn.Tanh()).eval()
    publisher, weight = bundles.Publisher(model, (EVERY[:1],), tmp_path), model[0].weight
    bundle = bundles.load(publisher.publish())
    for change, publishes in [
        (lambda: nn.init.ones_(weight[5]), 1),
        (lambda: weight.data.mul_(2), 1),
        (lambda: weight.data[7].zero_(), 2),
        (lambda: (model(EVERY[:3]).sum().backward(), torch.optim.SGD([weight]).step()), 1),
    ]:
        change()
        folder = [publisher.publish() for _ in range(publishes)][-1]
        assert torch.equal(bundle._with_values_of(folder)(EVERY), model(EVERY))
    assert traces.call_count == 1


@pytest.mark.parametrize("kind", [Embedding, nn.Embedding])
def test_steps_that_torch_does_not_record_are_published_at_once(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "CHUNK_BYTES", 1)
    table = kind(ROWS, WIDTH)
    publisher = bundles.Publisher(table, (EVERY[:1],), tmp_path)
    bundle = bundles.load(publisher.publish())
    fused = torch.optim.SGD(table.parameters(), fused=True)
    for take_step in (fused.step, lambda: table.weight.data.sub_(table.weight.grad)):
        table(EVERY[-3:]).sum().backward()
        publisher.publish(), take_step(), table.zero_grad()
        assert torch.equal(bundle._with_values_of(publisher.publish())(EVERY), table(EVERY))


def test_keys_that_came_and_went_do_not_pile_up_in_patches(tmp_path):
    table = Embedding(None, WIDTH, max_age=1)
    optimizer = optim.SGD(table.parameters())
    publisher, sizes = bundles.Publisher(table, (EVERY[:1],), tmp_path), []
    for number in range(1, 30):
        table(EVERY[:40] + number * ROWS).sum().backward()
        table.weight.store.note_used(np.flatnonzero(table.keys() < ROWS), 10**6)
        if number == 1:
            table.put(EVERY[:800], torch.ones(800, WIDTH))
        optimizer.step(), optimizer.zero_grad()
        manifest = read_manifest(publisher.publish())
        sizes.append(sum(manifest.files[m.index].size for m in manifest.tables[0].matrices[1:]))
    assert table.row_count == 840
    assert 0 in sizes[1:]


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.factor = EmbeddingBag(None, WIDTH, seed=1), 2.0
        self.table.put(EVERY[:9], torch.ones(9, WIDTH))

    def forward(self, ids):
        return self.table(ids) * (self.factor or self.table.row_count)


def test_what_the_graph_was_built_on_is_traced_again(tmp_path, traces):
    model, ids = Small().eval(), EVERY[:12, None]
    publisher = bundles.Publisher(model, (ids[:1],), tmp_path)
    first = bundles.load(folder := publisher.publish())
    changes = [
        lambda: model.table.weight.data.normal_(),
        lambda: shutil.rmtree(folder),
        lambda: setattr(model, "factor", None),
        lambda: model.table.put(EVERY[10:11], torch.ones(1, WIDTH)),
    ]
    for change in changes:
        change()
        folder = publisher.publish()
        assert torch.equal(bundles.load(folder)(ids), model(ids))
    assert traces.call_count == 1 + len(changes)
    assert first._with_values_of(folder) is None


@dataclasses.dataclass(slots=True)
class Settings:
    factors: dict


def test_so_is_what_lies_within_its_attributes(tmp_path):
    model = Small()
    model.held = [torch.ones(2), np.ones(2), nn.Linear(1, 1), model, model.table.weight]
    model.settings = SimpleNamespace(inner=Settings({"a": 1.0}), other=LookupError())
    manifest = read_manifest(bundles.save(model, (EVERY[None, :1],), tmp_path))
    for change in [
        lambda: model.held[0].mul_(2),
        lambda: model.held[1].fill(2),
        lambda: model.held[2].bias.data.add_(1),
        lambda: model.settings.inner.factors.update(a=2.0),
        lambda: setattr(model.settings.other, "factor", 2),
        lambda: setattr(model, "activation", torch.relu),
        lambda: setattr(model, "activation", torch.tanh),
        lambda: model.table.register_forward_hook(lambda *_: None),
    ]:
        before = publishing._outline(model, manifest)
        model.train(not model.training).table.put(EVERY[20:22], torch.randn(2, WIDTH))
        assert publishing._outline(model, manifest) == before
        change()
        assert publishing._outline(model, manifest) != before


def test_a_version_that_was_replaced_or_cut_short_is_not_built_on(tmp_path):
    model, ids = Small().eval(), EVERY[:12, None]
    publisher = bundles.Publisher(model, (ids[:1],), tmp_path)
    shutil.rmtree(publisher.publish())
    model.factor = 3.0
    bundles.save(model, (ids[:1],), tmp_path)
    model.factor = 2.0
    folder = publisher.publish()
    assert torch.equal(bundles.load(folder)(ids), model(ids))
    (folder / "graph.pt2").write_bytes(b"")
    assert torch.equal(bundles.load(publisher.publish())(ids), model(ids))


def test_only_published_versions_that_nobody_holds_are_pruned(tmp_path):
    model, example = Small(), (EVERY[None, :1],)
    bundles.save(model, example, tmp_path)
    publisher = bundles.Publisher(model, example, tmp_path, keep=1)
    with hold(publisher.publish()):
        publisher.publish(), publisher.publish()
        assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "4"]
    publisher.publish()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "5"]
    with pytest.raises(ArgumentError, match="keep must be at least 1"):
        bundles.Publisher(model, example, tmp_path, keep=0)
    with pytest.raises(TypeError, match="table_type"):
        bundles.Publisher(model, example, tmp_path, table_type="int8")


def publish_among_workers(folder):
    torch.manual_seed(cluster.rank())
    bundled.WORTH_SHARING = 1
    model = parallel(Model(folder, sharded=True))
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    publisher = bundles.Publisher(model, (EVERY[:1],), folder / "model")
    first = bundles.load(publisher.publish())
    for _ in range(5):
        step(model, optimizer)
        bundle = first._with_values_of(publisher.publish())
        assert_close(bundle(EVERY), model.eval()(EVERY), rtol=0, atol=0)


def test_workers_publish_their_sharded_rows_together(tmp_path):
    cluster.run(publish_among_workers, tmp_path, workers=2)
