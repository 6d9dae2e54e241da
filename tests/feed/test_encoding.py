import json
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from outsize.errors import ArgumentError, DataError
from outsize.feed.encoding import Encoding

LONG = 5000  # enough values for a column to be hashed in bulk


def keys(column):
    return Encoding(("id",)).encode({"id": column})["categorical"][:, 0].tolist()


def numbers(column):
    return Encoding((), ("x",)).encode({"x": column})["numeric"][:, 0]


def test_a_key_is_the_signed_xxh64_of_the_text():
    assert keys([""]) == [0xEF46DB3751D8E999 - 2**64]  # the algorithm's published value
    assert keys(["Zoë"]) == [int.from_bytes(xxhash.xxh64_digest("Zoë".encode()), signed=True)]


@pytest.mark.parametrize(
    "spellings",
    [
        [42, "42", 42.0, " 42\t", "+42", "042", "42.0", b"42", Decimal("42.00"), np.int32(42)],
        [-7, "-7", "-007", -7.0],
        [0, "0", "000", "0.0", -0.0],
        [None, "", "  ", math.nan],
        [True, "true", "True", "TRUE"],
        [1.5, "1.5"],
        ["café noir", "cafe\u0301 noir", "café\xa0noir\xa0"],
        [2**64 + 1, "18446744073709551617"],
    ],
)
def test_spellings_of_one_value_share_a_key(spellings):
    assert len(set(keys(spellings))) == 1


def test_different_values_keep_different_keys():
    values = [2**63 - 1, 2**63 - 2, "1.10", "1.1", "a", "A", "0a", "1e3", 1000, "NA", "", True, 1]
    assert len(set(keys(values))) == len(values)


@given(
    st.lists(st.none() | st.text("0019+-. \t\naé\u0301\xa0") | st.sampled_from(["TRUE", "False"]))
)
def test_bulk_hashing_agrees_with_python_values(texts):
    column = pa.array(["sliced off", *texts, *["filler"] * LONG]).slice(1)
    assert keys(column)[: len(texts)] == keys(texts)


@pytest.mark.parametrize("repeats", [1, LONG])
@pytest.mark.parametrize(
    "column",
    [
        pa.array([-(2**63), None, 7]),
        pa.array([2**64 - 1, 0], pa.uint64()),
        pa.array([3.0, None, 0.25], pa.float32()),
        pa.array([True, None]),
        pa.array(["007", None, "x"]).dictionary_encode(),
        pa.array(["007", None], pa.large_string()),
        pa.array(["", ""]),
        pa.array([None, None]),
    ],
    ids=lambda column: str(column.type),
)
def test_arrow_types_agree_with_python_values(column, repeats):
    assert keys(pa.chunked_array([column] * repeats)) == keys(column.to_pylist()) * repeats


@pytest.mark.parametrize("column", [[2.0**53], pa.array([2.0**24], pa.float32()), [math.inf]])
def test_an_id_that_a_float_may_have_rounded_is_refused(column):
    with pytest.raises(DataError, match="Give ids as integers or text"):
        keys(column)


@pytest.mark.parametrize("value", [[1], {"a": 1}, b"\xff", "\ud800"])
def test_a_value_that_is_no_category_is_refused(value):
    with pytest.raises(DataError, match='column "id", position 1: '):
        keys(["fine", value])


def test_numbers_take_the_usual_spellings():
    given = [1, "2.5", " -3e1 ", ".5", True, "false", None, "", "NA", "n/a", "NULL", math.nan]
    expected = torch.tensor([1, 2.5, -30, 0.5, 1, 0, *[math.nan] * 6])
    torch.testing.assert_close(numbers(given), expected, equal_nan=True, rtol=0, atol=0)


@given(
    st.text("0123456789+-.eE xinfa_(),")
    | st.floats().map(repr)
    | st.sampled_from(["0x10", "1_0", "nan(1)", "-nan", "+-1", "1e", "١", "Infinity"])  # noqa: RUF001
)
def test_arrow_and_python_read_or_refuse_the_same_numbers(text):
    def outcome(column):
        try:
            return repr(numbers(column).item())
        except DataError as error:
            return str(error)

    assert outcome(pa.array([text])) == outcome([text])


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("four", '"four" is not a number'),
        ([4], r"\[4\] is not a number"),
        (1e39, "too large"),
        (10**400, "too large"),
        (math.inf, "too large"),
    ],
)
def test_a_bad_number_is_named(value, cause):
    with pytest.raises(DataError, match=f'column "x", position 1: .*{cause}'):
        numbers([1, value])


def test_tensors_come_in_forward_order_whatever_the_order_of_the_columns():
    encoded = Encoding(("a", "b"), ("x",)).encode({"x": [5], "b": ["q"], "a": ["p"], "z": []})
    assert list(encoded) == ["categorical", "numeric"]
    assert encoded["categorical"].tolist() == [keys(["p", "q"])]
    assert encoded["numeric"].tolist() == [[5.0]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1]}, 'column "b" is missing'),
        ({"a": [1], "b": [1, 2]}, 'column "b" has 2 values, but "a" has 1'),
        ({"a": "xy", "b": [1, 2]}, 'column "a" must be a list'),
    ],
)
def test_misshapen_columns_are_refused(columns, message):
    with pytest.raises(DataError, match=message):
        Encoding(("a", "b")).encode(columns)


def test_the_label_cannot_be_an_input():
    with pytest.raises(ArgumentError, match='"y" is the label'):
        Encoding(("a", "y"), label="y")


def test_json_round_trip():
    encoding = Encoding(("a",), ("x",), "y", "binary", ("y", "x", "a", "unused"))
    assert Encoding.from_json(json.loads(json.dumps(encoding.to_json()))) == encoding


def test_a_newer_format_is_refused():
    with pytest.raises(DataError, match="Upgrade Outsize"):
        Encoding.from_json({**Encoding(("a",)).to_json(), "format": 3})
