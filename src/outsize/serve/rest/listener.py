"""The REST port: claim it, open it, and close it without dropping a request."""

import asyncio
import errno
import os
import socket

from aiohttp import web

from outsize.errors import ArgumentError
from outsize.serve.occupancy import Occupancy
from outsize.serve.rest.handler import answer
from outsize.serve.service import Service
from outsize.serve.settings import Settings

_BACKLOG = 1024
# For answers that are computed, but that their clients have not yet read.
_FLUSH_SECONDS = 5


class RestListener:
    """Call `bind`, `open` and `close`, in that order. `open` may be left out."""

    def __init__(self, service: Service, settings: Settings) -> None:
        self._service = service
        self._settings = settings
        self._requests = Occupancy()
        self._closing = False
        self._http = web.Server(
            self._handle,
            access_log=None,
            auto_decompress=False,  # It would not keep to our limit.
            handler_cancellation=True,  # A request whose client has left is not run.
        )

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [bound.getsockname()[:2] for bound in self._sockets.sockets]

    async def bind(self) -> None:
        host, port = self._settings.host, self._settings.rest_port
        try:
            self._sockets = await asyncio.get_running_loop().create_server(
                self._http, host, port, backlog=_BACKLOG, start_serving=False
            )
        except OSError as error:
            is_lookup = isinstance(error, socket.gaierror) or error.errno is None
            reason = str(error) if is_lookup else os.strerror(error.errno or 0)
            flag = "rest_api_port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "host"
            raise ArgumentError(
                f"cannot listen on {host}, port {port}: {reason}. Choose another --{flag}."
            ) from None

    async def open(self) -> None:
        await self._sockets.start_serving()

    async def close(self) -> None:
        self._closing = True
        self._sockets.close()
        # Before aiohttp's own shutdown, which stops reading bodies that are still on their way.
        await self._requests.drain(self._settings.request_seconds)
        self._http.pre_shutdown()
        await self._http.shutdown(_FLUSH_SECONDS)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        with self._requests:
            response = await answer(request, self._service, self._settings)
        if self._closing or not request.content.is_eof():
            response.force_close()
        return response
