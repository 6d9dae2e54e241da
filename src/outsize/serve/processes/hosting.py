"""The two calls that a model's process answers: `load`, once, then `predict`."""

import importlib
from pathlib import Path
from typing import cast

from outsize.serve.codecs.warmup import read_warmup
from outsize.serve.codes import Code, ServingError
from outsize.serve.servable import Arrays, Interface, Servable
from outsize.serve.settings import Loading

_servable: Servable


def load(module: str, folder: Path, loading: Loading) -> Interface:
    """Load and warm. Whatever goes wrong, the version's status is to say so."""
    global _servable
    try:
        _servable = cast(Servable, importlib.import_module(module).load(folder, loading))
        _servable.warm()
        if loading.warmup_rounds:
            _replay(folder, loading.warmup_rounds)
    except ServingError:
        raise
    except Exception as error:
        code = Code.RESOURCE_EXHAUSTED if isinstance(error, MemoryError) else Code.UNKNOWN
        raise ServingError(code, f"{type(error).__name__}: {error}") from None
    return _servable.interface


def predict(signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
    try:
        return _servable.predict(signature, inputs, outputs)
    except MemoryError as error:
        raise ServingError(Code.RESOURCE_EXHAUSTED, str(error) or "out of memory.") from None


def _replay(folder: Path, rounds: int) -> None:
    try:
        for name, inputs, outputs in read_warmup(folder):
            signature = _servable.interface.signature(name)
            signature.check(inputs, outputs)
            for _ in range(rounds):
                predict(name, inputs, outputs or signature.output_names)
    except ServingError as error:
        raise ServingError(error.code, f"the warm-up file fails: {error}") from None
