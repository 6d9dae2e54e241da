"""Reading many cells at one stroke gives what reading each does, or leaves them to that."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from outsize.feed import cells
from outsize.feed.encoding import Encoding

TEXTS = st.text("0019.-+eE TrueFALS\t\0\N{NO-BREAK SPACE}é", max_size=6) | st.sampled_from(
    ["True", "FALSE", "007", "-0", "1.00", "1E+15", "05db9164", "\ud800"]
)
CELLS = TEXTS | st.none() | st.integers() | st.binary(max_size=3) | st.floats() | st.booleans()


def each(read, column, **options):
    try:
        return read("name", column, **options)
    except cells.CellError:
        return None


@given(
    st.lists(TEXTS, max_size=8) | st.lists(CELLS, max_size=4) | st.lists(st.binary()), st.booleans()
)
def test_keys(column, zeros):
    wanted = each(cells.read_keys, column, zeros=zeros)
    if (found := cells.read_plain_keys([column, column], [zeros] * 2)) is not None:
        np.testing.assert_array_equal(found, [wanted, wanted])


@given(TEXTS.filter(lambda text: text != "\ud800"), st.booleans())
def test_keys_of_a_long_arrow_column(text, zeros):
    found = each(cells.read_keys, pa.array([text] * 100), zeros=zeros)
    np.testing.assert_equal(
        found if found is None else found[:1], each(cells.read_keys, [text], zeros=zeros)
    )


@given(st.lists(CELLS, max_size=3) | st.lists(st.floats() | st.integers() | st.none()))
def test_numbers(column):
    if (found := cells.read_plain_numbers([column])) is not None:
        np.testing.assert_array_equal(found, [each(cells.read_numbers, column)])


def test_usual_cells_are_read_at_one_stroke():
    assert cells.read_plain_keys([["a", None], [7, b"007"]], [False] * 2).shape == (2, 2)
    assert cells.read_plain_numbers([[1, None], [2.5, np.float32(3)]]).shape == (2, 2)


def test_a_number_after_bytes_is_not_read_as_its_own_bytes():
    for number in (np.float32(12345678), np.int32(0x12345678), np.uint8(65)):
        found = Encoding(("a", "b")).encode({"a": [b"x"], "b": [number]})["categorical"]
        assert found[0, 1] == cells.read_keys("b", [str(int(number))])[0]
