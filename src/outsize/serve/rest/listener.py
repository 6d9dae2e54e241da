"""The REST port: claim it, open it, and close it without dropping a request."""

import asyncio
import contextlib
import logging
import socket
import time

from outsize.serve import addresses
from outsize.serve.access import server_context
from outsize.serve.rest.connection import Connection, Door
from outsize.serve.rest.routes import Router
from outsize.serve.service import Service

log = logging.getLogger(__name__)

_BACKLOG = 4096
# This many connections past the limit are told so. Any more are closed unheard.
_SURPLUS = 256
_CORS = (
    b"Access-Control-Allow-Origin: *\r\nAccess-Control-Allow-Methods: GET, POST\r\n"
    b"Access-Control-Allow-Headers: Authorization, Content-Encoding, Content-Type\r\n"
)


class RestListener:
    """Creating it claims the port. Then call `open`, or not, and `close`."""

    def __init__(self, service: Service, port: int) -> None:
        self._network, self._limits = service.settings.network, service.settings.limits
        router = Router(service)
        headers = _CORS if self._network.cors else b""
        self._door = Door(self._limits, service.bodies, router.screen, router.answer, headers)
        self._tls = server_context(self._network.rest_tls) if self._network.rest_tls else None
        self._socket = addresses.bind(self._network.host, port, "--rest_api_port")
        self.address: tuple[str, int] = self._socket.getsockname()[:2]
        self._visits: set[asyncio.Task[None]] = set()
        self._watchman = asyncio.create_task(self._enforce_deadlines())

    async def open(self) -> None:
        try:
            self._socket.listen(_BACKLOG)
        except OSError as error:
            raise addresses.cannot_listen(*self.address, "--rest_api_port", error) from None
        self._socket.setblocking(False)
        self._listen()
        tls = self._network.rest_tls
        is_guarded = bool(self._network.token or (tls and tls.client_authority))
        url = f"{'https' if tls else 'http'}://{addresses.authority(*self.address)}"
        log.info("REST is at %s, %s", url, addresses.audience(self.address[0], is_guarded))

    async def close(self) -> None:
        self._door.closing = True
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()
        deadline = time.monotonic() + 2 * self._limits.read_seconds + self._network.rest_seconds
        while self._visits and time.monotonic() < deadline:
            # The pause lets a request that has been sent, but not yet read, count as begun.
            await asyncio.wait(self._visits, timeout=0.05)
            for connection in list(self._door.connections):
                connection.close_if_idle()
        for connection in list(self._door.connections):
            connection.abort()
        for task in (self._watchman, *self._visits):
            task.cancel()

    def _listen(self) -> None:
        if not self._door.closing:
            asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        """Not the loop's own server, which would not count a connection in its TLS handshake."""
        for _ in range(64):
            try:
                client, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                log.error("cannot accept a connection: %s", error.strerror)
                asyncio.get_running_loop().remove_reader(self._socket.fileno())
                asyncio.get_running_loop().call_later(1, self._listen)
                return
            if len(self._visits) >= self._limits.connections + _SURPLUS:
                client.close()
                continue
            is_surplus = len(self._visits) >= self._limits.connections
            visit = asyncio.create_task(self._visit(client, Connection(self._door, is_surplus)))
            self._visits.add(visit)
            visit.add_done_callback(self._visits.discard)

    async def _visit(self, client: socket.socket, connection: Connection) -> None:
        with contextlib.suppress(OSError):  # The handshake has failed, or the client has left.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                client,
                ssl=self._tls,
                ssl_handshake_timeout=self._limits.read_seconds if self._tls else None,
            )
            await connection.ended

    async def _enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(min(self._limits.read_seconds / 4, 1))
            now = time.monotonic()
            for connection in list(self._door.connections):
                connection.enforce_deadline(now)
