"""What both ports do alike: accept within a limit, watch the time, and close without a loss."""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, cast

from outsize.serve.allowance import Allowance
from outsize.serve.settings import Limits

log = logging.getLogger(__name__)

BACKLOG = 4096
# This many connections past the limit are told so. Any more are closed unheard.
_SURPLUS = 256


class Visitor(Protocol):
    """A connection's `asyncio.Protocol`. It is in its door's `connections` while it is open."""

    ended: asyncio.Future[None]

    def enforce_deadline(self, now: float) -> None: ...

    def wind_down(self) -> None:
        """Close once the requests that have begun are answered. It may be called often."""

    def abort(self) -> None: ...


@dataclass
class Door:
    """What the connections of one port share."""

    limits: Limits
    bodies: Allowance
    connections: set[Visitor] = field(default_factory=set)
    closing: bool = False

    @property
    def is_crowded(self) -> bool:
        """Then a client that is told to try later must also give up its connection."""
        return 2 * len(self.connections) > self.limits.connections


class Listener:
    def __init__(
        self, door: Door, tls: ssl.SSLContext | None, welcome: Callable[[bool], Visitor]
    ) -> None:
        """`welcome` is told whether the connection is past the limit."""
        self._door, self._tls, self._welcome = door, tls, welcome
        self._sockets: Sequence[socket.socket] = ()
        self._visits: set[asyncio.Task[None]] = set()
        self._watchman: asyncio.Task[None] | None = None

    def open(self, sockets: Sequence[socket.socket]) -> None:
        """They are listening already, and are ours to close."""
        self._sockets = sockets
        self._watchman = asyncio.create_task(self._enforce_deadlines())
        for listening in sockets:
            listening.setblocking(False)
            self._listen(listening)

    async def close(self, seconds: float) -> None:
        """Requests that have begun get this long to finish."""
        self._door.closing = True
        for listening in self._sockets:
            asyncio.get_running_loop().remove_reader(listening.fileno())
            # To their clients, those that the kernel has queued are open. Closing would reset them.
            self._accept(listening, BACKLOG + 1)
            listening.close()
        deadline = time.monotonic() + seconds
        while self._visits and time.monotonic() < deadline:
            # The pause lets a request that has been sent, but not yet read, count as begun.
            await asyncio.wait(self._visits, timeout=0.05)
            for connection in list(self._door.connections):
                connection.wind_down()
        for connection in list(self._door.connections):
            connection.abort()
        for task in filter(None, (self._watchman, *self._visits)):
            task.cancel()

    def _listen(self, listening: socket.socket) -> None:
        if not self._door.closing:
            asyncio.get_running_loop().add_reader(listening.fileno(), self._accept, listening, 64)

    def _accept(self, listening: socket.socket, most: int) -> None:
        """Not the loop's own server, which would not count a connection in its TLS handshake."""
        for _ in range(most):
            try:
                client, _ = listening.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                log.error("cannot accept a connection: %s", error.strerror)
                asyncio.get_running_loop().remove_reader(listening.fileno())
                asyncio.get_running_loop().call_later(1, self._listen, listening)
                return
            if len(self._visits) >= self._door.limits.connections + _SURPLUS:
                client.close()
                continue
            visitor = self._welcome(len(self._visits) >= self._door.limits.connections)
            visit = asyncio.create_task(self._visit(client, visitor))
            self._visits.add(visit)
            visit.add_done_callback(self._visits.discard)

    async def _visit(self, client: socket.socket, visitor: Visitor) -> None:
        with contextlib.suppress(OSError):  # The handshake has failed, or the client has left.
            if client.family != socket.AF_UNIX:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: cast(asyncio.Protocol, visitor),
                client,
                ssl=self._tls,
                ssl_handshake_timeout=self._door.limits.read_seconds if self._tls else None,
            )
            await visitor.ended

    async def _enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(min(self._door.limits.read_seconds / 4, 1))
            now = time.monotonic()
            for connection in list(self._door.connections):
                connection.enforce_deadline(now)
