"""The REST API over real bundles."""

import gzip
import json
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from outsize import bundles
from outsize.feed.encoding import Encoding
from outsize.tables import EmbeddingBag

LIMIT = 200_000
ENCODING = Encoding(("user", "item"), ("price",))


class Half(nn.Module):
    def forward(self, x):
        return {"y": x / 2 + 2}


class Mixed(nn.Module):
    def forward(self, pair, count, flag):
        return pair * 2, count + 1, ~flag


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag.from_pretrained(torch.arange(4.0)[:, None], mode="sum")

    def forward(self, ids, offsets):
        sums = self.bag(ids, offsets)[:, 0]
        return {"sums": sums, "total": sums.sum()}


class Keys(nn.Module):
    def forward(self, categorical, numeric):
        return {"user": categorical[:, 0], "item": categorical[:, 1], "price": numeric[:, 0]}


@pytest.fixture(scope="module")
def server(tmp_path_factory, new_server):
    base = tmp_path_factory.mktemp("models")
    bundles.save(Half(), (torch.ones(1),), base / "half")
    mixed = torch.ones(1, 2).double(), torch.ones(1).int(), torch.ones(1).bool()
    bundles.save(Mixed(), mixed, base / "mixed")
    bundles.save(Bags(), (torch.tensor([1, 2]), torch.tensor([0])), base / "bags")
    bundles.save(Half(), (torch.ones(1).bfloat16(),), base / "narrow")
    table = EmbeddingBag.from_pretrained(torch.arange(32.0).view(4, 8), mode="sum")
    bundles.save(table, (torch.tensor([1, 2]), torch.tensor([0])), base / "table")
    raw = ENCODING.encode({"user": [1], "item": [2], "price": [3]})
    bundles.save(Keys(), tuple(raw.values()), base / "raw", encoding=ENCODING)
    models = {path.name: path for path in base.iterdir()} | {"a b/é": base / "half"}
    with new_server(models, limits={"body_bytes": LIMIT}) as server:
        yield server


def test_status(server):
    ok = {"error_code": "OK", "error_message": ""}
    status = {"model_version_status": [{"version": "1", "state": "AVAILABLE", "status": ok}]}
    for path in ("half", "half/versions/1", "half/versions/001?x=y", "a%20b%2F%C3%A9"):
        assert server.json(path) == (200, status)


def test_the_models_are_listed(server):
    listed = {model["name"]: model for model in server.json("/v1/models")[1]["models"]}
    assert listed.keys() == {"half", "mixed", "bags", "narrow", "table", "raw", "a b/é"}
    assert listed["half"] == {"name": "half", "version_labels": {}} | server.json("half")[1]


@pytest.mark.parametrize("options", [[], ["--http2"], ["--http1.0"], ["-HExpect: 100-continue"]])
def test_curl(server, options):
    url = f"http://{server.url}/v1/models/half:predict"
    command = ["curl", "-sS", "--noproxy", "*", *options, "-d", '{"instances": [1]}', url, url]
    assert subprocess.check_output(command, timeout=60) == b'{"predictions": [2.5]}\n' * 2


def test_metadata_has_the_fields_of_tensorflow_servings_own(server, real_data):
    theirs = json.loads((real_data / "tf-serving/half_plus_two_cpu_metadata.json").read_text())
    wanted = theirs["metadata"]["signature_def"]["signature_def"]["serving_default"]
    for port in (wanted["inputs"]["x"], wanted["outputs"]["y"]):
        del port["tensor_shape"]["dim"][1]
    assert server.json("half/metadata")[1] == {
        "model_spec": theirs["model_spec"] | {"name": "half", "version": "1"},
        "metadata": {"signature_def": {"signature_def": {"serving_default": wanted}}},
    }


def test_metadata_lists_tensors_or_raw_columns(server):
    def inputs(path):
        signatures = server.json(path)[1]["metadata"]["signature_def"]["signature_def"]
        return {
            name: (port["dtype"], [dim["size"] for dim in port["tensor_shape"]["dim"]])
            for name, port in signatures["serving_default"]["inputs"].items()
        }

    assert inputs("mixed/versions/1/metadata") == {
        "pair": ("DT_DOUBLE", ["-1", "2"]),
        "count": ("DT_INT32", ["-1"]),
        "flag": ("DT_BOOL", ["-1"]),
    }
    assert inputs("raw/metadata") == {
        "user": ("DT_STRING", ["-1"]),
        "item": ("DT_STRING", ["-1"]),
        "price": ("DT_FLOAT", ["-1"]),
    }


@pytest.mark.parametrize(
    ("model", "body", "reply"),
    [
        ("half", '{"instances": [1.0, 2, 5]}', '{"predictions": [2.5, 3.0, 4.5]}'),
        ("half", '{"instances": [{"x": 1}], "signature_name": ""}', '{"predictions": [2.5]}'),
        (
            "half",
            '{"inputs": [1, 2], "signature_name": "serving_default"}',
            '{"outputs": [2.5, 3.0]}',
        ),
        ("half", '{"inputs": {"x": [1]}}', '{"outputs": [2.5]}'),
        ("narrow", '{"inputs": [1, NaN]}', '{"outputs": [2.5, NaN]}'),
        ("half", '{"inputs": []}', '{"outputs": []}'),
        (
            "half",
            '{"inputs": [NaN, Infinity, -Infinity]}',
            '{"outputs": [NaN, Infinity, -Infinity]}',
        ),
        (
            "mixed",
            '{"instances": [{"pair": [1, 0.05], "count": 1, "flag": true}]}',
            '{"predictions": [{"output_0": [2.0, 0.1], "output_1": 2, "output_2": false}]}',
        ),
        (
            "bags",
            '{"inputs": {"ids": [1, 2, 3], "offsets": [0, 0, 2]}}',
            '{"outputs": {"sums": [0.0, 3.0, 3.0], "total": 6.0}}',
        ),
    ],
)
def test_predict(server, model, body, reply):
    assert server.text(f"{model}:predict", body) == (200, reply)


def test_a_large_request_is_answered_like_a_small_one(server):
    x = np.random.default_rng(0).random(4000, np.float32)
    _, reply = server.json("half:predict", {"instances": x.tolist()})
    assert np.array_equal(np.float32(reply["predictions"]), x / 2 + 2)


def test_raw_values_reach_the_encoding_exactly(server):
    users = [42, "42", {"b64": "NDI="}, None, 2**63 + 1, 2**64 + 1, -(2**63) - 1, 10**30 + 1, "é"]
    texts = ["42", "42", "42", "", *map(str, users[4:])]
    for user, text in zip(users, texts, strict=True):
        key = ENCODING.encode({"user": [text], "item": [0], "price": [0]})["categorical"][0, 0]
        row = {"user": user, "item": text, "price": "1.5"}
        wanted = {"user": int(key), "item": int(key), "price": 1.5}
        assert server.json("raw:predict", {"instances": [row]}) == (200, {"predictions": [wanted]})
    _, reply = server.text("raw:predict", {"inputs": {"user": [1], "item": [1], "price": [None]}})
    assert '"price": [NaN]' in reply


def mixed(**changes):
    return {"inputs": {"pair": [[1, 2]], "count": [1], "flag": [True]} | changes}


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("half", "", "not JSON"),
        ("half", b'{"inputs": "\xff"}', "not JSON"),
        ("half", "[" * 100_000, "nested too deeply"),
        ("half", "[1]", 'either "instances" (rows) or "inputs"'),
        ("half", {"instances": [1], "inputs": [1]}, 'either "instances"'),
        ("half", {"instances": []}, "at least one row"),
        ("half", {"instances": [[1]]}, '"x" is float32 [1, 1], but the model takes float32 [?]'),
        ("half", {"instances": [1, [2]]}, "ragged"),
        ("half", {"instances": [1, "2"]}, 'at position 1 is the string "2"'),
        ("half", {"instances": [True]}, "must be a number"),
        ("half", {"instances": [None]}, "is null"),
        ("half", {"instances": [1e39]}, "that float32 cannot hold"),
        ("half", {"instances": [{"x": 1}, 2]}, "instance 1 must be an object"),
        ("half", {"instances": [{"x": 1, "z": 2}]}, 'instance 0 has a stray "z"'),
        ("half", {"inputs": [1], "signature_name": "other"}, 'no signature "other"'),
        ("half", {"inputs": {"x": [1], "z": [2]}}, 'there is no input "z"'),
        ("half", {"inputs": [1], "signatureName": "other"}, 'Write "signature_name"'),
        ("narrow", {"inputs": [3.4e38]}, "that bfloat16 cannot hold"),
        ("mixed", {"inputs": [1]}, "The model's inputs are pair, count, flag"),
        ("mixed", {"inputs": {"pair": [[1, 2]]}}, 'lacks "count"'),
        ("mixed", mixed(pair=[[1, 2], [3]]), "ragged"),
        ("mixed", mixed(pair=[[1, 2, 3]]), "[1, 3], but the model takes float64 [?, 2]"),
        ("mixed", mixed(count=[1.5]), "must be an integer"),
        ("mixed", mixed(count=[2**31]), "that int32 cannot hold"),
        ("mixed", mixed(flag=[1]), "must be true or false"),
        ("bags", {"inputs": {"ids": [4], "offsets": [0]}}, "the model refuses these inputs"),
        ("bags", {"inputs": {"ids": [1], "offsets": [0, -(10**9), 1]}}, "offsets must ascend"),
        ("table", {"inputs": {"input": [1, 4], "offsets": [0]}}, "id 4 at position 1 is outside"),
        ("table", {"inputs": {"input": [1], "offsets": [0, 5]}}, "offset"),
        ("bags", {"instances": [{"ids": 1, "offsets": 0}]}, "do not share a first dimension"),
        ("raw", {"instances": [{"user": 1, "item": 2}]}, 'instance 0 lacks "price"'),
        ("raw", {"instances": [{"user": 1, "item": 2, "price": "low"}]}, '"low" is not a number'),
        ("raw", {"instances": [{"user": {"b64": "?"}, "item": 2, "price": 1}]}, "not base64"),
        ("raw", {"inputs": {"user": [1, 2], "item": [2], "price": [1]}}, '"item" has 1 values'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_told_why(server, model, body, message):
    status, reply = server.json(f"{model}:predict", body)
    assert status == 400
    assert message in reply["error"]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("other", None, 404, 'no model "other". The server has "'),
        ("half:predict", "", 400, "is not JSON: it is empty"),
        ("raw:predict", '{"inputs": "é"}'.encode("cp1252"), 400, "byte 12 is not UTF-8"),
        ("a%0Ab:predict", "{}", 404, r'no model "a\nb"'),
        ("half/versions/2", None, 404, "has no version 2"),
        ("half/versions/2/metadata", None, 404, "no available version 2"),
        ("half/labels/stable:predict", "{}", 400, 'no version label "stable"'),
        ("half/versions/latest", None, 400, "no route"),
        ("half:predict", None, 400, "no route for GET"),
        ("half:classify", '{"examples": [{}]}', 400, "no classify signature"),
        ("half/", None, 400, "no route"),
        ("/other", None, 404, "no route"),
    ],
)
def test_a_bad_route_is_told_why(server, path, body, status, message):
    got, reply = server.json(path, body)
    assert got == status
    assert message in reply["error"]


def test_a_raw_row_may_have_other_columns_but_no_misspelt_one(server):
    row = {"user": 1, "item": 2, "price": 3}
    plain = server.json("raw:predict", {"instances": [row]})
    assert server.json("raw:predict", {"instances": [row | {"rating": 5}]}) == (200, plain[1])
    status, reply = server.json("raw:predict", {"instances": [{"user": 1, "item": 2, "prise": 3}]})
    assert (status, 'lacks "price"' in reply["error"]) == (400, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_request_that_windows_has_saved_gets_the_same_answer(server, encoding):
    row = {"user": 2**53 + 1, "item": "café", "price": 1234.5}
    text = json.dumps({"instances": [row]}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    plain = server.json("raw:predict", {"instances": [row]})[1]
    assert server.json("raw:predict", text.encode(encoding)) == (200, plain)


def test_gzip_is_accepted_and_checked(server):
    packed, headers = gzip.compress(b'{"inputs": [1]}'), {"Content-Encoding": "gzip"}
    assert server.json("half:predict", packed, headers) == (200, {"outputs": [2.5]})
    for none in ("", "identity"):
        assert server.json("half:predict", {"inputs": [1]}, {"Content-Encoding": none})[0] == 200
    status, reply = server.json("half:predict", packed[:-9], headers)
    assert (status, "not whole gzip data" in reply["error"]) == (400, True)


def test_the_size_limit_holds_however_the_body_is_sent(server):
    fits = b'{"inputs": [1]}'.ljust(LIMIT)
    for body, status in ((fits, 200), (fits + b" ", 413)):
        assert server.json("half:predict", body)[0] == status
        assert server.json("half:predict", iter([body[:9], body[9:]]))[0] == status
        packed = gzip.compress(body)
        assert server.json("half:predict", packed, {"Content-Encoding": "gzip"})[0] == status


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("b64"), inner),
    max_leaves=5,
)
columns = st.lists(values, min_size=1, max_size=2) | values


@given(st.sampled_from(["instances", "inputs"]), columns, columns, columns)
def test_no_json_makes_the_server_fail(server, form, a, b, c):
    for model, named in (
        ("half", a),
        ("mixed", {"pair": a, "count": b, "flag": c}),
        ("bags", {"ids": a, "offsets": b}),
        ("table", {"input": a, "offsets": b}),
        ("raw", {"user": a, "item": b, "price": c}),
    ):
        body = {form: [named] if form == "instances" else named}
        assert server.json(f"{model}:predict", body)[0] in (200, 400)
