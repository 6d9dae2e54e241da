"""Where one loaded version runs: a thread of its own, which takes requests in order of arrival."""

import asyncio
import gc
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from outsize.serve.codes import Code, ServingError, quoted
from outsize.serve.occupancy import Occupancy
from outsize.serve.servable import DEFAULT_SIGNATURE, Arrays, Servable, Signature

Loader = Callable[[Path], Servable]


class Worker:
    def __init__(self, version: int) -> None:
        self.version = version
        self.signatures: Mapping[str, Signature] = {}
        self.users = Occupancy()
        self._servable: Servable | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"version-{version}")

    async def start(self, loader: Loader, folder: Path) -> None:
        """Load and warm."""

        def load() -> Servable:
            servable = loader(folder)
            servable.warm()
            return servable

        self._servable = await asyncio.get_running_loop().run_in_executor(self._thread, load)
        self.signatures = self._servable.signatures

    def signature(self, name: str = DEFAULT_SIGNATURE) -> Signature:
        if name not in self.signatures:
            raise ServingError(
                Code.FAILED_PRECONDITION,
                f"the model has no signature {quoted(name)}, only {', '.join(self.signatures)}.",
            )
        return self.signatures[name]

    async def predict(self, signature: str, inputs: Arrays) -> Arrays:
        """The one call under every protocol. Cancelled before its turn, it never runs."""
        if self._servable is None:
            raise ServingError(Code.UNAVAILABLE, f"version {self.version} is not loaded.")
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._servable.predict, signature, inputs)

    async def stop(self, drain_seconds: float) -> None:
        await self.users.drain(drain_seconds)
        self._thread.shutdown(wait=False)
        if self._servable is not None:
            self._servable = None
            # A graph refers to itself, and would keep its tables mapped until a full collection.
            gc.collect()
