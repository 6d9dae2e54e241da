"""One HTTP/2 connection, from its greeting to its goodbye, read no faster than is fair."""

import asyncio
import functools
import math
import time
from collections.abc import Callable
from typing import cast

from outsize.serve.http2 import frames
from outsize.serve.http2.frames import (
    DATA,
    HEADERS,
    LARGEST,
    Fault,
    FrameReader,
    Headers,
    NotHttp2Error,
    PeerError,
)
from outsize.serve.http2.lifetime import Lifetime, Step
from outsize.serve.http2.streams import Receiver, Stream, Streams
from outsize.serve.listening import Door
from outsize.serve.settings import Channel

Begin = Callable[["Connection", Stream, Headers], Receiver | None]
"""Takes a request by its headers, or replies to it at once and returns None."""

# After this long on one client's frames, the others get their turn.
_TURN_SECONDS = 0.002
# With this much unread by the client, we stop reading what would add to it.
_BACKLOG_BYTES = 1 << 20
_WARNING_PING, _PROBING_PING = b"goodbye?", b"present?"
_NOT_HTTP_2 = (
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"
    b'{"error": "this port speaks gRPC. REST is on the --rest_api_port."}\n'
)


class Connection(asyncio.Protocol):
    def __init__(self, door: Door, channel: Channel, begin: Begin, is_surplus: bool) -> None:
        self.door, self.is_surplus = door, is_surplus
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._channel, self._begin = channel, begin
        self._frames = FrameReader()
        self._is_paused = False

    def send(self, stream: Stream, headers: bytes, data: bytes, trailers: bytes) -> None:
        """The headers and trailers are encoded blocks. Trailers end the stream."""
        if stream.number in self._streams.open:
            if len(self._streams.open) > 1:
                self._sender.cork()
            self._sender.send(stream, headers, data, trailers)

    # From the listener.

    def enforce_deadline(self, now: float) -> None:
        self._streams.end_slow(now)
        match self._life.next_step(now, self._sender.blocked_since):
            case Step.ABORT:
                self.abort()
            case Step.CLOSE:
                self._transport.close()
            case Step.WARN:
                self.wind_down()
            case Step.SEAL:
                self._seal()
            case Step.PING:
                self._life.pinged = now
                self._sender.write(frames.frame(frames.PING, 0, 0, _PROBING_PING))

    def wind_down(self) -> None:
        """The ping's echo comes after every stream that the client began before the warning."""
        if self._life.warned == math.inf:
            self._life.warned = time.monotonic()
            self._sender.write(frames.goaway(LARGEST, Fault.NO_ERROR, ""))
            self._sender.write(frames.frame(frames.PING, 0, 0, _WARNING_PING))

    def abort(self) -> None:
        self._transport.abort()

    # From the transport.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, now = cast(asyncio.Transport, transport), time.monotonic()
        self.client = transport.get_extra_info("peername")
        self._life = Lifetime(self._channel, self.door.limits.read_seconds, now, now, now, now)
        begin = functools.partial(self._begin, self)
        self._streams = Streams(self._transport, self.door.bodies, self._life, begin, self._hang_up)
        self._sender = self._streams.sender
        self.door.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()
        self.door.connections.discard(self)
        if not self.ended.done():
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._life.heard, self._life.pinged = time.monotonic(), math.inf
        if self._life.hung_up == math.inf:
            self._frames.feed(data)
            if not self._is_paused:
                self._read()

    def pause_writing(self) -> None:
        self._sender.blocked_since = time.monotonic()

    def resume_writing(self) -> None:
        self._sender.blocked_since = math.inf
        asyncio.get_running_loop().call_soon(self._resume)

    # Our own.

    def _read(self) -> None:
        streams, life, now = self._streams, self._life, time.monotonic()
        try:
            while life.hung_up == math.inf and (found := self._frames.next()):
                kind, flags, number, payload, size = found
                life.midway = math.inf
                if kind == DATA:
                    streams.on_data(flags, number, payload, size)
                elif kind == HEADERS:
                    streams.on_headers(flags, number, payload, now)
                else:
                    streams.on_control(kind, flags, number, payload, now)
                    if kind == frames.PING and payload == _WARNING_PING and life.warned < math.inf:
                        self._seal()
                if time.monotonic() - now > _TURN_SECONDS:
                    self._pause()
                    asyncio.get_running_loop().call_soon(self._resume)
                    return
        except PeerError as error:
            self._hang_up(frames.goaway(self._streams.last_taken, error.fault, error.reason))
        except NotHttp2Error:
            self._sender.unwritten = b""
            self._hang_up(_NOT_HTTP_2)
        if life.midway == math.inf and self._frames.is_midway:
            life.midway = now
        if self._sender.blocked_since < math.inf and self._is_backed_up():
            self._pause()

    def _is_backed_up(self) -> bool:
        return self._transport.get_write_buffer_size() > _BACKLOG_BYTES

    def _pause(self) -> None:
        if not (self._is_paused or self._transport.is_closing()):
            self._is_paused = True
            self._transport.pause_reading()

    def _resume(self) -> None:
        if self._transport.is_closing():
            return
        self._sender.flush()
        if self._is_paused and not self._is_backed_up():
            self._is_paused = False
            self._transport.resume_reading()
            self._read()

    def _seal(self) -> None:
        if not self._life.is_sealed:
            self._life.is_sealed = True
            self._sender.write(frames.goaway(self._streams.last_taken, Fault.NO_ERROR, ""))
            if not self._streams.open:
                self._hang_up()

    def _hang_up(self, last_words: bytes = b"") -> None:
        """What still comes is read and dropped. To close now would reset what we have sent."""
        if self._life.hung_up == math.inf:
            self._sender.write(last_words)
            self._abandon()
            self._sender.end()

    def _abandon(self) -> None:
        self._life.hung_up = min(self._life.hung_up, time.monotonic())
        self._frames = FrameReader()
        self._streams.abandon()
