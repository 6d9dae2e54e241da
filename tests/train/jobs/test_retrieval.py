"""From a file of interactions to each user's best items."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from outsize import bundles
from outsize.bundles.recommender import Recommender
from outsize.cli.main import build_app
from outsize.errors import ArgumentError, DataError
from outsize.feed.records.interactions import Pairs, read_interactions
from outsize.feed.records.kinds import Wanted
from outsize.train.jobs.job_file import job_from_flags
from outsize.train.jobs.retrieval import train_retrieval
from outsize.train.metrics import ranking
from outsize.train.models.retrieval import Settings, _matrices, _solve
from outsize.train.progress import Progress

ITEMS = ["007", "7", "=1+1", "a,b", "é", *(f"0{n}" for n in range(100, 135))]
BOTH = Wanted(label=None, categorical=("user", "item", "..."))


def clicks(users, each, seed=0):
    """A user keeps to one of four groups of items."""
    random = np.random.default_rng(seed)
    return [
        (f"u{user}", ITEMS[item], f"t{user % 8}", f"g{item % 4}|k{item % 3}", random.integers(5))
        for user in range(users)
        for item in user % 4 + 4 * random.choice(10, each, replace=False)
    ]


def write(path, rows, header=("user", "item", "town", "genres", "stars")):
    with path.open("w") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def outsize(*words):
    return CliRunner().invoke(build_app(), [*map(str, words)], catch_exceptions=False)


def table(result):
    return list(csv.reader(io.StringIO(result.stdout)))


def job(path, **given):
    flags = {"user": "user", "item": "item", "out": path.parent / "m"} | given
    return job_from_flags([path], {f"--{k.replace('_', '-')}": v for k, v in flags.items()})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    file = write(folder / "train.csv", [*clicks(120, 5), ("", "7", "", "", 1)])
    flags = "--user", "user", "--item", "item", "--dim", 8, "--out", folder / "m"
    result = outsize("train", file, *flags)
    (folder / "said").write_text(result.output)
    return folder


def test_training_tells_the_columns_apart_and_beats_popularity(folder):
    said, facts = (folder / "said").read_text(), bundles.load(folder / "m").metadata
    for line in ("of the user: town", "of the item: genres", "neither: stars", "popularity gets"):
        assert line in said
    assert 'Left out 1 rows without a "user"' in said
    assert facts["metrics"]["ndcg@10"] > 2 * facts["baseline"]["ndcg@10"]


def test_recommending_does_without_torchs_compiler(folder):
    words = ["recommend", folder / "m", folder / "train.csv"]
    command = [sys.executable, "-X", "importtime", "-m", "outsize", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout == outsize(*words).stdout
    assert " torch.export\n" in done.stderr
    assert " torch._dynamo\n" not in done.stderr


def test_recommendations_have_the_original_ids_and_leave_out_what_is_excluded(folder, tmp_path):
    users = write(tmp_path / "u.csv", [["u2"], ["new"], ["u0"], ["u2"], ["u1"]], ["User"])
    barred = write(tmp_path / "x.csv", [["u0", "007"], ["u1", "007"]], ["user", "item"])
    header, *rows = table(outsize("recommend", folder / "m", users))
    assert header == ["user", "item", "rank", "score"]
    assert [row[0] for row in rows[::10]] == ["u2", "new", "u0", "u1"]
    assert [int(row[2]) for row in rows] == [*range(1, 11)] * 4
    assert {row[1] for row in rows[:10]} == {"'=1+1", *ITEMS[6::4]}
    counts = [item for _, item, *_ in clicks(120, 5)].count
    popular = [counts(row[1].lstrip("'")) for row in rows[10:20]]
    assert popular == sorted(map(counts, ITEMS), reverse=True)[:10]

    rows = table(outsize("recommend", folder / "m", users, "--top", 99, "--exclude", barred))[1:]
    assert {row[1] for row in rows if row[0] == "u1"} >= {"7", "é", "a,b"}
    assert [sum(row[0] == user for row in rows) for user in ("u2", "u0", "u1")] == [40, 39, 39]
    assert not [row for row in rows if row[1] == "007" and row[0] in ("u0", "u1")]
    flags = ["--exclude-seen"], ["--exclude", folder / "train.csv"]
    first, second = (table(outsize("recommend", folder / "m", users, *each)) for each in flags)
    assert first == second
    assert not {(user, item) for user, item, *_ in first} & {row[:2] for row in clicks(120, 5)}


def test_the_vectors_and_the_graph_give_the_recommendations(folder):
    vectors = {}
    for column in ("user", "item"):
        found = outsize("embed", folder / "m", folder / "train.csv", "--column", column, "--raw")
        vectors[column] = {row[0]: np.array(row[1:], float) for row in table(found)[1:]}
    bundle = bundles.load(folder / "m")
    [items], [scores] = (model := Recommender(bundle)).recommend(["u5"])
    expected = {item: vector @ vectors["user"]["u5"] for item, vector in vectors["item"].items()}
    assert items.tolist() == sorted(expected, key=expected.get, reverse=True)[:10]
    np.testing.assert_allclose(scores, [expected[item] for item in items], atol=1e-6)
    places = bundle.predict({"user": ["u5"]})["places"][0]
    assert model.ids.take(places.numpy()).to_pylist() == items.tolist()


def test_evaluation_looks_for_the_pairs_that_are_new(folder, tmp_path):
    [items], _ = Recommender(bundles.load(folder / "m")).recommend(["u0"], exclude_seen=True)
    rows = [("u0", items[1]), ("u0", "unheard of"), clicks(120, 5)[0][:2]]
    test = write(tmp_path / "t.csv", rows, ["user", "item"])
    found = json.loads(outsize("evaluate", folder / "m", test, "--json").stdout)
    second = 1 / np.log2(3)
    assert found["metrics"] == pytest.approx({"recall@10": 0.5, "ndcg@10": second / (1 + second)})
    assert found["unseen"] == pytest.approx({"user": 0, "item": 1 / 3})
    with pytest.raises(ArgumentError, match="Use outsize recommend"):
        outsize("predict", folder / "m", test)


def test_other_columns_help_where_pairs_are_few(tmp_path):
    file = write(tmp_path / "few.csv", [*clicks(150, 1), *clicks(16, 2, seed=2)])
    valid = write(tmp_path / "valid.csv", clicks(150, 2, seed=1))
    used, ignored = (
        train_retrieval(job(file, dim=16, valid=valid, **more), Progress()).report.metrics
        for more in ({}, {"ignore": "town,genres"})
    )
    assert used["recall@10"] > 0.95 > 0.7 > ignored["recall@10"]


def test_the_order_of_the_rows_does_not_matter(tmp_path):
    rows = clicks(30, 4)
    first, second = (
        train_retrieval(job(write(tmp_path / "c.csv", each), dim=4), Progress()).model
        for each in (rows, rows[::-1])
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_steps_reach_the_exact_least_squares(tmp_path):
    file = write(tmp_path / "c.csv", clicks(9, 3))
    data = read_interactions(file, None, BOTH, tmp_path, Progress())
    matrix, _ = _matrices(data, data.pairs, Settings())
    users = torch.zeros(9, 3)
    items = torch.randn(len(data.items.keys), 3, generator=torch.Generator().manual_seed(0))
    for _ in range(20):
        users, items = _solve(users, items, matrix)
    for user, (start, stop) in enumerate(matrix.starts.unfold(0, 2, 1)):
        met, more = items[matrix.columns[start:stop]], matrix.confidences[start:stop, None]
        left = items.T @ items + met.T @ (more * met) + matrix.priors[user] * torch.eye(3)
        torch.testing.assert_close(users[user], left.inverse() @ ((1 + more) * met).sum(0))


def test_ranking_by_hand():
    wanted = Pairs.of(np.array([0, 0, 3]), np.array([5, 6, 0]), np.ones(3))
    recall, ndcg = ranking(np.array([0, 3]), np.array([[6, 1, 5], [1, -1, -1]]), wanted, 3)
    assert (recall, ndcg) == pytest.approx((0.5, 1.5 / (1 + 1 / np.log2(3)) / 2))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"label": "stars"}, "--label does not go with --user and --item"),
        ({"snapshot_every": 2}, "--snapshot-every does not go with"),
        ({"item": None}, "--item is missing"),
        ({"item": "User"}, "must be two columns"),
        ({"item": "itme"}, 'Did you mean "item"'),
    ],
)
def test_refusals(tmp_path, given, message):
    with pytest.raises((ArgumentError, DataError), match=message):
        train_retrieval(job(write(tmp_path / "c.csv", clicks(2, 2)), **given), Progress())


def test_one_pair_is_enough(tmp_path):
    trained = train_retrieval(job(write(tmp_path / "c.csv", clicks(1, 1))), Progress())
    assert trained.model(*trained.example())["places"].tolist() == [[0]] * 3
