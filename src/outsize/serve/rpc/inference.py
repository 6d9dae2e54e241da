"""The Open Inference Protocol over gRPC."""

from outsize.serve.call import Call
from outsize.serve.codecs import LIGHT_BINARY_BYTES, LIGHT_BINARY_VALUES, count_values, inference
from outsize.serve.codecs.inference import to_spec
from outsize.serve.descriptions import (
    SERVER_METADATA,
    describe_config,
    describe_inference_model,
    describe_repository,
)
from outsize.serve.repository import check_load_parameters
from outsize.serve.rpc import Handler
from outsize.serve.rpc.wire import peek_name
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import DEFAULT_SIGNATURE, ModelSpec


async def _infer(call: Call, data: bytes) -> bytes:
    call.peek = lambda: peek_name(data, 1)
    heavy = len(data) > LIGHT_BINARY_BYTES
    spec, asked = await call.decode(heavy, inference.decode_proto, data)
    version = call.lease(spec, "infer")
    outputs = await call.predict(DEFAULT_SIGNATURE, asked.inputs, tuple(asked.outputs))
    if heavy := count_values(outputs) > LIGHT_BINARY_VALUES:
        asked = asked._replace(inputs={})
    return await call.run(heavy, inference.encode_proto, outputs, spec.name, version.number, asked)


async def _live(call: Call, data: bytes) -> bytes:
    return _message("ServerLiveResponse", live=True)


async def _ready(call: Call, data: bytes) -> bytes:
    return _message("ServerReadyResponse", ready=call.service.is_ready())


async def _model_ready(call: Call, data: bytes) -> bytes:
    return _message("ModelReadyResponse", ready=call.service.is_ready(_spec(data)))


async def _server_metadata(call: Call, data: bytes) -> bytes:
    return _message("ServerMetadataResponse", **SERVER_METADATA)


async def _model_metadata(call: Call, data: bytes) -> bytes:
    return _message("ModelMetadataResponse", **describe_inference_model(call.service, _spec(data)))


async def _index(call: Call, data: bytes) -> bytes:
    only_ready = parse("inference.RepositoryIndexRequest", data).ready
    return _message("RepositoryIndexResponse", models=describe_repository(call.service, only_ready))


async def _model_config(call: Call, data: bytes) -> bytes:
    return _message("ModelConfigResponse", config=describe_config(call.service, _spec(data)))


async def _load(call: Call, data: bytes) -> bytes:
    request = parse("inference.RepositoryModelRequest", data)
    check_load_parameters(request.parameters)
    await call.service.load(request.model_name)
    return b""


async def _unload(call: Call, data: bytes) -> bytes:
    await call.service.unload(parse("inference.RepositoryModelRequest", data).model_name)
    return b""


def _spec(data: bytes) -> ModelSpec:
    """The requests that name a model have the same fields."""
    request = parse("inference.ModelReadyRequest", data)
    return to_spec(request.name, request.version)


def _message(kind: str, /, **fields: object) -> bytes:
    return bytes(message_class(f"inference.{kind}")(**fields).SerializeToString())


SERVICES: dict[str, dict[str, Handler]] = {
    "inference.GRPCInferenceService": {
        "ModelInfer": _infer,
        "ServerLive": _live,
        "ServerReady": _ready,
        "ModelReady": _model_ready,
        "ServerMetadata": _server_metadata,
        "ModelMetadata": _model_metadata,
        "ModelConfig": _model_config,
        "RepositoryIndex": _index,
        "RepositoryModelLoad": _load,
        "RepositoryModelUnload": _unload,
    }
}
