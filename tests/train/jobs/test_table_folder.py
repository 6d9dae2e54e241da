"""The built-in models with their tables on disk."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles.manifest import read_manifest
from outsize.errors import ArgumentError
from outsize.train.jobs import built_in
from outsize.train.jobs.reading import job_from_flags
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
    monkeypatch.setattr(built_in, "_SCAN_ROWS", 128)
    wanted = run_job(job("memory"))
    assert wanted.report.kept_step < wanted.report.steps
    # There is room for a fifth of the users.
    run_job(job("disk", table_memory="180KiB", epochs=2))
    for options in ({"resume": True}, {}):
        found = run_job(job("disk", table_memory="190KiB"), **options)
        assert found.report == wanted.report
        assert_close(predictions(found), predictions(wanted), rtol=0, atol=0)
    assert len(read_manifest(found.version).disk_tables) == 4
    assert sorted(path.name for path in found.run.parent.iterdir()) == ["1", "2"]
    assert torch.unique(predictions(found)).numel() > USERS / 2


def test_a_budget_below_one_batch_is_refused_before_training(job):
    with pytest.raises(ArgumentError, match=r"4,096 rows of 2 columns.*--table-memory .* to \dMiB"):
        run_job(job("out", table_memory="1MiB"))
    with pytest.raises(ArgumentError, match=r"--table-memory.*2GiB"):
        job("out", table_memory="much")
