"""Answer one HTTP request."""

import asyncio
import json
import logging

from aiohttp import web

from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.rest.body import TooLargeError, read_body
from outsize.serve.rest.decoding import decode_request
from outsize.serve.rest.describing import describe_metadata, describe_status
from outsize.serve.rest.encoding import encode_reply
from outsize.serve.rest.routes import parse_route
from outsize.serve.service import ModelSpec, Service
from outsize.serve.settings import Settings

log = logging.getLogger(__name__)

_HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.ABORTED: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}

# Up to these sizes, about a millisecond's work, a codec runs on the event loop itself.
_INLINE_BYTES = 32 << 10
_INLINE_VALUES = 1024


async def answer(request: web.BaseRequest, service: Service, settings: Settings) -> web.Response:
    """Every failure becomes a JSON reply."""
    try:
        async with asyncio.timeout(settings.request_seconds):
            return _reply(200, await _dispatch(request, service, settings))
    except TooLargeError as error:
        return _failure(413, error.message)
    except ServingError as error:
        return _failure(_HTTP_STATUS.get(error.code, 500), error.message)
    except TimeoutError:
        waited_for = "the model" if request.content.is_eof() else "the rest of the request body"
        return _failure(
            _HTTP_STATUS[Code.DEADLINE_EXCEEDED],
            f"gave up after {settings.request_seconds:g} s of waiting for {waited_for}.",
        )
    except Exception:
        log.exception("failed to answer %s", quoted(request.path))
        return _failure(500, "the server failed unexpectedly. Its log has the cause.")


async def _dispatch(request: web.BaseRequest, service: Service, settings: Settings) -> bytes:
    action, spec = parse_route(request.method, request.rel_url.raw_path)
    if action == "predict":
        return await _predict(await read_body(request, settings.max_body_bytes), service, spec)
    if action == "status":
        return json.dumps(describe_status(service.status(spec)), indent=1).encode()
    with service.lease(spec) as worker:
        if action == "metadata":
            return json.dumps(describe_metadata(spec.name, worker), indent=1).encode()
    raise invalid(f"model {quoted(spec.name)} has no {action} signature. Use :predict.")


async def _predict(body: bytes, service: Service, spec: ModelSpec) -> bytes:
    with service.lease(spec) as worker:
        if len(body) <= _INLINE_BYTES:
            request = decode_request(body, worker)
        else:
            request = await asyncio.to_thread(decode_request, body, worker)
        outputs = await worker.predict(request.signature, request.inputs)
    if sum(array.size for array in outputs.values()) <= _INLINE_VALUES:
        return encode_reply(outputs, request.by_row)
    return await asyncio.to_thread(encode_reply, outputs, request.by_row)


def _failure(status: int, message: str) -> web.Response:
    return _reply(status, json.dumps({"error": message}).encode())


def _reply(status: int, body: bytes) -> web.Response:
    return web.Response(status=status, body=body + b"\n", content_type="application/json")
