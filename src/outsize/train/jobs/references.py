"""Find what a job names as `module:name` or `file.py:name`, and check the arguments it gives.

The working folder is the job's.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import xxhash

from outsize.errors import ArgumentError
from outsize.storage.paths import at_home
from outsize.suggestions import unknown

_WANTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text in quotes",
    "path": "a path in quotes",
    "tuple": "a list",
    "list": "a list",
    "dict": "a table, such as { name = 1 }",
    "model": "a section",
}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def check_name(name: str, kind: str, built_in: Collection[str]) -> None:
    if ":" not in name and name not in built_in:
        raise ArgumentError(
            f'{unknown(kind, name, built_in)} Name your own as "file.py:name" or "module:name".'
        )


def resolve(reference: str, key: str) -> Callable[..., Any]:
    where, _, name = (part.strip() for part in reference.rpartition(":"))
    if not where or not name:
        raise ArgumentError(
            f'{key} must be like "file.py:name" or "module:name", not "{reference}".'
        )
    found: Any = _from_file(where, key) if where.endswith(".py") else _from_module(where, key)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ArgumentError(f"{key}: in {where}, {unknown('name', part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise ArgumentError(f"{key}: {reference} is a {type(found).__name__}, not a function.")
    return found  # type: ignore[no-any-return]


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _from_module(name: str, key: str) -> ModuleType:
    if name.startswith(".") or "/" in name:
        raise ArgumentError(f'{key}: "{name}" is no module. For a file, write "{name}.py".')
    _search_first(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and fails to import another.
        raise ArgumentError(
            f'{key}: there is no module "{name}", neither installed nor in {Path.cwd()}.'
        ) from None


def _from_file(where: str, key: str) -> ModuleType:
    path = at_home(where).resolve()
    if not path.is_file():
        raise ArgumentError(f"{key}: {path} does not exist.")
    _search_first(path.parent)
    if path.stem.isidentifier():
        usual = importlib.util.find_spec(path.stem)
        if usual and usual.origin and Path(usual.origin).resolve() == path:
            return importlib.import_module(path.stem)  # as its neighbours will import it
    # Its name is taken, or is not one. No other process can import it, so it travels by value.
    name = f"_job_{xxhash.xxh3_64_hexdigest(bytes(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]


def complaint(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as the rest of a sentence that starts with the key."""
    context = error.get("ctx", {})
    if error["type"] == "missing":
        return "is missing."
    if error["type"] == "value_error":
        return f"{str(context['error']).rstrip('.')}."
    bounds = [f"{words} {context[name]:.20g}" for name, words in _BOUNDS.items() if name in context]
    wanted = bounds[0] if bounds else _WANTED.get(error["type"].split("_")[0])
    wanted = wanted or context.get("expected")
    return f"must be {wanted}, not {error['input']!r}." if wanted else f"is wrong: {error['msg']}."


def check_arguments(
    function: Callable[..., Any], arguments: Mapping[str, Any], where: str, *, after: int = 0
) -> None:
    """`after` is the number of positional arguments that come before `arguments`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[after:]
    except ValueError:  # It is written in C.
        return
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [parameter.name for parameter in named]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for name in arguments:
            if name not in names:
                raise ArgumentError(f"{where}: {unknown('argument', name, names)}")
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in arguments:
            raise ArgumentError(f'{where} needs a value for "{parameter.name}".')
