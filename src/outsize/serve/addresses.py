"""Claim a port, and say why if that fails."""

import errno
import ipaddress
import os
import socket

from outsize.errors import ArgumentError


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
        raise cannot_listen(host, port, flag, error) from None
    return bound


def cannot_listen(host: str, port: int, flag: str, error: OSError) -> ArgumentError:
    is_lookup = isinstance(error, socket.gaierror) or error.errno is None
    reason = str(error) if is_lookup else os.strerror(error.errno or 0)
    culprit = flag if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
    return ArgumentError(
        f"cannot listen on {host}, port {port}: {reason}. Choose another {culprit}."
    )


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def audience(host: str, is_guarded: bool) -> str:
    """Who can use a port, for the log."""
    if ipaddress.ip_address(host).is_loopback:
        return "for this machine only; --host=0.0.0.0 opens it to others"
    if is_guarded:
        return "for clients that authenticate"
    return "for anyone who can reach it: there is no authentication"
