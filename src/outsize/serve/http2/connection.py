"""One HTTP/2 connection: its streams, from the client's frames to the end of each reply."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import cast

from outsize.serve.http2 import frames
from outsize.serve.http2.frames import DATA, END_STREAM, HEADERS, LARGEST, Fault, PeerError
from outsize.serve.http2.headers import HeaderReader, Headers
from outsize.serve.http2.lifetime import Lifetime, Patience, Step
from outsize.serve.http2.reading import FrameReader, NotHttp2Error, read_settings
from outsize.serve.http2.sending import Receiver, Sender, Stream
from outsize.serve.listening import Door
from outsize.serve.settings import Channel

Begin = Callable[["Connection", Stream, Headers], Receiver | None]
"""Takes a request by its headers, or replies to it at once and returns None."""

# What arrives is taken at once and counted against the allowance, so the windows guard nothing.
_WINDOW = 16 << 20
# After this long on one client's frames, the others get their turn.
_TURN_SECONDS = 0.002
# With this much unread by the client, we stop reading what would add to it.
_BACKLOG_BYTES = 1 << 20
# To cancel a call that has lasted this long is no flood.
_RAPID_SECONDS = 0.1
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
        self._frames, self._headers = FrameReader(), HeaderReader()
        self._streams: dict[int, Stream] = {}
        self._highest = self._last_taken = 0
        self._consumed = self._received_bytes = self._calls = 0
        self._is_paused = False

    def send(self, stream: Stream, headers: bytes, data: bytes, trailers: bytes) -> None:
        """The headers and trailers are encoded blocks. Trailers end the stream."""
        if stream.number in self._streams:
            self._sender.send(stream, headers, data, trailers)

    # From the listener.

    def enforce_deadline(self, now: float) -> None:
        late = now - self.door.limits.read_seconds
        for stream in list(self._streams.values()):
            if self._sender.stalled.get(stream, now) < late:
                self._reset(stream, Fault.CANCEL)
            elif stream.is_receiving and stream.opened < late and stream.receiver:
                stream.receiver.time_out()
        match self._life.next_step(now, self._sender.blocked_since):
            case Step.ABORT:
                self.abort()
            case Step.WARN:
                self.wind_down()
            case Step.SEAL:
                self._seal()
            case Step.PING if self._life.hung_up == math.inf:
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
        self._sender = Sender(self._transport, self.door.bodies, self._finish)
        self._life = Lifetime(self._channel, self.door.limits.read_seconds, now, now, now, now)
        self._patience = Patience(now)
        self.door.connections.add(self)
        values = {
            frames.MAX_CONCURRENT_STREAMS: self._channel.streams,
            frames.INITIAL_WINDOW_SIZE: _WINDOW,
            frames.MAX_HEADER_LIST_SIZE: frames.HEADER_BYTES,
        }
        widening = frames.window_update(0, _WINDOW - frames.DEFAULT_WINDOW)
        self._sender.greeting = frames.settings(values) + widening

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon()
        self.door.connections.discard(self)
        if not self.ended.done():
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._life.hung_up == math.inf:
            self._life.heard, self._life.pinged = time.monotonic(), math.inf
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
        life, now = self._life, time.monotonic()
        try:
            while life.hung_up == math.inf and (found := self._frames.next()):
                kind, flags, number, payload, size = found
                life.midway = math.inf
                if kind == DATA:
                    self._on_data(flags, number, payload, size)
                elif kind == HEADERS:
                    self._on_headers(flags, number, payload, now)
                else:
                    self._on_control(kind, flags, number, payload, now)
                if time.monotonic() - now > _TURN_SECONDS:
                    self._pause()
                    asyncio.get_running_loop().call_soon(self._resume)
                    return
        except PeerError as error:
            self._hang_up(frames.goaway(self._last_taken, error.fault, error.reason))
        except NotHttp2Error:
            self._sender.greeting = b""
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

    def _on_headers(self, flags: int, number: int, block: bytes, now: float) -> None:
        headers = self._headers.read(block)
        if not number & 1:
            raise PeerError("a client's streams have odd numbers")
        if number <= self._highest:  # These are trailers, which mean nothing to us.
            self._waste()
            if stream := self._streams.get(number):
                if flags & END_STREAM:
                    self._on_data(END_STREAM, number, b"", 0)
                else:
                    self._reset(stream, Fault.PROTOCOL_ERROR)
            return
        self._highest = number
        if not headers or self._life.is_sealed or len(self._streams) >= self._channel.streams:
            self._waste()
            fault = Fault.REFUSED_STREAM if headers else Fault.PROTOCOL_ERROR
            self._sender.write(frames.reset(number, fault))
            return
        self._last_taken, self._life.idle = number, math.inf
        stream = self._streams[number] = Stream(number, self._sender.initial_window, now)
        stream.is_receiving = not flags & END_STREAM
        stream.receiver = self._begin(self, stream, headers)
        if stream.receiver and flags & END_STREAM:
            stream.receiver.complete()

    def _on_data(self, flags: int, number: int, chunk: bytes, size: int) -> None:
        self._received_bytes += len(chunk)
        self._consumed += size
        if self._consumed > _WINDOW // 4:
            self._sender.write(frames.window_update(0, self._consumed))
            self._consumed = 0
        stream = self._streams.get(number) or self._closed(number)
        if not (stream and (chunk or flags & END_STREAM)):
            self._waste()
        if not stream:
            return
        if not stream.is_receiving:
            self._waste()
            self._reset(stream, Fault.STREAM_CLOSED)
            return
        stream.is_receiving = not flags & END_STREAM
        stream.consumed += size
        if stream.consumed > _WINDOW // 4 and stream.is_receiving:
            self._sender.write(frames.window_update(number, stream.consumed))
            stream.consumed = 0
        if chunk and stream.receiver:
            stream.receiver.receive(chunk)
        if flags & END_STREAM and stream.receiver:
            stream.receiver.complete()

    def _on_control(self, kind: int, flags: int, number: int, payload: bytes, now: float) -> None:
        stream = None
        if number and kind in (frames.RST_STREAM, frames.WINDOW_UPDATE):
            stream = self._streams.get(number) or self._closed(number)
        if not (kind == frames.RST_STREAM and stream and now - stream.opened > _RAPID_SECONDS):
            self._waste()
        match kind:
            case frames.RST_STREAM if stream:
                self._close(stream)
            case frames.WINDOW_UPDATE:
                nbytes = frames.WORD.unpack(payload)[0] & LARGEST
                if not number:
                    self._sender.widen(nbytes)
                elif stream and not 0 < nbytes <= LARGEST - stream.window:
                    self._reset(
                        stream, Fault.FLOW_CONTROL_ERROR if nbytes else Fault.PROTOCOL_ERROR
                    )
                elif stream:
                    stream.window += nbytes
                self._sender.flush()
            case frames.SETTINGS if not flags & frames.ACK:
                if (window := read_settings(payload)) is not None:
                    self._sender.set_initial_window(window, self._streams.values())
                self._sender.write(frames.frame(frames.SETTINGS, frames.ACK, 0))
                self._sender.flush()
            case frames.PING if not flags & frames.ACK:
                self._sender.write(frames.frame(frames.PING, frames.ACK, 0, payload))
            case frames.PING if payload == _WARNING_PING and self._life.warned < math.inf:
                self._seal()

    def _closed(self, number: int) -> Stream | None:
        """Frames for a stream that we have closed may have been on their way, and are dropped."""
        if number > self._highest or not number & 1:
            raise PeerError(f"stream {number} has not been opened")
        return None

    def _waste(self) -> None:
        nbytes = self._received_bytes + self._sender.sent_bytes
        self._patience.spend(time.monotonic(), self._calls, nbytes)

    def _finish(self, stream: Stream) -> None:
        self._calls += 1
        if stream.is_receiving:  # The client need not send the rest.
            self._reset(stream, Fault.NO_ERROR)
        else:
            self._close(stream)

    def _reset(self, stream: Stream, fault: Fault) -> None:
        self._sender.write(frames.reset(stream.number, fault))
        self._close(stream)

    def _close(self, stream: Stream) -> None:
        del self._streams[stream.number]
        if stream.unsent:
            self._sender.drop(stream)
        if receiver := stream.receiver:
            stream.receiver = None
            receiver.close()
        if not self._streams:
            self._life.idle = time.monotonic()
            if self._life.is_sealed:
                self._hang_up(b"")

    def _seal(self) -> None:
        if not self._life.is_sealed:
            self._life.is_sealed = True
            self._sender.write(frames.goaway(self._last_taken, Fault.NO_ERROR, ""))
            if not self._streams:
                self._hang_up(b"")

    def _hang_up(self, last_words: bytes) -> None:
        """What still comes is read and dropped. To close now would reset what we have sent."""
        if self._life.hung_up == math.inf:
            self._sender.write(last_words)
            self._abandon()
            self._sender.end()

    def _abandon(self) -> None:
        self._life.hung_up = min(self._life.hung_up, time.monotonic())
        self._frames = FrameReader()
        for stream in list(self._streams.values()):
            self._close(stream)
