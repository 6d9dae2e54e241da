"""Tables saved as int8 or bfloat16, against the same rounding done by torch."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles.manifest import inspect, read_manifest
from outsize.bundles.tensors import read_weights
from outsize.errors import ArgumentError
from outsize.tables import Embedding, EmbeddingBag, bundled
from outsize.train.jobs.weights import load_weights

ROWS, WIDTH = 500, 19
EVERY = torch.arange(ROWS)


class Model(nn.Module):
    def __init__(self, folder=None):
        super().__init__()
        self.one = Embedding(ROWS, WIDTH, max_norm=4.0)
        self.mean = EmbeddingBag(None, WIDTH, padding_idx=3)
        self.most = EmbeddingBag(ROWS, WIDTH, mode="max")
        self.filed = EmbeddingBag(None, WIDTH, mode="sum", path=folder)
        self.bias, self.tied = Embedding(ROWS, 1), Embedding(ROWS, WIDTH)
        for table in self.children():
            table.put(EVERY, torch.randn(ROWS, table.embedding_dim) * torch.rand(ROWS, 1))
        self.mean.put(EVERY[:1], torch.zeros(1, WIDTH))
        self.eval()

    def forward(self, ids):
        found = [table(ids) for table in self.children()]
        return *found, self.tied.weight.sum(), *self.mean.search(found[2], 3)


def rounded(rows, dtype):
    if dtype == "bfloat16":
        return rows.bfloat16().float()
    scales = rows.abs().amax(1, keepdim=True) / 127
    return (rows / scales).nan_to_num().round() * scales


def twin_of(model, dtype):
    twin = Model()
    for name, table in model.named_children():
        rows, is_packed = table.take(keys := table.keys()), name not in ("bias", "tied")
        is_packed |= (name, dtype) == ("bias", "bfloat16")
        getattr(twin, name).put(keys, rounded(rows, dtype) if is_packed else rows)
    return twin


@pytest.mark.parametrize(("dtype", "most"), [("int8", 0.006), ("bfloat16", 0.002)])
def test_lookups_and_search_read_the_rounded_rows(dtype, most, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(bundled, "WORTH_SHARING", 1)
    torch.manual_seed(0)
    model, ids = Model(tmp_path / "table"), torch.randint(ROWS, (300, 4))
    for version in (1, 2):
        exact = {name: table.take(EVERY) for name, table in model.named_children()}
        folder = bundles.save(model, (ids[:1],), tmp_path / "model", table_dtype=dtype)
        assert all(torch.equal(table.take(EVERY), exact[n]) for n, table in model.named_children())
        twin = twin_of(model, dtype)
        assert_close(bundles.load(folder)(ids), copy.deepcopy(twin)(ids))

        tables = {table.names[0]: table for table in read_manifest(folder).tables}
        for name in ("one", "mean", "filed"):
            saved, rows = tables[f"{name}.weight"], exact[name]
            assert len(saved.matrices or saved.segments) == version
            error = (rounded(rows, dtype) - rows).norm() / rows.norm()
            assert saved.error == pytest.approx(float(error), rel=1e-3)
            assert saved.error < most
        assert f"to {dtype} with an error of 0." in caplog.records[-1].message
        assert f"to {dtype} with an error" in str(next(inspect(folder)).facts)
        for table in model.children():
            table.add(ids[:9].flatten(), torch.ones(36, table.embedding_dim))

    load_weights(other := Model(tmp_path / "other"), folder, strict=True)
    assert_close(other(ids), twin(ids))
    assert read_weights(folder)["most.weight"].dtype == torch.float32


def test_a_16_bit_table_answers_in_its_own_dtype(tmp_path):
    table = Embedding(ROWS, WIDTH, dtype=torch.bfloat16)
    found = bundles.load(bundles.save(table, (EVERY[:1],), tmp_path, table_dtype="int8"))(EVERY)
    assert torch.equal(found, rounded(table.weight.detach().float(), "int8").bfloat16())


def test_what_cannot_be_packed_is_said(tmp_path, caplog):
    table = Embedding(ROWS, WIDTH)
    with pytest.raises(ArgumentError, match=r"table_dtype must be .*'int4'"):
        bundles.save(table, (EVERY,), tmp_path, table_dtype="int4")
    table.put(EVERY[-1:], torch.full((1, WIDTH), torch.inf))
    with pytest.raises(ArgumentError, match='"weight" holds NaN or infinity'):
        bundles.save(table, (EVERY[:1],), tmp_path, table_dtype="int8")
    assert not list(tmp_path.iterdir())
    bundles.save(nn.Embedding(ROWS, WIDTH), (EVERY[:1],), tmp_path, table_dtype="int8")
    assert "has no table of outsize.tables that int8 would make smaller" in caplog.text
