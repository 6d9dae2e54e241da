"""The Open Inference Protocol over REST."""

from outsize.serve.call import Call
from outsize.serve.codecs import (
    LIGHT_BINARY_BYTES,
    LIGHT_BINARY_VALUES,
    LIGHT_JSON_BYTES,
    count_values,
    inference_json,
)
from outsize.serve.codes import invalid
from outsize.serve.descriptions import (
    SERVER_METADATA,
    describe_inference_model,
    describe_repository,
)
from outsize.serve.rest.messages import Reply, Request, json_reply
from outsize.serve.servable import DEFAULT_SIGNATURE, ModelSpec

_BINARY_HEADERS = (
    b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
)


async def infer(call: Call, spec: ModelSpec, request: Request) -> Reply:
    version, json_bytes = call.lease(spec, "infer"), _json_bytes(request)
    asked = await call.decode(
        json_bytes > LIGHT_JSON_BYTES or len(request.body) > LIGHT_BINARY_BYTES,
        inference_json.decode_request,
        *(request.body, json_bytes, call.service.settings.limits.json_depth),
    )
    outputs = await version.scheduler.predict(DEFAULT_SIGNATURE, asked.inputs, tuple(asked.outputs))
    if heavy := count_values(outputs) > LIGHT_BINARY_VALUES:
        asked = asked._replace(inputs={})
    text, binaries = await call.run(
        heavy, inference_json.encode_reply, outputs, spec.name, version.number, asked
    )
    if binaries:
        return Reply(b"".join([text, *binaries]), headers=_BINARY_HEADERS % len(text))
    return Reply(text)


async def model_metadata(call: Call, spec: ModelSpec, _: Request) -> Reply:
    return json_reply(describe_inference_model(call.service, spec))


async def model_ready(call: Call, spec: ModelSpec, _: Request) -> Reply:
    is_ready = call.service.is_ready(spec)
    return json_reply({"name": spec.name, "ready": is_ready}, 200 if is_ready else 400)


async def server_metadata(*_: object) -> Reply:
    return json_reply(SERVER_METADATA)


async def live(*_: object) -> Reply:
    return json_reply({"live": True})


async def ready(call: Call, *_: object) -> Reply:
    is_ready = call.service.is_ready()
    return json_reply({"ready": is_ready}, 200 if is_ready else 400)


async def index(call: Call, *_: object) -> Reply:
    return json_reply(describe_repository(call.service))


def _json_bytes(request: Request) -> int:
    if (text := request.headers.get(b"inference-header-content-length")) is None:
        return len(request.body)
    if not (text.strip().isdigit() and len(text) < 20 and int(text) <= len(request.body)):
        raise invalid("Inference-Header-Content-Length must be a number of bytes within the body.")
    return int(text)
