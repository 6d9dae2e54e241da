"""One loader per model format. What a version folder holds picks the loader.

A loader is a module with `load(folder, loading) -> Servable`. It brings a framework, so only a
model's own process imports it. Importing it must not start CUDA, or forked children could not.
"""

import contextlib
import importlib.util
import re
import zipfile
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
    shares: str = ""
    """Another loader, whose template has imported the same framework."""

    @property
    def template(self) -> str:
        return self.shares or self.module


class Found(NamedTuple):
    format: Format
    path: Path
    """The model's main file."""


PYTORCH = Format(f"{__name__}.pytorch")
_TORCHSCRIPT = Format(f"{__name__}.torchscript", shares=PYTORCH.module)
_AOTINDUCTOR = Format(f"{__name__}.aotinductor", shares=PYTORCH.module)
_ONNX = Format(f"{__name__}.onnx", "onnxruntime", "onnx")
_SAVED_MODEL = Format(f"{__name__}.saved_model", "tensorflow", "tensorflow")
_TFLITE = Format(f"{__name__}.tflite", "ai_edge_litert", "tflite")
# Of several, the first is served.
FORMATS = {
    "handler.py": Format(f"{__name__}.handler", shares=PYTORCH.module),
    "bundle.json": PYTORCH,
    "model.pt2": PYTORCH,
    "model.onnx": _ONNX,
    "saved_model.pb": _SAVED_MODEL,
    "saved_model.pbtxt": _SAVED_MODEL,
    "model.pt": _TORCHSCRIPT,
    "model.tflite": _TFLITE,
}
_SUFFIXES = {".pt2": PYTORCH, ".onnx": _ONNX, ".tflite": _TFLITE}
_SUFFIXES |= dict.fromkeys((".pt", ".pth", ".torchscript"), _TORCHSCRIPT)
# The version of its IR, and then any field that may come next.
_ONNX_START = re.compile(rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]")


def is_model_file(name: str) -> bool:
    """So far as its name tells."""
    return name in FORMATS or Path(name).suffix.lower() in _SUFFIXES


def is_version_folder(folder: Path) -> bool:
    """A base path may hold stray files beside its numbered folders."""
    is_marked = any((folder / name).exists() for name in FORMATS)
    return is_marked and not any(path.name.isdigit() for path in folder.iterdir())


def find_format(folder: Path, file: str = "") -> Format:
    """That of `find_model`, if its framework is installed."""
    found, path = find_model(folder, file)
    if importlib.util.find_spec(found.package) is None:
        raise ServingError(
            Code.FAILED_PRECONDITION,
            f"{path} needs {found.package}. Run pip install {found.package}, or install "
            f'Outsize with its "{found.extra}" extra, and restart the server.',
        )
    return found


def find_model(folder: Path, file: str = "") -> Found:
    """The model that `file` names in `folder`, else one with a usual name, else the only one."""
    try:
        return _named(folder / file) if file else _search(folder)
    except (FileNotFoundError, NotADirectoryError):
        raise ServingError(Code.NOT_FOUND, f"{folder / file} does not exist.") from None
    except OSError as error:
        message = f"cannot read {error.filename or folder}: {error.strerror}."
        raise ServingError(Code.PERMISSION_DENIED, message) from None


def _named(path: Path) -> Found:
    if path.is_dir():  # A SavedModel, or an ONNX file with its weights beside it.
        return _search(path)
    path.stat()
    if found := _by_contents(path) or _by_name(path):
        return Found(found, path)
    raise ServingError(Code.FAILED_PRECONDITION, f"{path} is in no format that can be served.")


def _search(folder: Path) -> Found:
    paths = {path.name: path for path in sorted(folder.iterdir()) if path.name[0] != "."}
    for name in FORMATS:
        if name in paths:
            return _named(paths[name])
    if "graph.pt2" in paths and "weights.safetensors" in paths:  # A bundle's loader knows its lack.
        return Found(PYTORCH, folder / "bundle.json")
    models = [path for path in paths.values() if _by_contents(path) or _is_saved_model(path)]
    # One that is damaged is told so by its loader.
    models = models or [path for path in paths.values() if _by_name(path)]
    if len(models) == 1:
        return _named(models[0])
    if models:
        raise ServingError(
            Code.FAILED_PRECONDITION,
            f"{folder} holds several models: {', '.join(path.name for path in models[:8])}. "
            "Keep one, or add a handler.py that uses them.",
        )
    message = f"{folder} holds none of {', '.join(FORMATS)}, nor such a file under another name."
    raise ServingError(Code.NOT_FOUND, message)


def _by_name(path: Path) -> Format | None:
    return FORMATS.get(path.name) or _SUFFIXES.get(path.suffix.lower())


def _by_contents(path: Path) -> Format | None:
    if not path.is_file() or path.suffix in (".pb", ".pbtxt", ".data", ".onnx_data"):
        return None
    with path.open("rb") as file:
        start = file.read(8)
    if start[4:] == b"TFL3":
        return _TFLITE
    if not start.startswith(b"PK"):
        return _ONNX if _ONNX_START.match(start) else None
    with contextlib.suppress(zipfile.BadZipFile, NotImplementedError, ValueError):
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
        if "models/model.json" in members:
            return PYTORCH
        if any(name.startswith("data/aotinductor/") for name in members):
            return _AOTINDUCTOR
        if "constants.pkl" in members:
            return _TORCHSCRIPT
    return None


def _is_saved_model(path: Path) -> bool:
    return (path / "saved_model.pb").is_file() or (path / "saved_model.pbtxt").is_file()
