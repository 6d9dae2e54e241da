"""Check the arguments that a job gives to something that it names."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from outsize.errors import ArgumentError
from outsize.train.suggestions import unknown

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
