"""What clients ask before they send a request: gRPC's reflection, and KServe's v1 checks."""

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from outsize.serve.rpc import listener


def test_a_client_with_no_proto_files_can_call_every_service(stage):
    def call(name, request):
        method = pool.FindServiceByName(name.partition("/")[0]).methods_by_name[name.split("/")[1]]
        asked, answered = map(
            message_factory.GetMessageClass, (method.input_type, method.output_type)
        )
        data = json_format.ParseDict(request, asked()).SerializeToString()
        reply = server.channel.unary_unary(f"/{name}")(data, timeout=60)
        return json_format.MessageToDict(answered.FromString(reply))

    stage.write(1, 3)
    server = stage.start()
    database = ProtoReflectionDescriptorDatabase(server.channel)
    pool = descriptor_pool.DescriptorPool(database)
    services = [pool.FindServiceByName(name) for name in database.get_services()]
    methods = {f"/{s.full_name}/{m.name}".encode() for s in services for m in s.methods}
    assert methods - listener.reflection.PATHS == set(listener._METHODS)
    spec, x = {"modelSpec": {"name": "m"}}, {"x": {"dtype": "DT_INT64", "int64Val": [2]}}
    reply = call("tensorflow.serving.PredictionService/Predict", spec | {"inputs": x})
    assert reply["outputs"]["x"]["int64Val"] == ["6"]
    reply = call("tensorflow.serving.ModelService/GetModelStatus", spec)
    assert reply["modelVersionStatus"][0]["state"] == "AVAILABLE"
    assert call("inference.GRPCInferenceService/ServerLive", {}) == {"live": True}
    examples = pool.FindMessageTypeByName("tensorflow.serving.Input.Examples")
    assert examples.fields_by_name["examples"].message_type.full_name == "tensorflow.Example"


def test_reflection_needs_the_token_and_has_limits(start_server):
    def ask(*symbols, token="s3cret"):
        kind = reflection_pb2.ServerReflectionRequest
        questions = (kind(file_containing_symbol=symbol) for symbol in symbols)
        metadata = [("authorization", f"Bearer {token}")]
        return list(stub.ServerReflectionInfo(questions, timeout=60, metadata=metadata))

    server = start_server([], network={"token": b"s3cret"})
    stub = reflection_pb2_grpc.ServerReflectionStub(server.channel)
    replies = ask("absent", "grpc.health.v1.Health.Check", "a\0b")
    assert [reply.error_response.error_code for reply in replies] == [5, 0, 5]
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        ask("absent", token="wrong")
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        ask("a" * 5000)


def test_kserves_v1_checks(stage):
    stage.write(1, 1)
    stage.write(1, "broken", model="bad")
    server, kserve = stage.start("bad"), {"User-Agent": "python-httpx/0.28.1"}
    assert server.json("/") == (200, {"status": "alive"})
    assert [server.json(name, headers=kserve)[1]["ready"] for name in ("m", "bad")] == [True, False]
    assert list(server.json("m")[1]) == ["model_version_status"]
