"""The server's children: how each is started, and the server's end of its channel."""

import asyncio
import contextlib
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from outsize.forks import NUMBER, signal_name
from outsize.kernels.threads import usable_cores
from outsize.serve.codes import Code, KilledError, ServingError
from outsize.serve.processes.frames import LENGTH, frame, unframe

# The server's end of one child process.

T = TypeVar("T")

# A killed process can linger inside a read from a dead disk.
_DYING_SECONDS = 10
_ORPHANED = "ended with its parent"


class Child(asyncio.Protocol):
    """Runs one call at a time."""

    def __init__(self, leash: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._leash = leash
        self._received = bytearray()
        self._reply: asyncio.Future[tuple[bool, Any] | None] | None = None
        self._turn = asyncio.Lock()
        self.alive = True
        self.hosted = {0}
        """The keys under which it holds versions: its first, and those that it has taken over."""
        self.pid = 0
        """Known once it has started."""
        self.ended: asyncio.Future[str] = self._loop.create_future()
        """Says how it ended, once its memory has been returned."""
        self._loop.add_reader(leash.fileno(), self._read_fate)

    async def call(self, seconds: float, function: Callable[..., T], *args: object) -> T:
        """A call that is cancelled, or outlasts `seconds`, takes the process with it."""
        async with self._turn:
            return await self._call(seconds, function, args)

    async def _call(self, seconds: float, function: Callable[..., T], args: object) -> T:
        outcome = None
        if self.alive:
            reply = self._reply = self._loop.create_future()
            self._transport.writelines(frame((function, args)))
            timer = self._loop.call_later(seconds, _expire, reply)  # cheaper than `asyncio.timeout`
            try:
                outcome = await reply
            except TimeoutError:
                await self.stop()
                message = f"its process was killed after {seconds:g} s without an answer."
                raise ServingError(Code.DEADLINE_EXCEEDED, message) from None
            except asyncio.CancelledError:
                self.kill()
                raise
            finally:
                timer.cancel()
        if outcome is None:
            fate = await self.stop()
            kind = KilledError if fate in (_ORPHANED, "was killed by SIGKILL") else ServingError
            raise kind(Code.INTERNAL, f"its process {fate}.")
        succeeded, value = outcome
        if not succeeded:
            raise value
        return cast(T, value)

    def kill(self) -> None:
        self.alive = False
        with contextlib.suppress(OSError):
            self._leash.shutdown(socket.SHUT_WR)

    async def stop(self) -> str:
        self.kill()
        await asyncio.wait([self.ended], timeout=_DYING_SECONDS)
        return self.ended.result() if self.ended.done() else "does not respond to SIGKILL"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.ended.add_done_callback(lambda _: self._transport.abort())

    def data_received(self, data: bytes) -> None:
        self._received += data
        size = len(self._received)
        if size >= LENGTH.size and size == LENGTH.unpack_from(self._received)[0]:
            reply, self._received = self._received, bytearray()
            self._settle(unframe(reply))

    def connection_lost(self, exc: Exception | None) -> None:
        self.kill()
        self._settle(None)

    def _settle(self, outcome: tuple[bool, Any] | None) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(outcome)
        self._reply = None

    def _read_fate(self) -> None:
        number = None  # if the template has died
        with contextlib.suppress(OSError, struct.error):
            (number,) = NUMBER.unpack(self._leash.recv(NUMBER.size))
        if not self.pid and number is not None and number > 0:
            self.pid = number
            return
        self._loop.remove_reader(self._leash.fileno())
        self._leash.close()
        self.alive = False
        self.ended.set_result(_fate(number, has_started=bool(self.pid)))


def _expire(reply: asyncio.Future[Any]) -> None:
    if not reply.done():
        reply.set_exception(TimeoutError())


def _fate(number: int | None, *, has_started: bool) -> str:
    if number is None:
        return _ORPHANED
    if not has_started:
        return f"could not start: {os.strerror(-number)}"
    return (
        f"exited with status {number}" if number >= 0 else f"was killed by {signal_name(-number)}"
    )


# Start children, each from the template that has imported what it needs.

# What the operator has set wins.
_ENVIRONMENT = {
    # An idle model's threads must not spin on the cores of a busy one.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start one for each of the machine's cores.
    "ORT_DISABLE_TELEMETRY": "1",
    # Should an import ask whether there is a GPU, the answer must not start CUDA before we fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


class Launcher:
    """Use it from one thread, which must outlive the children."""

    def __init__(self) -> None:
        self._templates: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}

    async def launch(self, module: str) -> Child:
        """Returns at once. The first call to the child waits for `module` to be imported."""
        try:
            control = self._control(module)
            (channel, far_channel), (leash, far_leash) = socket.socketpair(), socket.socketpair()
            with far_channel, far_leash:
                socket.send_fds(control, [b"."], [far_channel.fileno(), far_leash.fileno()])
        except OSError as error:
            raise ServingError(Code.RESOURCE_EXHAUSTED, f"no process starts: {error}") from None
        child = Child(leash)
        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: child, sock=channel)
        except BaseException:
            child.kill()
            raise
        return child

    def close(self) -> None:
        for module in list(self._templates):
            self._discard(module)

    def _control(self, module: str) -> socket.socket:
        if module in self._templates and self._templates[module][0].poll() is not None:
            self._discard(module)
        if module not in self._templates:
            control, far = socket.socketpair()
            control.settimeout(1)  # It blocks only if hundreds of launches go unheard.
            program = [sys.executable, "-P", "-m", f"{__package__}.template"]
            with far:
                process = subprocess.Popen(
                    [*program, module, str(far.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    env=_ENVIRONMENT | {"OMP_NUM_THREADS": str(usable_cores())} | dict(os.environ),
                    pass_fds=[far.fileno()],
                    process_group=0,  # Ctrl-C is for the server alone.
                )
            self._templates[module] = process, control
        return self._templates[module][1]

    def _discard(self, module: str) -> None:
        process, control = self._templates.pop(module)
        control.close()
        try:
            process.wait(0.5)
        except subprocess.TimeoutExpired:  # It is still importing, or a child lives on.
            process.kill()
            process.wait()
