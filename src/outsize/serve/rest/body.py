"""From a connection to a JSON value, within a limit on size."""

import asyncio
import gzip
import io
import json
import zlib
from typing import Any

import orjson
from aiohttp import HttpVersion11, web

from outsize.serve.codes import Code, ServingError, invalid, quoted

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_DIGIT_RUN = b"0" * 19


class TooLargeError(ServingError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            Code.RESOURCE_EXHAUSTED,
            f"the request body is over the limit of {limit:,} bytes. Send fewer rows, or start "
            "the server with a higher --rest_api_max_body_bytes.",
        )


async def read_body(request: web.BaseRequest, limit: int) -> bytes:
    """`limit` holds both before and after decompression."""
    coding = request.headers.get("Content-Encoding", "identity").lower()
    if coding not in ("identity", "gzip"):
        raise invalid(f"Content-Encoding {quoted(coding)} is not supported. Use gzip or none.")
    if (request.content_length or 0) > limit:
        raise TooLargeError(limit)
    if request.headers.get("Expect", "").lower() == "100-continue" and (
        request.version >= HttpVersion11 and request.transport is not None
    ):
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    try:
        while chunk := await request.content.readany():
            if (size := size + len(chunk)) > limit:
                raise TooLargeError(limit)
            chunks.append(chunk)
    except (ConnectionError, web.RequestPayloadError) as error:
        raise invalid(f"the request body cannot be read: {error}") from None
    body = b"".join(chunks)
    return await asyncio.to_thread(_gunzip, body, limit) if coding == "gzip" else body


def parse_json(body: bytes) -> Any:
    """Also takes bare NaN and Infinity, and keeps every digit of an integer of any length."""
    # orjson is several times faster, but refuses the former and rounds the latter to a float.
    if _DIGIT_RUN not in body.translate(_DIGITS_TO_ZERO):
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(body)
    except RecursionError:
        raise invalid("the request body is nested too deeply.") from None
    except ValueError as error:
        raise invalid(f"the request body is not JSON: {error}.") from None


def _gunzip(body: bytes, limit: int) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
            plain = file.read(limit + 1)
    except (EOFError, OSError, zlib.error) as error:
        raise invalid(f"the request body is not whole gzip data: {error}.") from None
    if len(plain) > limit:
        raise TooLargeError(limit)
    return plain
