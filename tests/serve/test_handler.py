"""A `handler.py`, in a real model process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton

from outsize.serve.codes import ServingError
from outsize.serve.formats.handler import HandlerServable
from outsize.serve.settings import Batching

HANDLER = """\
import sys
import numpy as np
from words import shout


class Handler:
    inputs = {"text": ("string", [None])}
    outputs = {"loud": ("string", [None]), "size": ("int32", [None])}

    def __init__(self, folder, device):
        self.mark = (folder / "mark").read_text() + device.type

    def predict(self, inputs):
        texts = [text.decode() for text in inputs["text"]]
        if texts[0].startswith("="):
            return eval(texts[0][1:])
        return {"loud": [shout(t) + self.mark for t in texts], "size": [float(t) for t in texts]}
"""


def write(folder, handler=HANDLER):
    folder.mkdir(parents=True)
    (folder / "handler.py").write_bytes(b"\xef\xbb\xbf" + handler.replace("\n", "\r\n").encode())
    (folder / "words.py").write_text("def shout(text):\n    return text + '!'\n")
    (folder / "mark").write_text("é")
    (folder / "model.onnx").touch()


@pytest.fixture(scope="module")
def server(tmp_path_factory, new_server):
    write((base := tmp_path_factory.mktemp("m")) / "1")
    with new_server({"m": base}, batching=Batching(4, wait_seconds=0.01)) as server:
        yield server


def test_it_answers_on_each_protocol_and_a_bad_request_fails_alone(server, tfs):
    bodies = [{"instances": [text]} for text in ("1", "two", "3", "4")]
    with ThreadPoolExecutor(4) as pool:
        one, two, three, _ = pool.map(server.json, ["m:predict"] * 4, bodies)
    assert one == (200, {"predictions": [{"loud": "1!écpu", "size": 1}]})
    assert (two[0], "refuses these inputs: could not convert" in two[1]["error"]) == (400, True)
    assert three[1]["predictions"][0]["size"] == 3
    reply = tfs.Prediction(server.channel).Predict(tfs.request({"text": ["5"]}), 60)
    assert reply.outputs["size"].int_val == [5]
    given = triton.InferInput("text", [1], "BYTES").set_data_from_numpy(np.array([b"6"], object))
    with triton.InferenceServerClient(server.target) as client:
        assert client.infer("m", [given]).as_numpy("loud").tolist() == ["6!écpu".encode()]


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("{}['k']", 500, "handler.py, line 16: KeyError: 'k'"),
        ("shout(1)", 500, "words.py, line 2: TypeError"),
        ("sys.exit(3)", 500, "SystemExit: 3"),
        ("open('/no/such/file')", 500, "FileNotFoundError"),
        ("bytearray(1 << 60)", 429, "out of memory"),
        ("[1]", 500, "returned a list, not a dictionary"),
        ("{'loud': ['a']}", 500, 'no output "size", only loud'),
        ("{'loud': [1], 'size': [1]}", 500, '"loud" that is not string [?]: it holds a int'),
        ("{'loud': ['a'], 'size': [1.5]}", 500, "not int32 [?]: it holds 1.5"),
        ("{'loud': ['a'], 'size': [1 << 40]}", 500, "not int32 [?]: it holds 1099511627776"),
        ("{'loud': ['a'], 'size': [[1]]}", 500, "of shape [1, 1], but declares int32 [?]"),
    ],
)
def test_its_faults_reach_the_client_and_it_goes_on(server, code, status, words):
    found, reply = server.json("m:predict", {"instances": [f"={code}"]})
    assert (found, words in reply["error"]) == (status, True), reply
    assert server.json("m:predict", {"instances": ["7"]})[0] == 200


def test_a_float_is_rounded_to_its_declared_type_but_not_to_infinity(tmp_path):
    class Handler:
        inputs, outputs = {"x": ("float32", None)}, {"x": ("float16", None)}
        predict = dict

    servable = HandlerServable(Handler(), tmp_path, torch.device("cpu"))
    given = np.array([0.1, np.inf, np.nan], np.float32)
    found = servable.predict("", {"x": given}, ("x",))["x"]
    np.testing.assert_array_equal(found, given.astype(np.float16), strict=True)
    with pytest.raises(ServingError, match="it holds 70000"):
        servable.predict("", {"x": np.array([1, 70000], np.float32)}, ("x",))


def test_one_that_is_wrongly_written_says_where_and_displaces_nothing(tmp_path, start_server):
    mistakes = {
        "SyntaxError: expected ':' (handler.py, line 6)": ("Handler:", "Handler"),
        "line 3: ModuleNotFoundError": ("from words", "from absent"),
        "must define a class Handler": ("class Handler", "class Model"),
        'Did you mean "int32"': ('"int32"', '"Int32"'),
        "Handler.inputs has 'text': 'string'": ('("string", [None])}', '"string"}'),
        "Handler.outputs must give each name": ("outputs =", "output ="),
        "line 11: FileNotFoundError": ('"mark"', '"absent"'),
    }
    write(tmp_path / "1")
    for version, change in enumerate(mistakes.values(), 2):
        write(tmp_path / str(version), HANDLER.replace(*change))
    server = start_server({"m": tmp_path})
    for version, words in enumerate(mistakes, 2):
        assert words in server.failure("m", version)[1]
    assert server.states()[1] == "AVAILABLE"
    assert not list(tmp_path.rglob("__pycache__"))
