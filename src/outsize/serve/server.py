"""Start the server, keep it running, and stop it in order."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import uvloop

from outsize.serve.codes import ServingError
from outsize.serve.config import read_models
from outsize.serve.processes.children import Launcher
from outsize.serve.rest.listener import RestListener
from outsize.serve.rpc.listener import GrpcListener
from outsize.serve.service import Service
from outsize.serve.settings import Settings

log = logging.getLogger(__name__)


class Running(NamedTuple):
    service: Service
    rest_address: tuple[str, int] | None
    grpc_address: tuple[str, int] | None


@contextlib.asynccontextmanager
async def serving(settings: Settings, launcher: Launcher) -> AsyncIterator[Running]:
    """Answer requests inside the block. On leaving it, finish those that have begun.

    The ports are claimed first, so that a clash shows at once, and opened last, so that whoever
    connects finds loaded what was on disk, unless that is slow to load.
    """
    service, network = Service(settings, launcher), settings.network
    listeners: list[RestListener | GrpcListener] = []
    rest = rpc = follower = None
    try:
        if network.rest_port is not None:
            listeners.append(rest := RestListener(service, network.rest_port))
        if network.grpc_port is not None or network.grpc_socket:
            listeners.append(rpc := GrpcListener(service))
        await service.start()
        for listener in listeners:
            listener.open()
        if settings.config_file and settings.config_poll_seconds:
            follower = asyncio.create_task(_follow(service, settings.config_file))
        yield Running(service, rest.address if rest else None, rpc.address if rpc else None)
    finally:
        service.stopping.set()
        if follower:
            follower.cancel()
        await asyncio.gather(*(listener.close() for listener in listeners))
        await service.close()


def run(settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C. A second signal ends the process without waiting."""
    with contextlib.suppress(OSError, ValueError):  # The usual 1,024 is below our own limits.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()  # A full collection over all that has been imported would stall every request.
    with contextlib.closing(Launcher()) as launcher:
        uvloop.run(_serve_until_signal(settings, launcher))


async def _serve_until_signal(settings: Settings, launcher: Launcher) -> None:
    async def serve() -> None:
        async with serving(settings, launcher):
            await asyncio.Future()

    task = asyncio.create_task(serve())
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


async def _follow(service: Service, path: Path) -> None:
    """Apply the config file whenever it differs from what is served. A bad one changes nothing."""
    complaint = ""
    while True:
        await asyncio.sleep(service.settings.config_poll_seconds)
        try:
            models = await asyncio.to_thread(read_models, path)
            if list(models) != [model.settings for model in service.models.values()]:
                service.configure(models)
            complaint = ""
        except ServingError as error:
            if error.message != complaint:
                log.error("the config file is ignored: %s", error)
            complaint = error.message
