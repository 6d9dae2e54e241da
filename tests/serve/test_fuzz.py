"""Whatever the bytes, a decoder returns arrays within the limit or raises `ServingError`.

For a longer run: OUTSIZE_FUZZ_EXAMPLES=100000 pytest tests/serve/test_fuzz.py
"""

import contextlib
import gzip
import json
import os
import pickle
import socket

from hypothesis import given, settings
from hypothesis import strategies as st

from outsize.serve.codecs import examples, inference, predict_json, predict_proto
from outsize.serve.codecs.compression import decompress
from outsize.serve.codecs.json_arrays import parse_json
from outsize.serve.codecs.warmup import split_records
from outsize.serve.codes import ServingError
from outsize.serve.config import read_models
from outsize.serve.schema import message_class
from outsize.serve.servable import DTYPE_NAMES, DTYPES, Interface, Port, Signature

LIMIT, DEPTH = 4096, 64
fuzz = settings(max_examples=int(os.environ.get("OUTSIZE_FUZZ_EXAMPLES", 200)))

text = st.text(st.characters() | st.sampled_from('\ud800"\\[{'), max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | text
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.just("b64") | text, inner, max_size=2)
    ),
    max_leaves=6,
)
sizes = st.integers(0, 3) | st.integers(-(2**63), 2**63 - 1)
shapes = st.lists(st.integers(0, 2), max_size=2) | st.lists(sizes, max_size=3) | st.just([1] * 70)
datatypes = st.sampled_from(["BOOL", "BYTES", "BF16", "FP16", "FP32", "INT8", "UINT64", "FP8"])
raw = st.binary(max_size=12) | st.integers(0, 16).map(bytes)
int32s = st.lists(st.integers(-(2**31), 2**31 - 1), max_size=4)


@st.composite
def damaged(draw, wholes):
    """Often left whole. Otherwise a piece is replaced, and so perhaps lengthened or cut."""
    data = draw(wholes)
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.integers(0, 3)) :]
    return data


def objects(**fields):
    """Mostly as they should be, but any field may be missing or be anything."""
    loose = {key: strategy | values for key, strategy in fields.items()}
    return st.fixed_dictionaries(fields) | st.fixed_dictionaries({}, optional=loose)


def bodies(strategy):
    return damaged(strategy.map(lambda value: json.dumps(value).encode()))


def messages(name, **fields):
    kind = message_class(name)
    return damaged(st.fixed_dictionaries(fields).map(lambda f: kind(**f).SerializeToString()))


@contextlib.contextmanager
def or_refused():
    try:
        yield
    except ServingError as error:
        # It has to cross a process's boundary, and the wire.
        assert pickle.loads(pickle.dumps(error)).message.encode()  # noqa: PT017


def check(inputs):
    assert sum(array.nbytes for array in inputs.values()) <= LIMIT
    assert all(array.dtype in DTYPE_NAMES for array in inputs.values())


@fuzz
@given(
    st.sampled_from(list(DTYPES)),
    bodies(objects(instances=st.lists(values | objects(x=values))) | objects(inputs=values)),
)
def test_predict_json(dtype, body):
    ports = (Port("x", dtype, None),)
    interface = Interface("", {"serving_default": Signature(ports, ports)})
    with or_refused():
        request = predict_json.decode_request(body, interface, DEPTH, LIMIT)
        check(request.inputs)
        json.loads(predict_json.encode_reply(request.inputs, request.by_row))


@fuzz
@given(bodies(objects(examples=st.lists(st.dictionaries(text, values)), context=objects(x=values))))
def test_examples_json(body):
    with or_refused():
        check(examples.decode_json(body, examples.CLASSIFY, DEPTH, LIMIT)[1])


tensors = objects(name=text, datatype=datatypes, shape=shapes, data=st.lists(scalars, max_size=2))
binary = objects(
    name=text, datatype=datatypes, shape=shapes, parameters=objects(binary_data_size=sizes)
)


@fuzz
@given(
    bodies(
        objects(
            inputs=st.lists(tensors | binary, max_size=2),
            id=text,
            outputs=st.lists(objects(name=text)),
        )
    ),
    st.just(b"") | raw,
)
def test_inference_json(head, tail):
    with or_refused():
        request = inference.decode_json(head + tail, len(head), DEPTH, LIMIT)
        check(request.inputs)
        named = {f"y{index}": array for index, array in enumerate(request.inputs.values())}
        json.loads(inference.encode_json(named, "m", 1, request)[0])


tensor_protos = st.fixed_dictionaries(
    {
        "dtype": st.integers(0, 24),
        "tensor_shape": shapes.map(lambda shape: {"dim": [{"size": size} for size in shape]}),
    },
    optional={
        "tensor_content": raw,
        "int_val": int32s,
        "half_val": int32s,
        "scomplex_val": st.lists(st.floats(width=32), max_size=3),
        "string_val": st.lists(raw, max_size=3),
    },
)


@fuzz
@given(
    messages(
        "tensorflow.serving.PredictRequest",
        inputs=st.dictionaries(st.sampled_from("xy"), tensor_protos),
    )
)
def test_predict_proto(data):
    with or_refused():
        inputs = predict_proto.decode_request(data, LIMIT).inputs
        check(inputs)
        predict_proto.encode_reply(inputs, predict_proto.Answerer("m", 1, ""), as_content=False)


infer_tensors = st.fixed_dictionaries(
    {"name": st.sampled_from("xy"), "datatype": datatypes, "shape": shapes},
    optional={
        "contents": st.fixed_dictionaries({"int_contents": int32s, "bytes_contents": st.lists(raw)})
    },
)


@fuzz
@given(
    messages(
        "inference.ModelInferRequest",
        inputs=st.lists(infer_tensors, max_size=2),
        raw_input_contents=st.lists(raw, max_size=2),
        model_version=st.text(max_size=30),
    )
)
def test_inference_proto(data):
    with or_refused():
        _, request = inference.decode_proto(data, LIMIT)
        check(request.inputs)
        inference.encode_proto(request.inputs, "m", 1, request)


@fuzz
@given(
    st.sampled_from([None, examples.REGRESS]),
    messages(
        "tensorflow.serving.MultiInferenceRequest",
        tasks=st.lists(st.just({"method_name": examples.REGRESS}), max_size=2),
        input=st.lists(raw, max_size=3).map(lambda found: {"example_list": {"examples": found}}),
    ),
)
def test_examples_proto(method, data):
    with or_refused():
        check(examples.decode_proto(data, method, LIMIT).inputs)


@fuzz
@given(damaged(st.integers(0, 2 * LIMIT).map(lambda size: gzip.compress(bytes(size), mtime=0))))
def test_gzip_and_record_files(data):
    with or_refused():
        assert len(decompress(data, LIMIT)) <= LIMIT
    with or_refused():
        split_records(data)


def depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@fuzz
@given(values, st.integers(0, 3))
def test_depth_is_measured_exactly(value, limit):
    is_accepted = False
    with or_refused():
        parse_json(json.dumps(value).encode(), limit)
        is_accepted = True
    assert is_accepted == (depth(value) <= limit)


CONFIG = b"""model_config_list { config { name: "a\\x41" base_path: "~/a" instances: 2
    model_version_policy { specific { versions: [1,] } } version_labels { key: "k" value: 1 } } }"""


@fuzz
@given(damaged(st.just(CONFIG)))
def test_config_files(tmp_path, data):
    (tmp_path / "config").write_bytes(data)
    with or_refused():
        read_models(tmp_path / "config")


HTTP = [
    b'POST /v1/models/m:predict HTTP/1.1\r\nContent-Length: 15\r\n\r\n{"inputs": [1]}',
    b"POST /v2/models/m/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    b"HEAD /v1/models/%6d/labels/a HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n",
    b"GET /v2 HTTP/1.1\r\nContent-Encoding: gzip\r\nExpect: 100-continue\r\n\r\n",
]


def test_http(stage, caplog):
    stage.write(1, 2)
    server = stage.start(limits={"read_seconds": 0.02})

    @fuzz
    @given(damaged(st.lists(st.sampled_from(HTTP), min_size=1, max_size=3).map(b"".join)))
    def send(data):
        with socket.create_connection(server.address, 60) as client:
            client.sendall(data + bytes(32))  # Which ends even a good sequence.
            with contextlib.suppress(ConnectionError):
                said = b"".join(iter(lambda: client.recv(65536), b""))
                assert b"HTTP/1.1 500" not in said

    send()
    assert not caplog.text
