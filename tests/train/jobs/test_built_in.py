"""What the built-in models learn with their defaults, judged on rows that they never saw."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from outsize.errors import ArgumentError, DataError
from outsize.feed.names import parse_names
from outsize.train.jobs.built_in import train_built_in
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.runs import Start
from outsize.train.jobs.sources import read_records
from outsize.train.jobs.training import Training
from outsize.train.progress import Progress

NOISE = 0.3


@pytest.fixture
def fit(tmp_path):
    """Train on a file or on columns. Return a function that predicts, and the report."""

    def fit(source, model="mf", **options):
        if isinstance(source, dict):
            pyarrow.parquet.write_table(pa.table(source), tmp_path / "train")
            source = tmp_path / "train"
        options = {"label": "y", "model": model, "out": tmp_path / "out", **options}
        job = job_from_flags([source], {f"--{k.replace('_', '-')}": v for k, v in options.items()})
        with read_records(job, Progress()) as records:
            trained = train_built_in(
                Training(job, Start(False, ""), Progress(), records), ExitStack()
            )

        @torch.no_grad()
        def predict(columns):
            return trained.model(**trained.encoding.encode(columns))["prediction"].numpy()

        return predict, trained.report

    return fit


def ratings(users, items, rows, bias=0.4):
    """Biases, and a rank-2 interaction with a spread of 0.7 that no bias can explain."""
    random = np.random.default_rng(0)
    user, item = random.integers(users, size=rows), random.integers(items, size=rows)
    left, right = random.normal(size=(users, 3))[user], random.normal(size=(items, 3))[item]
    y = bias * (left[:, 0] + right[:, 0]) + (left * right)[:, 1:].sum(1) / 2
    return {"user": user, "item": item, "y": 3 + y + random.normal(0, NOISE, rows)}


def split(columns):
    fifth = np.random.default_rng(1).random(len(columns["y"])) < 0.2
    return ({name: values[rows] for name, values in columns.items()} for rows in (~fifth, fifth))


def rmse(predictions, labels):
    return np.sqrt(np.mean(np.square(predictions - labels)))


def log_loss(predictions, labels):
    return -np.mean(np.log(np.where(labels > 0, predictions, 1 - predictions)))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("mf", (60, 60, 3000)),
        ("deepfm", (100, 100, 8000)),
        ("dlrm", (100, 100, 8000)),
    ],
)
def test_factors_learn_what_biases_cannot(fit, model, shape):
    train, test = split(ratings(*shape))
    predict, _ = fit(train, model, epochs=16)
    assert rmse(predict(test), test["y"]) < 1.5 * NOISE  # biases alone get 2.5 times the noise


def test_training_outlasts_the_drift_before_factors_grow_on_sparse_data(fit):
    train, test = split(ratings(300, 300, 6000, bias=0))
    predict, _ = fit(train, epochs=14)
    assert rmse(predict(test), test["y"]) < 0.8 * test["y"].std()


def test_a_file_sorted_by_label_trains_as_well_as_any(fit):
    train, test = split(ratings(60, 60, 3000))
    predict, _ = fit({name: c[train["y"].argsort()] for name, c in train.items()}, epochs=16)
    assert rmse(predict(test), test["y"]) < 1.5 * NOISE


def test_noise_is_not_learnt(fit):
    train, test = split(
        {**ratings(300, 300, 4000), "y": np.random.default_rng(2).normal(size=4000)}
    )
    predict, report = fit(train)
    assert report.epochs < 20  # of 40
    assert rmse(predict(test), test["y"]) < 1.05 * test["y"].std()


@pytest.mark.parametrize("model", ["mf", "deepfm", "dlrm"])
def test_numbers_of_any_scale_and_their_absence_are_learnt(fit, model):
    random = np.random.default_rng(0)
    signal, missing = random.normal(size=3000), random.random(3000) < 0.3
    chance = 1 / (1 + np.exp(-np.where(missing, -3, 2 * signal)))
    train, test = split(
        {
            "shop": random.integers(5, size=3000),
            "count": np.where(missing, np.nan, np.exp(20 + signal)),
            "constant": np.full(3000, 7),
            "empty": np.full(3000, np.nan),
            "y": np.where(random.random(3000) < chance, 1, -1),
            "chance": chance,
        }
    )
    numeric = ("count", "constant", "empty")
    predict, _ = fit(train, model, categorical=("shop",), numeric=numeric, epochs=4)
    assert log_loss(predict(test), test["y"]) < 1.1 * log_loss(test["chance"], test["y"])
    surprising = {**test, "constant": test["empty"], "empty": test["constant"]}
    assert np.array_equal(predict(surprising), predict(test))


def test_the_unit_of_the_label_does_not_matter(fit):
    train, test = split(ratings(30, 30, 600))
    plain, _ = fit(train, epochs=3)
    scaled, _ = fit({**train, "y": train["y"] * 1e6 - 5e7}, epochs=3)
    np.testing.assert_allclose((scaled(test) + 5e7) / 1e6, plain(test), atol=1e-2)


def test_the_seed_alone_decides_the_bits(fit):
    train, test = split(ratings(30, 30, 600))
    first = fit(train, "deepfm", epochs=2)[0](test)
    torch.manual_seed(99)
    assert np.array_equal(first, fit(train, "deepfm", epochs=2)[0](test))
    assert not np.array_equal(first, fit(train, "deepfm", epochs=2, seed=1)[0](test))


def test_held_out_rows_end_up_in_the_model_and_a_validation_file_does_not(fit, tmp_path):
    columns = {"id": np.arange(300), "y": np.arange(300) % 3}
    _, report = fit(columns, epochs=1)
    assert report.valid_rows > 0
    assert report.train_rows + report.valid_rows == report.table_rows == 300

    (tmp_path / "valid").write_text("y,id\n0,new\n3,newer\n")
    _, report = fit(columns, epochs=1, valid=tmp_path / "valid")
    assert (report.train_rows, report.valid_rows, report.table_rows) == (300, 2, 300)
    assert report.baseline == pytest.approx({"rmse": rmse(1, np.array([0, 3]))})


def test_two_rows_are_enough_to_train_without_validation(fit):
    predict, report = fit({"id": ["a", "b"], "y": [False, True]}, valid_fraction=0)
    assert (report.epochs, report.metrics) == (5, {})
    low, unseen, high = predict({"id": ["a", "c", "b"]})
    assert low < unseen < high


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"categorical": ("id", "Y")}, ArgumentError, '"Y" is named more than once'),
        ({"ignore": ("id",)}, ArgumentError, "at least one input column"),
        ({"task": "binary"}, DataError, 'row 2, column "y": 5 is not a class'),
        ({"valid_fraction": 0.9999}, DataError, "every row .* was held out"),
        ({"valid_fraction": 1}, ArgumentError, "--valid-fraction must be"),
        ({"epochs": 0}, ArgumentError, "--epochs must be at least 1, not 0"),
    ],
)
def test_senseless_settings_are_refused(fit, options, error, message):
    with pytest.raises(error, match=message):
        fit({"id": [1, 2], "y": [1, 5]}, **options)


def test_mf_on_movietweetings(fit, real_data, tmp_path):
    lines = np.array((real_data / "movietweetings/ratings.dat").read_text().splitlines())
    train, test = split({"y": lines})
    (tmp_path / "train.dat").write_text("\n".join(train["y"]))
    predict, _ = fit(
        tmp_path / "train.dat", columns=("user", "item", "y", "time"), categorical=("user", "item")
    )
    user, item, y, _ = np.array([line.split("::") for line in test["y"]], int).T
    assert rmse(predict({"user": user, "item": item}), y) <= 1.60


@pytest.mark.parametrize("model", ["deepfm", "dlrm"])
def test_click_models_beat_a_constant_on_criteo(fit, real_data, model):
    names = parse_names("y,I1..I13,C1..C26")
    predict, report = fit(real_data / "criteo/train.tsv", model, columns=names, numeric=names[1:14])
    assert report.metrics["log_loss"] < report.baseline["log_loss"]

    rows = [line.split("\t") for line in (real_data / "criteo/test.tsv").read_text().splitlines()]
    test = dict(zip(names, zip(*rows, strict=True), strict=True))
    y = np.array(test["y"], int)
    assert log_loss(predict(test), y) < log_loss(y.mean(), y)


@pytest.mark.parametrize("index", ["", "Unnamed: 0", "__index_level_0__"])
def test_a_row_index_is_not_a_category(fit, index):
    _, report = fit({index: [0, 1, 2], "id": ["a", "b", "a"], "y": [1, 2, 3]}, epochs=1)
    assert report.table_rows == 2
