"""Start the server, keep it running, and stop it in order."""

import asyncio
import contextlib
import functools
import gc
import logging
import resource
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import uvloop

from outsize.serve.codes import ServingError, one_line
from outsize.serve.config import read_models
from outsize.serve.processes.children import Launcher
from outsize.serve.rest.listener import RestListener
from outsize.serve.rpc.listener import GrpcListener
from outsize.serve.service import Service
from outsize.serve.settings import Settings, Url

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
    rest = rpc = None
    followers: list[asyncio.Task[None]] = []
    try:
        if network.rest_port is not None:
            listeners.append(rest := RestListener(service, network.rest_port))
        if network.grpc_port is not None or network.grpc_socket:
            listeners.append(rpc := GrpcListener(service))
        await service.start()
        for listener in listeners:
            listener.open()
        followers = _start_following(service)
        yield Running(service, rest.address if rest else None, rpc.address if rpc else None)
    finally:
        service.stopping.set()
        for follower in followers:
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


async def _follow(seconds: float, subject: str, step: Callable[[], Awaitable[None]]) -> None:
    """A step that fails changes nothing, and is complained of once."""
    complaint = ""
    while True:
        await asyncio.sleep(seconds)
        try:
            await step()
            complaint = ""
        except ServingError as error:
            if error.message != complaint:
                log.error("%s is ignored: %s", subject, one_line(error.message))
            complaint = error.message


async def _apply_config(service: Service, path: Path) -> None:
    models = await asyncio.to_thread(read_models, path)
    # A policy that is spelled out is equal to the default, but hides that of a config.pbtxt.
    if [(m, m.policy.is_given) for m in models] != [(m, m.policy.is_given) for m in service.listed]:
        service.configure(models)


def _start_following(service: Service) -> list[asyncio.Task[None]]:
    settings, loops = service.settings, []
    if settings.config_file and settings.config_poll_seconds:
        step = functools.partial(_apply_config, service, settings.config_file)
        loops.append(_follow(settings.config_poll_seconds, "the config file", step))
    if (folders := settings.repositories.folders) and settings.poll_seconds:
        is_remote = any(isinstance(folder, Url) for folder in folders)
        seconds = settings.downloads.poll_seconds if is_remote else settings.poll_seconds
        loops.append(_follow(seconds, "a change to the repository", service.follow_repository))
    return list(map(asyncio.create_task, loops))
