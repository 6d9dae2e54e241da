"""The served models, as every protocol sees them."""

import asyncio
import errno
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from outsize.kernels.threads import usable_cores
from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.in_flight import Allowance, Deadlines
from outsize.serve.metrics import ModelMetrics, Reading, exposition
from outsize.serve.processes.children import Launcher
from outsize.serve.processes.offloading import Offloader
from outsize.serve.records.samples import Samples
from outsize.serve.records.visits import Visits
from outsize.serve.repository import Repository
from outsize.serve.servable import ModelSpec
from outsize.serve.settings import NO_GPU, Location, ModelSettings, Settings, Url
from outsize.serve.versions.model import Model, VersionStatus
from outsize.serve.versions.policy import count_codecs
from outsize.serve.versions.remote import Cache
from outsize.serve.versions.residency import Residency
from outsize.serve.versions.version import Gpus, Site, Turns, Version

# How soon the ports open for a first version that has taken longer than the start-up's allowance.
_LATE_START_SECONDS = 0.1
_MODELS_NAMED = 5
_LOADS_PER_CORE = 4


class AsleepError(ServingError):
    """The model loads on demand. Whoever can wait has it woken, and asks again."""

    def __init__(self, model: Model) -> None:
        super().__init__(Code.UNAVAILABLE, f"model {quoted(model.settings.name)} is not loaded.")
        self.model = model


class Service:
    def __init__(self, settings: Settings, launcher: Launcher) -> None:
        self.settings = settings
        self.visits = Visits(settings) or None
        self.samples = Samples()
        self.models: dict[str, Model] = {}
        self.listed: Sequence[ModelSettings] = ()
        """From the flags, the config file or a reload call. The repository adds to these."""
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
            *(settings, launcher, gpus, lambda: usable_cores() // max(len(self.models), 1)),
            Turns(_LOADS_PER_CORE * usable_cores()),
            Cache(settings.downloads),
        )
        self.repository = Repository(settings.repositories, self._site.cache.buckets)
        self.residency = Residency(settings)
        self._roots = set(map(_resolved, (*settings.roots, *settings.repositories.folders)))
        self._log_prefixes: set[Path] = set()
        self._leaving: set[asyncio.Task[None]] = set()

    def find(self, spec: ModelSpec) -> Version:
        """To use it across an `await`, go through a `Call`."""
        available, number = self._model(spec.name).available, self._number(spec)
        if number is None and available:
            return available[max(available)]
        if number is not None and number in available:
            return available[number]
        _check_awake(self.models[spec.name])
        if self.models[spec.name].is_lost:
            message = f"model {quoted(spec.name)} has crashed, and has not loaded again. Try later."
            raise ServingError(Code.UNAVAILABLE, message)
        which = "" if number is None else f" {number}"
        others = f" Available: {', '.join(map(str, sorted(available)))}." if available else ""
        raise ServingError(
            Code.NOT_FOUND, f"model {quoted(spec.name)} has no available version{which}.{others}"
        )

    def status(self, spec: ModelSpec) -> list[VersionStatus]:
        model, number = self._model(spec.name), self._number(spec)
        if not model.available:
            _check_awake(model)
        if found := [status for status in model.statuses() if number in (None, status.version)]:
            return found
        which = "versions yet" if number is None else f"version {number}"
        raise ServingError(Code.NOT_FOUND, f"model {quoted(spec.name)} has no {which}.")

    def is_ready(self, spec: ModelSpec | None = None) -> bool:
        """Whether that version can answer. With no `spec`, whether every model can."""
        if spec is None:
            ready = all(model.can_answer(None) for model in self.models.values())
        elif spec.name in self.repository.found and spec.name not in self.models:
            ready = False
        else:
            ready = self._model(spec.name).can_answer(self._number(spec))
        return ready and not self.stopping.is_set()

    async def metrics(self) -> bytes:
        readings = [
            Reading(name, model.metrics.total(), set(model.available))
            for name, model in self.models.items()
            if model.metrics.versions or not model.is_asleep
        ]
        readings.append(Reading("", self.unknown_model.total()))
        dropped = {"access": self.visits.dropped} if self.visits else {}
        dropped |= {"requests": self.samples.dropped} if self._log_prefixes else {}
        return await asyncio.to_thread(exposition, readings, dropped)

    async def start(self) -> None:
        """Load the operator's models. One that is slow to load holds up the others only so long."""
        await self._check_gpus()
        await self.repository.start()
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
        self._log_prefixes |= {model.request_log.prefix for model in models if model.request_log}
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
            if model.request_log and model.request_log.prefix not in self._log_prefixes:
                raise ServingError(
                    Code.PERMISSION_DENIED,
                    f"{quoted(model.request_log.prefix, 500)} is not a filename_prefix that the "
                    "operator has named in the config file.",
                )
        known = {(name, model.settings.base_path) for name, model in self.models.items()}
        moved = [model for model in models if (model.name, model.base_path) not in known]
        for model in moved:
            await self._check_folder(model)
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
        ] + [model.fault for model in models.values() if model.fault]

    async def follow_repository(self) -> None:
        """Serve the models that have appeared in it, and unload those that have gone."""
        before = self.repository.found
        await self.repository.scan()
        if self.repository.found != before:
            self._apply_repository()

    async def load(self, name: str) -> None:
        """A client's call for a model of the repository. It raises unless the model has loaded."""
        await self._choose(name, True)
        await self.residency.wake(model := self._model(name))
        await asyncio.wait([model.refresh()])
        if model.fault:
            raise ServingError(model.fault.code, model.fault.message)
        for status in model.failures():
            message = f"model {quoted(name)}: version {status.version}: {status.message}"
            raise ServingError(status.code, message)
        self.find(ModelSpec(name))

    async def unload(self, name: str) -> None:
        """It gets no more requests, and ends after those that it has."""
        await self._choose(name, False)

    async def close(self) -> None:
        await self.samples.close()
        self.residency.close()
        self._serve([])
        await asyncio.gather(*self._leaving)
        await self.codecs.close()
        self._site.cache.close()
        if self.visits:
            await self.visits.close()

    async def _choose(self, name: str, is_served: bool) -> None:
        if any(settings.name == name for settings in self.listed):
            message = f"model {quoted(name)} is not the repository's, but on the list of models."
            raise ServingError(Code.PERMISSION_DENIED, message)
        try:
            await self.repository.choose(name, is_served)
        finally:
            self._apply_repository()

    def _apply_repository(self) -> None:
        before = set(self.models)
        self._apply(self.listed)
        for name in self.models.keys() - before:
            self.models[name].refresh()

    def _apply(self, listed: Sequence[ModelSettings]) -> None:
        """All or nothing."""
        for settings in listed:
            self._check_labels(settings)
        self.listed, names = listed, {settings.name for settings in listed}
        self._serve([*listed, *(m for m in self.repository.models() if m.name not in names)])

    def _serve(self, models: Sequence[ModelSettings]) -> None:
        self.samples.keep({model.request_log.prefix for model in models if model.request_log})
        old, self.models = self.models, {}
        for settings in models:
            if settings.name not in old:
                old[settings.name] = Model(settings, self._site)
                old[settings.name].watch()
            self.models[settings.name] = old.pop(settings.name)
            self.models[settings.name].settings = settings
        for model in old.values():
            self.residency.forget(model)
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

    async def _check_folder(self, model: ModelSettings) -> None:
        try:
            if isinstance(path := model.base_path, Path):
                await asyncio.to_thread(lambda: os.scandir(path).close())
            elif not any(await self._site.cache.buckets.list_folder(path)):
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        except OSError as error:
            raise ServingError(
                Code.NOT_FOUND,
                f"model {quoted(model.name)}: cannot list {quoted(model.base_path, 500)}: "
                f"{error.strerror}. Nothing has changed.",
            ) from None

    def _check_labels(self, settings: ModelSettings) -> None:
        model = self.models.get(settings.name)
        for label, number in settings.labels.items():
            before = model.settings.labels.get(label) if model else None
            if before == number or (model and number in model.available):
                continue
            if before is None and self.settings.allow_early_labels:
                continue
            if model.is_asleep if model else self.settings.on_demand:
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


def _check_awake(model: Model) -> None:
    """For one that lacks the version that is asked for."""
    if model.is_asleep:
        raise AsleepError(model)
    if model.fault and not model.available:
        message = f"model {quoted(model.settings.name)} has not loaded: {model.fault}"
        raise ServingError(Code.FAILED_PRECONDITION, message)


def _resolved(root: Location) -> Location:
    """Unlike `Path.resolve`, it takes a loop of links, which the operator may yet mend."""
    return Path(os.path.realpath(root)) if isinstance(root, Path) else root


def _is_under(path: Location, roots: Iterable[Location]) -> bool:
    if isinstance(path, Url):
        return any(isinstance(root, Url) and path.is_relative_to(root) for root in roots)
    try:
        resolved = path.resolve()
    except (OSError, RuntimeError):  # A loop of links.
        return False
    return any(isinstance(root, Path) and resolved.is_relative_to(root) for root in roots)
