"""Addresses and interfaces, and stores that listen on one address only."""

import contextlib
import fcntl
import ipaddress
import os
import socket
from datetime import timedelta
from pathlib import Path

from torch.distributed import TCPStore  # type: ignore[attr-defined]

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def host_store(address: str) -> TCPStore:
    """Left to itself, a TCPStore listens on every interface."""
    listener = socket.create_server((address, 0), family=_family(address), backlog=4096)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_store(address: str, port: int, seconds: float) -> TCPStore:
    return TCPStore(address, port, timeout=timedelta(seconds=seconds))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def address_towards(host: str) -> str:
    """The address of this machine from which `host` is reached. Nothing is sent."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, 0, socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return LOOPBACK


def interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found


def loopback_interface() -> str:
    return next(name for name, address in interfaces().items() if address == LOOPBACK)


def disown_sockets(address: str, port: int) -> None:
    """In a forked child, let go of a server's sockets, so that they close when the parent dies."""
    with contextlib.suppress(OSError), Path(os.devnull).open() as nothing:
        for descriptor in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
            with contextlib.suppress(OSError):
                inherited = socket.socket(fileno=descriptor)
                try:
                    if inherited.getsockname()[:2] == (address, port):
                        os.dup2(nothing.fileno(), descriptor, inheritable=False)
                finally:
                    inherited.detach()


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
