import bz2
import gzip
import json
import lzma
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from outsize.errors import ArgumentError, DataError
from outsize.feed import names
from outsize.feed.encoding import Encoding
from outsize.feed.records import text
from outsize.feed.records.file import RecordFile
from outsize.feed.records.layout import Expected

ENCODING = Encoding(("user", "item"), ("price",))
NAMES = ("user", "item", "price", "rating")
VALUES = {
    "user": [2**63 - 1, 2**63 - 2, 3],
    "item": ["café", "0104257", None],
    "price": [1.5, None, -20.0],
    "rating": [4.5, 1.0, 3.0],
}
HEADER = "user,item,price,rating\n"
BODY = f"{2**63 - 1},café,1.5,4.5\n{2**63 - 2},0104257,,1\n3,,-20,3\n"
CLEAN = HEADER + BODY
OBJECTS = [dict(zip(VALUES, row, strict=True)) for row in zip(*VALUES.values(), strict=True)]


def parquet(values, **options):
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table(values), sink, **options)
    return sink.getvalue().to_pybytes()


def quoted(lines):
    return "".join('"' + line.replace(",", '","') + '"\n' for line in lines.splitlines())


SAME_FILE = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "double colons": CLEAN.replace(",", "::"),
    "spaces": CLEAN.replace(",,", ',"",').replace(",", " "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": quoted(CLEAN).replace(".", ","),
    "padded cells": CLEAN.replace(",", " , "),
    "all quoted": quoted(CLEAN),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Ratings by user, item, price and rating\n\n" + CLEAN,
    "padded title": "Ratings,,,\n" + CLEAN,
    "delimiter hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "last delimiter": CLEAN.replace("\n", ",\n"),
    "last delimiter below the header": HEADER + BODY.replace("\n", ",\n"),
    "letter case": " User ,ITEM,Price,Rating\n" + BODY,
    "other order": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.split()),
    **{
        f"missing as {spelling}": CLEAN.replace(",,1", f",{spelling},1")
        for spelling in ["N/A", "#N/A", "NULL", "NaN", "\\N", ".", "#NULL!", "\N{EM DASH}"]
    },
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-32": CLEAN.encode("utf-32"),
    "two files joined": CLEAN.replace("\n3,", f"\n{HEADER}3,"),
    "two files joined, with BOMs": "\ufeff" + CLEAN.replace("\n3,", f"\n\ufeff{HEADER}3,"),
    "two files joined, quoted": quoted(CLEAN.replace("\n3,", f"\n{HEADER}3,")),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "JSON Lines": "".join(json.dumps(row) + "\n\n" for row in OBJECTS),
    "JSON Lines without nulls": "\n".join(
        json.dumps({key: value for key, value in row.items() if value}) for row in OBJECTS
    ),
    "JSON Lines with comments": "".join(f"// a, b\n# c\n{json.dumps(row)}\n" for row in OBJECTS),
    "JSON Lines in a fence": "\n".join(["```jsonl", *map(json.dumps, OBJECTS), "```"]),
    "Parquet": parquet(VALUES, row_group_size=2),
}


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(path, encoding=None, **expected):
    with RecordFile(path, Expected(NAMES, **expected), encoding) as file:
        blocks = [rows.encode(ENCODING, "rating") for rows in file.read(NAMES)]
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def assert_values(found):
    expected = {**ENCODING.encode(VALUES), "label": torch.tensor(VALUES["rating"])}
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("variant", SAME_FILE)
def test_a_file_reads_the_same_however_it_was_saved(write, variant):
    assert_values(read(write(SAME_FILE[variant])))


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "utf-16-be"])
def test_text_is_read_in_the_named_encoding_unless_a_mark_names_another(write, encoding):
    assert_values(read(write(gzip.compress(CLEAN.encode(encoding))), encoding))
    assert_values(read(write(CLEAN.encode("utf-8-sig")), encoding))


def test_a_wrong_encoding_is_refused(write):
    for name in ("cp9", "base64", ""):
        with pytest.raises(ArgumentError, match="there is no text encoding"):
            read(write(CLEAN), name)
    for name, line in (("ascii", 2), ("utf-16", 1)):
        with pytest.raises(DataError, match=f"line {line}: .*--encoding"):
            read(write(CLEAN), name)


@pytest.mark.parametrize("delimiter", [",", "\t", "::", ";"])
@pytest.mark.parametrize("expected", [{"names": NAMES}, {"guesses": [NAMES[:2], NAMES]}])
def test_a_file_without_a_header(write, delimiter, expected):
    assert_values(read(write(BODY.replace(",", delimiter)), **expected))


def test_a_header_is_not_data_even_when_names_are_given(write):
    assert_values(read(write(CLEAN), names=NAMES))


def test_a_cell_that_spells_a_name_does_not_make_a_header(write):
    with RecordFile(write("1,y,a\n0,n,b\n"), Expected(["y"], ["y", "flag", "id"])) as file:
        assert [list(rows.places) for rows in file.read(["y"])] == [[1, 2]]


@pytest.mark.parametrize("header", ["usr,item,price,rating\n", "a,b,c,d\n"])
def test_a_header_with_other_names_is_not_guessed_to_be_data(write, header):
    with pytest.raises(DataError, match='no column "user"'):
        read(write(header + BODY), guesses=[NAMES])


def test_given_names_do_not_turn_another_header_into_data(write):
    with pytest.raises(DataError, match=r"line 1 looks like a header \(userId, movieId"):
        read(write("userId,movieId,price,y\n" + BODY), names=NAMES)


@pytest.mark.parametrize("content", ["NA,a\n1,b\n", "y,a\nn,b\n", "a,{}\n1,2.x\nb,c\n"])
def test_a_first_row_without_numbers_can_be_data(write, content):
    with RecordFile(write(content), Expected(["y"], ["y", "id"])) as file:
        assert next(file.read(["y"])).places[0] == 1


def test_a_title_above_rows_without_a_header_is_named(write):
    with pytest.raises(DataError, match="line 1 has 1 cells, but most rows have 4"):
        read(write("# my ratings\n" + BODY), guesses=[NAMES])


def test_cells_that_spell_part_of_the_header_are_data(write):
    with RecordFile(write("y,id\ny,a\nn,id\n"), Expected(["y"])) as file:
        assert [list(rows.places) for rows in file.read(["y"])] == [[2, 3]]


def test_a_column_of_json_does_not_make_the_file_json(write):
    with RecordFile(write('#doc\tid\n{"a": 1}\t7\n'), Expected(["id"])) as file:
        assert file.columns == ("#doc", "id")


def test_a_pipe_is_read_in_one_pass():
    source, sink = os.pipe()
    os.write(sink, SAME_FILE["gzip"])
    os.close(sink)
    assert_values(read(Path(f"/dev/fd/{source}")))
    os.close(source)


@pytest.mark.parametrize("block", [20, 33, 64, 1000])
def test_rows_and_their_lines_survive_any_block_boundary(write, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK", block)
    content, expected = "id,note\n", []
    for row in range(60):
        note = 'a "b",\n\nc::d' if row % 7 == 0 else f"plain {row}"
        expected.append((content.count("\n") + 1, str(row), note))
        cell = '"' + note.replace('"', '""') + '"' if row % 7 == 0 else note
        content += f"{row},{cell}\n" + "\n" * (row % 11 == 0)
    with RecordFile(write(content), Expected(["id"])) as file:
        found = [
            row
            for rows in file.read(["id", "note"])
            for row in zip(
                rows.places, *(c.to_pylist() for c in rows.columns.values()), strict=True
            )
        ]
        assert (found, file.skipped.count) == (expected, 6)


WRONG_FILE = {
    'line 5, column "rating": "four" is not a number': CLEAN + "1,a,2,four\n",
    'line 7, column "price": "x" is not a number': CLEAN + '1,"a\nb",2,3\n1,a,x,3\n',
    'line 5, column "rating": the label is missing': CLEAN + "1,a,2,\n",
    'line 5: expected 4 cells, found 2. The row ends before column "price"': CLEAN + "1,a\n",
    "line 5: expected 4 cells, found 5. Put a cell that contains ','": CLEAN + "1,a,b,2,3\n",
    "line 5: a quoted cell is not closed": CLEAN + '1,"a,2,3\n' + BODY,
    "line 2: a quote is not closed": HEADER + '1,"a,2,3\n' + BODY * 5000,
    'line 5, column "price": in "1,234", "," may mark': CLEAN + '1,a,"1,234",3\n',
    'line 5, column "price": in "1.234", "." may mark': SAME_FILE["decimal commas"] + "1;a;1.234;3",
    "line 5: the line is over 1,048,576 characters": CLEAN + "x" * 2**21,
    "10,005 columns. The limit is 10,000": HEADER.strip() + ",x" * 10_001,
    'no column "rating" among .* Did you mean "ratings"': CLEAN.replace("rating", "ratings"),
    "If the file has no header, name its columns with --columns": BODY,
    '2 columns are called "user"': "user," + HEADER + "1,2,a,3,4\n",
    "line 1 looks like data, but the header is below it, on line 4": BODY + CLEAN,
    "10,001 columns. The limit": "x," * 10_000 + "x",
    "is one JSON array.*jq": json.dumps(OBJECTS, indent=1),
    'line 5, column "price": .* without thousands separators': CLEAN + '1,a,"1,234.5",3\n',
    'line 5, column "user": "9.22337E.18" is an id that was rounded': CLEAN + "9.22337E+18,a,2,3",
    'line 5002, column "user": .* rounded': HEADER + "1,a,2,3\n" * 5000 + "1.5e+17,a,2,3",
    "line 2: the text is not UTF-8.* --encoding": CLEAN.encode("cp1252"),
    "line 600002: the text is not UTF-8": (HEADER + "1,a,2,3\n" * 600_000 + "1,я,2,3").encode(
        "cp1251"
    ),
    "line 1: there is a NUL byte.* --encoding utf-16-le": CLEAN.encode("utf-16-le"),
    "is empty": " \n",
    "line 1: there is a NUL byte, as in binary data": b"PK\x03\x04\x14\0\0\0",
    "is damaged or cut short": SAME_FILE["gzip"][:-12],
    "line 7: JSON Lines has one whole object": SAME_FILE["JSON Lines"] + '{"user": \n',
    'line 7, column "user": .* is not a category': SAME_FILE["JSON Lines"] + '{"user": [1]}\n',
    "line 1: JSON Lines has one whole object": "My ratings\n" + SAME_FILE["JSON Lines"],
    "line 1: JSON Lines .* double quotes": "\n".join(map(repr, OBJECTS)),
    "cannot be read as Parquet": SAME_FILE["Parquet"][:-9],
    'row 2, column "user": .* too large': parquet({**VALUES, "user": [1.0, 2.0**60, 3.0]}),
}


@pytest.mark.parametrize("message", WRONG_FILE)
def test_a_wrong_file_is_refused_with_place_and_cause(write, message):
    path = write(WRONG_FILE[message])
    with pytest.raises(DataError, match=message) as caught:
        read(path)
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)


def test_the_wrong_number_of_names_is_refused(write):
    with pytest.raises(DataError, match="5 column names were given, but the rows have 4 cells"):
        read(write(BODY), names=[*NAMES, "time"])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match="absent cannot be opened: No such file"):
        read(tmp_path / "absent")


@pytest.mark.parametrize("name", ["user", "price", "rating"])
def test_a_time_that_python_cannot_hold_is_refused_with_its_place(write, name):
    times = pa.array([None, 2**40, None], pa.timestamp("s"))
    with pytest.raises(DataError, match=rf'row 2, column "{name}": this timestamp.* as text'):
        read(write(parquet({**VALUES, name: times})))


def prices(write, monkeypatch, delimiter, rows):
    """Each row is a price and a rating, and comes in a block of its own."""
    monkeypatch.setattr(text, "BLOCK", 1)
    lines = [NAMES, *(("u", "i", *row.split()) for row in rows)]
    return read(write("\n".join(map(delimiter.join, lines))))["numeric"].flatten().tolist()


@pytest.mark.parametrize(
    ("delimiter", "rows", "expected"),
    [
        (";", ["1,125 1"], [1.125]),
        ("\t", ["1.125 1"], [1.125]),
        ("\t", ["0,125 1", "1,125 1"], [0.125, 1.125]),
        ("\t", ["1,125 4,5"], [1.125]),
        (";", ["2.5 1", "1.125 4,5"], [2.5, 1.125]),
        (";", ["\N{MINUS SIGN}2,5 1"], [-2.5]),
    ],
)
def test_three_decimals_are_read_where_the_file_shows_its_mark(
    write, monkeypatch, delimiter, rows, expected
):
    assert prices(write, monkeypatch, delimiter, rows) == expected


@pytest.mark.parametrize(
    ("delimiter", "rows", "line"),
    [
        (";", ["1.125 1"], 2),
        ("\t", ["1,125 1"], 2),
        (";", ["2,5 1", "3 1", "1.125 1"], 4),
        (";", ["1,125 1", "3 1", "2.5 1"], 2),
        ("\t", ["1.125 1", "3 1", "2 4,5"], 2),
    ],
)
def test_a_mark_in_doubt_is_refused_however_far_away_the_doubt_arises(
    write, monkeypatch, delimiter, rows, line
):
    with pytest.raises(DataError, match=rf'line {line}, column "price": .* 1125 .* 1[.,]1250 for'):
        prices(write, monkeypatch, delimiter, rows)


def test_a_lone_missing_value_is_a_row_and_a_blank_line_is_not(write):
    with RecordFile(write('Title\nid\n1\n""\n\n \n2\n'), Expected(["id"])) as file:
        assert next(file.read(["id"])).columns["id"].to_pylist() == ["1", "", "2"]
        assert str(file.skipped) == "passed over 3 blank, title or comment lines: 1, 5, 6."


def test_json_records_share_a_column_whatever_their_letter_case_and_gaps(write):
    content = '{"b": 1}\n{"a": 2, "b": 3}\n{"A ": 4}\n'
    with RecordFile(write(content), Expected(["a"])) as file:
        assert file.columns == ("a", "b")
        assert next(file.read("ab")).columns == {"a": [None, 2, 4], "b": [1, 3, None]}


def test_the_work_on_names_grows_with_their_number_and_not_its_square(write, monkeypatch):
    folds, fold = [], names.fold
    monkeypatch.setattr(names, "fold", lambda name: folds.append(name) or fold(name))
    wanted = [f"c{at}" for at in range(1000)]
    with RecordFile(write(",".join(wanted).upper()), Expected(wanted)) as file:
        assert list(file.positions(wanted).values()) == list(range(1000))
    assert 1000 <= len(folds) < 10_000
