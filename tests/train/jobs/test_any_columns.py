"""A file with every kind of column, from --label and --out to a saved model and its commands."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

from outsize import bundles
from outsize.cli.main import build_app
from outsize.errors import ArgumentError
from outsize.train import predictions
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.running import run_job

TAGS = np.array(["red", "big", "new", "old hat"])
CLASSES = ["cheap", "tagged", "weekend"]


def draw(rows, seed):
    random = np.random.default_rng(seed)
    tags = [TAGS[random.random(4) < 0.3].tolist() for _ in range(rows)]
    days, price = random.integers(19_000, 19_400, rows), random.uniform(1, 99, rows).round(2)
    is_tagged = ["red" in each for each in tags]
    return {
        "item": [f"i{n}" for n in random.integers(20, size=rows)],
        "seen": [[f"i{n}" for n in random.integers(20, size=at % 4)] for at in range(rows)],
        "tags": tags,
        "day": days.astype("datetime64[D]").astype(str).tolist(),
        "price": price.tolist(),
        "y": np.select([is_tagged, (days + 3) % 7 > 4], CLASSES[1:], CLASSES[0]).tolist(),
    }


def write(path, columns):
    cells = [["|".join(c) if type(c) is list else c for c in each] for each in columns.values()]
    with path.open("w") as file:
        csv.writer(file).writerows([list(columns), *zip(*cells, strict=True)])
    return path


def train(out, columns, **given):
    flags = {f"--{k.replace('_', '-')}": v for k, v in ({"label": "y", "out": out} | given).items()}
    return run_job(job_from_flags([write(out.with_suffix(".csv"), columns)], flags))


TEST = draw(200, 1)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    out = tmp_path_factory.mktemp("columns") / "m"
    return bundles.load(train(out, draw(1200, 0), epochs=5, dim=4).version)


@pytest.fixture
def outsize(bundle):
    def run(command, *words):
        result = CliRunner().invoke(build_app(), [command, *map(str, (bundle.path, *words))])
        if result.exception:
            raise result.exception
        return result

    return run


def rows_of(result):
    return list(csv.reader(io.StringIO(result.stdout)))


def test_the_decisions_are_saved_and_lists_and_weekdays_are_learnt(bundle):
    kinds = {"item": "categorical", "price": "numeric", "day": "date", "seen": "list"}
    assert bundle.encoding.kinds == kinds | {"tags": "list"}
    assert (bundle.encoding.shared, list(bundle.encoding.classes)) == ({"seen": "item"}, CLASSES)
    chances = bundle.predict(TEST)["prediction"]
    assert (np.array(CLASSES)[chances.argmax(1)] == TEST["y"]).mean() > 0.95


def test_a_row_scores_alike_alone_and_among_others(bundle):
    together = bundle.predict(TEST)["prediction"]
    for at in range(5):  # with lists of 0, 1 and more items
        alone = bundle.predict({name: cells[at : at + 1] for name, cells in TEST.items()})
        assert_close(alone["prediction"][0], together[at])


def test_predict_names_the_class_whatever_the_format(bundle, outsize, tmp_path, monkeypatch):
    monkeypatch.setattr(predictions, "_BATCH_ROWS", 64)
    pyarrow.parquet.write_table(table := pa.table(TEST), tmp_path / "parquet")
    (tmp_path / "json").write_text("\n".join(map(json.dumps, table.to_pylist())))
    wanted = bundle.predict(TEST)["prediction"]
    for path in (write(tmp_path / "csv", TEST), tmp_path / "parquet", tmp_path / "json"):
        header, *rows = rows_of(outsize("predict", path))
        assert header == ["prediction", "p(cheap)", "p(tagged)", "p(weekend)"]
        assert [row[0] for row in rows] == [CLASSES[at] for at in wanted.argmax(1)]
        assert_close(torch.tensor([[*map(float, row[1:])] for row in rows]), wanted)


def test_evaluate_and_predict_say_what_the_model_never_saw(bundle, outsize, tmp_path):
    asked = TEST | {"item": ["new"] * 50 + TEST["item"][50:], "tags": [["red", "odd"]] * 200}
    path = write(tmp_path / "test.csv", asked)
    chances = bundle.predict(asked)["prediction"].numpy()
    labels = [CLASSES.index(label) for label in TEST["y"]]
    found = json.loads(outsize("evaluate", path, "--json").stdout)
    assert (found["rows"], found["unseen"]) == (200, {"item": 0.25, "seen": 0, "tags": 0.5})
    assert found["metrics"] == pytest.approx(
        {
            "log_loss": -np.log(chances[range(200), labels]).clip(min=-16).mean(),
            "accuracy": (chances.argmax(1) == labels).mean(),
        }
    )
    assert "never saw: tags 50.0%, item 25.0%, and 0%" in outsize("predict", path).stderr


def test_embed_gives_each_value_once_with_its_row_of_the_table(bundle, outsize, tmp_path):
    path = write(tmp_path / "a.csv", {"item": ["i3", "=new", "i3"], "seen": [["i1", "i3"], [], []]})
    header, known, unknown = rows_of(result := outsize("embed", path, "--column", "Item"))
    assert (header[:2], unknown) == (["item", "item_0"], ["'=new", *"0000"])
    assert "never saw 1 of these 2" in result.stderr
    state = bundles.tensors.read_weights(bundle.path)
    key = bundle.encoding.encode({name: ["i3" if name == "item" else None] for name in TEST})
    is_it = state["factors.embedding_bags.item.keys"] == key["categorical"][0, 0]
    wanted = state["factors.embedding_bags.item.weight"][is_it][0]
    assert_close(torch.tensor([*map(float, known[1:])]), wanted, rtol=0, atol=0)
    assert rows_of(outsize("embed", path, "--column", "seen"))[2] == known
    with pytest.raises(ArgumentError, match=r'no vectors for "price"\. It has them for item, seen'):
        outsize("embed", path, "--column", "price")


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"workers": 2, "table_memory": "64MiB"}, marks=pytest.mark.big)],
)
def test_training_on_keeps_the_decisions_though_today_would_give_others(bundle, tmp_path, options):
    today = draw(120, 2) | {"price": [1, 2] * 60, "tags": [["big"]] * 120}
    today["y"] = [
        CLASSES[2 * (not np.is_busday(day))] for day in today["day"]
    ]  # One class is absent.
    after = train(tmp_path / "m", today, weights=bundle.path, epochs=2, **options)
    after = bundles.load(after.version)
    assert after.encoding == bundle.encoding
    chances = after.predict(TEST)["prediction"]
    assert (np.array(CLASSES)[chances.argmax(1)] == TEST["y"]).mean() > 0.95


def test_numbers_alone_two_words_and_weights(tmp_path):
    """Every "spam" counts three times, in half of the range. In the other there is none."""
    x = np.random.default_rng(0).uniform(-1, 1, 800)
    is_spam = (x > 0) & (np.arange(800) % 2 == 0)
    columns = {"x": x, "y": np.where(is_spam, "spam", "ham"), "w": 100 + 200 * is_spam}
    outcome = train(tmp_path / "m", columns, sample_weight="w", epochs=6)
    low, high = bundles.load(outcome.version).predict({"x": [-0.5, 0.5]})["prediction"]
    assert (low, high) == (pytest.approx(0, abs=0.05), pytest.approx(0.75, abs=0.08))


@pytest.mark.big
@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("tags", {"model": "dlrm"}),
        ("item a b", {"precision": "bfloat16"}),
        ("price", {"model": "mf", "table_memory": "8MiB"}),
        ("day", {"workers": 2}),
    ],
)
def test_columns_of_one_kind_are_enough_to_train_save_and_go_on(tmp_path, names, options):
    rows = draw(150, 0) | {"a": ["x", "y"] * 75, "b": ["x", "y", "z"] * 50}
    rows = {name: rows[name] for name in (*names.split(), "y")}
    train(tmp_path / "m", rows, epochs=1, **options)
    after = train(tmp_path / "m", rows, epochs=1, weights=tmp_path / "m", **options)
    chances = bundles.load(after.version).predict({name: [None] for name in rows})["prediction"]
    assert_close(chances.sum(1), torch.ones(1))
