"""Long bodies are read and written in pieces, to the same effect and in bounded memory."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from outsize.serve.codecs import inference, json_arrays, predict_json
from outsize.serve.codecs.json_arrays import LongList, parse_json
from outsize.serve.codes import ServingError
from outsize.serve.servable import Interface, Port, Signature

LIMIT = 6 << 20

texts = st.text('a,:"\\[]{} é', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=15,
)
tensors = arrays.arrays(np.int16, arrays.array_shapes(min_side=0, max_side=4))
piece_sizes = st.integers(1, 40)


def outcome(function, piece_size=1 << 20):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_arrays, "PIECE_BYTES", piece_size)
        for module in (json_arrays, predict_json):
            patch.setattr(module, "PIECE_VALUES", piece_size)
        try:
            return function()
        except (ServingError, ValueError) as error:
            return ServingError if isinstance(error, ServingError | json.JSONDecodeError) else error


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | LongList) else value


@settings(max_examples=400)
@given(values, st.sampled_from([None, 1]), piece_sizes, st.data())
def test_text_in_pieces_is_read_or_refused_as_pythons_parser_does(value, indent, size, data):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    if data.draw(st.booleans()):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(texts)[:1] + text[at + data.draw(st.integers(0, 1)) :]
    found = outcome(lambda: plain(parse_json(text.encode(), 64)), size)
    assert found == outcome(lambda: json.loads(text))


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_depth_and_byte_order_marks_hold_in_pieces(size):
    body = "[1, [2, [[3]]], 4]".encode("utf-16" if size < 1000 else "utf-8")
    assert outcome(lambda: plain(parse_json(body, 4)), size) == [1, [2, [[3]]], 4]
    assert outcome(lambda: plain(parse_json(body, 3)), size) is ServingError


@given(tensors.map(np.ndarray.tolist) | values, piece_sizes)
def test_a_request_in_pieces_gives_the_same_arrays(x, size):
    def decode(body, dtype, raw):
        interface = Interface(
            "", {"serving_default": Signature((Port("x", dtype, None, raw),), ())}
        )
        return predict_json.decode_request(body, interface, 64, LIMIT).inputs["x"].tolist()

    for request in ({"instances": x}, {"inputs": {"x": x}}, {"instances": [{"x": x}] * 3}):
        body = json.dumps(request).encode()
        for port in (("int32", False), ("string", False), ("string", True)):
            read = lambda: decode(body, *port)  # noqa: B023, E731
            assert outcome(read, size) == outcome(read)


@given(tensors.filter(np.size), piece_sizes)
def test_open_inference_data_in_pieces_gives_the_same_array(x, size):
    tensor = {"name": "x", "shape": x.shape, "datatype": "INT16", "data": x.tolist()}
    body = json.dumps({"inputs": [tensor]}).encode()
    request = outcome(lambda: inference.decode_json(body, len(body), 64, LIMIT), size)
    np.testing.assert_array_equal(request.inputs["x"], x, strict=True)


@given(tensors, st.booleans(), st.booleans(), piece_sizes)
def test_a_reply_in_pieces_is_the_same_text(y, by_row, has_two, size):
    outputs = {"y": y} | ({"z_bytes": np.full(len(y), b"z", object)} if has_two else {})
    whole = predict_json.encode_reply(outputs, by_row)
    assert outcome(lambda: predict_json.encode_reply(outputs, by_row), size) == whole


def family(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [child for file in files for child in file.read_text().split()]
    return [*children, *(pid for child in children for pid in family(child))]


def peaks():
    statuses = {pid: Path(f"/proc/{pid}/status").read_text() for pid in family("self")}
    found = {pid: re.search(r"VmHWM:\s*(\d+)", text) for pid, text in statuses.items()}
    return {pid: int(match[1]) << 10 for pid, match in found.items() if match}


@pytest.mark.parametrize(
    ("path", "start", "item", "end", "status"),
    [
        ("m:predict", '{"instances": [', "[1000,2000],", "[1,2]]}", 200),
        ("m:predict", '{"inputs": [', "1,", "1]}", 413),
        ("m:regress", '{"examples": [{"a": [', "[],", "[]]}]}", 413),
        ("/v2/models/m/infer", '{"inputs": [', "{},", "{}]}", 413),
    ],
)
def test_a_request_at_the_limit_takes_at_most_ten_times_its_size(
    stage, path, start, item, end, status
):
    stage.write(1, 1)
    server = stage.start(limits={"body_bytes": LIMIT}, network={"rest_seconds": 600})
    stage.predict([1] * 20_000)  # Starts a codec's process.
    before = peaks()
    body = start + item * ((LIMIT - 50) // len(item)) + end
    assert server.text(path, body)[0] == status
    assert max(peak - before.get(pid, peak) for pid, peak in peaks().items()) < 10 * LIMIT


def test_a_protobuf_message_that_would_swell_is_refused(stage, refused):
    stage.write(1, 1)
    server = stage.start(limits={"body_bytes": LIMIT})
    infer = server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    empty_inputs = b"\x2a\x00" * (LIMIT // 2 - 10)
    assert "--max_request_bytes" in refused(infer, empty_inputs)[1]
    assert stage.predict([1] * 20_000) == [1] * 20_000
