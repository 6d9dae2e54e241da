"""From a client's bytes to whole, well-formed frames. No socket or clock."""

from outsize.serve.http2 import frames
from outsize.serve.http2.frames import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    FRAME_BYTES,
    HEAD,
    HEADER_BYTES,
    HEADERS,
    LARGEST,
    PADDED,
    Fault,
    PeerError,
)

Frame = tuple[int, int, int, bytes, int]
"""Its type, flags, stream and content, and its size with any padding."""

_MAX_CONTINUATIONS = 64
_SIZES = {frames.PRIORITY: 5, frames.RST_STREAM: 4, frames.PING: 8, frames.WINDOW_UPDATE: 4}
_FOR_STREAMS = {DATA, HEADERS, frames.PRIORITY, frames.RST_STREAM}
_FOR_CONNECTION = {frames.SETTINGS, frames.PING, frames.GOAWAY}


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
        if not frames.PREFACE.startswith(self._data[: len(frames.PREFACE)]):
            raise NotHttp2Error
        if len(self._data) >= len(frames.PREFACE):
            self._has_preface, self._at = True, len(frames.PREFACE)
        return self._has_preface

    def _assemble(self, found: Frame) -> Frame | None:
        kind, flags, stream, payload, size = found
        if not self.is_greeted and (kind != frames.SETTINGS or flags & frames.ACK):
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
    for name, value in frames.SETTING.iter_unpack(payload):
        if name == frames.INITIAL_WINDOW_SIZE:
            if value > LARGEST:
                raise PeerError("the initial window is too large", Fault.FLOW_CONTROL_ERROR)
            window = value
        elif (name == frames.ENABLE_PUSH and value > 1) or (
            name == frames.MAX_FRAME_SIZE and not FRAME_BYTES <= value < 1 << 24
        ):
            raise PeerError(f"setting {name} cannot be {value}")
    return window


def _check(kind: int, flags: int, stream: int, size: int) -> None:
    if kind == frames.PUSH_PROMISE:
        raise PeerError("a client cannot push")
    if kind in (_FOR_CONNECTION if stream else _FOR_STREAMS):
        raise PeerError(f"a frame of type {kind} cannot be on stream {stream}")
    if (
        size != _SIZES.get(kind, size)
        or (kind == frames.GOAWAY and size < 8)
        or (kind == frames.SETTINGS and (size if flags & frames.ACK else size % 6))
    ):
        raise PeerError(f"a frame of type {kind} cannot have {size} bytes", Fault.FRAME_SIZE_ERROR)


def _content(kind: int, flags: int, payload: bytes) -> bytes:
    start, end = 0, len(payload)
    if flags & PADDED:
        start, end = 1, end - (payload[0] if payload else 0)
    if kind == HEADERS and flags & frames.PRIORITIZED:
        start += 5
    if start > end:
        raise PeerError("a frame is shorter than its padding and priority")
    return payload[start:end]
