"""The REST routes: the handlers of both APIs, and the router that picks one."""

import dataclasses
import functools
import math
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from outsize.serve.access import check_token
from outsize.serve.call import Call
from outsize.serve.codecs import (
    LIGHT_BINARY_BYTES,
    LIGHT_BINARY_VALUES,
    LIGHT_JSON_BYTES,
    LIGHT_JSON_VALUES,
    count_values,
    examples,
    inference,
    predict_json,
)
from outsize.serve.codecs.inference import to_spec
from outsize.serve.codecs.json_arrays import parse_json
from outsize.serve.codes import Code, ServingError, explained, invalid, quoted
from outsize.serve.descriptions import (
    SERVER_METADATA,
    config_as_json,
    describe_config,
    describe_inference_model,
    describe_models,
    describe_repository,
    describe_signatures,
    describe_status,
)
from outsize.serve.repository import check_load_parameters
from outsize.serve.rest.messages import Reply, Request, answer, failure, json_reply
from outsize.serve.servable import DEFAULT_SIGNATURE, ModelSpec
from outsize.serve.service import AsleepError, Service

# TensorFlow Serving's REST API.


async def predict(call: Call, spec: ModelSpec, request: Request) -> Reply:
    version = call.lease(spec, "predict")
    signature, inputs, by_row = await call.decode(
        len(request.body) > LIGHT_JSON_BYTES,
        predict_json.decode_request,
        *(request.body, version.interface, call.service.settings.limits.json_depth),
    )
    outputs = await call.predict(signature, inputs)
    del inputs  # The reply may need the room.
    heavy = count_values(outputs) > LIGHT_JSON_VALUES
    return answer(await call.run(heavy, predict_json.encode_reply, outputs, by_row), version.number)


async def classify(call: Call, spec: ModelSpec, request: Request) -> Reply:
    return await _run_examples(call, spec, request.body, examples.CLASSIFY)


async def regress(call: Call, spec: ModelSpec, request: Request) -> Reply:
    return await _run_examples(call, spec, request.body, examples.REGRESS)


async def status(call: Call, spec: ModelSpec, request: Request) -> Reply:
    described = describe_status(call.service.status(spec))
    # KServe's client, which is built on httpx, reads these on the same route. TensorFlow Serving's
    # clients may parse the reply as a protobuf message, which allows no other key.
    if request.headers.get(b"user-agent", b"").startswith(b"python-httpx"):
        described |= {"name": spec.name, "ready": call.service.is_ready(spec)}
    return json_reply(described)


async def alive(*_: object) -> Reply:
    """KServe's liveness check."""
    return json_reply({"status": "alive"})


async def metadata(call: Call, spec: ModelSpec, _: Request) -> Reply:
    version = call.service.find(spec)
    return json_reply(
        {
            "model_spec": {"name": spec.name, "signature_name": "", "version": str(version.number)},
            "metadata": {"signature_def": describe_signatures(version.interface)},
        }
    )


async def models(call: Call, *_: object) -> Reply:
    return json_reply(describe_models(call.service))


async def _run_examples(call: Call, spec: ModelSpec, body: bytes, method: str) -> Reply:
    version = call.lease(spec, examples.verb(method))
    settings = call.service.settings
    task, inputs = await call.decode(
        len(body) > LIGHT_JSON_BYTES // 8,
        examples.decode_json,
        *(body, method, settings.limits.json_depth),
    )
    examples.check_task(task, version.interface, settings.check_methods)
    outputs = await call.predict(task.signature, inputs)
    heavy, rows = count_values(outputs) > LIGHT_JSON_VALUES, examples.count_examples(inputs)
    return answer(
        await call.run(heavy, examples.encode_json, method, outputs, rows), version.number
    )


# The Open Inference Protocol over REST.

_BINARY_HEADERS = (
    b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
)


async def infer(call: Call, spec: ModelSpec, request: Request) -> Reply:
    version, json_bytes = call.lease(spec, "infer"), _json_bytes(request)
    asked = await call.decode(
        json_bytes > LIGHT_JSON_BYTES or len(request.body) > LIGHT_BINARY_BYTES,
        inference.decode_json,
        *(request.body, json_bytes, call.service.settings.limits.json_depth),
    )
    outputs = await call.predict(DEFAULT_SIGNATURE, asked.inputs, tuple(asked.outputs))
    if heavy := count_values(outputs) > LIGHT_BINARY_VALUES:
        asked = asked._replace(inputs={})
    text, binaries = await call.run(
        heavy, inference.encode_json, outputs, spec.name, version.number, asked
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


async def model_config(call: Call, spec: ModelSpec, _: Request) -> Reply:
    return json_reply(config_as_json(describe_config(call.service, spec)))


async def index(call: Call, _: ModelSpec, request: Request) -> Reply:
    return json_reply(describe_repository(call.service, _option(call, request, "ready", bool)))


async def load(call: Call, spec: ModelSpec, request: Request) -> Reply:
    _check_origin(request)
    check_load_parameters(_option(call, request, "parameters", dict))
    await call.service.load(spec.name)
    return json_reply({})


async def unload(call: Call, spec: ModelSpec, request: Request) -> Reply:
    _check_origin(request)
    await call.service.unload(spec.name)
    return json_reply({})


def _check_origin(request: Request) -> None:
    """Any page can make a browser send a POST, even to this machine. None can send gRPC."""
    if b"origin" in request.headers:
        raise ServingError(Code.PERMISSION_DENIED, "a web page may not load or unload a model.")


def _option(call: Call, request: Request, key: str, kind: type) -> Any:
    """From a body that may be absent."""
    if len(request.body) > LIGHT_JSON_BYTES:
        raise invalid(f"this call takes at most {LIGHT_JSON_BYTES:,} bytes, and no model's files.")
    options = parse_json(request.body.strip() or b"{}", call.service.settings.limits.json_depth)
    if not isinstance(options, dict) or not isinstance(options.get(key) or kind(), kind):
        raise invalid(f'the body must be an object, in which "{key}" is a {kind.__name__}.')
    return options.get(key) or kind()


def _json_bytes(request: Request) -> int:
    if (text := request.headers.get(b"inference-header-content-length")) is None:
        return len(request.body)
    if not (text.strip().isdigit() and len(text) < 20 and int(text) <= len(request.body)):
        raise invalid("Inference-Header-Content-Length must be a number of bytes within the body.")
    return int(text)


# From a method and a path to a handler, under the token and the deadline.

Handler = Callable[[Call, ModelSpec, Request], Awaitable[Reply]]

_V1 = (
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/:]+))?"
)
_V2 = r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", f"{_V1}:predict", predict),
    ("POST", f"{_V1}:classify", classify),
    ("POST", f"{_V1}:regress", regress),
    ("GET", _V1, status),
    ("GET", f"{_V1}/metadata", metadata),
    ("GET", "/v1/models/?", models),
    ("POST", f"{_V2}/infer", infer),
    ("GET", _V2, model_metadata),
    ("GET", f"{_V2}/ready", model_ready),
    ("GET", "/v2/?", server_metadata),
    ("GET", "/v2/health/live", live),
    ("GET", "/v2/health/ready", ready),
    ("GET", f"{_V2}/config", model_config),
    ("POST", "/v2/repository/index", index),
    ("POST", "/v2/repository/models/(?P<name>[^/]+)/load", load),
    ("POST", "/v2/repository/models/(?P<name>[^/]+)/unload", unload),
]
# A probe has no token, and a browser sends none when it asks for permission. Neither has a body,
# which would take room from the clients that have the token.
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
_USAGE = (
    "GET /v1/models lists the models. For M = /v1/models/NAME there are GET M, GET M/metadata and "
    "POST M:predict. The Open Inference Protocol is under /v2."
)
_CACHED_PATH_LENGTH = 256
_CORS = (
    b"Access-Control-Allow-Origin: *\r\nAccess-Control-Allow-Methods: GET, POST\r\n"
    b"Access-Control-Allow-Headers: Authorization, Content-Encoding, Content-Type\r\n"
)


class Router:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._network = service.settings.network
        self.headers = _CORS if self._network.cors else b""
        """For every reply."""
        self._routes = list(_ROUTES)
        if self._network.metrics_path:
            self._routes.append(("GET", re.escape(self._network.metrics_path), _metrics))
        if self._network.metrics_path != "/":
            self._routes.append(("GET", "/", alive))
        if self._network.cors:
            self._routes.append(("OPTIONS", ".*", _permit))
        self._open_paths = {*_OPEN_PATHS, "/"} - {self._network.metrics_path}
        self.visits = service.visits
        self._cached_route = functools.lru_cache(1024)(self._route)

    def screen(self, request: Request) -> None:
        """Sees a request before its body is read, and may raise `ServingError`."""
        if self._network.token is None:
            return
        is_open = request.path in self._open_paths or request.method == "OPTIONS"
        if not is_open or _has_body(request):
            check_token(self._network.token, request.headers.get(b"authorization", b""))

    async def answer(self, request: Request) -> Reply:
        """Every failure becomes a JSON reply."""
        route = self._cached_route if len(request.path) <= _CACHED_PATH_LENGTH else self._route
        try:
            handler, spec = route(request.method, request.path)
            seconds = math.inf if handler is load else self._network.rest_seconds
            with Call(self._service, "REST", len(request.body), seconds) as call:
                if self.visits is not None:
                    request.work = call.work
                if b"content-encoding" in request.headers:
                    request = await self._decompressed(call, request)
                try:
                    return await handler(call, spec, request)
                except AsleepError as asleep:
                    await call.wake(asleep.model)
                return await handler(call, spec, request)
        except Exception as error:
            return failure(explained(error))

    def _route(self, method: str, path: str) -> tuple[Handler, ModelSpec]:
        for allowed, pattern, handler in self._routes:
            if allowed == method.replace("HEAD", "GET") and (found := re.fullmatch(pattern, path)):
                parts = {key: unquote(text) for key, text in found.groupdict("").items()}
                spec = to_spec(parts.get("name", ""), parts.get("version", ""))
                return handler, spec._replace(label=parts.get("label") or spec.label)
        message = f"there is no route for {method} {quoted(path)}. {_USAGE}"
        raise invalid(message) if path.startswith("/v1/") else ServingError(Code.NOT_FOUND, message)

    async def _decompressed(self, call: Call, request: Request) -> Request:
        coding = request.headers[b"content-encoding"].decode(errors="replace").strip().lower()
        if coding in ("", "identity"):
            return request
        if coding not in ("gzip", "deflate"):
            raise invalid(f"Content-Encoding {quoted(coding)} is not supported. Use gzip or none.")
        limit = self._service.settings.limits.body_bytes
        return dataclasses.replace(request, body=await call.decompress(request.body, limit))


def _has_body(request: Request) -> bool:
    length = request.headers.get(b"content-length", b"")
    return bool(length.strip(b"0 \t")) or b"transfer-encoding" in request.headers


async def _metrics(call: Call, *_: object) -> Reply:
    content_type = f"Content-Type: {CONTENT_TYPE_PLAIN_0_0_4}\r\n"
    return Reply(await call.service.metrics(), headers=content_type.encode())


async def _permit(*_: object) -> Reply:
    return Reply(b"", headers=b"")
