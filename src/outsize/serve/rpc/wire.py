"""How gRPC spells a call in HTTP/2: a message's prefix, a timeout, and a status."""

import re
import struct
from urllib.parse import quote

from outsize.serve.codes import ServingError, invalid, one_line
from outsize.serve.http2.frames import NO_TABLE, encode

PREFIX = struct.Struct(">BI")
"""Whether the message is compressed, and its length."""
COMPRESSIONS = (b"gzip", b"deflate")

_TYPE = {"content-type": "application/grpc"}
_TIMEOUT = re.compile(rb"([0-9]{1,10})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_FIRST_FIELD = re.compile(rb"\n([\x80-\xff]{0,4}[\0-\x7f])")
_PLAIN = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
# By default, nginx answers 502 in place of headers that are over 4 KiB.
_MESSAGE_BYTES = 3000

HEADERS = NO_TABLE + encode({":status": "200"} | _TYPE)
SUCCESS = encode({"grpc-status": "0"})


def to_seconds(timeout: bytes) -> float:
    if not (found := _TIMEOUT.fullmatch(timeout)):
        raise invalid("grpc-timeout must be a number and a unit, such as 500m.")
    return int(found[1]) * _SECONDS[found[2]]


def failure(error: ServingError) -> bytes:
    """The trailers of a call that has failed."""
    text = one_line(error.message).strip()
    while len(message := quote(text, _PLAIN)) > _MESSAGE_BYTES:  # A character can take 12.
        text = text[: len(text) * _MESSAGE_BYTES // len(message) - 3] + "..."
    return encode({"grpc-status": str(int(error.code)), "grpc-message": message})


def refusal(error: ServingError, http_status: int = 200) -> bytes:
    """The headers and trailers in one, of a call that has failed before any reply."""
    accepted = {"grpc-accept-encoding": b",".join([b"identity", *COMPRESSIONS]).decode()}
    return NO_TABLE + encode({":status": str(http_status)} | _TYPE | accepted) + failure(error)


def peek_name(message: bytes, depth: int) -> str:
    """The text at field 1 of field 1, and so on, where every request names its model.

    It is for taking turns before a large message is parsed, so it looks only where encoders put
    that field, at the start. Otherwise it is empty.
    """
    at = size = 0
    for _ in range(depth):
        if not (found := _FIRST_FIELD.match(message, at)):
            return ""
        at, size = found.end(), sum((byte & 0x7F) << 7 * i for i, byte in enumerate(found[1]))
    return message[at : at + min(size, 1024)].decode(errors="replace")
