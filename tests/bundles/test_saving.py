import copy
import errno
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import bundles
from outsize.errors import ArgumentError, BundleError, DataError, UnsupportedError
from outsize.feed.encoding import Encoding

IDS = torch.tensor([1, 2])


def test_each_save_is_the_next_version_and_load_takes_the_newest(tmp_path):
    (tmp_path / "8").mkdir()
    old, new = nn.Embedding(5, 2), nn.Embedding(5, 2)
    assert bundles.save(old, (IDS,), tmp_path) == tmp_path / "9"
    assert bundles.save(new, (IDS,), str(tmp_path), metadata={"epoch": 3}) == tmp_path / "10"
    newest = bundles.load(tmp_path)
    assert (newest.version, newest.metadata, newest.encoding) == (10, {"epoch": 3}, None)
    assert_close(newest(IDS), new(IDS))
    assert_close(bundles.load(tmp_path / "9")(IDS), old(IDS))


def test_savers_on_several_threads_each_get_a_version(tmp_path):
    models = [nn.Embedding(5, 2) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        folders = list(pool.map(lambda model: bundles.save(model, (IDS,), tmp_path), models))
    assert sorted(folders) == sorted(tmp_path.iterdir())
    for folder, model in zip(folders, models, strict=True):
        assert_close(bundles.load(folder)(IDS), model(IDS))


def test_the_model_and_the_random_numbers_are_left_as_they_were(tmp_path):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 4, max_norm=0.1)
            self.norm, self.frozen = nn.BatchNorm1d(4), nn.Dropout().eval()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, ids):
            self.calls.add_(1)
            return self.frozen(self.norm(self.table(ids)))

    model = Restless()
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    parameters = list(model.parameters())
    bundle = bundles.load(bundles.save(model, (IDS,), tmp_path))
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(bundle(torch.arange(5)), before.eval()(torch.arange(5)))


def test_a_slice_as_example_does_not_bring_its_data_set_along(tmp_path):
    folder = bundles.save(nn.Linear(4, 1), (torch.rand(100_000, 4)[:2],), tmp_path)
    assert (folder / "graph.pt2").stat().st_size < 50_000


@pytest.mark.parametrize("rows", [1, 3])
def test_no_value_of_the_example_is_kept(tmp_path, rows):
    class Model(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs["x"]) * (inputs["key"] % 2)

    example = {"x": torch.rand(rows, 4), "key": torch.randint(2**62, (rows, 1))}
    folder = bundles.save(Model(4, 1), (example,), tmp_path)
    with zipfile.ZipFile(folder / "graph.pt2") as archive:
        data = b"".join(map(archive.read, archive.namelist()))
    data += b"".join(path.read_bytes() for path in folder.iterdir())
    assert not any(row.numpy().tobytes() in data for each in example.values() for row in each)
    assert bundles.load(folder).example_runs


def test_no_path_or_line_of_the_source_is_kept(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):  # becomes a graph within the graph
                return super().forward(x) * 2  # a private remark

    graph = (bundles.save(Model(4, 1), (torch.rand(2, 4),), tmp_path) / "graph.pt2").read_bytes()
    assert b"aten.linear" in graph
    assert b"a private remark" not in graph
    assert __file__.encode() not in graph


def test_a_model_that_refuses_zeros_is_saved_without_a_warm_up(tmp_path):
    class Divider(nn.Module):
        def forward(self, divisors):
            return 12 // divisors

    bundle = bundles.load(bundles.save(Divider(), (torch.tensor([2, 3]),), tmp_path))
    assert not bundle.example_runs
    assert bundle(torch.tensor([4])).tolist() == [3]


def test_a_full_disk_at_any_point_leaves_only_whole_versions(tmp_path, monkeypatch):
    model, fsync = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1)), os.fsync
    bundles.save(model, (IDS,), tmp_path)
    # Four files and two folders are synced before the rename.
    for failing in range(6):
        calls = iter(range(100))

        def sync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", sync)
        with pytest.raises(OSError, match="No space left"):
            bundles.save(model, (IDS,), tmp_path)
        assert [path.name for path in tmp_path.iterdir()] == ["1"]
        assert model.training


def test_raw_columns_are_encoded_as_in_training(tmp_path):
    class Model(nn.Module):
        def forward(self, categorical, numeric):
            return {"prediction": (categorical % 1000).sum(1) + numeric.nan_to_num().sum(1)}

    encoding = Encoding(("user", "item"), ("price",), label="bought")
    example = tuple(encoding.encode({"user": [1], "item": ["a"], "price": [2]}).values())
    bundle = bundles.load(bundles.save(Model(), example, tmp_path, encoding=encoding))
    columns = {"price": [1.5, None], "item": ["x", None], "user": [42, "42"], "other": []}
    assert bundle.encoding == encoding
    assert_close(bundle.predict(columns), Model()(**encoding.encode(columns)))
    with pytest.raises(DataError, match='column "item" is missing'):
        bundle.predict({"user": [1]})
    with pytest.raises(ArgumentError, match="the encoding makes rows of"):
        bundles.save(Model(), example[::-1], tmp_path, encoding=encoding)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"example_args": IDS}, ArgumentError, r"write \(example,\)"),
        ({"example_args": (IDS + 9,)}, BundleError, "fails on example_args: IndexError"),
        ({"example_args": (IDS[:0],)}, ArgumentError, "must be at least 1 in the example"),
        ({"model": len}, ArgumentError, "must be a torch.nn.Module"),
        ({"model": nn.Linear(1, 1, device="meta")}, UnsupportedError, '"weight" is on meta'),
        ({"metadata": {"when": object()}}, ArgumentError, "that JSON can hold"),
        ({"dynamic_shapes": {"ids": None}}, ArgumentError, "names ids, but .* are input"),
        ({"dynamic_shapes": ({3: torch.export.Dim.AUTO},)}, ArgumentError, r"has shape \[2\]"),
    ],
)
def test_a_mistaken_argument_is_named(tmp_path, change, error, message):
    arguments = {"model": nn.Embedding(5, 2), "example_args": (IDS,), "base_path": tmp_path}
    with pytest.raises(error, match=message):
        bundles.save(**arguments | change)


def test_a_version_folder_is_not_a_base_path(tmp_path):
    folder = bundles.save(nn.Embedding(5, 2), (IDS,), tmp_path)
    with pytest.raises(ArgumentError, match="is one version of a model"):
        bundles.save(nn.Embedding(5, 2), (IDS,), folder)
