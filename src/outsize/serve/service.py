"""The served models as every protocol sees them."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.model import Model, VersionStatus
from outsize.serve.settings import Settings
from outsize.serve.worker import Loader, Worker


@dataclass(frozen=True)
class ModelSpec:
    """With neither version nor label, it means the highest available version."""

    name: str
    version: int | None = None
    label: str | None = None


class Service:
    def __init__(self, settings: Settings, loader: Loader) -> None:
        self._poll_seconds = settings.poll_seconds
        self._models = {model.name: Model(model, settings, loader) for model in settings.models}

    def status(self, spec: ModelSpec) -> list[VersionStatus]:
        statuses = self._model(spec).statuses()
        if found := [status for status in statuses if spec.version in (None, status.version)]:
            return found
        which = "versions yet" if spec.version is None else f"version {spec.version}"
        raise ServingError(Code.NOT_FOUND, f"model {quoted(spec.name)} has no {which}.")

    @contextlib.contextmanager
    def lease(self, spec: ModelSpec) -> Iterator[Worker]:
        """One version for the whole of a request. It is not unloaded in the meantime."""
        available = self._model(spec).available()
        number = max(available, default=None) if spec.version is None else spec.version
        if number not in available:
            which = "" if spec.version is None else f" {spec.version}"
            others = f" Available: {', '.join(map(str, sorted(available)))}." if available else ""
            raise ServingError(
                Code.NOT_FOUND,
                f"model {quoted(spec.name)} has no available version{which}.{others}",
            )
        with available[number].users:
            yield available[number]

    async def refresh(self) -> None:
        await asyncio.gather(*(model.refresh() for model in self._models.values()))

    async def watch(self) -> None:
        """Poll the models' folders until cancelled."""

        async def poll(model: Model) -> None:
            while self._poll_seconds:
                await asyncio.sleep(self._poll_seconds)
                await model.refresh()

        await asyncio.gather(*map(poll, self._models.values()))

    async def close(self) -> None:
        await asyncio.gather(*(model.close() for model in self._models.values()))

    def _model(self, spec: ModelSpec) -> Model:
        if spec.name not in self._models:
            raise ServingError(Code.NOT_FOUND, f"there is no model {quoted(spec.name)}.")
        if spec.label is not None:
            raise invalid(f"model {quoted(spec.name)} has no version label {quoted(spec.label)}.")
        return self._models[spec.name]
