"""TensorFlow Serving's PredictionService and ModelService."""

import functools

from google.protobuf import json_format

from outsize.serve.call import Call
from outsize.serve.codecs import (
    LIGHT_BINARY_BYTES,
    LIGHT_BINARY_VALUES,
    LIGHT_JSON_VALUES,
    count_values,
    examples,
    predict_proto,
)
from outsize.serve.codecs.predict_proto import Answerer, to_spec
from outsize.serve.codes import Code, ServingError, invalid
from outsize.serve.config import to_models
from outsize.serve.descriptions import describe_signatures
from outsize.serve.rpc import Handler
from outsize.serve.rpc.wire import peek_name
from outsize.serve.schema import message_class, parse
from outsize.serve.servable import ModelSpec
from outsize.serve.versions.version import Version

_PACKAGE = "tensorflow.serving"
_RELOAD_BYTES = 4 << 20


def _lease(call: Call, spec: ModelSpec, api: str) -> Version:
    try:
        return call.lease(spec, api)
    except ServingError as error:
        if error.code is not Code.NOT_FOUND:
            raise
        # Scripts that wait for TensorFlow Serving to start look for these words.
        raise ServingError(error.code, f"Servable not found for request: {error}") from None


async def _predict(call: Call, data: bytes) -> bytes:
    call.peek = lambda: peek_name(data, 2)
    settings, heavy = call.service.settings, len(data) > LIGHT_BINARY_BYTES
    asked = await call.decode(heavy, predict_proto.decode_request, data)
    version = _lease(call, asked.spec, "predict")
    outputs = await call.predict(asked.signature, asked.inputs, asked.outputs)
    answerer = Answerer(version.model, version.number, asked.signature)
    heavy, as_content = count_values(outputs) > LIGHT_BINARY_VALUES, settings.network.tensor_content
    return await call.run(heavy, predict_proto.encode_reply, outputs, answerer, as_content)


async def _run_examples(method: str | None, call: Call, data: bytes) -> bytes:
    call.peek = lambda: peek_name(data, 2 if method else 3)
    settings, heavy = call.service.settings, len(data) > LIGHT_BINARY_BYTES
    asked = await call.decode(heavy, examples.decode_proto, data, method)
    version = _lease(call, asked.spec, examples.verb(method) if method else "multi_inference")
    for task in asked.tasks:
        examples.check_task(task, version.interface, settings.check_methods)
    answers = [
        (
            task.method,
            Answerer(version.model, version.number, task.signature),
            await call.predict(task.signature, asked.inputs),
        )
        for task in asked.tasks
    ]
    heavy = sum(count_values(outputs) for *_, outputs in answers) > LIGHT_JSON_VALUES
    rows = examples.count_examples(asked.inputs)
    return await call.run(heavy, examples.encode_proto, answers, rows, method is None)


async def _metadata(call: Call, data: bytes) -> bytes:
    request = parse(f"{_PACKAGE}.GetModelMetadataRequest", data)
    if set(request.metadata_field) != {"signature_def"}:
        raise invalid('the metadata_field must be "signature_def".')
    version = call.service.find(to_spec(request.model_spec))
    reply = message_class(f"{_PACKAGE}.GetModelMetadataResponse")()
    Answerer(version.model, version.number, "").fill(reply.model_spec)
    signatures = message_class(f"{_PACKAGE}.SignatureDefMap")()
    json_format.ParseDict(describe_signatures(version.interface), signatures)
    reply.metadata["signature_def"].Pack(signatures)
    return bytes(reply.SerializeToString())


async def _status(call: Call, data: bytes) -> bytes:
    request = parse(f"{_PACKAGE}.GetModelStatusRequest", data)
    reply = message_class(f"{_PACKAGE}.GetModelStatusResponse")()
    for found in call.service.status(to_spec(request.model_spec)):
        status = {"error_code": found.code, "error_message": found.message}
        reply.model_version_status.add(version=found.version, state=found.state, status=status)
    return bytes(reply.SerializeToString())


async def _reload(call: Call, data: bytes) -> bytes:
    if len(data) > _RELOAD_BYTES:
        raise invalid(f"the config is over {_RELOAD_BYTES:,} bytes.")
    request = parse(f"{_PACKAGE}.ReloadConfigRequest", bytes(data))
    if failures := await call.service.reload(to_models(request.config, None)):
        raise failures[0]
    return bytes(message_class(f"{_PACKAGE}.ReloadConfigResponse")(status={}).SerializeToString())


SERVICES: dict[str, dict[str, Handler]] = {
    f"{_PACKAGE}.PredictionService": {
        "Predict": _predict,
        "Classify": functools.partial(_run_examples, examples.CLASSIFY),
        "Regress": functools.partial(_run_examples, examples.REGRESS),
        "MultiInference": functools.partial(_run_examples, None),
        "GetModelMetadata": _metadata,
    },
    f"{_PACKAGE}.ModelService": {"GetModelStatus": _status, "HandleReloadConfigRequest": _reload},
}
