"""The loop among workers. Each cluster is started once, and does all that the tests look at."""

import os
import signal
from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from outsize import cluster, optim, train
from outsize.errors import OutsizeError
from outsize.feed import Feed
from outsize.tables import Embedding
from outsize.train.jobs.built_in import train_built_in
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.runs import Start
from outsize.train.jobs.sources import read_records
from outsize.train.jobs.training import Training
from outsize.train.progress import Progress


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, ids, x):
        return self.layers(x.view(len(x), -1))[:, 0]  # which fails on an empty batch


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread, self.keyed = Embedding(9, 4, sharded=True), Embedding(None, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, ids, x):
        return self.head(self.spread(ids) * x + self.keyed(ids))[:, 0]


def samples(count):
    torch.manual_seed(count)
    x = torch.randn(count, 4)
    return TensorDataset(torch.arange(count) % 9, x, (x[:, 0] > 0).float())


def own_model(kind, folder, loss=functional.binary_cross_entropy_with_logits):
    """Batches of 6 leave 1 sample over, in training and in validation."""
    feed, valid = Feed(samples(25), 6, shuffle=True), Feed(samples(13), 6)
    model = kind()
    result = train.fit(
        *(model, feed, loss, optim.SGD(model.parameters(), 0.5, momentum=0.5)),
        epochs=3,
        accumulate=2,
        clip_norm=0.4,
        valid=valid,
        metrics=["accuracy", "auc"],
        folder=folder,
        resume=True,
    )
    with torch.no_grad():
        return model(*samples(30)[:][:2]), [record["valid"] for record in result.history]


def built_in(folder, name, kind="--categorical"):
    flags = {"--label": "y", kind: "a,b", "--model": name, "--epochs": 2, "--batch-size": 50}
    flags |= {"--out": folder / f"{name}{kind}{cluster.size()}", "--valid-fraction": 0.25}
    job = job_from_flags([folder / "rows.csv"], flags)
    with read_records(job, Progress()) as records:
        trained = train_built_in(Training(job, Start(False, ""), Progress(), records), ExitStack())
        rows = next(iter(Feed(records, 1000, sharded=False)))
    with torch.no_grad():
        predictions = trained.model.predict(rows)
    report = trained.report
    return predictions, report.metrics, report.baseline, report.table_rows


def failure(folder, act):
    """How a run ends if `act` meddles with the last worker's loss in step 2."""
    calls = count(1)

    def binary_cross_entropy_with_logits(output, target):
        loss = functional.binary_cross_entropy_with_logits(output, target)
        return act(loss) if next(calls) == 3 and cluster.rank() == cluster.size() - 1 else loss

    try:
        own_model(WithTables, folder, binary_cross_entropy_with_logits)
    except (OutsizeError, SystemExit) as error:
        return str(error)


def terminate(loss):
    os.kill(os.getpid(), signal.SIGTERM)
    return loss


def draws_after_resuming(folder):
    """The run was begun by one worker."""
    torch.manual_seed(cluster.rank())
    model = nn.Linear(1, 1)
    feed = Feed(TensorDataset(torch.ones(4, 1), torch.ones(4, 1)), 4)
    parts = (model, feed, functional.mse_loss, optim.SGD(model.parameters()))
    train.fit(*parts, steps=1, folder=folder / "draws", resume=True, quiet=True)
    return torch.rand(()).item()


def everything(folder):
    own = folder / str(cluster.size())
    models = {kind.__name__: own_model(kind, own / kind.__name__) for kind in (Dense, WithTables)}
    models |= {name: built_in(folder, name) for name in ("mf", "dlrm")}
    models["numbers"] = built_in(folder, "deepfm", "--numeric")
    stopped = failure(own / "stopped", terminate)
    models["draw"] = draws_after_resuming(folder)
    return models, stopped, failure(own / "diverged", lambda loss: loss * torch.nan)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("loop"), np.random.default_rng(0)
    rows = [(*random.integers(20, size=2), random.normal()) for _ in range(200)]
    lines = [f"{a},{b},{n},{int(a % 2 + n > 0.5)}\n" for a, b, n in rows]
    (folder / "rows.csv").write_text("a,b,n,y\n" + "".join(lines))
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return everything(folder)[0]


@pytest.fixture(scope="module", params=[pytest.param(2, marks=pytest.mark.big), 4])
def workers(request, folder, alone):
    return cluster.run(everything, folder, workers=request.param)


@pytest.mark.parametrize("name", ["Dense", "WithTables", "mf", "dlrm", "numbers"])
def test_any_number_of_workers_gives_the_same_model_and_metrics(alone, workers, name):
    for models, _, _ in workers:
        assert_close(models[name], alone[name], rtol=1e-4, atol=1e-5)


def test_a_signal_to_one_worker_stops_all_and_another_number_goes_on(
    alone, workers, folder, capsys
):
    assert [stopped for _, stopped, _ in workers] == ["143"] * len(workers)
    resumed = own_model(WithTables, folder / str(len(workers)) / "stopped")
    assert "after step 2." in capsys.readouterr().err
    assert_close(resumed, alone["WithTables"], rtol=1e-4, atol=1e-5)


def test_workers_that_join_a_resumed_run_draw_numbers_of_their_own(alone, workers):
    draws = [models["draw"] for models, _, _ in workers]
    assert draws[0] == alone["draw"]
    assert len(set(draws)) == len(workers)


def test_divergence_on_one_worker_stops_all(workers):
    for _, _, diverged in workers:
        assert "diverged in epoch 1, at step 2: the loss is nan" in diverged
