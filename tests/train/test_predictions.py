import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from outsize import bundles
from outsize.errors import ArgumentError, DataError
from outsize.feed.encoding import Encoding
from outsize.train.predictions import write_predictions
from outsize.train.progress import Progress

ENCODING = Encoding((), ("b", "a"), "y", "regression", ("note", "a", "y", "b"))


class Difference(torch.nn.Module):
    def forward(self, numeric):
        return {"prediction": numeric[:, 0] - numeric[:, 1]}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return bundles.load(bundles.save(Difference(), (torch.ones(2, 2),), folder, encoding=ENCODING))


@pytest.fixture
def predict(bundle, tmp_path):
    def predict(content, **options):
        (tmp_path / "rows").write_text(content)
        out = io.StringIO()
        write_predictions(bundle, tmp_path / "rows", out, Progress(), **options)
        return list(csv.reader(io.StringIO(out.getvalue())))

    return predict


@pytest.mark.parametrize(
    "content",
    ["n,1,0,10\n", "n,1,,10\n", "n::1::10\n", "1\t10\n", "B,other,A\n10,x,1\n", '{"b":10,"a":1}'],
)
def test_columns_are_found_by_name_or_by_their_place_in_training(predict, content):
    assert predict(content) == [["prediction"], ["9"]]


def test_given_names_override_those_of_training(predict):
    assert predict("10,1\n", columns=["b", "a"]) == [["prediction"], ["9"]]


def test_a_width_that_fits_no_layout_is_refused(predict):
    with pytest.raises(DataError, match=r"have 5 cells, but the model was trained on 4.*--columns"):
        predict("1,2,3,4,5\n")


def test_one_row_out_for_each_row_in(predict):
    rows = predict("a,b\n" + "".join(f"0,{n}\n" for n in range(10_000)), keep=["b"])
    assert rows[1:] == [[str(n), str(n)] for n in range(10_000)]
    assert predict("a,b\n") == [["prediction"]]


def test_kept_cells_are_copied_as_they_were_written(predict):
    rows = predict('note;a;b\n"x;\n""y""";007;7,1\n', keep=["note", "a", "b"])
    assert rows[0] == ["note", "a", "b", "prediction"]
    assert rows[1][:3] == ['x;\n"y"', "007", "7,1"]
    assert torch.tensor(float(rows[1][3])) == torch.tensor(7.1) - 7


def test_kept_text_cannot_become_a_formula_unless_raw(predict):
    notes = ["=1+1", "@x", "-1+2", "+A1", "-5", "-1.5e3", "a=b"]
    content = "note,a,b\n" + "".join(f"{note},0,0\n" for note in notes)
    copied = [row[0] for row in predict(content, keep=["note"])[1:]]
    assert copied == ["'" + note for note in notes[:4]] + notes[4:]
    assert [row[0] for row in predict(content, keep=["note"], raw=True)[1:]] == notes


@pytest.mark.parametrize(
    ("note", "copied"),
    [
        ("a;=1+1", "a;'=1+1"),
        ('a\t "=1', "a\t' \"=1"),
        ("a\r=1", "a\r'=1"),
        ("a\rb", "a\rb"),
        ("\N{FULLWIDTH EQUALS SIGN}1", "'\N{FULLWIDTH EQUALS SIGN}1"),
        ("-5,5%", "-5,5%"),
        (-(2**63), str(-(2**63))),
        ([True, None, "é"], '[true, null, "é"]'),
        ("\ud800", "\\ud800"),
    ],
)
def test_a_kept_value_stays_one_cell_and_no_part_of_it_is_a_formula(predict, note, copied):
    content = json.dumps({"=note": note, "a": 0, "b": 0})
    assert predict(content, keep=["=note"]) == [["'=note", "prediction"], [copied, "0"]]


def test_a_bundle_without_an_encoding_is_refused(tmp_path):
    bare = bundles.load(bundles.save(Difference(), (torch.ones(2, 2),), tmp_path))
    with pytest.raises(ArgumentError, match="saved without an encoding"):
        write_predictions(bare, tmp_path, io.StringIO(), Progress())


def test_kept_parquet_values_are_printed_as_they_were_meant(bundle, tmp_path):
    columns = {"a": [1], "b": [3], "id": [b"x1"], "time": pa.array([1], pa.timestamp("ns"))}
    columns["size"] = pa.array([-0.1], pa.float32())
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "rows")
    out = io.StringIO()
    write_predictions(bundle, tmp_path / "rows", out, Progress(), keep=["id", "time", "size"])
    assert out.getvalue().splitlines()[1] == "x1,1970-01-01 00:00:00.000000001,-0.1,2"
