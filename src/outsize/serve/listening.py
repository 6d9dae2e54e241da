"""Listening ports: claim one, accept within a limit, and close without a loss."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, cast

from outsize.errors import ArgumentError
from outsize.serve.in_flight import Allowance
from outsize.serve.settings import Limits, Tls

# What both ports do alike: accept within a limit, watch the time, and close without a loss.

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


# Claim a port, and say why if that fails.


def bind(host: str, port: int, flag: str) -> socket.socket:
    """A socket that does not listen yet. `flag` is the one that named the port."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first.
        bound = socket.socket(family, kind, protocol)
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    except OSError as error:
        raise _cannot_listen(host, port, flag, error) from None
    return bound


@contextlib.contextmanager
def bound_path(path: Path) -> Iterator[socket.socket]:
    """A Unix socket that does not listen yet. One that a dead server has left is replaced."""
    with socket.socket(socket.AF_UNIX) as bound:
        try:
            if path.is_socket() and _is_dead(path):
                path.unlink()
            bound.bind(os.fspath(path))
            own = path.stat()
        except OSError as error:
            raise ArgumentError(
                f"cannot listen on {path}: {error.strerror or error}. "
                "Choose another --grpc_socket_path."
            ) from None
        try:
            yield bound
        finally:
            with contextlib.suppress(OSError):
                found = path.stat()  # While we drained, a successor may have taken the name.
                if (found.st_ino, found.st_mtime_ns) == (own.st_ino, own.st_mtime_ns):
                    path.unlink()


def listen(bound: socket.socket, flag: str) -> socket.socket:
    try:
        bound.listen(BACKLOG)
    except OSError as error:  # Another server has bound the same port, and opened it first.
        host, port = bound.getsockname()[:2]
        raise _cannot_listen(host, port, flag, error) from None
    return bound


def _is_dead(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(os.fspath(path)) == errno.ECONNREFUSED


def _cannot_listen(host: str, port: int, flag: str, error: OSError) -> ArgumentError:
    is_lookup = isinstance(error, socket.gaierror) or error.errno is None
    reason = str(error) if is_lookup else os.strerror(error.errno or 0)
    culprit = flag if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
    return ArgumentError(
        f"cannot listen on {host}, port {port}: {reason}. Choose another {culprit}."
    )


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def audience(host: str, token: bytes | None, tls: Tls | None) -> str:
    """Who can use a port, for the log."""
    if ipaddress.ip_address(host).is_loopback:
        return "for this machine only; --host=0.0.0.0 opens it to others"
    if token or (tls and tls.client_authority):
        return "for clients that authenticate"
    return "for anyone who can reach it: there is no authentication"
