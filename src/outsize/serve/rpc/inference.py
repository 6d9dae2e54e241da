"""The Open Inference Protocol over gRPC."""

from outsize.serve.codecs import (
    LIGHT_BINARY_BYTES,
    LIGHT_BINARY_VALUES,
    count_values,
    inference_proto,
)
from outsize.serve.codecs.inference import to_spec
from outsize.serve.descriptions import (
    SERVER_METADATA,
    describe_inference_model,
    describe_repository,
)
from outsize.serve.rpc import Handler
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import DEFAULT_SIGNATURE, ModelSpec
from outsize.serve.service import Call


async def _infer(call: Call, data: bytes) -> bytes:
    codecs, limit = call.service.codecs, call.service.settings.limits.body_bytes
    heavy = len(data) > LIGHT_BINARY_BYTES
    spec, asked = await codecs.run(heavy, inference_proto.decode_request, data, limit)
    version = call.lease(spec, "infer")
    outputs = await version.scheduler.predict(DEFAULT_SIGNATURE, asked.inputs, tuple(asked.outputs))
    return await codecs.run(
        count_values(outputs) > LIGHT_BINARY_VALUES,
        inference_proto.encode_reply,
        *(outputs, spec.name, version.number, asked._replace(inputs={})),
    )


async def _live(call: Call, data: bytes) -> bytes:
    return _message("Verdict", yes=True)


async def _ready(call: Call, data: bytes) -> bytes:
    return _message("Verdict", yes=call.service.is_ready())


async def _model_ready(call: Call, data: bytes) -> bytes:
    return _message("Verdict", yes=call.service.is_ready(_spec(data)))


async def _server_metadata(call: Call, data: bytes) -> bytes:
    return _message("ServerMetadataResponse", **SERVER_METADATA)


async def _model_metadata(call: Call, data: bytes) -> bytes:
    return _message("ModelMetadataResponse", **describe_inference_model(call.service, _spec(data)))


async def _index(call: Call, data: bytes) -> bytes:
    return _message("RepositoryIndexResponse", models=describe_repository(call.service))


def _spec(data: bytes) -> ModelSpec:
    request = parse("inference.ModelRequest", data)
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
        "RepositoryIndex": _index,
    }
}
