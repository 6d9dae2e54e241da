"""An HTTP request, and the reply to it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from outsize.serve.codes import Code, ServingError, TooLargeError
from outsize.serve.records.visits import Work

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
_STATUS_LINES = {int(s): f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_STATUS_LINES[499] = b"HTTP/1.1 499 Client Closed Request\r\n"
_JSON = b"Content-Type: application/json\r\n"


@dataclass(slots=True)
class Request:
    method: str
    path: str
    """Still percent-encoded, and without the query."""
    headers: dict[bytes, bytes]
    """Names are in lower case."""
    keep_alive: bool
    body: bytes = b""
    work: Callable[[], Work] = Work
    """Says afterwards what a model did for it."""


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    headers: bytes = _JSON
    """Whole lines. Nothing that a client sent goes into them."""

    def head(self, more_headers: bytes) -> bytes:
        start = _STATUS_LINES[self.status] + self.headers + more_headers
        return b"%sContent-Length: %d\r\n\r\n" % (start, len(self.body))


def answer(body: bytes, version: int) -> Reply:
    """TensorFlow Serving's JSON has no place for the version that answered, so a header says it."""
    return Reply(body, 200, b"%sModel-Version: %d\r\n" % (_JSON, version))


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply(json.dumps(value, indent=1).encode() + b"\n", status)


def refusal(status: int, message: str) -> Reply:
    challenge = b"WWW-Authenticate: Bearer\r\n" if status == 401 else b""
    return Reply(json.dumps({"error": message}).encode() + b"\n", status, _JSON + challenge)


def failure(error: ServingError) -> Reply:
    status = 413 if isinstance(error, TooLargeError) else _HTTP_STATUS.get(error.code, 500)
    return refusal(status, error.message)
