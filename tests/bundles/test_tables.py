"""Outsize's own tables in bundles."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles.manifest import read_manifest
from outsize.errors import ArgumentError, IdError
from outsize.tables import Embedding, EmbeddingBag, EmbeddingBagCollection

KEYS = torch.tensor([-(2**63), 2**63 - 1, 7, 0])


def tables_in(folder):
    tables = read_manifest(folder).tables
    return [names for table in tables for names in (table.names, table.index) if names]


@pytest.mark.parametrize("closed", [False, True])
def test_a_bag_table_answers_as_torchs_does(tmp_path, closed):
    table = EmbeddingBag(20, 8, mode="sum", include_last_offset=closed)
    theirs = nn.EmbeddingBag.from_pretrained(table.weight, mode="sum", include_last_offset=closed)

    def bags(*sizes):
        ends = torch.tensor([0, *sizes]).cumsum(0)
        return (
            torch.randint(20, (sum(sizes),)),
            ends if closed else ends[:-1],
            torch.rand(sum(sizes)),
        )

    bundle = bundles.load(bundles.save(table, bags(2), tmp_path))
    for batch in (bags(1), bags(0), bags(3, 0, 9)):
        assert_close(bundle(*batch), theirs(*batch))
    ids, offsets, weights = bags(2, 2)
    with pytest.raises(IdError, match="id 20"):
        bundle(ids * 0 + 20, offsets, weights)
    with pytest.raises(ArgumentError, match="offset"):
        bundle(ids, offsets.flip(0), weights)


@pytest.mark.parametrize("seen", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_keyed_table_keeps_its_keys_and_learns_none_from_the_example(tmp_path, seen, dtype):
    table = Embedding(None, 8, dtype=dtype)
    table(KEYS[:seen])
    folder = bundles.save(table, (torch.tensor([99]),), tmp_path)
    assert table.training
    assert table.keys().tolist() == KEYS[:seen].tolist()
    assert tables_in(folder) == [("weight",), ("index",)]
    assert_close(bundles.load(folder)(KEYS), table.eval()(KEYS), rtol=0, atol=0)


def test_a_bundle_does_not_follow_its_table(tmp_path):
    table = Embedding(None, 8)
    saved = table(KEYS).detach()
    bundle = bundles.load(bundles.save(table, (KEYS,), tmp_path))
    table.add(KEYS, torch.ones(4, 8))
    table(torch.arange(5000)).sum().backward()
    assert_close(bundle(KEYS), saved)


def test_a_collection_takes_a_dictionary_and_max_norm_leaves_its_rows_alone(tmp_path):
    many = EmbeddingBagCollection({"user": (9, 8), "item": (None, 8)}, mode="sum", max_norm=0.5)
    many["item"].put(KEYS[:3], torch.ones(3, 8))
    before = copy.deepcopy(many.state_dict())
    example = {"user": torch.tensor([4]), "item": (KEYS, torch.tensor([0]))}
    bundle = bundles.load(bundles.save(many, (example,), tmp_path))
    assert_close(many.state_dict(), before, rtol=0, atol=0)
    batch = {"user": torch.tensor([8, 0, 4]), "item": (KEYS[1:], torch.tensor([0, 0, 2]))}
    assert_close(bundle(batch), many.eval()(batch))


def test_tied_keyed_tables_are_stored_once(tmp_path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = Embedding(None, 8), Embedding(None, 8)
            self.b.weight = self.a.weight

        def forward(self, keys):
            return self.a(keys) * self.b(keys.flip(0))

    model = Twice()
    wanted = model(KEYS).detach()
    folder = bundles.save(model, (KEYS,), tmp_path)
    assert tables_in(folder) == [("a.weight", "b.weight"), ("a.index", "b.index")]
    assert_close(bundles.load(folder)(KEYS), wanted)


MANY_TABLES = """
import resource, sys, torch
from outsize import bundles
from outsize.tables import EmbeddingBagCollection

class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.tables = EmbeddingBagCollection({f"c{n}": (None, 16) for n in range(70)}, **options)

    def forward(self, ids):
        return torch.cat(list(self.tables(dict.fromkeys(self.tables, ids)).values()), 1)

on_disk = sys.argv[1] == "on disk"
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024 if on_disk else 64))
model, ids = Model(**({"path": "rows"} if on_disk else {})), torch.arange(2000)
expected = model(ids)
assert torch.equal(bundles.load(bundles.save(model, (ids[:2],), "model"))(ids), expected)
"""


@pytest.mark.parametrize("place", ["in memory", "on disk"])
def test_a_model_may_have_more_tables_than_the_soft_limit_of_open_files(tmp_path, place):
    subprocess.run(
        [sys.executable, "-c", MANY_TABLES, place], cwd=tmp_path, check=True, timeout=240
    )
