"""The network that `outsize apply` names."""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from outsize import bundles
from outsize.bundles.archives import load_archive
from outsize.errors import ArgumentError
from outsize.storage.paths import at_home
from outsize.train.jobs.references import resolve
from outsize.train.jobs.weights import load_weights
from outsize.volumes.programs import Exported


@dataclass(frozen=True)
class Network:
    name: str
    weights: Path | None
    arguments: str | None
    argmax: bool

    @property
    def is_factory(self) -> bool:
        return ":" in self.name and not at_home(self.name).exists()

    def load(self) -> nn.Module:
        model = self._made() if self.is_factory else Exported(self._saved())
        if self.argmax:  # A wrapper would change the layers' names in errors.
            model.register_forward_hook(_labels)
        return model

    def _saved(self) -> ExportedProgram:
        path = at_home(self.name)
        if not path.exists():
            module, _, name = self.name.rpartition(".")
            is_dotted = name[:1].isupper() and all(map(str.isidentifier, self.name.split(".")))
            advice = f" To name a class, write {module}:{name}." * (is_dotted and bool(module))
            raise ArgumentError(f"{path} does not exist.{advice}")
        if self.weights or self.arguments:
            raise ArgumentError(f"{path} is a saved model. --weights and --args go with a factory.")
        if path.suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".py", ".ts", ".onnx"):
            raise ArgumentError(
                f"{path} is not an exported model. Name a function that makes the network, as "
                "file.py:name or package.module:name, and give its weights with --weights."
            )
        path = path / "model.pt2" if (path / "model.pt2").is_file() else path
        program = load_archive(path)[0] if path.is_file() else bundles.load(path).program
        return program.exported

    def _made(self) -> nn.Module:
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


def _labels(_model: nn.Module, _inputs: object, scores: object) -> Tensor:
    if not isinstance(scores, Tensor) or scores.ndim < 2 or scores.shape[1] < 2:
        raise ArgumentError("--argmax needs one result with two or more channels.")
    labels = scores.argmax(1, keepdim=True)
    return labels.to(torch.uint8 if scores.shape[1] <= 256 else torch.int32)
