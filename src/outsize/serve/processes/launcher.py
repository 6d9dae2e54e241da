"""Start children, each from the template that has imported what it needs."""

import asyncio
import os
import socket
import subprocess
import sys

from outsize.kernels.threads import usable_cores
from outsize.serve.codes import Code, ServingError
from outsize.serve.processes.child import Child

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
        except subprocess.TimeoutExpired:  # It is still importing.
            process.kill()
            process.wait()
