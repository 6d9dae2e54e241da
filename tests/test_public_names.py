"""What a release makes public keeps working in every later one.

`public_names.txt` lists it. Print today's list with `python tests/test_public_names.py`. A new line
or a further optional argument may go in; nothing may come out.
"""

import importlib
import inspect
import re
from pathlib import Path

import typer

from outsize.cli.main import build_app
from outsize.serve.rest.routes import _ROUTES
from outsize.train.jobs.keys import SECTIONS, Job

MODULES = "errors tables optim bundles cluster feed train volumes serve"
ONLY_RETURNED = ("Bundle", "Plan", "Result")
TORCHS_HOOKS = {"extra_repr", "register_parameter"}  # overridden, but not for users to call


def call(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<function .*?>", "...", text)


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("outsize")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names - TORCHS_HOOKS if name[0] != "_"):
        member = getattr(kind, name, None)
        yield name + (call(member) if inspect.isroutine(member) else "")


def python_names():
    for path in ["outsize", *(f"outsize.{name}" for name in MODULES.split())]:
        module = importlib.import_module(path)
        for name in module.__all__:
            value, full = getattr(module, name), f"{path}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{full}: {', '.join(base.__name__ for base in value.__bases__)}"
            elif inspect.isclass(value):
                yield full + ("" if name in ONLY_RETURNED else call(value))
                yield from (f"{full}.{member}" for member in members(value))
            else:
                yield full + (call(value) if callable(value) else "")


def flags():
    for name, command in sorted(typer.main.get_command(build_app()).commands.items()):
        yield f"outsize {name}"
        for each in command.params:
            yield f"outsize {name} {' '.join([*each.opts, *each.secondary_opts])}"


def job_keys():
    for section, keys in {"": Job, **SECTIONS}.items():
        yield from (f"job.toml [{section}] {key}".replace(" []", "") for key in keys.model_fields)


def everything():
    routes = (f"{method} {pattern}" for method, pattern, _ in _ROUTES)
    return list(dict.fromkeys([*python_names(), *flags(), *job_keys(), *routes]))


def test_names_signatures_flags_keys_and_routes_are_as_pinned():
    pinned = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    assert set(everything()) == set(pinned)


if __name__ == "__main__":
    print(*everything(), sep="\n")
