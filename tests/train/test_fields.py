"""The kernels of the built-in models' step, against torch on every cell."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from outsize.feed.encoding import Encoding
from outsize.modes import on_threads
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.running import run_job
from outsize.train.models.bins import Binned, Bins
from outsize.train.models.cells import Cells

ENCODING = Encoding(("a", "b", "c"))


@pytest.fixture(autouse=True)
def kernels_for_any_size(monkeypatch):
    monkeypatch.setattr("outsize.train.models.fields._WORTH_KERNELS", 0)


def draw_batch(rows):
    torch.manual_seed(0)
    keys = torch.stack([torch.randint(most, (rows,)) for most in (2, 50, 5000)], dim=1)
    return {"categorical": keys, "label": torch.zeros(rows)}


def with_gradient(result, source):
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return result, torch.autograd.grad(result, source, weights)[0]


def test_distinct_keys_come_in_order_of_arrival_with_their_counts():
    batch = {"categorical": torch.tensor([[7, 1, 0], [-3, 1, 0], [7, 1, 9]]), "label": [0] * 3}
    cells = Cells.distinct(batch, ENCODING)
    assert [keys.tolist() for keys in cells.keys] == [[7, -3], [1], [0, 9]]
    assert cells.times.tolist() == [2, 1, 3, 2, 1]


@pytest.mark.parametrize(("rows", "width"), [(0, 16), (1, 16), (5000, 16), (300, 150)])
@pytest.mark.parametrize("what", ["each", "total", "squares", "norms"])
def test_fields_from_distinct_keys_are_those_from_all(rows, width, what):
    batch, table = draw_batch(rows), torch.randn(3, 5000, width, requires_grad=True)

    def result(cells):
        values = torch.cat([own[keys] for own, keys in zip(table, cells.keys, strict=True)])
        return with_gradient(getattr(cells.pool(values, values)[1], what)(), table)

    found = result(Cells.distinct(batch, ENCODING))
    assert_close(found, result(Cells.of(batch, ENCODING)), rtol=1e-4, atol=1e-3)
    with on_threads(1):
        assert_close(result(Cells.distinct(batch, ENCODING)), found, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [0, 3, 1000])
def test_weighted_bins_are_the_product_with_all_bins(rows):
    torch.manual_seed(0)
    sample = torch.randn(1000, 4) * torch.tensor([1, 1e30, 0, 3])
    sample[:, 3], sample[::3, 0] = sample[:, 3].round(), torch.nan
    bins, weights = Bins(sample, 8), torch.randn(4 * 9, 1, requires_grad=True)
    numeric = sample[:rows] * 2 + 0.1
    found = with_gradient(Binned(bins, numeric).weighted(weights), weights)
    wanted = with_gradient(bins(numeric).flatten(1) @ weights, weights)
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    with on_threads(1):
        alone = with_gradient(Binned(bins, numeric).weighted(weights), weights)
    assert_close(alone, found, rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags", [{"--model": "mf", "--min-count": 3}, {"--model": "dlrm"}, {"--model": "ensemble"}]
)
def test_a_run_comes_to_the_same_without_the_kernels(flags, tmp_path, monkeypatch):
    rows = np.random.default_rng(0).integers([200, 10, 100], size=(1000, 3))
    rows = np.c_[rows, (rows[:, 0] % 2 + rows[:, 2] / 100) > 0.8]
    np.savetxt(path := tmp_path / "data.csv", rows, "%d", ",", header="a,b,x,y", comments="")
    flags = flags | {
        "--label": "y",
        "--categorical": "a,b",
        "--numeric": "x",
        "--out": tmp_path / "m",
    }
    job = job_from_flags([path], flags | {"--epochs": 2, "--batch-size": 200})
    job = job.model_copy(update={"model": job.model.model_copy(update={"bundle": False})})
    found = run_job(job).report
    monkeypatch.setattr("outsize.train.models.fields._WORTH_KERNELS", 1 << 60)
    wanted = run_job(job).report
    assert found.table_rows == wanted.table_rows
    assert found.metrics["log_loss"] == pytest.approx(wanted.metrics["log_loss"], rel=1e-4)
