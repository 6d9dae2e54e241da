"""From a method and a path to a handler, under the token and the deadline."""

import dataclasses
import functools
import re
from collections.abc import Awaitable, Callable
from urllib.parse import unquote

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from outsize.serve.access import check_token
from outsize.serve.call import Call
from outsize.serve.codecs.inference import to_spec
from outsize.serve.codes import Code, ServingError, explained, invalid, quoted
from outsize.serve.rest import inference, tensorflow
from outsize.serve.rest.messages import Reply, Request, failure
from outsize.serve.servable import ModelSpec
from outsize.serve.service import Service

Handler = Callable[[Call, ModelSpec, Request], Awaitable[Reply]]

_V1 = (
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/:]+))?"
)
_V2 = r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", f"{_V1}:predict", tensorflow.predict),
    ("POST", f"{_V1}:classify", tensorflow.classify),
    ("POST", f"{_V1}:regress", tensorflow.regress),
    ("GET", _V1, tensorflow.status),
    ("GET", f"{_V1}/metadata", tensorflow.metadata),
    ("GET", "/v1/models/?", tensorflow.models),
    ("POST", f"{_V2}/infer", inference.infer),
    ("GET", _V2, inference.model_metadata),
    ("GET", f"{_V2}/ready", inference.model_ready),
    ("GET", "/v2/?", inference.server_metadata),
    ("GET", "/v2/health/live", inference.live),
    ("GET", "/v2/health/ready", inference.ready),
    ("POST", "/v2/repository/index", inference.index),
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
        if self._network.cors:
            self._routes.append(("OPTIONS", ".*", _permit))
        self._cached_route = functools.lru_cache(1024)(self._route)

    def screen(self, request: Request) -> None:
        """Sees a request before its body is read, and may raise `ServingError`."""
        if self._network.token is None:
            return
        is_open = request.path in _OPEN_PATHS or request.method == "OPTIONS"
        if not is_open or _has_body(request):
            check_token(self._network.token, request.headers.get(b"authorization", b""))

    async def answer(self, request: Request) -> Reply:
        """Every failure becomes a JSON reply."""
        route = self._cached_route if len(request.path) <= _CACHED_PATH_LENGTH else self._route
        try:
            handler, spec = route(request.method, request.path)
            with Call(self._service, "REST", len(request.body), self._network.rest_seconds) as call:
                if b"content-encoding" in request.headers:
                    request = await self._decompressed(call, request)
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
    return Reply(call.service.metrics(), headers=content_type.encode())


async def _permit(*_: object) -> Reply:
    return Reply(b"", headers=b"")
