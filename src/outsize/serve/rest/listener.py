"""The REST port, and the HTTP/1.1 connections that it accepts."""

import asyncio
import functools
import logging
import re
import time
from collections import deque
from typing import cast

import httptools

from outsize.serve import listening
from outsize.serve.access import server_context
from outsize.serve.codecs import as_body
from outsize.serve.codes import Code, ServingError, TooLargeError
from outsize.serve.listening import Door, Listener
from outsize.serve.records.visits import Visit
from outsize.serve.rest.messages import Reply, Request, failure, refusal
from outsize.serve.rest.routes import Router
from outsize.serve.service import Service

# One HTTP/1.1 connection, within limits on size and time. The parser is llhttp.

_HEAD_BYTES = 64 << 10
_ORIGIN = re.compile(rb"^https?://[^/]*", re.IGNORECASE)
# Longer than load balancers keep theirs, or they would send on one that we are closing.
_IDLE_SECONDS = 620
# After a refusal, what the client is still sending is read and dropped. Closing at once would
# reset the connection, and the client would never see why.
_LINGER_SECONDS = 5
# A client that has just connected has a request on its way, which a stopping server waits for.
_FIRST_REQUEST_SECONDS = 0.5


class _StopReadingError(Exception):
    """Unwinds the parser after a refusal."""


class Connection(asyncio.Protocol):
    def __init__(self, door: Door, router: Router, is_surplus: bool) -> None:
        """A connection that `is_surplus` is only told so."""
        self._door, self._router = door, router
        self._loop = asyncio.get_running_loop()
        self._is_surplus = is_surplus
        self._parser = httptools.HttpRequestParser(self)
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._deadline = time.monotonic() + door.limits.read_seconds
        # The request that is arriving.
        self._is_receiving = False
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._unparsed_bytes = self._head_bytes = 0
        self._request: Request | None = None
        self._body = bytearray()
        # Those that have arrived, and any refusal that ends them.
        self._waiting: deque[Request | Reply] = deque()
        self._answering: asyncio.Task[None] | None = None
        self._held_bytes = 0
        self._is_deaf = self._is_blocked = self._is_paused = False

    def enforce_deadline(self, now: float) -> None:
        if self._answering or now < self._deadline:
            return
        if self._is_receiving and not (self._is_deaf or self._is_blocked):
            seconds = self._door.limits.read_seconds
            self._refuse(refusal(408, f"the request did not arrive within {seconds:g} s."))
        else:
            self._transport.abort()

    def wind_down(self) -> None:
        is_busy = self._answering or self._waiting or self._is_receiving
        if not is_busy and time.monotonic() > self._expected_until:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    # From the transport.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._client = transport.get_extra_info("peername")
        self._door.connections.add(self)
        self._expected_until = time.monotonic() + _FIRST_REQUEST_SECONDS

    def connection_lost(self, exc: Exception | None) -> None:
        if self._answering:
            self._answering.cancel()  # A request whose client has left is not run.
        self._waiting.clear()
        self._release(self._held_bytes)
        self._door.connections.discard(self)
        self._body.clear()
        del self._parser  # It refers back to us.
        if not self.ended.done():
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        while not self._is_deaf:
            self._unparsed_bytes += len(data)
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                self._refuse(refusal(400, f"the request is not valid HTTP: {error}."))
            else:
                # The parser gathers a header for as long as it goes on.
                if self._unparsed_bytes > _HEAD_BYTES:
                    self._refuse(_HEAD_TOO_LONG)
                return

    def pause_writing(self) -> None:
        self._is_blocked = True

    def resume_writing(self) -> None:
        self._is_blocked = False
        self._advance()

    # From the parser.

    def on_message_begin(self) -> None:
        self._is_receiving, self._expected_until = True, 0
        self._url, self._headers, self._head_bytes = b"", {}, 0
        self._deadline = time.monotonic() + self._door.limits.read_seconds

    def on_url(self, url: bytes) -> None:
        self._url += url
        self._head_bytes += len(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request is None:  # Else it is a trailer.
            self._headers[name.lower()] = value
            self._head_bytes += len(name) + len(value) + 4

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        if self._head_bytes > _HEAD_BYTES:
            raise self._stop(_HEAD_TOO_LONG)
        if self._parser.should_upgrade():
            return
        method, path = self._parser.get_method().decode(), self._url.partition(b"?")[0]
        if not path.startswith(b"/"):  # A client that takes us for its proxy sends the whole URL.
            path = _ORIGIN.sub(b"", path)
        keep_alive = self._parser.should_keep_alive()
        self._request = Request(method, path.decode(errors="replace"), self._headers, keep_alive)
        try:
            if self._is_surplus:
                raise ServingError(Code.UNAVAILABLE, "the server is at its --max_connections.")
            self._router.screen(self._request)
            size = int(self._headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)
            self._check_size(size)
            self._door.bodies.check(size)
        except ServingError as error:
            raise self._stop(failure(error)) from None
        expects = self._headers.get(b"expect")
        if expects and expects.lower() == b"100-continue" and not self._answering:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._unparsed_bytes = 0
        try:
            self._check_size(len(self._body) + len(chunk))
            self._door.bodies.take(len(chunk))
        except ServingError as error:
            raise self._stop(failure(error)) from None
        self._held_bytes += len(chunk)
        self._body += chunk

    def on_message_complete(self) -> None:
        if self._request is None:
            return
        self._request.body, self._body = as_body(self._body), bytearray()
        self._waiting.append(self._request)
        self._request, self._is_receiving, self._unparsed_bytes = None, False, 0
        self._advance()

    # Our own.

    def _check_size(self, size: int) -> None:
        if size > self._door.limits.body_bytes:
            raise TooLargeError("the request body", self._door.limits.body_bytes)

    def _release(self, nbytes: int) -> None:
        self._held_bytes -= nbytes
        self._door.bodies.give_back(nbytes)

    def _decline_upgrade(self) -> bytes:
        """Java's client and curl offer HTTP/2. The parser stops there, so it needs a new head."""
        if self._headers.pop(b"upgrade", None) is None:
            self._refuse(refusal(400, "this is not a proxy."))
            return b""
        lines = [b"%s %s HTTP/1.1" % (self._parser.get_method(), self._url)]
        lines += [b"%s: %s" % header for header in self._headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", b""])

    def _stop(self, reply: Reply) -> _StopReadingError:
        self._refuse(reply)
        return _StopReadingError()

    def _refuse(self, reply: Reply) -> None:
        """Reply after the requests that came before, and read no more."""
        if not self._is_deaf:
            self._is_deaf = True
            self._release(len(self._body))
            self._body.clear()
            self._waiting.append(reply)
            self._record(self._request or Request("", "", {}, False), reply, time.monotonic())
            self._advance()

    def _advance(self) -> None:
        """Requests are answered one by one, and no faster than the client takes the replies."""
        if self._transport.is_closing():
            return
        if self._waiting and not (self._answering or self._is_blocked):
            item = self._waiting.popleft()
            if isinstance(item, Request):
                self._answering = self._loop.create_task(self._answer(item))
            else:
                self._write(item, keep_alive=False)
                self._is_receiving = False
                self._deadline = time.monotonic() + _LINGER_SECONDS
                if self._transport.can_write_eof():
                    self._transport.write_eof()
        elif not (self._answering or self._is_deaf):
            is_busy = self._is_receiving or self._is_blocked
            seconds = self._door.limits.read_seconds if is_busy else _IDLE_SECONDS
            self._deadline = time.monotonic() + seconds
        if self._is_paused != bool(self._waiting):
            self._is_paused = not self._is_paused
            (self._transport.pause_reading if self._is_paused else self._transport.resume_reading)()

    async def _answer(self, request: Request) -> None:
        if self._router.visits is None:
            reply = await self._router.answer(request)
        else:
            reply, started = _ABANDONED, time.monotonic()
            try:
                reply = await self._router.answer(request)
            finally:
                self._record(request, reply, started)
        self._answering = None
        if self._transport.is_closing():
            return
        self._release(len(request.body))
        is_unwelcome = self._door.closing or (reply.status == 503 and self._door.is_crowded)
        is_last = is_unwelcome and not (self._waiting or self._is_receiving)
        keep_alive = request.keep_alive and not is_last
        self._write(reply, keep_alive, has_body=request.method != "HEAD")
        if keep_alive:
            self._advance()
        else:
            self._is_deaf = True
            self._deadline = time.monotonic() + self._door.limits.read_seconds
            self._transport.close()

    def _record(self, request: Request, reply: Reply, started: float) -> None:
        if self._router.visits is not None:
            asked = self._client, request.method, request.path, request.headers
            sizes = len(request.body), len(reply.body)
            self._router.visits.record(Visit(*asked, reply.status, *sizes, started, request.work()))

    def _write(self, reply: Reply, keep_alive: bool, has_body: bool = True) -> None:
        # An HTTP/1.0 client, such as ApacheBench, has to be told that the connection stays.
        fate = b"Connection: keep-alive\r\n" if keep_alive else b"Connection: close\r\n"
        head, body = reply.head(self._router.headers + fate), reply.body if has_body else b""
        if len(body) < _HEAD_BYTES:
            self._transport.write(head + body)
        else:
            self._transport.writelines([head, body])


_ABANDONED = Reply(b"", 499)
_HEAD_TOO_LONG = refusal(431, f"the request's headers are over {_HEAD_BYTES:,} bytes.")


# The REST port: claim it, open it, and close it without dropping a request.

log = logging.getLogger(__name__)


class RestListener:
    """Creating it claims the port. Then call `open`, or not, and `close`."""

    def __init__(self, service: Service, port: int) -> None:
        self._settings, self._network = service.settings, service.settings.network
        door = Door(service.settings.limits, service.bodies)
        tls = server_context(self._network.rest_tls) if self._network.rest_tls else None
        self._listener = Listener(door, tls, functools.partial(Connection, door, Router(service)))
        self._socket = listening.bind(self._network.host, port, "--rest_api_port")
        self.address: tuple[str, int] = self._socket.getsockname()[:2]

    def open(self) -> None:
        self._listener.open([listening.listen(self._socket, "--rest_api_port")])
        tls = self._network.rest_tls
        audience = listening.audience(self.address[0], self._network.token, tls)
        url = f"{'https' if tls else 'http'}://{listening.authority(*self.address)}"
        log.info("REST is at %s, %s", url, audience)

    async def close(self) -> None:
        await self._listener.close(self._settings.drain_seconds)
        self._socket.close()
