"""What a file's columns are taken for."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from outsize.errors import DataError
from outsize.feed import Feed, Records
from outsize.feed.encoding import Encoding
from outsize.feed.records.dataset import read_wanted
from outsize.feed.records.kinds import Wanted
from outsize.train.progress import Progress

ROWS = 600
RANDOM = np.random.default_rng(0)
SMALL, WIDE = RANDOM.integers(60, size=ROWS), RANDOM.integers(10**6, size=ROWS)
LABELS = RANDOM.normal(size=60)[SMALL] + RANDOM.normal(size=ROWS) / 2
DAYS = (19_000 + WIDE % 400).astype("datetime64[D]").tolist()
TAGS = [[f"t{n}" for n in RANDOM.integers(9, size=at % 4)] for at in range(ROWS)]


class Heard(Progress):
    text = ""

    def note(self, text):
        self.text += text + "\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(columns):
    with Path("a").open("w") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def read(columns=None, path="a", **said):
    if columns:
        write({"y": LABELS, "other": WIDE / 7} | columns)
    wanted, heard = Wanted(label="y", infers=True, **said), Heard()
    options = {"valid": None, "valid_fraction": None, "seed": 0, "scratch": Path()}
    return read_wanted(path, wanted, progress=heard, **options), heard.text


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("price", WIDE / 100, "numeric"),
        ("price", [f"{n},5" for n in SMALL], "numeric"),
        ("salary", [n if n % 9 else "NA" for n in WIDE], "numeric"),
        ("age", WIDE % 70, "numeric"),
        ("items_per_order", WIDE % 7, "numeric"),
        ("paid", WIDE % 7, "numeric"),
        ("x", SMALL, "categorical"),  # which only the labels show
        ("userId", WIDE % 70, "categorical"),
        ("x", [f"{n % 300:06}" for n in WIDE], "categorical"),
        ("x", 123_456_789 + SMALL**3, "categorical"),
        ("revenue_user", WIDE / 100, "numeric"),
        ("x", 2**62 + SMALL, "categorical"),
        ("children", [n % 30 // 2 or "15+" for n in WIDE], "categorical"),
        ("place", [f"Town {n}, {'AB'[n % 2]}" for n in SMALL], "categorical"),
        ("version", [f"1.{n % 12 + 1}.1{n % 3}" for n in SMALL], "categorical"),
        ("x", DAYS, "date"),
        ("x", [f"{day:%m/%d/%y}" for day in DAYS], "date"),
        ("x", 1_700_000_000 + WIDE, "date"),
        ("sale_date", 45_000 + SMALL, "date"),
        ("salary", 45_000 + WIDE % 999, "numeric"),
        ("sale_date", [f"{day:%Y%m%d}" for day in DAYS], "date"),
        *(("x", list(map(mark.join, TAGS)), "list") for mark in ("|", ", ", ";", " ")),
        ("x", [",".join(tag[1:] for tag in tags) for tags in TAGS], "list"),
        ("x", TAGS, "list"),
        ("x", ["same"] * ROWS, None),
        ("x", range(ROWS), None),
        ("name", [f"Doe, Jo {n}" for n in range(ROWS)], None),
    ],
)
def test_a_column_is_taken_for_what_it_is(name, values, kind):
    records, said = read({name: values})
    assert records.encoding.kinds.get(name) == kind
    assert any(line.startswith(name) and " --" in line for line in said.splitlines())


def test_flags_override_and_categorical_alone_leaves_the_rest_out():
    columns = {"a": WIDE % 5, "user": SMALL}
    kinds = {"a": "categorical", "user": "numeric"}
    records, said = read(columns, categorical=("a",), numeric=("user",))
    assert (records.encoding.kinds, "Left out other" in said) == (kinds, True)
    records, _ = read(columns, categorical=("a", "..."), numeric=("user",))
    assert records.encoding.kinds == kinds | {"other": "numeric"}
    records, _ = read(columns, categorical=("a",), ignore=("USER",))
    assert records.encoding.kinds == {"a": "categorical", "other": "numeric"}


def test_all_rows_decide_and_not_the_first(monkeypatch):
    monkeypatch.setattr("outsize.feed.records.text.BLOCK", 2000)
    monkeypatch.setattr("outsize.feed.records.survey._SAMPLE_ROWS", 100)
    last = np.arange(ROWS) == ROWS - 1
    columns = {"id": np.where(last, "007", "7"), "film": [f"{n % 11 * 99:04}" for n in SMALL]}
    records, said = read(columns | {"y": np.where(last, "c", np.array(["a", "b"])[SMALL % 2])})
    encoding = records.encoding
    assert (encoding.zeros, encoding.classes) == (("id",), ("a", "b", "c"))
    assert "007 is not 7" in said
    asked = {"id": ["007", 7], "film": ["0099", 99], "other": [0, 0]}
    first, second = encoding.encode(asked)["categorical"]
    assert (first == second).tolist() == [False, True]
    assert Encoding.from_json(json.loads(json.dumps(encoding.to_json()))) == encoding


def test_the_order_of_day_and_month_is_proven_or_asked_for():
    assert read({"x": [f"{day:%d/%m/%Y}" for day in DAYS]})[0].encoding.orders == {"x": "dmy"}
    firsts = {"x": [f"{day:01/%m/%Y}" for day in DAYS]}
    with pytest.raises(DataError, match="Say which with --dates x=dmy or --dates x=mdy"):
        read(firsts)
    assert read(firsts, dates=("x=mdy",))[0].encoding.orders == {"x": "mdy"}


def test_a_history_shares_the_items_table_and_not_the_users():
    columns = {"user": WIDE % 60, "item": SMALL, "past": [f"{n}|{n // 2}" for n in SMALL]}
    assert read(columns)[0].encoding.shared == {"past": "item"}
    assert read(columns, lists=("past=",))[0].encoding.shared == {}
    assert read(columns, lists=("past=User",))[0].encoding.shared == {"past": "user"}


def test_every_format_and_a_pipe_give_the_same_rows():
    columns = {"y": LABELS, "user": SMALL, "x": WIDE / 4, "day": DAYS, "tags": TAGS}
    write(columns | {"tags": list(map("|".join, TAGS))})
    pyarrow.parquet.write_table(table := pa.table(columns), "parquet")
    Path("json").write_text("\n".join(json.dumps(row, default=str) for row in table.to_pylist()))
    out, into = os.pipe()
    os.write(into, Path("a").read_bytes())
    os.close(into)
    wanted, _ = read()
    for path in ("parquet", "json", f"/dev/fd/{out}"):
        records, _ = read(path=path)
        assert (records.encoding, records.fingerprint) == (wanted.encoding, wanted.fingerprint)
    os.close(out)


def test_shuffled_and_held_out_rows_keep_their_lists():
    write({"y": range(ROWS), "tags": TAGS})
    with Records("a", label="y", lists="tags", valid_fraction=0.3) as records:
        for batch in (*Feed(records, 64, shuffle=True), *Feed(records.valid, 64)):
            tags = [TAGS[int(row)] for row in batch.pop("label")]
            torch.testing.assert_close(batch, records.encoding.encode({"tags": tags}))


@pytest.mark.parametrize(
    ("words", "task", "classes"),
    [
        (["spam.", "ham", " Spam"], "binary", ("ham", "Spam")),
        (["M", "F"], "binary", ("F", "M")),
        (["yes", "no"], "binary", ()),
        (["none", "mild", "severe"], "multiclass", ("mild", "none", "severe")),
        ([1, 2, 10], "regression", ()),
    ],
)
def test_labels_may_be_words(words, task, classes):
    encoding = read({"y": (words * ROWS)[:ROWS]})[0].encoding
    assert (encoding.task, encoding.classes) == (task, classes)


@pytest.mark.parametrize(
    ("columns", "said", "message"),
    [
        ({"y": [*SMALL[1:], "four"]}, {}, 'line 601, column "y": "four" is not a number'),
        ({"y": ["a", "b"] * 299 + ["a", "NA"]}, {}, "line 601, .* the label is missing"),
        (
            {"x": [*WIDE[1:], "lots"]},
            {},
            'line 601, column "x": "lots" is not a number. Or give --cat',
        ),
        ({"x": [f"${n}.50" for n in WIDE]}, {}, "without a currency"),
        ({"w": SMALL - 1}, {"weight": "w"}, 'column "w": the weight is -1'),
    ],
)
def test_a_stray_value_is_named_and_does_not_change_the_kind(columns, said, message):
    with pytest.raises(DataError, match=message):
        read(columns, **said)
