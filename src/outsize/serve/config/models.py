"""The list of models, from a config file or a reload call."""

import contextlib
import functools
import logging
import os
from pathlib import Path
from typing import Any

from outsize.devices.lists import parse_gpus
from outsize.errors import ArgumentError
from outsize.serve.codes import ServingError, invalid, one_line, quoted
from outsize.serve.config.batching import to_batching
from outsize.serve.config.text import reading
from outsize.serve.formats import is_version_folder
from outsize.serve.settings import MAX_INSTANCES, NO_GPU, Execution, ModelSettings, Policy
from outsize.storage.paths import at_home
from outsize.units import parse_size

log = logging.getLogger(__name__)


def read_models(path: Path) -> tuple[ModelSettings, ...]:
    with reading(path, "ModelServerConfig") as config:
        return to_models(config, path.absolute().parent)


def to_models(config: Any, start: Path | None) -> tuple[ModelSettings, ...]:
    """Relative paths begin at `start`. With None they are refused."""
    # An empty file is more likely half-written than meant to unload everything.
    if not config.HasField("model_config_list"):
        raise invalid("there is no model_config_list.")
    models: dict[str, ModelSettings] = {}
    for entry in config.model_config_list.config:
        if not entry.name:
            raise invalid(f"model {len(models) + 1} in the list has no name.")
        if entry.name in models:
            raise invalid(f"model {quoted(entry.name)} is listed twice.")
        try:
            models[entry.name] = ModelSettings(
                entry.name,
                to_base_path(entry.base_path, start),
                _to_policy(entry.model_version_policy),
                dict(entry.version_labels),
                _to_execution(entry),
            )
        except ServingError as error:
            raise invalid(f"model {quoted(entry.name)}: {error}") from None
        if entry.HasField("logging_config"):
            _warn_of_logging()
    return tuple(models.values())


def to_base_path(text: str, start: Path | None) -> Path:
    text = text.removeprefix("file://")
    if not text or "\0" in text:
        raise invalid("the base path is missing.")
    if "://" in text:
        raise invalid(f"{quoted(text, 500)} is not a local folder. Copy or mount it first.")
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise invalid(f"the locale cannot spell {quoted(text, 500)}. Set LC_ALL=C.UTF-8.") from None
    if start is None:
        if not Path(text).is_absolute():
            raise invalid(f"{quoted(text, 500)} is not an absolute path.")
        return Path(text)  # Unseen: a client is not to learn what is outside the roots.
    path = start / at_home(text)
    with contextlib.suppress(OSError):  # It may become readable. Until then, polling complains.
        if path.is_file() or is_version_folder(path):
            raise invalid(f"a base path holds the numbered versions, but {_misplaced(path)}.")
    return path


def to_gpus(text: str) -> str:
    """Spelled in one way, so that only a change of GPUs loads a model again."""
    if text.strip().lower() == NO_GPU:
        return NO_GPU
    try:
        numbers = parse_gpus(text)
    except ArgumentError as error:
        raise invalid(f'{one_line(str(error))} "{NO_GPU}" is the CPU.') from None
    return ",".join(map(str, sorted(numbers))) if numbers else "all"


def _misplaced(path: Path) -> str:
    what, version = ("a file", path.parent) if path.is_file() else ("one version", path)
    if version.name.isdigit():
        return f"{path} is {what}. Give {version.parent}"
    if path.is_file():
        return f"{path} is a file. Put it in a folder such as NAME/1, and give NAME"
    return f"{path} is one version. Move its files into {path / '1'}"


def _to_policy(policy: Any) -> Policy:
    match policy.WhichOneof("choice"):
        case "all":
            return Policy(None)
        case "specific" if not policy.specific.versions:
            raise invalid("the policy `specific` names no versions.")
        case "specific":
            return Policy(None, frozenset(policy.specific.versions))
    return Policy(policy.latest.num_versions or 1)


def _to_execution(entry: Any) -> Execution:
    if max(entry.instances, entry.threads) > MAX_INSTANCES:
        raise invalid(f"instances and threads can each be at most {MAX_INSTANCES}.")
    is_batched = entry.HasField("batching_parameters")
    batching = to_batching(entry.batching_parameters) if is_batched else None
    gpus = entry.gpu and to_gpus(entry.gpu)
    try:
        budget = parse_size(entry.volume_memory, "volume_memory") if entry.volume_memory else 0
    except ArgumentError as error:
        raise invalid(one_line(str(error))) from None
    return Execution(batching, entry.instances, entry.threads, gpus, budget)


@functools.cache
def _warn_of_logging() -> None:
    log.warning("logging_config is ignored: requests are not logged")
