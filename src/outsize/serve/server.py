"""Start the server, keep it running, and stop it in order."""

import asyncio
import contextlib
import ipaddress
import logging
import signal
import sys
from collections.abc import AsyncIterator

from outsize.serve.formats import load_servable
from outsize.serve.rest.listener import RestListener
from outsize.serve.service import Service
from outsize.serve.settings import Settings
from outsize.serve.worker import Loader

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def serving(
    settings: Settings, loader: Loader = load_servable
) -> AsyncIterator[tuple[Service, RestListener]]:
    """Answer requests inside the block. On leaving it, finish those that have begun.

    The port is claimed first, so that a clash shows at once, and opened last, so that whoever
    connects finds loaded what was on disk.
    """
    service = Service(settings, loader)
    rest = RestListener(service, settings)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(service.close)
        await rest.bind()
        stack.push_async_callback(rest.close)
        await service.refresh()
        await rest.open()
        for host, port in rest.addresses:
            _announce(host, port)
        yield service, rest


def run(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C. A second signal ends the process without waiting."""
    if sys.platform == "win32":
        asyncio.run(_serve(settings))
    else:
        import uvloop

        uvloop.run(_serve_until_signal(settings))


async def _serve(settings: Settings) -> None:
    async with serving(settings) as (service, _):
        await service.watch()
        await asyncio.Future()


async def _serve_until_signal(settings: Settings) -> None:
    task = asyncio.create_task(_serve(settings))
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop() -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        log.info("stopping")
        task.cancel()

    for number in signals:
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def _announce(host: str, port: int) -> None:
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if ipaddress.ip_address(host).is_loopback:
        log.info("REST is at %s, for this machine only; --host=0.0.0.0 opens it to others", url)
    else:
        log.info("REST is at %s, for anyone who can reach it: there is no authentication", url)
