"""Claim a port, and say why if that fails."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from outsize.errors import ArgumentError
from outsize.serve.listening import BACKLOG
from outsize.serve.settings import Tls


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
