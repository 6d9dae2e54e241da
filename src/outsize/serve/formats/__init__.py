"""One loader per model format. What a version folder holds picks the loader."""

import importlib
from pathlib import Path

from outsize.serve.codes import Code, ServingError
from outsize.serve.servable import Servable

__all__: list[str] = []

# The file that marks a format, and the module here whose `load` reads it. Each is imported on
# use, because each brings a framework.
_LOADERS = {"bundle.json": "bundle"}


def load_servable(folder: Path) -> Servable:
    for marker, module in _LOADERS.items():
        if (folder / marker).exists():
            servable: Servable = importlib.import_module(f"{__name__}.{module}").load(folder)
            return servable
    raise ServingError(Code.NOT_FOUND, f"{folder} holds no {' or '.join(_LOADERS)}.")
