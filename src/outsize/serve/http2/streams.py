"""The streams of one connection: the frames that they receive, and the replies that they send."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from outsize.serve.http2 import frames
from outsize.serve.http2.frames import (
    DATA,
    DEFAULT_WINDOW,
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    HEADERS,
    LARGEST,
    Fault,
    HeaderReader,
    Headers,
    PeerError,
    frame,
    read_settings,
)
from outsize.serve.http2.lifetime import Lifetime, Patience
from outsize.serve.in_flight import Allowance

# Write replies no faster than the client's windows and its socket allow.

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


# The streams of one connection: what each of the client's frames does to them.

# What arrives is taken at once and counted against the allowance, so the windows guard nothing.
_WINDOW = 16 << 20
# To cancel a call that has lasted this long is no flood.
_RAPID_SECONDS = 0.1


class Streams:
    """Its `on_` methods raise `PeerError` if the connection cannot go on."""

    def __init__(
        self,
        transport: asyncio.Transport,
        bodies: Allowance,
        life: Lifetime,
        begin: Callable[[Stream, Headers], Receiver | None],
        on_drained: Callable[[], None],
    ) -> None:
        """`on_drained` is called when the last stream of a sealed connection has ended."""
        self._life, self._begin, self._on_drained = life, begin, on_drained
        self._headers, self._patience = HeaderReader(), Patience(life.born)
        self.sender = Sender(transport, bodies, self._finish)
        self.open: dict[int, Stream] = {}
        self._highest = self.last_taken = 0
        self._consumed = self._received_bytes = self._calls = 0
        values = {
            frames.MAX_CONCURRENT_STREAMS: life.channel.streams,
            frames.INITIAL_WINDOW_SIZE: _WINDOW,
            frames.MAX_HEADER_LIST_SIZE: frames.HEADER_BYTES,
        }
        widening = frames.window_update(0, _WINDOW - frames.DEFAULT_WINDOW)
        # Our greeting waits for the client's, in case that turns out to be HTTP/1.
        self.sender.unwritten = frames.settings(values) + widening

    def end_slow(self, now: float) -> None:
        """End those whose client is too slow to send the request, or to take the reply."""
        late = now - self._life.read_seconds
        for stream in list(self.open.values()):
            if self.sender.stalled.get(stream, now) < late:
                self._reset(stream, Fault.CANCEL)
            elif stream.is_receiving and stream.opened < late and stream.receiver:
                stream.receiver.time_out()

    def abandon(self) -> None:
        for stream in list(self.open.values()):
            self._close(stream)

    def on_headers(self, flags: int, number: int, block: bytes, now: float) -> None:
        headers = self._headers.read(block)
        if not number & 1:
            raise PeerError("a client's streams have odd numbers")
        if number <= self._highest:  # These are trailers, which mean nothing to us.
            self._waste()
            if stream := self.open.get(number):
                if flags & END_STREAM:
                    self.on_data(END_STREAM, number, b"", 0)
                else:
                    self._reset(stream, Fault.PROTOCOL_ERROR)
            return
        self._highest = number
        if not headers or self._life.is_sealed or len(self.open) >= self._life.channel.streams:
            self._waste()
            fault = Fault.REFUSED_STREAM if headers else Fault.PROTOCOL_ERROR
            self.sender.write(frames.reset(number, fault))
            return
        self.last_taken, self._life.idle = number, math.inf
        stream = self.open[number] = Stream(number, self.sender.initial_window, now)
        stream.is_receiving = not flags & END_STREAM
        stream.receiver = self._begin(stream, headers)
        if stream.receiver and flags & END_STREAM:
            stream.receiver.complete()

    def on_data(self, flags: int, number: int, chunk: bytes, size: int) -> None:
        self._received_bytes += len(chunk)
        self._consumed += size
        if self._consumed > _WINDOW // 4:
            self.sender.write(frames.window_update(0, self._consumed))
            self._consumed = 0
        stream = self.open.get(number) or self._closed(number)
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
            self.sender.write(frames.window_update(number, stream.consumed))
            stream.consumed = 0
        if chunk and stream.receiver:
            stream.receiver.receive(chunk)
        if flags & END_STREAM and stream.receiver:
            stream.receiver.complete()

    def on_control(self, kind: int, flags: int, number: int, payload: bytes, now: float) -> None:
        stream = None
        if number and kind in (frames.RST_STREAM, frames.WINDOW_UPDATE):
            stream = self.open.get(number) or self._closed(number)
        if not (kind == frames.RST_STREAM and stream and now - stream.opened > _RAPID_SECONDS):
            self._waste()
        match kind:
            case frames.RST_STREAM if stream:
                self._close(stream)
            case frames.WINDOW_UPDATE:
                nbytes = frames.WORD.unpack(payload)[0] & LARGEST
                if not number:
                    self.sender.widen(nbytes)
                elif stream and not 0 < nbytes <= LARGEST - stream.window:
                    self._reset(
                        stream, Fault.FLOW_CONTROL_ERROR if nbytes else Fault.PROTOCOL_ERROR
                    )
                elif stream:
                    stream.window += nbytes
                self.sender.flush()
            case frames.SETTINGS if not flags & frames.ACK:
                if (window := read_settings(payload)) is not None:
                    self.sender.set_initial_window(window, self.open.values())
                self.sender.write(frames.frame(frames.SETTINGS, frames.ACK, 0))
                self.sender.flush()
            case frames.PING if not flags & frames.ACK:
                self.sender.write(frames.frame(frames.PING, frames.ACK, 0, payload))

    def _closed(self, number: int) -> Stream | None:
        """Frames for a stream that we have closed may have been on their way, and are dropped."""
        if number > self._highest or not number & 1:
            raise PeerError(f"stream {number} has not been opened")
        return None

    def _waste(self) -> None:
        nbytes = self._received_bytes + self.sender.sent_bytes
        self._patience.spend(time.monotonic(), self._calls, nbytes)

    def _finish(self, stream: Stream) -> None:
        self._calls += 1
        if stream.is_receiving:  # The client need not send the rest.
            self._reset(stream, Fault.NO_ERROR)
        else:
            self._close(stream)

    def _reset(self, stream: Stream, fault: Fault) -> None:
        self.sender.write(frames.reset(stream.number, fault))
        self._close(stream)

    def _close(self, stream: Stream) -> None:
        del self.open[stream.number]
        if stream.unsent:
            self.sender.drop(stream)
        if receiver := stream.receiver:
            stream.receiver = None
            receiver.close()
        if not self.open:
            self._life.idle = time.monotonic()
            if self._life.is_sealed:
                self._on_drained()
