"""Raw values that stay in their rows, against the same request as an array for each column."""

import json
import pickle

from hypothesis import given
from hypothesis import strategies as st

from outsize.serve.batching.batches import count_bytes, count_rows, join, layout
from outsize.serve.batching.lists import are_copies
from outsize.serve.codecs import predict_json
from outsize.serve.codecs.raw import Budget
from outsize.serve.codes import ServingError
from outsize.serve.servable import DEFAULT_SIGNATURE, Interface, Port, Rows, Signature
from outsize.serve.settings import Batching

SIGNATURE = Signature(
    (Port("a", "string", (None,), raw=True), Port("b", "string", (None,), raw=True, is_list=True)),
    (Port("y", "float32", (None,)),),
)
INTERFACE = Interface("any", {DEFAULT_SIGNATURE: SIGNATURE})

single = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
)
cells = single | st.lists(single, max_size=2) | st.sampled_from([{"b64": "YQ"}, {}])
plain = st.fixed_dictionaries({"b": single, "a": single}, optional={"other": cells})
odd = st.dictionaries(st.sampled_from("abc"), cells) | cells


def decoded(rows, limit=4096):
    body = json.dumps({"instances": rows}).encode()
    return predict_json.decode_request(body, INTERFACE, 64, limit).inputs


def as_arrays(rows, limit=4096):
    return predict_json._from_rows(rows, SIGNATURE, Budget(limit))


def described(inputs):
    SIGNATURE.check(inputs, ())
    values = repr({name: array.tolist() for name, array in inputs.items()})
    sizes = count_rows(SIGNATURE, inputs, Batching()), count_bytes(inputs, True)
    return values, sizes, layout(inputs, False), layout(inputs, True), are_copies((), inputs)


def outcome(decode, *args):
    try:
        return described(decode(*args))
    except ServingError as error:
        return error.code, error.message


@given(st.lists(plain, max_size=3) | st.lists(plain | odd, max_size=2), st.integers(127, 193))
def test_rows_have_the_same_values_sizes_and_refusals(rows, limit):
    assert outcome(decoded, rows, limit) == outcome(as_arrays, rows, limit)


@given(st.lists(plain, min_size=1, max_size=2), st.lists(plain, min_size=1, max_size=2))
def test_rows_join_with_rows_and_with_arrays(first, second):
    joined = pickle.loads(pickle.dumps(join([decoded(first), decoded(second)])))
    assert type(joined) is Rows
    assert described(joined) == described(as_arrays(first + second))
    mixed = join([decoded(first), as_arrays(second)], spare_rows=1, pad=True)
    assert described(mixed) == described(as_arrays(first + second + second[:1]))
