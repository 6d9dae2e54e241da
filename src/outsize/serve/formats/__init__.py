"""One loader per model format. What a version folder holds picks the loader.

A loader is a module with `load(folder, loading) -> Servable`. It brings a framework, so only a
model's own process imports it. Importing it must not start CUDA, or forked children could not.
"""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from outsize.serve.codes import Code, ServingError

__all__: list[str] = []


class Format(NamedTuple):
    module: str
    package: str = "torch"
    """What the module needs."""
    extra: str = ""
    """Which of our extras installs that."""


PYTORCH = Format(f"{__name__}.pytorch")
FORMATS = {
    "bundle.json": PYTORCH,
    "model.pt2": PYTORCH,
    "model.onnx": Format(f"{__name__}.onnx", "onnxruntime", "onnx"),
    "saved_model.pb": Format(f"{__name__}.saved_model", "tensorflow", "tensorflow"),
    "saved_model.pbtxt": Format(f"{__name__}.saved_model", "tensorflow", "tensorflow"),
}


def is_version_folder(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in FORMATS)


def find_format(folder: Path) -> str:
    """The name of the module that loads `folder`."""
    for marker, (module, package, extra) in FORMATS.items():
        try:
            (folder / marker).stat()
        except FileNotFoundError:
            continue
        except OSError as error:
            message = f"cannot read {folder}: {error.strerror}."
            raise ServingError(Code.PERMISSION_DENIED, message) from None
        if importlib.util.find_spec(package) is None:
            raise ServingError(
                Code.FAILED_PRECONDITION,
                f"{folder / marker} needs {package}. Run pip install {package}, or install "
                f'Outsize with its "{extra}" extra, and restart the server.',
            )
        return module
    raise ServingError(Code.NOT_FOUND, f"{folder} holds none of {', '.join(FORMATS)}.")
