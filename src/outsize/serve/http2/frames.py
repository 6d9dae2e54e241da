"""HTTP/2's frames and header blocks, written and read. No socket or clock."""

import re
import struct
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import cast

import hpack

# HTTP/2's numbers, and the frames that a server writes.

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


# From a client's bytes to whole, well-formed frames. No socket or clock.

Frame = tuple[int, int, int, bytes, int]
"""Its type, flags, stream and content, and its size with any padding."""

_MAX_CONTINUATIONS = 64
_SIZES = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_FOR_STREAMS = {DATA, HEADERS, PRIORITY, RST_STREAM}
_FOR_CONNECTION = {SETTINGS, PING, GOAWAY}


class NotHttp2Error(Exception):
    pass


class FrameReader:
    """Padding is taken off, and a header block comes as one HEADERS frame."""

    def __init__(self) -> None:
        self._data, self._at = b"", 0
        self._has_preface = False
        self.is_greeted = False
        """Whether the preface and the first SETTINGS have come."""
        self._block: list[Frame] = []

    @property
    def is_midway(self) -> bool:
        return bool(self._data or self._block)

    def feed(self, data: bytes) -> None:
        self._data, self._at = self._data[self._at :] + data, 0

    def next(self) -> Frame | None:
        """None until more is fed."""
        if not (self._has_preface or self._skip_preface()):
            return None
        data = self._data
        while (start := self._at + 9) <= len(data):
            word, flags, stream = HEAD.unpack_from(data, self._at)
            size, kind, stream = word >> 8, word & 0xFF, stream & LARGEST
            if size > FRAME_BYTES:
                raise PeerError(f"a frame is over {FRAME_BYTES} bytes", Fault.FRAME_SIZE_ERROR)
            if start + size > len(data):
                break
            self._at = start + size
            found = kind, flags, stream, data[start : start + size], size
            is_usual = kind == DATA or (kind == HEADERS and flags & END_HEADERS)
            if is_usual and stream and flags < PADDED and self.is_greeted and not self._block:
                return found
            if whole := self._assemble(found):
                return whole
        self._data, self._at = data[self._at :], 0
        return None

    def _skip_preface(self) -> bool:
        if not PREFACE.startswith(self._data[: len(PREFACE)]):
            raise NotHttp2Error
        if len(self._data) >= len(PREFACE):
            self._has_preface, self._at = True, len(PREFACE)
        return self._has_preface

    def _assemble(self, found: Frame) -> Frame | None:
        kind, flags, stream, payload, size = found
        if not self.is_greeted and (kind != SETTINGS or flags & ACK):
            raise PeerError("the first frame must be SETTINGS")
        self.is_greeted = True
        if (kind == CONTINUATION) != bool(self._block) or (
            self._block and stream != self._block[0][2]
        ):
            raise PeerError("a header block must be continued at once, and nothing else may be")
        _check(kind, flags, stream, size)
        if kind in (DATA, HEADERS):
            found = kind, flags, stream, _content(kind, flags, payload), size
        if kind not in (HEADERS, CONTINUATION):
            return found
        self._block.append(found)
        size = sum(piece[4] for piece in self._block)
        if size > HEADER_BYTES or len(self._block) > 1 + _MAX_CONTINUATIONS:
            raise PeerError(
                f"the headers are over {HEADER_BYTES} bytes or {_MAX_CONTINUATIONS} continuations",
                Fault.ENHANCE_YOUR_CALM,
            )
        if not flags & END_HEADERS:
            return None
        pieces, self._block = self._block, []
        return HEADERS, pieces[0][1], stream, b"".join(piece[3] for piece in pieces), size


def read_settings(payload: bytes) -> int | None:
    """The new initial window, if any. It is the only setting that bears on what we send."""
    window = None
    for name, value in SETTING.iter_unpack(payload):
        if name == INITIAL_WINDOW_SIZE:
            if value > LARGEST:
                raise PeerError("the initial window is too large", Fault.FLOW_CONTROL_ERROR)
            window = value
        elif (name == ENABLE_PUSH and value > 1) or (
            name == MAX_FRAME_SIZE and not FRAME_BYTES <= value < 1 << 24
        ):
            raise PeerError(f"setting {name} cannot be {value}")
    return window


def _check(kind: int, flags: int, stream: int, size: int) -> None:
    if kind == PUSH_PROMISE:
        raise PeerError("a client cannot push")
    if kind in (_FOR_CONNECTION if stream else _FOR_STREAMS):
        raise PeerError(f"a frame of type {kind} cannot be on stream {stream}")
    if (
        size != _SIZES.get(kind, size)
        or (kind == GOAWAY and size < 8)
        or (kind == SETTINGS and (size if flags & ACK else size % 6))
    ):
        raise PeerError(f"a frame of type {kind} cannot have {size} bytes", Fault.FRAME_SIZE_ERROR)


def _content(kind: int, flags: int, payload: bytes) -> bytes:
    start, end = 0, len(payload)
    if flags & PADDED:
        start, end = 1, end - (payload[0] if payload else 0)
    if kind == HEADERS and flags & PRIORITIZED:
        start += 5
    if start > end:
        raise PeerError("a frame is shorter than its padding and priority")
    return payload[start:end]


# Header blocks. The HPACK library does the coding; a block that repeats is decoded once.

Headers = Mapping[bytes, bytes]

_CACHED_BLOCKS, _CACHED_BYTES = 8, 2048
_REQUIRED = {b":method", b":scheme", b":path"}
_PSEUDO = {*_REQUIRED, b":authority"}
_NAME = re.compile(rb"[!-9;-@\[-~]+")
_OF_HTTP_1 = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
# The standard allows two. They add nothing to a block's decoded size, so nothing else limits them.
_THREE_RESIZES = re.compile(rb"(?:[\x20-\x3e]|\x3f[\x80-\xff]*+[\0-\x7f]){3}")

NO_TABLE = b"\x20"
"""Begins a reply. It says that we index nothing, which suits any table size that a client sets."""


class HeaderReader:
    """For one connection. It must see every block, in order."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(HEADER_BYTES)
        self._known: dict[bytes, Headers] = {}

    def read(self, block: bytes) -> Headers | None:
        """None if they are not the headers of a well-formed request."""
        if known := self._known.get(block):
            return known
        table = self._decoder.header_table
        before = table.maxsize, tuple(table.dynamic_entries)
        headers = _to_request(self._decode(block))
        # A block means the same for as long as the table does.
        if before != (table.maxsize, tuple(table.dynamic_entries)):
            self._known.clear()
        elif headers and len(block) <= _CACHED_BYTES and len(headers) <= 32:
            if len(self._known) == _CACHED_BLOCKS:
                self._known.clear()
            self._known[block] = headers
        return headers

    def _decode(self, block: bytes) -> Iterable[tuple[bytes, bytes]]:
        try:
            if _THREE_RESIZES.match(block):
                raise hpack.HPACKError
            return cast(Iterable[tuple[bytes, bytes]], self._decoder.decode(block, raw=True))
        except hpack.OversizedHeaderListError:
            reason = f"the headers are over {HEADER_BYTES} bytes"
            raise PeerError(reason, Fault.ENHANCE_YOUR_CALM) from None
        except (hpack.HPACKError, ValueError):
            raise PeerError("a header block is not HPACK", Fault.COMPRESSION_ERROR) from None


def encode(headers: Mapping[str, str]) -> bytes:
    """A block that leaves the client's table alone, so it can be sent at any time, and again."""
    fields = [hpack.NeverIndexedHeaderTuple(k.encode(), v.encode()) for k, v in headers.items()]
    return hpack.Encoder().encode(fields, huffman=False)


def _to_request(fields: Iterable[tuple[bytes, bytes]]) -> Headers | None:
    headers: dict[bytes, bytes] = {}
    is_past_pseudo = False
    for name, value in fields:
        if name in _PSEUDO:
            if is_past_pseudo or name in headers:
                return None
        elif name in _OF_HTTP_1 or not _NAME.fullmatch(name):
            return None
        else:
            is_past_pseudo = True
        headers[name] = value
    return headers if headers.keys() >= _REQUIRED else None
