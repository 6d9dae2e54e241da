"""Find the GPUs that a setting names. A child looks, since this process must not start CUDA."""

from outsize.serve.codes import Code, ServingError
from outsize.serve.formats import PYTORCH
from outsize.serve.processes import hosting
from outsize.serve.processes.launcher import Launcher
from outsize.serve.settings import NO_GPU, Gpu


class Gpus:
    def __init__(self, launcher: Launcher, seconds: float) -> None:
        self._launcher = launcher
        self._seconds = seconds
        self._found: dict[str, tuple[Gpu, ...]] = {NO_GPU: ()}

    async def find(self, names: str) -> tuple[Gpu, ...]:
        """Raises `ServingError` if one of them does not exist."""
        if names not in self._found:
            child = await self._launcher.launch(PYTORCH.module)
            try:
                self._found[names] = await child.call(self._seconds, hosting.survey, names)
            except ServingError as error:
                if child.alive:
                    raise
                raise ServingError(Code.INTERNAL, f"the search for GPUs failed: {error}") from None
            finally:
                await child.stop()
        return self._found[names]
