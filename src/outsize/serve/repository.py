"""Triton's model repositories: folders with one model's base path in each of their folders."""

import asyncio
import os
from collections.abc import Iterable
from pathlib import Path

from outsize.serve.buckets import Buckets
from outsize.serve.codes import Code, ServingError, invalid, quoted
from outsize.serve.settings import Control, Location, ModelSettings, Repositories
from outsize.serve.triton import CONFIG_FILE

_NOT_MODELS = ("lost+found", "__pycache__", "__MACOSX")


class Repository:
    """All of the operator's repositories as one, and which of its models are to be served."""

    def __init__(self, settings: Repositories, buckets: Buckets) -> None:
        self._settings, self._buckets = settings, buckets
        self.found: dict[str, Location] = {}
        """As of the last `scan` that succeeded."""
        self._chosen = dict.fromkeys(settings.first_models, True)
        self._scanning = asyncio.Lock()

    def models(self) -> list[ModelSettings]:
        unasked = self._settings.control is not Control.EXPLICIT
        return [
            ModelSettings(name, path)
            for name, path in self.found.items()
            if self._chosen.get(name, unasked)
        ]

    async def start(self) -> None:
        await self.scan()
        if self._chosen.pop("*", False):
            self._chosen |= dict.fromkeys(self.found, True)
        for name in self._chosen:
            self._check_name(name)

    async def scan(self) -> None:
        """If one of the folders cannot be listed, it raises and nothing changes."""
        async with self._scanning:  # Or an older listing could end last.
            self.found = await self._find()

    async def _find(self) -> dict[str, Location]:
        found: dict[str, Location] = {}
        for folder in self._settings.folders:
            for name in await self._names(folder):
                if name in found:
                    places = f"{quoted(found[name].parent, 500)} and {quoted(folder, 500)}"
                    raise invalid(f"model {quoted(name)} is in both {places}. Keep one.")
                found[name] = folder / name
        return found

    async def choose(self, name: str, is_served: bool) -> None:
        """For a client. The name is only looked up, so it cannot lead out of the folders."""
        if not self._settings.folders or self._settings.control in (Control.NONE, Control.POLL):
            raise ServingError(
                Code.PERMISSION_DENIED,
                "clients may load and unload only the models of a --model_repository, and only if "
                "--model_control_mode is all or explicit.",
            )
        if is_served:
            await self.scan()
        self._check_name(name)
        self._chosen[name] = is_served

    def _check_name(self, name: str) -> None:
        if name not in self.found:
            raise ServingError(Code.NOT_FOUND, f"the repository has no model {quoted(name)}.")

    async def _names(self, folder: Location) -> list[str]:
        try:
            if isinstance(folder, Path):
                names, files = await asyncio.to_thread(_list_folder, folder)
            else:
                names, objects = await self._buckets.list_folder(folder)
                files = [each.name for each in objects]
        except OSError as error:
            message = f"cannot list the repository {quoted(folder, 500)}: {error.strerror}."
            raise ServingError(Code.NOT_FOUND, message) from None
        if CONFIG_FILE in files and any(map(str.isdigit, names)):
            raise invalid(f"{folder} is one model, and not a repository. Give {folder.parent}.")
        if not (names or isinstance(folder, Path)):
            # A bucket does not tell an emptied folder from a missing one.
            return [name for name, path in self.found.items() if path.parent == folder]
        return sorted(n for n in names if n.isprintable() and n[0] != "." and n not in _NOT_MODELS)


def check_load_parameters(names: Iterable[str]) -> None:
    """Triton's load call may carry a config and a model's files, which here would be code."""
    for name in names:
        raise ServingError(
            Code.PERMISSION_DENIED,
            f"a load cannot carry {quoted(name)}. Put the files in the repository.",
        )


def _list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Its folders, and the rest."""
    with os.scandir(folder) as entries:
        kinds = {entry.name: entry.is_dir() for entry in entries}
    return [name for name in kinds if kinds[name]], [name for name in kinds if not kinds[name]]
