"""The served models, as every protocol sees them."""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from outsize.kernels.threads import usable_cores
from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.in_flight import Allowance, Deadlines
from outsize.serve.metrics import ModelMetrics, exposition
from outsize.serve.processes.children import Launcher
from outsize.serve.processes.offloading import Offloader
from outsize.serve.servable import ModelSpec
from outsize.serve.settings import NO_GPU, ModelSettings, Settings
from outsize.serve.versions.model import Model, VersionStatus
from outsize.serve.versions.policy import count_codecs
from outsize.serve.versions.version import Gpus, Site, Version

# How soon the ports open for a first version that has taken longer than the start-up's allowance.
_LATE_START_SECONDS = 0.1
_MODELS_NAMED = 5


class Service:
    def __init__(self, settings: Settings, launcher: Launcher) -> None:
        self.settings = settings
        self.models: dict[str, Model] = {}
        self.codecs = Offloader(
            launcher, count_codecs(settings, usable_cores()), settings.limits.run_seconds
        )
        self.bodies = Allowance(max(settings.limits.queued_bytes, 2 * settings.limits.body_bytes))
        self.calls: Counter[str] = Counter()
        """How many are in progress on each port, where there are several models."""
        self.deadlines = Deadlines()
        self.stopping = asyncio.Event()
        # Requests for models that do not exist share one label, or clients could mint labels.
        self.unknown_model = ModelMetrics()
        gpus = Gpus(launcher, settings.limits.load_seconds)
        self._site = Site(
            settings, launcher, gpus, lambda: usable_cores() // max(len(self.models), 1)
        )
        self._roots = set(map(_resolved, settings.roots))
        self._leaving: set[asyncio.Task[None]] = set()

    def find(self, spec: ModelSpec) -> Version:
        """To use it across an `await`, go through a `Call`."""
        available, number = self._model(spec.name).available, self._number(spec)
        if number is None and available:
            return available[max(available)]
        if number is not None and number in available:
            return available[number]
        if self.models[spec.name].is_lost:
            message = f"model {quoted(spec.name)} has crashed, and has not loaded again. Try later."
            raise ServingError(Code.UNAVAILABLE, message)
        which = "" if number is None else f" {number}"
        others = f" Available: {', '.join(map(str, sorted(available)))}." if available else ""
        raise ServingError(
            Code.NOT_FOUND, f"model {quoted(spec.name)} has no available version{which}.{others}"
        )

    def status(self, spec: ModelSpec) -> list[VersionStatus]:
        statuses, number = self._model(spec.name).statuses(), self._number(spec)
        if found := [status for status in statuses if number in (None, status.version)]:
            return found
        which = "versions yet" if number is None else f"version {number}"
        raise ServingError(Code.NOT_FOUND, f"model {quoted(spec.name)} has no {which}.")

    def is_ready(self, spec: ModelSpec | None = None) -> bool:
        """Whether that version can answer. With no `spec`, whether every model can."""
        if spec is None:
            ready = all(model.can_answer(None) for model in self.models.values())
        else:
            ready = self._model(spec.name).can_answer(self._number(spec))
        return ready and not self.stopping.is_set()

    def metrics(self) -> bytes:
        models = [(name, model.metrics) for name, model in self.models.items()]
        return exposition([*models, ("", self.unknown_model)])

    async def start(self) -> None:
        """Load the operator's models. One that is slow to load holds up the others only so long."""
        await self._check_gpus()
        self.configure(self.settings.models)
        loading = {model.refresh() for model in self.models.values()}
        seconds = self.settings.startup_seconds
        while loading:
            _, loading = await asyncio.wait(loading, timeout=seconds)
            if any(model.available for model in self.models.values()):
                return
            seconds = _LATE_START_SECONDS

    def configure(self, models: Sequence[ModelSettings]) -> None:
        """Replace the list of models with the operator's. Each then loads at its own pace."""
        self._apply(models)
        self._roots |= {_resolved(model.base_path) for model in models}
        for model in self.models.values():
            model.refresh()

    async def reload(self, models: Sequence[ModelSettings]) -> list[ServingError]:
        """Replace it with a client's, and `refresh`. Model files are code, so not just any do."""
        for model in models:
            if not _is_under(model.base_path, self._roots):
                raise ServingError(
                    Code.PERMISSION_DENIED,
                    f"{quoted(model.base_path, 500)} is not under a folder that the operator has "
                    "named. Start the server with --model_roots.",
                )
        known = {(name, model.settings.base_path) for name, model in self.models.items()}
        moved = [model for model in models if (model.name, model.base_path) not in known]
        await asyncio.to_thread(_check_folders, moved)
        self._apply(models)
        failures = await self.refresh()
        return failures + [
            ServingError(
                Code.NOT_FOUND,
                f"model {quoted(settings.name)}: {quoted(settings.base_path, 500)} has none of the "
                "versions that its policy names, so those from before go on serving.",
            )
            for settings in moved
            if (served := self.models.get(settings.name)) and served.serves_another_path()
        ]

    async def refresh(self) -> list[ServingError]:
        """Match every model's folder. Returns the loads that failed."""
        models = dict(self.models)
        tasks = [model.refresh() for model in models.values()]
        if tasks:
            await asyncio.wait(tasks)  # A caller that leaves does not interrupt them.
        return [
            ServingError(s.code, f"model {quoted(name)}: version {s.version}: {s.message}")
            for name, task in zip(models, tasks, strict=True)
            for s in ([] if task.cancelled() else task.result())
        ]

    async def close(self) -> None:
        self._apply([])
        await asyncio.gather(*self._leaving)
        await self.codecs.close()

    def _apply(self, models: Sequence[ModelSettings]) -> None:
        """All or nothing."""
        for settings in models:
            self._check_labels(settings)
        old, self.models = self.models, {}
        for settings in models:
            if settings.name not in old:
                old[settings.name] = Model(settings, self._site)
                old[settings.name].watch()
            self.models[settings.name] = old.pop(settings.name)
            self.models[settings.name].settings = settings
        for model in old.values():
            task = asyncio.create_task(model.close())
            self._leaving.add(task)
            task.add_done_callback(self._leaving.discard)

    async def _check_gpus(self) -> None:
        """At start-up, a GPU that does not exist is fatal. Later it only fails a load."""
        await self._site.gpus.find(self.settings.gpus)
        for model in self.settings.models:
            try:
                await self._site.gpus.find(model.execution.gpus or NO_GPU)
            except ServingError as error:
                raise ServingError(error.code, f"model {quoted(model.name)}: {error}") from None

    def _check_labels(self, settings: ModelSettings) -> None:
        model = self.models.get(settings.name)
        for label, number in settings.labels.items():
            before = model.settings.labels.get(label) if model else None
            if before == number or (model and number in model.available):
                continue
            if before is None and self.settings.allow_early_labels:
                continue
            waiver = ", or pass --allow_version_labels_for_unavailable_models"
            raise ServingError(
                Code.FAILED_PRECONDITION,
                f"model {quoted(settings.name)}: label {quoted(label)} names version {number}, "
                f"which is not available. Load it first{waiver if before is None else ''}.",
            )

    def _model(self, name: str) -> Model:
        if name not in self.models:
            known = ", ".join(map(quoted, itertools.islice(self.models, _MODELS_NAMED)))
            more = " and more" if len(self.models) > _MODELS_NAMED else ""
            hint = f" The server has {known}{more}." if known else ""
            raise ServingError(Code.NOT_FOUND, f"there is no model {quoted(name)}.{hint}")
        return self.models[name]

    def _number(self, spec: ModelSpec) -> int | None:
        if spec.label is None:
            return spec.version
        if (number := self._model(spec.name).settings.labels.get(spec.label)) is None:
            raise invalid(f"model {quoted(spec.name)} has no version label {quoted(spec.label)}.")
        return number


def _check_folders(models: Iterable[ModelSettings]) -> None:
    for model in models:
        try:
            os.scandir(model.base_path).close()
        except OSError as error:
            raise ServingError(
                Code.NOT_FOUND,
                f"model {quoted(model.name)}: cannot list {quoted(model.base_path, 500)}: "
                f"{error.strerror}. Nothing has changed.",
            ) from None


def _resolved(root: Path) -> Path:
    """Unlike `Path.resolve`, it takes a loop of links, which the operator may yet mend."""
    return Path(os.path.realpath(root))


def _is_under(path: Path, roots: Iterable[Path]) -> bool:
    try:
        resolved = path.resolve()
    except (OSError, RuntimeError):  # A loop of links.
        return False
    return any(map(resolved.is_relative_to, roots))
