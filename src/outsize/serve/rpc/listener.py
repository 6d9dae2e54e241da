"""The gRPC port, and the calls that arrive on it."""

import asyncio
import contextlib
import functools
import logging
import math
import socket
import time
from dataclasses import dataclass

from outsize.serve import listening
from outsize.serve.access import check_token, server_context
from outsize.serve.call import Call
from outsize.serve.codecs import as_body
from outsize.serve.codecs.compression import decompress
from outsize.serve.codes import Code, ServingError, TooLargeError, explained, invalid, quoted
from outsize.serve.http2.connection import Connection
from outsize.serve.http2.frames import FRAME_BYTES, Headers
from outsize.serve.http2.streams import Receiver, Stream
from outsize.serve.in_flight import Allowance
from outsize.serve.listening import Door, Listener
from outsize.serve.records.visits import Visit, Work
from outsize.serve.rpc import Handler, health, inference, reflection, tensorflow, wire
from outsize.serve.rpc.wire import PREFIX
from outsize.serve.service import AsleepError, Service

# One gRPC call on one HTTP/2 stream: screen its headers, gather its message, and answer it.

_SERVICES = tensorflow.SERVICES | inference.SERVICES | {health.NAME: {"Check": health.check}}
_METHODS: dict[bytes, Handler | None] = {
    f"/{service}/{name}".encode(): handler
    for service, methods in _SERVICES.items()
    for name, handler in methods.items()
}
_METHODS[f"/{health.NAME}/Watch".encode()] = None  # The one whose reply is a stream.
# A probe has no token, so it takes no room from the clients that have one. Nor do they from it,
# or a server that is only full would be restarted as dead.
_PROBES = {
    p for p in _METHODS if p.endswith((b"/Check", b"/Watch", b"/ServerLive", b"/ServerReady"))
}
_PROBE_BYTES = 1024
# These are parsed on the event loop.
_QUERY_ENDS = (
    b"Metadata",
    b"Status",
    b"/ModelReady",
    b"/ModelConfig",
    b"Index",
    b"Load",
    b"Unload",
)
_QUERIES = {p for p in _METHODS if p.endswith(_QUERY_ENDS)}
_QUERY_BYTES = 64 << 10
_CALLS_PER_CONNECTION = 4
_QUESTION_BYTES, _QUESTIONS = 4096, 1000
_OK, _CANCELLED = Code.OK, Code.CANCELLED


@dataclass(slots=True)
class Room:
    """What is left for one kind of call."""

    calls: int
    bodies: Allowance


class Switchboard:
    """What the calls of one server share."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.network, self.limits = service.settings.network, service.settings.limits
        self.message_bytes = min(self.limits.body_bytes, self.network.channel.receive_bytes)
        self.loop = asyncio.get_running_loop()
        calls = self.limits.connections * _CALLS_PER_CONNECTION
        self._for_clients = Room(calls, service.bodies)
        self._for_probes = Room(calls, Allowance(calls * _PROBE_BYTES + FRAME_BYTES))

    def begin(self, connection: Connection, stream: Stream, headers: Headers) -> Receiver | None:
        status = 200
        try:
            if headers[b":method"] != b"POST":
                status = 405
            elif not headers.get(b"content-type", b"").startswith(b"application/grpc"):
                status = 415
            if status != 200:
                raise invalid("this port speaks gRPC. REST is on the --rest_api_port.")
            path = headers[b":path"]
            room = self._for_probes if path in _PROBES else self._for_clients
            if connection.is_surplus or not room.calls:
                raise ServingError(Code.UNAVAILABLE, "the server is at its --max_connections.")
            if self.network.token and path not in _PROBES:
                check_token(self.network.token, headers.get(b"authorization", b""))
            if path not in _METHODS:
                if path in reflection.PATHS:
                    return Dialogue(self, room, connection, stream, headers)
                name = quoted(path.decode(errors="replace"))
                raise ServingError(Code.UNIMPLEMENTED, f"there is no method {name}.")
            return Exchange(self, room, connection, stream, headers)
        except ServingError as error:
            _refuse(connection, stream, error, status)
            self.record(connection, stream, headers, error.code)
            return None

    def record(
        self,
        connection: Connection,
        stream: Stream,
        headers: Headers,
        code: Code,
        sizes: tuple[int, int] = (0, 0),
        call: Call | None = None,
    ) -> None:
        if self.service.visits is not None:
            asked = connection.client, "", headers.get(b":path", b"").decode(errors="replace")
            work = call.work() if call else Work()
            self.service.visits.record(Visit(*asked, headers, code, *sizes, stream.opened, work))


class Exchange:
    __slots__ = (
        *("_board", "_body", "_connection", "_headers", "_held", "_room", "_seconds", "_size"),
        *("_call", "_code", "_sent", "_stream", "_task"),
    )

    def __init__(
        self,
        board: Switchboard,
        room: Room,
        connection: Connection,
        stream: Stream,
        headers: Headers,
    ) -> None:
        timeout = headers.get(b"grpc-timeout")
        self._seconds = math.inf if timeout is None else wire.to_seconds(timeout)
        self._board, self._room, self._connection = board, room, connection
        self._stream, self._headers = stream, headers
        self._body = bytearray()
        self._held = self._size = 0  # Each with the prefix.
        self._task: asyncio.Task[None] | None = None
        self._call: Call | None = None
        self._code, self._sent = _CANCELLED, 0
        room.calls -= 1

    def receive(self, chunk: bytes) -> None:
        try:
            self._room.bodies.take(len(chunk))
            self._held += len(chunk)
            self._body += chunk
            if not self._size and self._held >= PREFIX.size:
                self._size = PREFIX.size + self._screen_prefix()
            if 0 < self._size < self._held:
                raise invalid("the call has more than one request.")
        except ServingError as error:
            self._refuse(error)

    def complete(self) -> None:
        if self._held and self._held == self._size:
            self._task = self._board.loop.create_task(self._answer())
        else:
            fault = "the request is cut short." if self._held else "the call has no request."
            self._refuse(invalid(fault))

    def time_out(self) -> None:
        message = f"the request did not arrive within {self._board.limits.read_seconds:g} s."
        self._refuse(ServingError(Code.DEADLINE_EXCEEDED, message))

    def close(self) -> None:
        self._room.calls += 1
        self._room.bodies.give_back(self._held)
        if self._task:
            self._task.cancel()  # A call whose client has left is not run.
        if self._board.service.visits is not None:
            outcome = self._code, (self._held, self._sent), self._call
            self._board.record(self._connection, self._stream, self._headers, *outcome)

    def _refuse(self, error: ServingError) -> None:
        self._code = error.code
        _refuse(self._connection, self._stream, error)

    def _screen_prefix(self) -> int:
        """Refuse a message by what it declares, before it is sent."""
        is_compressed, size = PREFIX.unpack_from(self._body)
        if is_compressed:
            coding = self._headers.get(b"grpc-encoding", b"")
            if is_compressed > 1 or coding not in wire.COMPRESSIONS:
                name = quoted(coding.decode(errors="replace"))
                message = f"grpc-encoding {name} is not supported. Use gzip, deflate or none."
                raise ServingError(Code.UNIMPLEMENTED, message)
        if size > (limit := self._limit()):
            if limit < self._board.limits.body_bytes:  # So that flag is not the remedy.
                message = f"the request is over this call's limit of {limit:,} bytes."
                raise ServingError(Code.RESOURCE_EXHAUSTED, message)
            raise TooLargeError("the request", limit)
        self._room.bodies.check(PREFIX.size + size - self._held)
        return int(size)

    def _limit(self) -> int:
        if (path := self._headers[b":path"]) in _PROBES:
            return _PROBE_BYTES
        limit = self._board.message_bytes
        return min(limit, _QUERY_BYTES) if path in _QUERIES else limit

    async def _answer(self) -> None:
        board, stream, handler = self._board, self._stream, _METHODS[self._headers[b":path"]]
        is_compressed = self._body[0]
        del self._body[: PREFIX.size]
        data, self._body = as_body(self._body), bytearray()
        headers, reply = wire.HEADERS, b""
        try:
            seconds = self._seconds - (time.monotonic() - stream.opened)
            with Call(board.service, "GRPC", self._held, seconds) as call:
                self._call = call
                if is_compressed:
                    data = await call.decompress(data, self._limit())
                if handler:
                    try:
                        reply = self._framed(await handler(call, data))
                    except AsleepError as asleep:
                        await call.wake(asleep.model)
                        reply = self._framed(await handler(call, data))
                else:
                    async for status in health.watch(board.service, data):
                        self._connection.send(stream, headers, self._framed(status), b"")
                        headers = b""
        except Exception as error:
            self._task, told = None, explained(error)
            if headers:
                self._refuse(told)
            else:
                self._code = told.code
                self._connection.send(stream, b"", b"", wire.failure(told))
        else:
            self._task, self._code, self._sent = None, _OK, len(reply)
            self._connection.send(stream, headers, reply, wire.SUCCESS)

    def _framed(self, message: bytes) -> bytes:
        if len(message) > (limit := self._board.network.channel.send_bytes):
            text = f"the reply is over grpc.max_send_message_length, which is {limit:,} bytes."
            raise ServingError(Code.RESOURCE_EXHAUSTED, text)
        return PREFIX.pack(0, len(message)) + message


class Dialogue:
    """A reflection call, in which each question is answered as it arrives."""

    def __init__(
        self,
        board: Switchboard,
        room: Room,
        connection: Connection,
        stream: Stream,
        headers: Headers,
    ) -> None:
        self._board, self._room, self._connection = board, room, connection
        self._stream, self._headers = stream, headers
        self._unread = bytearray()
        self._questions = self._received = self._sent = 0
        self._code: Code | None = None
        room.calls -= 1
        connection.send(stream, wire.HEADERS, b"", b"")

    def receive(self, chunk: bytes) -> None:
        if self._code is not None:
            return
        self._unread += chunk
        self._received += len(chunk)
        try:
            while (question := self._next_question()) is not None:
                reply = reflection.answer(question)
                self._room.bodies.check(len(reply))
                self._sent += len(reply)
                self._connection.send(self._stream, b"", PREFIX.pack(0, len(reply)) + reply, b"")
        except Exception as error:
            self._end(explained(error))

    def complete(self) -> None:
        self._end(invalid("the request is cut short.") if self._unread else None)

    def time_out(self) -> None:
        message = f"a reflection call lasts at most {self._board.limits.read_seconds:g} s."
        self._end(ServingError(Code.DEADLINE_EXCEEDED, message))

    def close(self) -> None:
        self._room.calls += 1
        code, sizes = _CANCELLED if self._code is None else self._code, (self._received, self._sent)
        self._board.record(self._connection, self._stream, self._headers, code, sizes)

    def _next_question(self) -> bytes | None:
        if len(self._unread) < PREFIX.size:
            return None
        is_compressed, size = PREFIX.unpack_from(self._unread)
        if size > _QUESTION_BYTES or self._questions == _QUESTIONS:
            message = f"reflection takes {_QUESTIONS} questions of {_QUESTION_BYTES} bytes at most."
            raise ServingError(Code.RESOURCE_EXHAUSTED, message)
        if len(self._stream.unsent) > _QUERY_BYTES * 4:
            raise ServingError(Code.RESOURCE_EXHAUSTED, "the earlier answers have not been taken.")
        if len(self._unread) < (end := PREFIX.size + size):
            return None
        question = bytes(self._unread[PREFIX.size : end])
        del self._unread[:end]
        self._questions += 1
        return decompress(question, _QUESTION_BYTES) if is_compressed else question

    def _end(self, error: ServingError | None) -> None:
        if self._code is None:
            self._code = error.code if error else _OK
            trailers = wire.failure(error) if error else wire.SUCCESS
            self._connection.send(self._stream, b"", b"", trailers)


def _refuse(connection: Connection, stream: Stream, error: ServingError, status: int = 200) -> None:
    connection.send(stream, b"", b"", wire.refusal(error, status))
    if connection.is_surplus or (error.code is Code.UNAVAILABLE and connection.door.is_crowded):
        connection.wind_down()


# The gRPC port and Unix socket: claim them, open them, and close them without dropping a call.

log = logging.getLogger(__name__)


class GrpcListener:
    """Creating it claims the port. Then call `open`, or not, and `close`."""

    def __init__(self, service: Service) -> None:
        network = self._network = service.settings.network
        self._settings = service.settings
        door, tls = Door(service.settings.limits, service.bodies), None
        if network.grpc_tls:
            tls = server_context(network.grpc_tls)
            tls.set_alpn_protocols(["h2"])
        welcome = functools.partial(Connection, door, network.channel, Switchboard(service).begin)
        self._listener = Listener(door, tls, welcome)
        self._sockets: dict[str, socket.socket] = {}
        self.address: tuple[str, int] | None = None
        with contextlib.ExitStack() as stack:
            if network.grpc_port is not None:
                bound = listening.bind(network.host, network.grpc_port, "--port")
                self._sockets["--port"] = stack.enter_context(bound)
                self.address = bound.getsockname()[:2]
            if network.grpc_socket:
                unix = stack.enter_context(listening.bound_path(network.grpc_socket))
                self._sockets["--grpc_socket_path"] = unix
            self._claims = stack.pop_all()

    def open(self) -> None:
        self._listener.open([listening.listen(s, flag) for flag, s in self._sockets.items()])
        if self.address:
            tls = self._network.grpc_tls
            audience = listening.audience(self.address[0], self._network.token, tls)
            where = listening.authority(*self.address) + (" with TLS" if tls else "")
            log.info("gRPC is at %s, %s", where, audience)
        if self._network.grpc_socket:
            log.info("gRPC is at unix:%s", self._network.grpc_socket)

    async def close(self) -> None:
        with self._claims:
            await self._listener.close(self._settings.drain_seconds)
