"""The limits on a built-in model's tables."""

import json
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from outsize import bundles
from outsize.bundles.manifest import read_manifest
from outsize.feed.cells import read_keys
from outsize.train.jobs.built_in import train_built_in
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.origin import find_origin
from outsize.train.jobs.running import run_job
from outsize.train.jobs.runs import Start
from outsize.train.jobs.sources import read_records
from outsize.train.jobs.training import Training
from outsize.train.models.cells import tag
from outsize.train.progress import Progress


def job(folder, day, **given):
    users = (np.random.default_rng(day).zipf(1.3, 600) + 20 * day).tolist()
    rows = "".join(f"u{user},i{at % 7},{user % 5}\n" for at, user in enumerate(users))
    (file := folder / f"{day}.csv").write_text(f"user,item,y\n{rows}")
    flags = {"label": "y", "out": folder / "m", "epochs": 4} | given
    flags = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
    return job_from_flags([file], flags), Counter(f"u{user}" for user in users)


def keys_held(job):
    """Of the users, after checking that all tables agree."""
    job, origin = find_origin(job, resume=False)
    with read_records(job, Progress()) as records, ExitStack() as cleanup:
        training = Training(job, Start(False, ""), Progress(), records, origin=origin)
        model = train_built_in(training, cleanup).model
        held = [model.factors[name].keys().sort().values for name in model.columns]
        assert torch.equal(held[0], model.biases["user"].keys().sort().values)
        tagged = torch.cat([tag(keys, column) for column, keys in enumerate(held)])
        assert set(model.memory.table.keys().tolist()) == set(tagged.tolist())
        assert model.memory.take(tagged)[:, 0].min() >= job.model.min_count
    return set(held[0].tolist())


def test_min_count_is_of_the_file_and_not_of_all_epochs(tmp_path):
    bounded, counts = job(tmp_path, 0, min_count=3)
    common = [user for user, count in counts.items() if count >= 3]
    assert keys_held(bounded) == set(read_keys("user", common).tolist())


@pytest.mark.parametrize(
    "more", [{}, pytest.param({"table_memory": "16MiB"}, marks=pytest.mark.big)]
)
def test_old_rows_go(tmp_path, more):
    bounded, counts = job(tmp_path, 0, max_age=2, **more)
    assert read_keys("user", ["u1"])[0] in (held := keys_held(bounded))
    assert len(held) < len(counts) / 2


def test_a_model_stays_bounded_from_day_to_day(tmp_path):
    outcome = run_job(job(tmp_path, 0, max_rows=30, table_dtype="int8")[0])
    assert outcome.report.table_rows <= 30 + 7
    lines = map(json.loads, (outcome.run / "metrics.jsonl").read_text().splitlines())
    assert [line["train"] for line in lines if "train" in line][-1]["evicted"] > 0
    tables = read_manifest(outcome.version).tables
    assert {table.names[0].partition(".")[0] for table in tables if table.is_packed} == {"factors"}
    found = bundles.load(outcome.version).predict({"user": ["u1", "u4"], "item": ["i0"] * 2})
    assert found["prediction"].diff() > 1
    held = keys_held(job(tmp_path, 1, max_rows=30, min_count=2, weights=outcome.version)[0])
    assert len(held) <= 30
    assert read_keys("user", ["u21"])[0] in held
