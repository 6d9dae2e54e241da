"""The built-in models with their tables on disk."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles.manifest import read_manifest
from outsize.errors import ArgumentError
from outsize.train.jobs import built_in
from outsize.train.jobs.job_file import job_from_file, job_from_flags
from outsize.train.jobs.running import run_job

USERS = 1500
ASKED = {"user": list(range(USERS + 9)), "item": [n % 40 for n in range(USERS + 9)]}


@pytest.fixture
def job(tmp_path):
    """The labels are noise, so an early epoch is the best."""
    rows = np.random.default_rng(0).integers([USERS, 30, 5], size=(2000, 3))
    np.savetxt(path := tmp_path / "data.csv", rows, "%d", ",", header="user,item,y", comments="")

    def make(out, **given):
        flags = {"out": tmp_path / out, "label": "y", "epochs": 3, "batch_size": 128} | given
        return job_from_flags([path], {f"--{k.replace('_', '-')}": v for k, v in flags.items()})

    return make


def predictions(outcome):
    return bundles.load(outcome.version).predict(ASKED)["prediction"]


def test_the_model_is_that_of_tables_in_memory_also_when_resumed(job, monkeypatch):
    monkeypatch.setattr(built_in, "AT_ONCE", 128)
    monkeypatch.setattr("outsize.train.models.record_model.AT_ONCE", 128)
    wanted = run_job(job("memory"))
    assert wanted.report.kept_step < wanted.report.steps
    # There is room for a fifth of the users.
    run_job(job("disk", table_memory="180KiB", epochs=2))
    for options in ({"resume": True}, {}):
        found = run_job(job("disk", table_memory="190KiB"), **options)
        assert found.report == wanted.report
        assert_close(predictions(found), predictions(wanted), rtol=0, atol=0)
    assert (
        sum(table.on_disk for table in read_manifest(found.version).tables) == 5
    )  # with the counts
    assert sorted(path.name for path in found.run.parent.iterdir()) == ["1", "2"]
    assert torch.unique(predictions(found)).numel() > USERS / 2


def test_a_budget_below_one_batch_is_refused_before_training(job):
    with pytest.raises(ArgumentError, match=r"4,096 rows of 2 columns.*--table-memory .* to \dMiB"):
        run_job(job("out", table_memory="1MiB"))
    with pytest.raises(ArgumentError, match=r"--table-memory.*2GiB"):
        job("out", table_memory="much")


def test_a_job_file_sets_the_budget_and_the_flag_overrides_it(tmp_path, job):
    path = tmp_path / "job.toml"
    path.write_text(
        'out = "out"\nmodel.table_memory = "1MiB"\ndata = { path = "data.csv", label = "y" }'
    )
    assert job_from_file(path, {"--table-memory": "2MiB"}).model.table_memory == 2 << 20
    with pytest.raises(ArgumentError, match=r"table memory of 1\S* MiB cannot hold"):
        run_job(job_from_file(path, {}))


PEAK = """
import atexit, runpy
from outsize.kernels.ahead import peak_bytes

atexit.register(lambda: print(peak_bytes()))
runpy.run_module("outsize", run_name="__main__")
"""


@pytest.mark.big
def test_many_keys_add_no_more_than_the_budget_to_the_command(tmp_path):
    """Of two equally long files, one has factors of six times the budget."""
    budget, count = 64 << 20, 800_000

    def peak(users, count=count):
        numbers = np.arange(count)
        rows = np.stack([numbers % users, numbers % 31, numbers % 5], axis=1)
        np.savetxt(tmp_path / "data.csv", rows, "%d", ",", header="user,item,y", comments="")
        flags = f"--label y --model mf --dim 128 --epochs 1 --table-memory {budget} --out {users}"
        flags += " --categorical user,item"  # or `user` would be left out, as the rows' numbers
        command = [sys.executable, "-c", PEAK, "train", "data.csv", *flags.split()]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert ended.returncode == 0, ended.stderr
        return int(ended.stdout.split()[-1])

    peak(120_000, 120_000)  # The compiler's memory is not the tables'.
    many, few = peak(count), peak(100)
    assert sum(path.stat().st_size for path in tmp_path.glob(f"{count}/1/segments/*")) > 5 * budget
    assert many - few < budget, (many, few)


def test_a_first_snapshot_shares_its_rows_with_the_best_weights(job):
    run = run_job(job("memory", epochs=1, dim=16)).run
    best, snapshot = (
        {f.stat().st_ino for f in (run / n).rglob("*.rows")} for n in ("best", "snapshots")
    )
    assert best & snapshot
