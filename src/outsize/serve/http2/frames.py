"""HTTP/2's numbers, and the frames that a server writes."""

import struct
from collections.abc import Mapping
from enum import IntEnum

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEAD = struct.Struct(">IBI")
"""The length and the type in one word, the flags, and the stream's number."""
WORD = struct.Struct(">I")
SETTING = struct.Struct(">HI")

# Plain integers, as an enum's members are slow to look up.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY = range(8)
WINDOW_UPDATE, CONTINUATION = 8, 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITIZED = 0x1, 0x1, 0x4, 0x8, 0x20
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 2, 3, 4
MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = 5, 6

FRAME_BYTES = 16384
"""The most that every peer takes, and that we do."""
HEADER_BYTES = 64 << 10
DEFAULT_WINDOW = 65535
LARGEST = 2**31 - 1
"""Of a window, and of a stream's number."""


class Fault(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class PeerError(Exception):
    """It ends the connection. The client is told the reason."""

    def __init__(self, reason: str, fault: Fault = Fault.PROTOCOL_ERROR) -> None:
        super().__init__(reason)
        self.reason, self.fault = reason, fault


def frame(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def settings(values: Mapping[int, int]) -> bytes:
    return frame(SETTINGS, 0, 0, b"".join(SETTING.pack(*item) for item in values.items()))


def window_update(stream: int, nbytes: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, WORD.pack(nbytes))


def reset(stream: int, fault: Fault) -> bytes:
    return frame(RST_STREAM, 0, stream, WORD.pack(fault))


def goaway(last_stream: int, fault: Fault, reason: str) -> bytes:
    return frame(GOAWAY, 0, 0, WORD.pack(last_stream) + WORD.pack(fault) + reason.encode())
