import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from outsize.serve.codecs.predict_json import encode_reply


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32(0.1), "0.1"),
        (np.float32(1 / 3), "0.333333343"),
        (np.float64(1 / 3), "0.33333333333333331"),
        (np.float32(-0.0), "-0.0"),
        (np.float32(999999), "999999.0"),
        (np.float32(1000000), "1e+06"),
        (np.float32(1234567), "1234567.0"),
        (np.float32(0.00003), "3e-05"),
        (np.int64(2**63 - 1), "9223372036854775807"),
    ],
)
def test_a_number_has_six_digits_if_they_are_enough(value, text):
    assert encode_reply({"y": np.array(value)}, by_row=False).decode() == f'{{"outputs": {text}}}\n'


@given(
    st.booleans(),
    arrays.arrays(
        arrays.floating_dtypes(endianness="=", sizes=(16, 32, 64)),
        arrays.array_shapes(min_side=0, max_side=3),
    ),
)
def test_any_array_reads_back_exactly(by_row, array):
    (nested,) = json.loads(encode_reply({"y": array}, by_row)).values()
    np.testing.assert_array_equal(np.array(nested, array.dtype), np.array(array.tolist()))
