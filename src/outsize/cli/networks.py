"""The network that `outsize apply` names."""

import inspect
import json
import os
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from outsize import bundles
from outsize.bundles.archives import load_archive
from outsize.cli.imports import importing
from outsize.errors import ArgumentError, BundleError
from outsize.storage.paths import at_home
from outsize.train.jobs.references import resolve
from outsize.train.jobs.weights import load_weights, saved_with
from outsize.volumes.jobs import threads_within
from outsize.volumes.nnunet.plans import Plans
from outsize.volumes.processing import Training
from outsize.volumes.programs import Exported, Onnx


@dataclass(frozen=True)
class Network:
    name: str
    weights: Path | None
    arguments: str | None

    @property
    def is_factory(self) -> bool:
        return ":" in self.name and not at_home(self.name).exists()

    def load(self, memory: int) -> tuple[nn.Module, Training | Plans]:
        """The model, and what it or its weights record of its training."""
        if self.is_factory:
            model, weights = self._made(), self.weights and at_home(self.weights)
            if not weights:
                return model, Training()
            saved = saved_with(weights)
            if weights.is_file():
                return model, Plans.recorded(saved, weights) or Training()
            return model, Training.recorded(saved, weights)
        path = self._path()
        if path.suffix == ".onnx":
            return _onnx(path, threads_within(memory)), Training()
        if _is_script(path):
            return _script(path), Training()
        if path.suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".py", ".ts"):
            raise ArgumentError(
                f"{path} is not an exported model. Name a function that makes the network, as "
                "file.py:name or package.module:name, and give its weights with --weights."
            )
        if path.is_file():
            return Exported(load_archive(path)[0].exported), Training()
        bundle = bundles.load(path)
        return Exported(bundle.program.exported), Training.recorded(bundle.metadata, bundle.path)

    def _path(self) -> Path:
        path = at_home(self.name)
        if not path.exists():
            module, _, name = self.name.rpartition(".")
            is_dotted = name[:1].isupper() and all(map(str.isidentifier, self.name.split(".")))
            advice = f" To name a class, write {module}:{name}." * (is_dotted and bool(module))
            raise ArgumentError(f"{path} does not exist.{advice}")
        if self.weights or self.arguments:
            raise ArgumentError(f"{path} is a saved model. --weights and --args go with a factory.")
        inside = (path / name for name in ("model.pt2", "model.onnx", "model.ts"))
        return next(filter(Path.is_file, inside), path)

    def _made(self) -> nn.Module:
        with importing():
            factory, arguments = resolve(self.name, "the model"), self._keywords()
        try:
            inspect.signature(factory).bind(**arguments)
        except TypeError as error:
            raise ArgumentError(
                f"{self.name} cannot be called: {error}. Give its arguments with --args, or "
                "name a function that needs none."
            ) from None
        torch.manual_seed(0)  # Whatever a factory leaves random must be equal on all workers.
        model = factory(**arguments)
        if not isinstance(model, nn.Module):
            raise ArgumentError(f"{self.name} gave a {type(model).__name__}, not an nn.Module.")
        if self.weights:
            if not (weights := at_home(self.weights)).exists():
                raise ArgumentError(f"{weights} does not exist.")
            load_weights(model, weights, strict=True)
        return model

    def _keywords(self) -> dict[str, Any]:
        try:
            keywords = json.loads(self.arguments or "{}")
        except ValueError:
            keywords = None
        if not isinstance(keywords, dict):
            raise ArgumentError(
                f"--args must be a JSON object, with quoted names, not {self.arguments}."
            )
        return keywords


def _onnx(path: Path, threads: int) -> nn.Module:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime as runtime
    except ImportError:
        raise BundleError(
            f'{path} needs onnxruntime. Install it, or Outsize with its "onnx" extra.'
        ) from None
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return Onnx(runtime.InferenceSession(path, options, ["CPUExecutionProvider"]))
    except Exception as error:  # Its errors share no base class.
        raise BundleError(f"ONNX Runtime cannot load {path}: {error}") from None


def _is_script(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _script(path: Path) -> nn.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Torch has deprecated the format.
            model: nn.Module = torch.jit.load(path, "cpu")
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise BundleError(f"torch cannot load the TorchScript in {path}: {cause}") from None
    return model
