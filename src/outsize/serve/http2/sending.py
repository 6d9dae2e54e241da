"""Write replies no faster than the client's windows and its socket allow."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from outsize.serve.allowance import Allowance
from outsize.serve.http2.frames import (
    DATA,
    DEFAULT_WINDOW,
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    HEADERS,
    LARGEST,
    Fault,
    PeerError,
    frame,
)

_NOTHING = memoryview(b"")
_TURN_BYTES = 4 * FRAME_BYTES


class Receiver(Protocol):
    """What the application does with one request. Any of these may reply."""

    def receive(self, chunk: bytes) -> None: ...

    def complete(self) -> None: ...

    def time_out(self) -> None:
        """The request is taking too long to arrive. It must end the stream."""

    def close(self) -> None:
        """Called once, last: the reply has been written, or nobody is left to take it."""


class Stream:
    __slots__ = (
        *("consumed", "held", "is_receiving", "number", "opened", "receiver", "trailers"),
        *("unsent", "window"),
    )

    def __init__(self, number: int, window: int, opened: float) -> None:
        self.number, self.window, self.opened = number, window, opened
        self.receiver: Receiver | None = None
        self.is_receiving = True
        self.consumed = 0
        """Bytes of the request for which the client has had no new window."""
        self.unsent, self.trailers = _NOTHING, b""
        self.held = 0
        """Bytes against the allowance. The last unsent byte keeps a whole reply in memory."""


class Sender:
    def __init__(
        self, transport: asyncio.Transport, bodies: Allowance, on_sent: Callable[[Stream], None]
    ) -> None:
        """`on_sent` hears of each stream whose trailers have been written."""
        self._transport = transport
        self._bodies = bodies
        self._on_sent = on_sent
        self._window = self.initial_window = DEFAULT_WINDOW
        self.stalled: dict[Stream, float] = {}
        """Those with unsent data, and since when."""
        self.blocked_since = math.inf
        self.sent_bytes = 0
        self.unwritten = b""
        self._is_corked = self._has_ended = False

    def write(self, data: bytes) -> None:
        self.unwritten += data
        if not self._is_corked or len(self.unwritten) > FRAME_BYTES:
            data, self.unwritten = self.unwritten, b""
            if data and not (self._has_ended or self._transport.is_closing()):
                self._transport.write(data)

    def cork(self) -> None:
        """Until the loop's next turn, so that the replies of one batch share a system call."""
        if not self._is_corked:
            self._is_corked = True
            asyncio.get_running_loop().call_soon(self._uncork)

    def end(self) -> None:
        self._uncork()
        self._has_ended = True
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()

    def send(self, stream: Stream, headers: bytes, data: bytes, trailers: bytes) -> None:
        """Any may be empty. Trailers end the stream."""
        number, size = stream.number, len(data)
        out = frame(HEADERS, END_HEADERS, number, headers) if headers else b""
        if stream.unsent or (size and size > min(self._window, stream.window, FRAME_BYTES)):
            self.write(out)
            stream.unsent = memoryview(bytes(stream.unsent) + data)
            stream.trailers = trailers
            stream.held += size
            self._bodies.overdraw(size)
            self.stalled.setdefault(stream, time.monotonic())
            self.flush()
            return
        if size:
            self._window -= size
            stream.window -= size
            self.sent_bytes += size
            out += frame(DATA, 0, number, data)
        if trailers:
            self.write(out + frame(HEADERS, END_HEADERS | END_STREAM, number, trailers))
            self._on_sent(stream)
        else:
            self.write(out)

    def widen(self, nbytes: int) -> None:
        """The connection's window."""
        self._window += nbytes
        if not nbytes:
            raise PeerError("a window cannot grow by 0")
        if self._window > LARGEST:
            raise PeerError("the window is too large", Fault.FLOW_CONTROL_ERROR)

    def set_initial_window(self, window: int, streams: Iterable[Stream]) -> None:
        change, self.initial_window = window - self.initial_window, window
        for stream in streams:
            stream.window += change
            if stream.window > LARGEST:
                raise PeerError("a stream's window is too large", Fault.FLOW_CONTROL_ERROR)

    def drop(self, stream: Stream) -> None:
        self._bodies.give_back(stream.held)
        stream.unsent, stream.held = _NOTHING, 0
        self.stalled.pop(stream, None)

    def flush(self) -> None:
        """The streams take turns, so that a large reply does not hold up the others."""
        while self._may_send() and (ready := [s for s in self.stalled if s.window > 0]):
            for stream in ready:
                if self._may_send() and stream in self.stalled:
                    self._take_turn(stream)

    def _uncork(self) -> None:
        self._is_corked = False
        self.write(b"")

    def _may_send(self) -> bool:
        return self._window > 0 and self.blocked_since == math.inf

    def _take_turn(self, stream: Stream) -> None:
        part = stream.unsent[: min(self._window, stream.window, _TURN_BYTES)]
        size = len(part)
        stream.unsent = stream.unsent[size:]
        self._window -= size
        stream.window -= size
        self.sent_bytes += size
        pieces = (part[at : at + FRAME_BYTES] for at in range(0, size, FRAME_BYTES))
        self.write(b"".join(frame(DATA, 0, stream.number, piece) for piece in pieces))
        if stream.unsent:
            self.stalled[stream] = self.stalled.pop(stream)  # To the back.
        else:
            self.drop(stream)
            self.send(stream, b"", b"", stream.trailers)
