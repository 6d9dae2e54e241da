import json
import random
import re

import pytest
from typer.testing import CliRunner

from outsize import bundles
from outsize.cli.main import build_app
from outsize.errors import ArgumentError, DataError


def train(*arguments):
    result = CliRunner().invoke(
        build_app(), ["train", *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def clicks(tmp_path):
    """Without a header. A row is clicked if its first category is "a"."""
    choice = random.Random(0).choice
    rows = [(choice("ab"), choice(["x", "y", ""]), choice(["1", "20", ""])) for _ in range(400)]
    path = tmp_path / "clicks.tsv"
    path.write_text("".join(f"{int(a == 'a')}\t{n}\t{a}\t{b}\n" for a, b, n in rows))
    return path


def test_each_run_saves_the_next_version_and_reports_beside_a_constant(clicks, tmp_path):
    flags = ["--columns", "y,n,C1..C2", "--label", "y", "--epochs", 3, "--out", tmp_path / "m"]
    first = train(clicks, *flags, "--numeric", "n")
    assert 'Training ensemble to predict "y" (binary)' in first.stderr
    assert "categorical: C1, C2" in first.stderr
    assert re.search(r"metrics are in .*runs/1 \([\d.]+ MiB\)\n$", first.stdout)
    assert "AUC 1.0000 (a constant gets 0.5000)" in first.stdout

    second = train(clicks, *flags, "--categorical", "C1,C2", "--task", "regression", "--json")
    report = json.loads(second.stdout)
    assert (report["model"], report["version"]) == ("mf", str(tmp_path / "m" / "2"))
    assert report["metrics"]["rmse"] < report["baseline"]["rmse"] / 2

    bundle = bundles.load(tmp_path / "m")
    assert bundle.metadata["metrics"] == report["metrics"]
    yes, unseen, no = bundle.predict({"C1": ["a", "new", "b"], "C2": ["x"] * 3})["prediction"]
    assert yes > unseen > no


def test_a_place_that_cannot_take_the_model_is_refused_before_training(clicks):
    with pytest.raises(ArgumentError, match=r"clicks\.tsv is a file\. --out takes a folder"):
        train("never opened", "--label", "y", "--out", clicks / "m")


def test_a_bad_row_stops_the_run_and_saves_nothing(clicks, tmp_path):
    clicks.write_text(clicks.read_text() + "maybe\t1\ta\tx\n")
    with pytest.raises(DataError, match=r'clicks.tsv, line 401, column "y": "maybe" is not a'):
        train(clicks, "--columns", "y,n,a,b", "--label", "y", "--out", tmp_path / "m")
    assert list(tmp_path.iterdir()) == [clicks]
