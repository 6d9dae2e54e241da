"""The calls that a framework's process answers: `survey`, or `load` once and then `predict`.

It may also `take_over` published versions of the same graph, each under a key of its own.
"""

import contextlib
import dataclasses
import importlib
import itertools
import os
from pathlib import Path
from typing import cast

from outsize.errors import ArgumentError
from outsize.serve.codecs.warmup import read_warmup
from outsize.serve.codes import Code, ServingError, one_line
from outsize.serve.formats.declared import DeclaredServable
from outsize.serve.formats.faults import ProcessUnfitError, exhaustion
from outsize.serve.servable import Arrays, Interface, Servable
from outsize.serve.settings import Gpu, Loading

_FILES_CHECKED = 4  # After each batch. A model with more has them checked in turn.


class _MappedFiles:
    """Writing over one changes the weights under a running model. Replacing one does not."""

    def __init__(self, folder: Path) -> None:
        mapped = set()
        with contextlib.suppress(OSError):
            lines = Path("/proc/self/maps").read_bytes().splitlines()
            mapped = {os.fsdecode(line.split(maxsplit=5)[-1]) for line in lines}
        paths = mapped.intersection(map(os.path.realpath, folder.rglob("*")))
        self._turns = itertools.cycle([(path, Path(path).stat()) for path in sorted(paths)])
        self._count = min(len(paths), _FILES_CHECKED)

    def check(self) -> None:
        for path, then in itertools.islice(self._turns, self._count):
            try:
                now = os.stat(path)  # noqa: PTH116
            except OSError:
                continue
            is_written = (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size)
            if is_written and now.st_ino == then.st_ino:
                raise ProcessUnfitError(Code.UNAVAILABLE, f"{path} was written over. Try later.")


_hosted: dict[int, tuple[Servable, _MappedFiles]] = {}


def survey(names: str) -> tuple[Gpu, ...]:
    from outsize.devices import choice, state  # They bring torch, which the server does without.

    try:
        return tuple(Gpu(found.index, state.total_bytes(found)) for found in choice.gpus(names))
    except (ArgumentError, RuntimeError) as error:  # The second is from a driver that is unfit.
        raise ServingError(Code.FAILED_PRECONDITION, one_line(str(error))) from None


def load(module: str, folder: Path, loading: Loading) -> Interface:
    """Load and warm. Whatever goes wrong, the version's status is to say so."""
    try:
        servable = cast(Servable, importlib.import_module(module).load(folder, loading))
        servable.warm()
        if loading.contents.inputs or loading.contents.outputs:
            servable = DeclaredServable(servable, loading.contents)
        _hosted[0] = servable, _MappedFiles(folder)
        if loading.warmup_rounds and _replay(folder, loading.warmup_rounds):
            return dataclasses.replace(servable.interface, is_proven=True)
    except ServingError as error:
        raise exhaustion(error) or error from None
    except Exception as error:
        unknown = ServingError(Code.UNKNOWN, f"{type(error).__name__}: {error}")
        raise exhaustion(error) or unknown from None
    return servable.interface


def take_over(like: int, key: int, folder: Path) -> bool:
    """Hold this version too, if it differs only in its values from the one under `like`."""
    succeed = getattr(_hosted[like][0], "successor", None) if like in _hosted else None
    if (servable := succeed and succeed(folder)) is None:
        return False
    _hosted[key] = servable, _MappedFiles(folder)
    return True


def let_go(key: int) -> None:
    _hosted.pop(key, None)


def predict(signature: str, inputs: Arrays, outputs: tuple[str, ...], key: int = 0) -> Arrays:
    servable, files = _hosted[key]
    try:
        return servable.predict(signature, inputs, outputs)
    except Exception as error:
        if refusal := exhaustion(error):
            raise refusal from None
        raise
    finally:
        files.check()


def _replay(folder: Path, rounds: int) -> int:
    """Returns the number of requests."""
    count = 0
    try:
        for name, inputs, outputs in read_warmup(folder):
            signature = _hosted[0][0].interface.signature(name)
            signature.check(inputs, outputs)
            for _ in range(rounds):
                predict(name, inputs, outputs or signature.output_names)
            count += 1
    except ServingError as error:
        raise ServingError(error.code, f"the warm-up file fails: {error}") from None
    return count
