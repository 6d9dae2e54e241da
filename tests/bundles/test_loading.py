import shutil
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles import manifest
from outsize.bundles.manifest import inspect
from outsize.errors import ArgumentError, BundleError
from outsize.storage import checksums
from outsize.storage.checksums import write_document

FILES = ["bundle.json", "graph.pt2", "weights.safetensors", "tables/0.safetensors"]
IDS, OFFSETS = torch.tensor([1, 2, 3]), torch.tensor([0, 1])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.top = nn.EmbeddingBag(50_000, 16, mode="sum"), nn.Linear(16, 1)

    def forward(self, ids, offsets):
        return self.top(self.bag(ids, offsets))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model = Model()
    return model, bundles.save(model, (IDS, OFFSETS), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def bundle(saved):
    return bundles.load(saved[1])


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "1")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_a_table_is_a_safetensors_file_that_is_mapped(saved, folder):
    table = folder / "tables/0.safetensors"
    assert (folder / "graph.pt2").stat().st_size < 50_000
    bundle = bundles.load(folder)
    assert str(table) in Path("/proc/self/maps").read_text()
    assert_close(load_file(table), {"bag.weight": saved[0].bag.weight}, rtol=0, atol=0)
    shutil.rmtree(folder)
    assert_close(bundle(IDS, OFFSETS), saved[0](IDS, OFFSETS))


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_or_missing_file_is_named(folder, name):
    flip(folder / name, (folder / name).stat().st_size // 2)
    with pytest.raises(BundleError, match=f"1/{name} is damaged"):
        bundles.load(folder.parent)
    (folder / name).unlink()
    with pytest.raises(BundleError, match=f"1/{name} is missing"):
        bundles.load(folder)


def test_load_samples_a_large_table_and_inspect_reads_all_of_it(folder, monkeypatch):
    monkeypatch.setattr(manifest, "_LOAD_CHECK_BYTES", 1000)
    table = folder / "tables/0.safetensors"
    flip(table, 100_000)
    bundles.load(folder)
    (report,) = inspect(folder)
    assert report.damage == [f"{table} is damaged: its bytes do not match their checksum."]
    flip(table, -1)
    with pytest.raises(BundleError, match="is damaged"):
        bundles.load(folder)


def test_a_newer_format_is_refused_by_name(folder):
    path = folder / "bundle.json"
    path.unlink()
    with mock.patch.object(checksums, "VERSION", 3):
        write_document(path, "outsize.bundle", {})
    with pytest.raises(BundleError, match=r'version 3 of the format "outsize\.bundle".*Upgrade'):
        bundles.load(folder)


def test_a_path_without_a_bundle_is_explained(tmp_path):
    with pytest.raises(BundleError, match="nowhere does not exist"):
        bundles.load(tmp_path / "nowhere")
    with pytest.raises(BundleError, match=r"neither bundle\.json nor a numbered version"):
        bundles.load(tmp_path)


def test_ids_of_either_width_and_keywords_are_taken(saved, bundle):
    assert_close(bundle(offsets=OFFSETS.int(), ids=IDS.int()), saved[0](IDS, OFFSETS))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((IDS,), r"'offsets'.*The model takes ids: int64 \[\?\], offsets: int64 \[\?\]"),
        (([1, 2], OFFSETS), 'input "ids" must be a tensor, not a list'),
        ((IDS.float(), OFFSETS), r'"ids" is float32 \[3\], but the model takes int64 \[\?\]'),
        ((IDS[None], OFFSETS), r'"ids" is int64 \[1, 3\]'),
        ((IDS, torch.tensor([0, -(10**9), 1])), "offsets must ascend from 0"),
        ((IDS, torch.tensor([0, 4])), "at most the number of ids, 3"),
        ((IDS, OFFSETS[:0]), "3 ids, but no offsets"),
    ],
)
def test_unfit_arguments_are_named(bundle, args, message):
    with pytest.raises(ArgumentError, match=message):
        bundle(*args)


def test_predict_needs_an_encoding(bundle):
    with pytest.raises(ArgumentError, match="saved without an encoding"):
        bundle.predict({"ids": [1]})


def test_torchs_warning_about_its_own_buffer_is_not_passed_on(tmp_path, monkeypatch, recwarn):
    bundles.save(torch.nn.Linear(2, 1), (torch.ones(2, 2),), tmp_path / "m")
    load = torch.export.load

    def as_in_torch_2_11(file):
        for text in ("The given buffer is not writable, and ...", "something else"):
            warnings.warn_explicit(text, UserWarning, "a.py", 1, "torch.export.pt2_archive")
        return load(file)

    monkeypatch.setattr(torch.export, "load", as_in_torch_2_11)
    recwarn.clear()
    bundles.load(tmp_path / "m")
    assert [str(w.message) for w in recwarn if w.category is UserWarning] == ["something else"]
