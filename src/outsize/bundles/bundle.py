"""A loaded bundle, and `load`."""

import logging
import os
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import torch

from outsize.bundles.archives import read_graph
from outsize.bundles.capture import explain, tracing
from outsize.bundles.manifest import GRAPH, Manifest, find_damage, find_versions, read_manifest
from outsize.bundles.plain import PlainGraph, PlainProgram
from outsize.bundles.program import Program
from outsize.bundles.tensors import move_in, open_tensors
from outsize.devices.choice import HOST, Device, checked, is_gpu
from outsize.errors import ArgumentError, BundleError
from outsize.feed.cells import Column
from outsize.feed.encoding import Encoding
from outsize.storage.checksums import DamagedError
from outsize.storage.commits import folder_number, hold
from outsize.storage.paths import at_home

_QUICK_BYTES = 1 << 20  # of tables, which are then verified at once rather than on use


class Bundle:
    """A saved model, called as the original was. It is in eval mode and keeps no gradients."""

    path: Path
    version: int | None  # None if the folder has been given a name that is not a number
    device: torch.device
    encoding: Encoding | None
    metadata: dict[str, Any]

    def __init__(
        self, path: Path, manifest: Manifest, program: Program, looked_up: Set[str]
    ) -> None:
        self._graph, self._looked_up = _graph_of(manifest), looked_up
        self.path = path
        self.version = folder_number(path.absolute().name)
        self.encoding = Encoding.from_json(manifest.encoding) if manifest.encoding else None
        self.metadata = manifest.metadata
        self.independent_rows = manifest.independent_rows
        self.ragged = manifest.ragged
        self.example_runs, self.is_published = manifest.example_runs, manifest.is_published
        self.program, self.device = program, program.device

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.program(*args, **kwargs)

    def predict(self, columns: Mapping[str, Column]) -> dict[str, torch.Tensor]:
        """Encode raw columns as in training, and return the model's outputs by name."""
        if self.encoding is None:
            raise ArgumentError(
                f"{self.path} was saved without an encoding, so it takes tensors, not raw "
                "columns. Call it as you would the model."
            )
        self.program.prepare()
        encoded = self.encoding.encode(columns).values()
        names = (spec.name for spec in self.program.inputs)
        return self.program.run(dict(zip(names, encoded, strict=True)))

    def _with_values_of(self, folder: Path) -> "Bundle | None":
        """Load a version that has the same graph, without reading that again. None if it has not.

        That takes about as long as reading its dense weights and its patches.
        """
        manifest = read_manifest(folder)
        if _graph_of(manifest) != self._graph:
            return None
        for damage in find_damage(folder, manifest, every_byte=False, budget=_QUICK_BYTES):
            raise BundleError(damage)
        try:
            tensors = open_tensors(manifest, folder, self._looked_up, budget=_QUICK_BYTES)
        except DamagedError as error:
            raise BundleError(str(error)) from None
        return Bundle(folder, manifest, self.program.with_tensors(tensors), self._looked_up)

    def __repr__(self) -> str:
        return f"<Bundle {self.path}>"


def _graph_of(manifest: Manifest) -> object:
    """All of a version but its values."""
    named = manifest.stored_names
    values: dict[str, Any] = dict.fromkeys(("created", "files", "tensors", "tables"), True)
    values["metadata"] = {"learnt"}  # which only training reads
    return manifest.files[GRAPH].whole, named, manifest.model_dump_json(exclude=values)


def load(path: str | os.PathLike[str], device: Device | None = None) -> Bundle:
    """Load a version folder, or the newest version in a model's folder.

    Tables stay in their files, and the rows of large ones are verified when they are first used.
    A bundle is code: load only what you would run.

    With a GPU as `device`, the model computes and answers there, and takes inputs from any device.
    Outsize's tables stay on the host, unless the model also uses their weights directly.
    """
    place = checked(device)
    with hold(folder := find_versions(at_home(path))[-1]):
        return _load(folder, _checked_manifest(folder), place)


def load_quickly(path: str | os.PathLike[str]) -> Bundle:
    """As `load`, to call it a few times on the CPU. Torch reads a plain graph only if it must."""
    with hold(folder := find_versions(at_home(path))[-1]):
        manifest = _checked_manifest(folder)
        indexes = {name for table in manifest.tables for name in table.index}
        try:
            graph: Any = PlainGraph(folder / GRAPH, manifest.stored_names | indexes)
        except Exception as error:
            logging.getLogger("outsize.bundles").debug("Torch reads the graph: %r.", error)
            return _load(folder, manifest, HOST)
        try:
            looked_up = move_in(graph, manifest, folder, on_gpu=False)
        except DamagedError as error:
            raise BundleError(str(error)) from None
    program: Any = PlainProgram(graph, lambda: load(folder).program)
    return Bundle(folder, manifest, program, looked_up)


def _checked_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    for damage in find_damage(folder, manifest, every_byte=False):
        raise BundleError(damage)
    return manifest


def _load(folder: Path, manifest: Manifest, place: torch.device) -> Bundle:
    with tracing():
        try:
            exported = read_graph(folder / GRAPH)
        except BundleError:
            raise
        except Exception as error:
            raise BundleError(
                f"{folder / GRAPH} was written by torch {manifest.torch_version}, and torch "
                f"{torch.__version__} cannot read it. If the model has operators of its own, "
                f"import them first. {explain(error)}"
            ) from error
        try:
            looked_up = move_in(exported, manifest, folder, on_gpu=is_gpu(place))
        except DamagedError as error:
            raise BundleError(str(error)) from None
        try:
            program = Program(exported, place)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise BundleError(f"torch cannot run {folder / GRAPH}: {explain(error)}") from error
    return Bundle(folder, manifest, program, looked_up)
