"""TorchScript, AOTInductor and TFLite; files under any name; and names from a configuration."""

import shutil
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from outsize.serve.codes import ServingError
from outsize.serve.formats import aotinductor, find_model, tflite, torchscript
from outsize.serve.formats.declared import match
from outsize.serve.schema import message_class
from outsize.serve.servable import Port
from outsize.serve.settings import Contents, Declared, Execution, Loading, ModelSettings

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
HERE = Loading(threads=torch.get_num_threads())


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.arange(5.0)[:, None])
        self.dropout = nn.Dropout()

    def forward(self, x, ids, gain: int = 1):
        return self.dropout(self.table(ids[:, 0]) * x * gain), ids + 1


def save(module, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.jit.save(module, path)


def test_torchscript_scripted_traced_and_not_at_all(tmp_path, start_server):
    save(torch.jit.script(Scorer()), tmp_path / "scripted/1/any name")
    example = torch.ones(2, 1).half(), torch.ones(2, 1).int()
    save(torch.jit.trace(Scorer().half().eval(), example), tmp_path / "traced/1/model.pt")
    for version in "23":
        (tmp_path / "traced" / version).mkdir()
    torch.save(Scorer().state_dict(), tmp_path / "traced/2/weights.pth")
    (tmp_path / "traced/3/model.pt").write_bytes((tmp_path / "traced/1/model.pt").read_bytes()[:-9])
    server = start_server({name: tmp_path / name for name in ("scripted", "traced")})
    assert "lacks the model's code" in server.failure("traced", 2)[1]
    assert "not a whole TorchScript" in server.failure("traced", 3)[1]
    for name in ("scripted", "traced"):
        reply = server.json(f"{name}:predict", {"instances": [{"x": [2], "ids": [3]}] * 3})
        assert reply == (200, {"predictions": [{"output_0": [6], "output_1": [4]}] * 3})
        status, reply = server.json(f"{name}:predict", {"inputs": {"x": [[2]], "ids": [[9]]}})
        assert (status, reply["error"].endswith("index out of range in self")) == (400, True)
    reply = server.json("scripted:predict", {"inputs": {"x": [[2]], "ids": [[3]], "gain": 5}})
    assert reply[1]["outputs"]["output_0"] == [[30]]
    described = server.json("/v2/models/traced")[1]
    types = [port["datatype"] for port in described["inputs"] + described["outputs"]]
    assert types == ["FP16", "INT32"] * 2


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Keyed(nn.Module):
    def forward(self, given: dict[str, Tensor]):
        results = {"sum": given["a"] + given["b"]}
        results["a"] = given["a"]
        return results


class Worded(nn.Module):
    def forward(self, words: list[str]):
        return [word.upper() for word in words], Pair(torch.zeros(1), torch.ones(1))


class Named(nn.Module):
    def forward(self, x):
        return Pair(x - 1, x + 1)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [
        (Keyed, {"given.a": [1], "given.b": [2]}, {"sum": [3], "a": [1]}),
        (Named, {"x": [1]}, {"low": [0], "high": [2]}),
        (Worded, {"words": [b"a"]}, {"output_0": [b"A"], "output_1": [0], "output_2": [1]}),
    ],
)
def test_torchscript_takes_and_gives_structures(tmp_path, kind, inputs, outputs):
    save(torch.jit.script(kind()), tmp_path / "model.pt")
    servable = torchscript.load(tmp_path, HERE)
    signature = servable.interface.signature("serving_default")
    arrays = {k: np.array(v, object if k == "words" else None) for k, v in inputs.items()}
    signature.check(arrays, ())
    found = servable.predict("serving_default", arrays, signature.output_names)
    assert {name: array.tolist() for name, array in found.items()} == outputs


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(5, 1)

    def forward(self, ids, other):
        return self.bag(ids) + other[:, None]


class Ragged(Padded):
    def forward(self, ids, other):
        return self.bag(ids, other.cumsum(0) - other)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(("kind", "ids"), [(Padded, [[1, 2], [3, 4]]), (Ragged, [1, 2])])
def test_torchscript_that_takes_offsets_is_never_joined(tmp_path, kind, ids, is_traced):
    example = torch.tensor(ids), torch.tensor([1, 1])
    module = torch.jit.trace(kind(), example) if is_traced else torch.jit.script(kind())
    save(module, tmp_path / "model.pt")
    interface = torchscript.load(tmp_path, HERE).interface
    assert interface.runs_alone == (kind is Ragged)
    assert interface.signature("serving_default").inputs[0].dtype == "int64"


def test_a_configuration_picks_the_file_and_names_the_tensors(tmp_path, start_server):
    save(torch.jit.script(Scorer()), tmp_path / "1/new.pt")
    save(torch.jit.script(Named()), tmp_path / "1/old.pt")
    inputs = Declared("INPUT__1", "int32", (None, 1)), Declared("INPUT__0", "float64", (None, 1))
    contents = Contents("new.pt", inputs, (Declared("OUTPUT__1", "int32", (None, 1)),))
    declared = ModelSettings("m", tmp_path, execution=Execution(contents=contents))
    server = start_server([declared, ModelSettings("undeclared", tmp_path)])
    assert "several models: new.pt, old.pt" in server.failure("undeclared")[1]
    row = {"INPUT__0": [2], "INPUT__1": [3]}
    assert server.json("m:predict", {"instances": [row]}) == (200, {"predictions": [[4]]})
    assert server.json("m:predict", {"instances": [row | {"INPUT__0": [2, 2]}]})[0] == 400
    output = {"name": "OUTPUT__1", "datatype": "INT32", "shape": [-1, 1]}
    assert server.json("/v2/models/m")[1]["outputs"] == [output]


@pytest.mark.parametrize(
    ("declared", "by_position", "outcome"),
    [
        ([("b",), ("a",)], False, "b a"),
        ([("x",), ("y",)], True, "a b"),
        ([("x__1",), ("y__0",)], True, "b a"),
        ([("x__0",)], False, 'has input "x__0", but the model\'s inputs are a, b'),
        ([("x__2",)], True, 'has input "x__2"'),
        ([("b",), ("y",)], True, 'has input "y"'),
        ([("x__0",), ("y__0",)], True, "names one input twice"),
        ([("a", "int64")], True, "is int64, but in the model it is float32 [?, 2]"),
        ([("a", "", (None, 3))], True, "is float32 [?, 3], but"),
        ([("a", "", (None,))], True, "is float32 [?], but"),
    ],
)
def test_declared_tensors_are_matched_or_refused(declared, by_position, outcome):
    own = [Port(name, "float32", (None, 2)) for name in "ab"]
    try:
        found = " ".join(match([Declared(*each) for each in declared], own, "input", by_position))
    except ServingError as error:
        found = error.message
    assert outcome in found


def test_a_model_is_found_among_other_files_whatever_its_name(tmp_path):
    for name, data in {"labels.txt": b"cat", "._a.onnx": b"", "b.onnx.data": b"\x08\x09:"}.items():
        (tmp_path / name).write_bytes(data)
    torch.save({}, tmp_path / "optimizer.pt")
    (tmp_path / "net.bin").write_bytes(b"\x08\x09\x12\x07pytorch")
    assert find_model(tmp_path).path.name == "net.bin"
    (tmp_path / "net.bin").unlink()
    (tmp_path / "model.savedmodel").mkdir()
    (tmp_path / "model.savedmodel/saved_model.pb").touch()
    assert find_model(tmp_path).path == tmp_path / "model.savedmodel/saved_model.pb"
    with pytest.raises(ServingError, match="absent does not exist"):
        find_model(tmp_path, "absent")
    with pytest.raises(ServingError, match="is in no format"):
        find_model(tmp_path, "labels.txt")


def test_tflite_with_and_without_a_signature(tmp_path, start_server, tfs):
    tf, module = tfs.tf, tfs.tf.Module()
    specs = [tf.TensorSpec([None, 2], tf.float32, "x"), tf.TensorSpec([None], tf.string, "word")]
    module.run = tf.function(lambda x, word: {"y": x * 2, "same": tf.gather(word, [0])}, specs)
    convert = tf.lite.TFLiteConverter.from_concrete_functions
    for folder in ("m/1", "m/2", "bare"):
        (tmp_path / folder).mkdir(parents=True)
    whole = convert([module.run.get_concrete_function()], module).convert()
    (tmp_path / "m/1/detector").write_bytes(whole)
    (tmp_path / "m/2/model.tflite").write_bytes(whole[: len(whole) // 2])
    server = start_server({"m": tmp_path / "m"})
    assert server.failure("m", 2)[0] == "DATA_LOSS"
    for rows in (1, 3):
        body = {"inputs": {"x": [[1, 2]] * rows, "word": ["é"] * rows}}
        assert server.json("m:predict", body)[1] == {
            "outputs": {"y": [[2, 4]] * rows, "same": ["é"]}
        }
    assert server.json("m:predict", {"inputs": {"x": [[1, 2]], "word": []}})[0] == 400
    assert server.json("m:predict", body)[0] == 200

    negate = tf.function(lambda x: -x, specs[:1]).get_concrete_function()
    (tmp_path / "bare/model.tflite").write_bytes(convert([negate]).convert())
    bare = tflite.load(tmp_path / "bare", HERE)
    names = bare.interface.signature("serving_default").output_names
    (y,) = bare.predict("serving_default", {"x": np.ones((3, 2), "f")}, names).values()
    assert y.tolist() == [[-1, -1]] * 3

    from ai_edge_litert import schema_py_generated as lite
    from flatbuffers import Builder, flexbuffers

    model = lite.ModelT.InitFromPackedBuf((tmp_path / "bare/model.tflite").read_bytes())
    named = message_class("tensorflow.SignatureDef")(
        inputs={"a": {"name": "x:0"}}, outputs={"b": {"name": names[0]}}
    )
    data = flexbuffers.Dumps({"serving_default": named.SerializeToString().decode()})
    model.buffers.append(buffer := lite.BufferT())
    model.metadata.append(entry := lite.MetadataT())
    buffer.data, entry.name = list(data), "signature_defs_metadata"
    entry.buffer, builder = len(model.buffers) - 1, Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (tmp_path / "m/2/model.tflite").write_bytes(builder.Output())
    older = start_server({"m": tmp_path / "m"})
    assert older.json("m:predict", {"inputs": {"a": [3]}})[1] == {"outputs": [-3]}


WRAPPER = """
void check_input_0() { a_expected_dtype = aoti_torch_dtype_float32();
    if (a_size[0] < 2) {} if (a_size[0] > 9) {} if (3 != a_size[1]) {}
}
void check_input_1() { b_expected_dtype = aoti_torch_dtype_int64(); if (b_size[0] < 2) {}
}
"""


@pytest.mark.parametrize(
    ("second", "taken", "refused"),
    [("s1", [1, 9], [0, 10]), ("2L*s1", [2, 18], [3, 20]), (None, [1, 9], [0, 10])],
)
def test_compiled_code_gets_only_the_sizes_that_it_was_compiled_for(second, taken, refused):
    related = f"assert_size_stride(a, {{s1, 3L}}); assert_size_stride(b, {{{second}, }});"
    (_, a), (_, b) = aotinductor.read_inputs(WRAPPER + related * bool(second))
    step = 2 if second == "2L*s1" else 1
    assert all(aotinductor.fits([(n // step, 3), (n,)], [a, b]) for n in taken)
    assert not any(aotinductor.fits([(n // step, 3), (n,)], [a, b]) for n in refused)
    assert not aotinductor.fits([(2, 3), (5,)], [a, b])
    assert not aotinductor.fits([(2, 4), (2 * step,)], [a, b])


@pytest.mark.big
@pytest.mark.skipif(not shutil.which("g++"), reason="AOTInductor needs a C++ compiler")
def test_an_aotinductor_package(tmp_path, start_server):
    class Model(Scorer):
        def forward(self, x, *, ids):
            return {"y": self.table(ids) * x, "next": ids + 1}

    free = [{0: torch.export.Dim("rows", max=9)}] * 2
    example = (torch.ones(2, 3),), {"ids": torch.tensor([1, 2])}
    exported = torch.export.export(Model(), *example, dynamic_shapes=free)
    (tmp_path / "1").mkdir()
    torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "1/model.pt2"))
    server = start_server({"m": tmp_path})
    row = {"input_0": [1, 2, 3], "ids": 2}
    for rows in (1, 9):
        reply = server.json("m:predict", {"instances": [row] * rows})
        assert reply == (200, {"predictions": [{"y": [2, 4, 6], "next": 3}] * rows})
    assert server.json("m:predict", {"instances": [row] * 10})[0] == 400
    assert server.json("m:predict", {"instances": [row | {"ids": 5}]})[0] == 400
    assert server.json("m:predict", {"inputs": {"input_0": [[1, 2, 3]] * 2, "ids": [1]}})[0] == 400
    assert [port["datatype"] for port in server.json("/v2/models/m")[1]["outputs"]] == [
        "FP32",
        "INT64",
    ]
