"""The gRPC port and Unix socket: claim them, open them, and close them without dropping a call."""

import contextlib
import functools
import logging
import socket

from outsize.serve import addresses
from outsize.serve.access import server_context
from outsize.serve.http2.connection import Connection
from outsize.serve.listening import Door, Listener
from outsize.serve.rpc.exchange import Switchboard
from outsize.serve.service import Service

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
                bound = addresses.bind(network.host, network.grpc_port, "--port")
                self._sockets["--port"] = stack.enter_context(bound)
                self.address = bound.getsockname()[:2]
            if network.grpc_socket:
                unix = stack.enter_context(addresses.bound_path(network.grpc_socket))
                self._sockets["--grpc_socket_path"] = unix
            self._claims = stack.pop_all()

    def open(self) -> None:
        self._listener.open([addresses.listen(s, flag) for flag, s in self._sockets.items()])
        if self.address:
            tls = self._network.grpc_tls
            audience = addresses.audience(self.address[0], self._network.token, tls)
            where = addresses.authority(*self.address) + (" with TLS" if tls else "")
            log.info("gRPC is at %s, %s", where, audience)
        if self._network.grpc_socket:
            log.info("gRPC is at unix:%s", self._network.grpc_socket)

    async def close(self) -> None:
        with self._claims:
            await self._listener.close(self._settings.drain_seconds)
