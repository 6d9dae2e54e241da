"""Training on from a saved model with --weights."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from outsize import bundles
from outsize.bundles.tensors import read_weights
from outsize.errors import ArgumentError
from outsize.feed.encoding import Encoding
from outsize.train.jobs import built_in, origin
from outsize.train.jobs.job_file import job_from_file, job_from_flags
from outsize.train.jobs.running import run_job
from outsize.train.snapshots import save

FIXTURES = Path(__file__).parents[2] / "fixtures/0.1.0"
USERS, ITEMS = np.random.default_rng(0).normal(size=(2, 60, 3))


def draw(rows, seed, users=60):
    random = np.random.default_rng(seed)
    user, item = random.integers(users, size=rows), random.integers(60, size=rows)
    price, age = random.normal(size=(2, rows))
    y = 3 + (USERS[user] * ITEMS[item])[:, 1:].sum(1) / 2 + USERS[user, 0] / 2 + price / 2
    y += random.normal(0, 0.3, rows)
    return {"user": user, "item": item, "price": price, "age": age, "y": y}


TEST = draw(2000, 99)


def write(path, columns):
    with path.open("w") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def job(out, columns, **given):
    flags = {"label": "y", "out": out} | given
    path = write(out.with_suffix(".csv"), columns)
    return job_from_flags([path], {f"--{k.replace('_', '-')}": v for k, v in flags.items()})


def train(out, columns, resume=False, **given):
    return run_job(job(out, columns, **given), resume=resume)


def predict(version, columns=TEST):
    return bundles.load(version).predict(columns)["prediction"]


def rmse(version):
    return float((predict(version) - torch.tensor(TEST["y"])).square().mean().sqrt())


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    out = tmp_path_factory.mktemp("origin") / "first"
    return train(out, draw(3000, 0), numeric="price,age", dim=4, epochs=10, batch_size=64)


def test_a_small_day_of_some_users_does_no_harm_and_a_large_one_helps(first, tmp_path):
    small = train(tmp_path / "m", draw(150, 1, users=8), weights=first.version, epochs=8)
    assert rmse(small.version) < 1.01 * rmse(first.version)
    large = train(tmp_path / "m", draw(2000, 2), weights=tmp_path / "m", epochs=4, batch_size=64)
    assert rmse(large.version) < 0.98 * rmse(first.version)
    assert bundles.load(large.version).metadata["learnt"]["rows"] == 5150


def test_columns_and_scales_are_the_saved_models_whatever_today_holds(first, tmp_path):
    """At a rate of 0, nothing else can change a prediction."""
    today = draw(200, 1, users=8)
    today |= {"y": today["y"] / 9 + 3, "price": today["price"] * 50, "age": [None, 2] * 100}
    write(tmp_path / "today.csv", {name.upper(): today[name] for name in reversed(today)})
    (tmp_path / "job.toml").write_text(f"""out = "m"
        steps = 2
        model.weights = '{first.version}'
        data = {{ path = "today.csv", label = "y", numeric = "age,price" }}
        optimizer = {{ name = "adam", lr = 0 }}""")
    after = run_job(job_from_file(tmp_path / "job.toml", {})).version
    asked = TEST | {"age": [None, 0.5] * 1000}
    assert_close(predict(after, asked), predict(first.version, asked))
    # A number that was never missing before can now be learnt from.
    assert read_weights(after)["scaling.flag"].tolist() == [0, 1]
    assert read_weights(after)["memory.table.weight"][:, 0].sum() == 2 * 3200


@pytest.mark.parametrize("optimizer", ["", 'optimizer = "adam"'])
def test_counts_and_the_optimizers_state_carry_over(tmp_path, monkeypatch, optimizer):
    seen, train_on = [], built_in.Training.train

    def watched(training, name, learner, *rest, **beside):
        def note():
            seen.append({})
            for each in learner.optimizers:
                for key, weight in learner.model.named_parameters():
                    state = each.state.get(weight, {})
                    seen[-1] |= {(key, k): torch.as_tensor(v).clone() for k, v in state.items()}

        note()
        report = train_on(training, name, learner, *rest, **beside)
        note()
        return report

    monkeypatch.setattr(built_in.Training, "train", watched)
    write(tmp_path / "a.csv", rows := draw(300, 0))
    (path := tmp_path / "job.toml").write_text(f"""out = "m"
        epochs = 1
        valid.fraction = 0
        data = {{ path = "a.csv", label = "y", numeric = "price,age" }}
        {optimizer}""")
    run_job(job_from_file(path, {}))
    saved = read_weights(run_job(job_from_file(path, {"--weights": tmp_path / "m"})).version)
    assert len(seen[1]) > 20
    assert_close(seen[2], seen[1], rtol=0, atol=0)

    key = Encoding(("user",)).encode({"user": [7]})["categorical"][0]
    [[count, *_]] = saved["memory.table.weight"][saved["memory.table.keys"] == key]
    assert count == 2 * (rows["user"] == 7).sum()


@pytest.mark.parametrize("options", [{"table_memory": "150KiB"}, {"workers": 2}])
def test_tables_on_disk_or_among_workers_go_on_alike(first, tmp_path, monkeypatch, options):
    monkeypatch.setattr(built_in, "AT_ONCE", 64)
    monkeypatch.setattr("outsize.train.models.record_model.AT_ONCE", 64)
    today = draw(200, 1) | {"user": np.arange(200)}
    for name, more in (("plain", {}), ("other", options)):
        for start in (first.version, tmp_path / name):
            train(tmp_path / name, today, weights=start, epochs=1, **more)
    assert_close(predict(tmp_path / "other"), predict(tmp_path / "plain"), rtol=1e-4, atol=1e-4)


def test_a_resumed_run_keeps_its_origin_though_a_newer_version_has_come(first, tmp_path):
    today, out = draw(200, 1), tmp_path / "m"
    whole = train(tmp_path / "whole", today, weights=first.version, epochs=3)
    shutil.copytree(first.version, out / "1")
    train(out, today, weights=out, epochs=2)
    out = out.rename(tmp_path / "moved")
    resumed = train(out, today, resume=True, weights=out, epochs=3)
    assert resumed.version == out / "3"
    assert_close(predict(resumed.version), predict(whole.version), rtol=0, atol=0)
    shutil.rmtree(out / "1")
    with pytest.raises(ArgumentError, match=r"went on from .*1, and cannot be resumed without it"):
        train(out, today, resume=True, epochs=4)


def test_a_run_stands_for_its_version_and_a_snapshot_goes_on_too(first, tmp_path):
    today = draw(150, 1, users=8)
    _, found = origin.find_origin(job(tmp_path / "m", today, weights=first.run), resume=False)
    assert found.path == first.version
    after = train(tmp_path / "m", today, weights=first.run / "snapshots", epochs=4)
    # The version has had more epochs, so the measure is the snapshot itself, at a rate of 0.
    (path := tmp_path / "job.toml").write_text(f"""out = "unchanged"
        steps = 1
        model.weights = '{first.run / "snapshots"}'
        data = {{ path = "m.csv", label = "y" }}
        optimizer = {{ name = "sgd", lr = 0 }}""")
    assert rmse(after.version) < 1.03 * rmse(run_job(job_from_file(path, {})).version)


def test_a_model_of_release_0_1_0_goes_on(tmp_path):
    rows = csv.reader((FIXTURES / "trained/answers.csv").read_text().splitlines())
    asked = {name: values for name, *values in zip(*rows, strict=True)}
    before = torch.tensor([*map(float, asked.pop("prediction"))])
    # Only users who always click, and one who never does, where it had all seven.
    today = {"y": [1, 1, 1, 0] * 10, "age": [1, 2] * 20, "item": ["001"] * 40}
    today["user"] = ["u1", "u3", "u5", "u6"] * 10
    after = train(tmp_path / "m", today, weights=FIXTURES / "trained", valid_fraction=0).version
    labels = torch.tensor([0, 1, 0, 1, 0, 1])
    assert (predict(after, asked)[:6] - labels).abs().mean() < (before[:6] - labels).abs().mean()
    assert (predict(after, asked)[:6].round() == labels).all()
    learnt = bundles.load(after).metadata["learnt"]
    assert learnt["rows"] == 240
    assert learnt["head"] == pytest.approx({"offset": np.log(78 / 102)})


def test_the_scale_of_labels_is_found_in_a_graph(first):
    saved = json.loads((first.version / "bundle.json").read_text())["metadata"]["learnt"]
    assert origin._head_in_graph(first.version) == saved["head"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dim": 8}, "--dim is 8, but the model in .* has 4"),
        ({"model": "mf"}, "--model is mf, but the model in .* has ensemble"),
        ({"numeric": "price"}, "--numeric is price, but the model in .* has price, age"),
        ({"categorical": "user"}, "--categorical is user, but"),
        ({"label": "shop"}, "--label is shop, but"),
        ({}, "has no column shop. To go on without it"),
    ],
)
def test_what_the_saved_model_cannot_become_is_refused(first, tmp_path, given, message):
    with pytest.raises(ArgumentError, match=message):
        train(tmp_path / "m", draw(9, 0) | {"shop": range(9)}, weights=first.version, **given)
    assert not (tmp_path / "m/runs").exists()


def test_bare_tensors_are_refused_as_they_do_not_say_what_they_mean(first, tmp_path):
    torch.save(read_weights(first.version), tmp_path / "state.pt")
    save(tmp_path / "snapshots", model=torch.nn.Linear(1, 1))
    for name in ("state.pt", "snapshots"):
        with pytest.raises(ArgumentError, match="does not say which columns and labels"):
            train(tmp_path / "m", draw(9, 0), weights=tmp_path / name)
