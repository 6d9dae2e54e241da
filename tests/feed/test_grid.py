"""The kernels that read plain text, against the functions that read one value at a time."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from outsize.errors import DataError
from outsize.feed import Records
from outsize.feed.cells import CellError, read_keys, read_numbers
from outsize.feed.records import delimited, text
from outsize.feed.records.grid import Grid
from outsize.feed.records.rows import Rows
from outsize.feed.records.survey import Survey

NAMES = ["b", "a"]
QUICK = settings(max_examples=80, deadline=None, derandomize=True)
NUMERALS = st.from_regex(r"[-+]?0{0,2}[0-9]{0,9}(\.[0-9]{0,9})?(e-?[0-9])?", fullmatch=True)
CELLS = st.one_of(
    NUMERALS,
    st.text("0019-+.eaTF |,;[(é\N{NO-BREAK SPACE}", max_size=6),
    st.sampled_from(["True", "FALSE", "NA", "1.2E+15", "0" * 70, "x" * 63 + " ", "7" * 63]),
)


def tables(cells):
    return st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=6)


def both(rows):
    data = "".join("\t".join(row) + "\n" for row in rows).encode()
    grid = Grid.of(data, "\t", len(rows), 3, {"a": 0, "b": 2})
    return grid, {"a": [row[0] for row in rows], "b": [row[2] for row in rows]}


@QUICK
@given(tables(CELLS), st.booleans())
def test_keys_are_those_of_each_value(rows, zeros):
    grid, columns = both(rows)
    assert {name: column.to_pylist() for name, column in grid.items()} == columns
    found = grid.read_keys(NAMES, [zeros, False])
    try:
        wanted = [read_keys("b", columns["b"], zeros=zeros), read_keys("a", columns["a"])]
    except CellError:
        assert found is None
    else:
        assert np.array_equal(found.T, wanted)


@QUICK
@given(tables(NUMERALS) | tables(CELLS))
def test_numbers_have_the_bits_of_each_value_or_are_left(rows):
    grid, columns = both(rows)
    if (found := grid.read_numbers(NAMES)) is not None:
        wanted = np.stack([read_numbers(name, columns[name]) for name in NAMES], axis=1)
        assert np.array_equal(found, wanted, equal_nan=True)
        assert np.array_equal(np.signbit(found), np.signbit(wanted))


def test_usual_numbers_are_not_left():
    grid, _ = both([("-0.25", "", ""), ("1e3", "", " NA"), ("0.30000000000000004", "", "007")])
    wanted = np.float32([[np.nan, -0.25], [np.nan, 1000], [7, 0.3]])
    assert np.array_equal(grid.read_numbers(NAMES), wanted, equal_nan=True)


@QUICK
@given(tables(CELLS))
def test_a_survey_finds_the_same_as_in_arrays(rows):
    ours, theirs = Survey(None), Survey(None)
    for block in ([("x", "", "x"), ("y", "", "y")], rows):
        grid, columns = both(block)
        arrays = {name: pa.array(cells, pa.large_string()) for name, cells in columns.items()}
        ours.add(Rows(grid, Path(), range(len(block))))
        theirs.add(Rows(arrays, Path(), range(len(block))))
    assert ours.widths == theirs.widths
    assert all(ours.sample(name).equals(theirs.sample(name)) for name in NAMES)


@QUICK
@given(st.tuples(CELLS, NUMERALS | CELLS), st.sampled_from([",", "\t", ";", " ", "::"]))
@example(("", "1"), " ")
@example(("u", "3,5"), ";")
def test_a_large_file_is_read_as_a_small_one_is(tmp_path_factory, cells, delimiter):
    rows = [("a", "x", "y"), *((f"u{n}", f"{n}", f"{n % 2}") for n in range(9)), (*cells, "1")]
    path = tmp_path_factory.getbasetemp() / "any_size.txt"
    path.write_text("".join(delimiter.join(row) + "\n" for row in rows))

    def read(least):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(delimited, "_WORTH_KERNELS", least)
            try:
                with Records(path, label="y", numeric=["x"]) as records:
                    return records.encoding, records.fingerprint
            except DataError as error:
                return str(error).replace(" ", "")  # Only one of them quotes leading spaces.

    assert read(0) == read(1 << 20)


def test_a_small_file_waits_for_no_kernel_of_these(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.delattr(Grid, "of")
    (tmp_path / "small.csv").write_text("a,y\n" + "u,0\nv,1\n" * 1000)
    with Records(tmp_path / "small.csv", label="y") as records:
        assert len(records) == 2000


@pytest.mark.parametrize("data", [b"1,2,3\n4\n", b"1\n2,3,4\n", b"1,2\n3,4,\n", b"1,2\n345\n"])
def test_ragged_lines_make_no_grid(data):
    assert Grid.of(data, ",", 2, 2, {}) is None


@QUICK
@given(st.text("ab\r\né€", max_size=30), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_lines_are_pythons_wherever_the_bytes_are_cut(content, codec):
    data = content.encode(codec)
    wanted = [line.removesuffix("\n") + "\n" for line in io.TextIOWrapper(io.BytesIO(data), codec)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK", 3)
        reader = text.Text(Path(), io.BufferedReader(io.BytesIO(data)), None)
        assert [*iter(reader.line, "")] == wanted
    assert reader.next_line == len(wanted) + 1
