"""The Open Inference Protocol, with Triton's clients."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from outsize import __version__, bundles
from outsize.feed.encoding import Encoding

ENCODING = Encoding(("user",), ("price",))
INPUTS = {
    "x": np.float32([[0.1, np.nan], [3, 4]]),
    "half": np.float16([1.5, 2]),
    "count": np.uint8([1, 254]),
    "flag": np.array([True, False]),
}
OUTPUTS = {"x": INPUTS["x"] * 2, "half": -INPUTS["half"], "count": INPUTS["count"] + 1}
OUTPUTS["flag"] = ~INPUTS["flag"]


class Mixed(torch.nn.Module):
    def forward(self, x, half, count, flag):
        return {"x": x * 2, "half": -half, "count": count + 1, "flag": ~flag}


class Keys(torch.nn.Module):
    def forward(self, categorical, numeric):
        return categorical[:, 0], numeric[:, 0].bfloat16()


@pytest.fixture(scope="module")
def server(tmp_path_factory, new_server):
    base = tmp_path_factory.mktemp("models")
    bundles.save(Mixed(), tuple(map(torch.from_numpy, INPUTS.values())), base / "mixed")
    raw = ENCODING.encode({"user": [1], "price": [3]})
    bundles.save(Keys(), tuple(raw.values()), base / "raw", encoding=ENCODING)
    with new_server({path.name: path for path in base.iterdir()}) as server:
        yield server


@pytest.fixture(params=["grpc", "binary", "json"])
def triton(request, server):
    """A client, with a method `ask` that takes arrays."""
    module = tritonclient.grpc if request.param == "grpc" else tritonclient.http
    options = {"binary_data": False} if request.param == "json" else {}

    def ask(model, arrays, wanted=(), **more):
        inputs = []
        for name, array in arrays.items():
            inputs.append(module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            inputs[-1].set_data_from_numpy(array, **options)
        outputs = [module.InferRequestedOutput(name, **options) for name in wanted]
        return client.infer(model, inputs, outputs=outputs or None, **more)

    client = module.InferenceServerClient(server.target if request.param == "grpc" else server.url)
    client.ask, client.as_json = ask, {"as_json": True} if request.param == "grpc" else {}
    with contextlib.closing(client):
        yield client


def test_health_and_metadata(triton):
    assert (triton.is_server_live(), triton.is_server_ready()) == (True, True)
    assert [triton.is_model_ready("mixed", version) for version in ("", "1", "2")] == [1, 1, 0]
    assert triton.get_server_metadata(**triton.as_json) == {
        "name": "outsize",
        "version": __version__,
        "extensions": ["binary_tensor_data", "model_configuration", "model_repository"],
    }
    metadata = triton.get_model_metadata("mixed", **triton.as_json)
    assert (metadata["versions"], metadata["platform"]) == (["1"], "outsize_bundle")
    x = metadata["inputs"][0]
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 2])
    index = triton.get_model_repository_index(**triton.as_json)
    listed = {(m["name"], m["state"]) for m in (index["models"] if triton.as_json else index)}
    assert listed == {("mixed", "READY"), ("raw", "READY")}


@pytest.mark.parametrize("rows", [2, 40_000])
def test_infer(triton, rows):
    inputs = {name: array.repeat(rows // 2, 0) for name, array in INPUTS.items()}
    result = triton.ask("mixed", inputs, OUTPUTS, model_version="1", request_id="é1")
    for name, array in OUTPUTS.items():
        np.testing.assert_array_equal(
            result.as_numpy(name), array.repeat(rows // 2, 0), strict=True
        )
    reply = result.get_response(**triton.as_json)
    assert (reply["model_name"], reply["model_version"], reply["id"]) == ("mixed", "1", "é1")


def test_only_the_outputs_asked_for_come_back(triton):
    assert triton.ask("mixed", INPUTS, ["flag"]).as_numpy("x") is None
    assert triton.ask("mixed", INPUTS).as_numpy("x") is not None


def test_raw_columns_take_text_or_numbers(triton):
    key = ENCODING.encode({"user": ["42"], "price": [0]})["categorical"].item()
    for user in (np.array([b"42"], object), np.int64([42]), np.float32([42])):
        result = triton.ask("raw", {"user": user, "price": np.float64([1.5])})
        assert result.as_numpy("output_0").tolist() == [key]
        assert result.as_numpy("output_1").tolist() == [ml_dtypes.bfloat16(1.5)]


def test_a_mistake_reaches_the_client(triton):
    with pytest.raises(InferenceServerException, match='no model "other"'):
        triton.ask("other", INPUTS)
    with pytest.raises(InferenceServerException, match=r"float64 \[2, 2\], but the model takes"):
        triton.ask("mixed", INPUTS | {"x": np.ones((2, 2))})


def test_typed_contents_are_answered_in_kind(stage, refused):
    stage.write(1, 2)
    stub = service_pb2_grpc.GRPCInferenceServiceStub(stage.start().channel)
    x = {"name": "x", "datatype": "INT64", "shape": [2], "contents": {"int64_contents": [1, 2]}}
    request = service_pb2.ModelInferRequest(model_name="m", inputs=[x])
    assert stub.ModelInfer(request, 60).outputs[0].contents.int64_contents == [2, 4]
    request.raw_input_contents.append(bytes(16))
    assert "both raw and typed" in refused(stub.ModelInfer, request)[1]


def test_json_may_be_nested_or_compressed_and_must_fill_its_shape(stage):
    stage.write(1, 2)
    server = stage.start()

    def infer(**changes):
        x = {"name": "x", "datatype": "INT64", "shape": [2, 1], "data": [[1], [2]]} | changes
        return server.json("/v2/models/m/infer", {"inputs": [x]})

    outputs = [{"name": "x", "datatype": "INT64", "shape": [2, 1], "data": [2, 4]}]
    assert infer() == (200, {"model_name": "m", "model_version": "1", "outputs": outputs})
    assert infer(shape=[3]) == (400, {"error": 'input "x" has 2 values, but its shape takes 3.'})
    for changes in ({"shape": [-1]}, {"shape": [2.0]}, {"datatype": "int64"}, {"data": None}):
        assert infer(**changes)[0] == 400
    x = tritonclient.http.InferInput("x", [1], "INT64").set_data_from_numpy(np.array([4]))
    with contextlib.closing(tritonclient.http.InferenceServerClient(server.url)) as client:
        for algorithm in ("gzip", "deflate"):
            result = client.infer("m", [x], request_compression_algorithm=algorithm)
            assert result.as_numpy("x").tolist() == [8]
