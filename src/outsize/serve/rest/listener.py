"""The REST port: claim it, open it, and close it without dropping a request."""

import functools
import logging

from outsize.serve import addresses
from outsize.serve.access import server_context
from outsize.serve.listening import Door, Listener
from outsize.serve.rest.connection import Connection
from outsize.serve.rest.routes import Router
from outsize.serve.service import Service

log = logging.getLogger(__name__)


class RestListener:
    """Creating it claims the port. Then call `open`, or not, and `close`."""

    def __init__(self, service: Service, port: int) -> None:
        self._settings, self._network = service.settings, service.settings.network
        door = Door(service.settings.limits, service.bodies)
        tls = server_context(self._network.rest_tls) if self._network.rest_tls else None
        self._listener = Listener(door, tls, functools.partial(Connection, door, Router(service)))
        self._socket = addresses.bind(self._network.host, port, "--rest_api_port")
        self.address: tuple[str, int] = self._socket.getsockname()[:2]

    def open(self) -> None:
        self._listener.open([addresses.listen(self._socket, "--rest_api_port")])
        tls = self._network.rest_tls
        audience = addresses.audience(self.address[0], self._network.token, tls)
        url = f"{'https' if tls else 'http'}://{addresses.authority(*self.address)}"
        log.info("REST is at %s, %s", url, audience)

    async def close(self) -> None:
        await self._listener.close(self._settings.drain_seconds)
        self._socket.close()
