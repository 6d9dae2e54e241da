"""Serve a bundle or a plain `.pt2`: raw columns if it has an encoding, else tensors."""

import copy
import functools
import importlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from outsize import bundles
from outsize.bundles.archives import load_archive
from outsize.bundles.manifest import MANIFEST, read_manifest
from outsize.bundles.program import Program
from outsize.bundles.ragged import find_ragged
from outsize.bundles.recommender import TOP, Recommender, recommends
from outsize.bundles.signature import TensorSpec, input_specs, output_specs
from outsize.devices import choice
from outsize.errors import BundleError
from outsize.serve.codes import Code, ServingError
from outsize.serve.formats import find_model
from outsize.serve.formats.torch_process import answering, prepare, running, to_array, to_tensor
from outsize.serve.servable import (
    DEFAULT_SIGNATURE,
    DTYPES,
    Array,
    Arrays,
    Interface,
    Lists,
    Port,
    Rows,
    Signature,
)
from outsize.serve.settings import Loading
from outsize.torch_private import import_graph_loader, pytree

import_graph_loader()  # in the template, rather than in every child
importlib.import_module("numpy.ma")  # which `np.unique` imports, as a model is prepared

_VOLUME_BYTES = 2 << 30
_FOR_TILES = 0.75  # of a process's share of its GPU


def load(folder: Path, loading: Loading) -> "TorchServable":
    device, path = prepare(loading), find_model(folder, loading.contents.file).path
    try:
        is_recorded = path.name == MANIFEST and _is_recorded(read_manifest(path.parent).metadata)
        if not (is_recorded or loading.volume_bytes):
            return _servable(_open(path, device))
        saved = _open(path, choice.HOST)  # Tiles take the weights to their GPU themselves.
        if is_recorded or _takes_volumes(saved):
            return VolumeServable(saved, device, loading)
        return _servable(_open(path, device) if choice.is_gpu(device) else saved)
    except BundleError as error:
        raise ServingError(Code.DATA_LOSS, str(error)) from error


class _Saved(NamedTuple):
    program: Program
    bundle: bundles.Bundle | None
    has_example: bool


def _open(path: Path, device: torch.device) -> _Saved:
    if path.name == MANIFEST:
        bundle = bundles.load(path.parent, device=device)
        return _Saved(bundle.program, bundle, bundle.example_runs)
    program, has_example = load_archive(path, device=device)
    return _Saved(program, None, has_example)


def _servable(saved: _Saved) -> "TorchServable":
    is_retrieval = saved.bundle and recommends(saved.bundle)
    return RecommenderServable(*saved) if is_retrieval else TorchServable(*saved)


def _is_recorded(metadata: Mapping[str, Any]) -> bool:
    return isinstance(metadata.get("volumes"), Mapping)


def _takes_volumes(saved: _Saved) -> bool:
    return max((len(spec.shape) for spec in saved.program.inputs), default=0) in (4, 5)


class TorchServable:
    def __init__(
        self, program: Program, bundle: bundles.Bundle | None = None, has_example: bool = True
    ) -> None:
        program.include_numbers()
        self._device = program.device
        self._program = program
        self._bundle = bundle
        self._has_example = has_example
        self._takes_arrays = not (bundle and bundle.encoding)
        inputs = _ports(program.inputs)
        lists: tuple[Lists, ...] = ()
        if bundle and (encoding := bundle.encoding):
            inputs = tuple(_column(name, kind) for name, kind in encoding.kinds.items())
        else:
            ragged = bundle.ragged if bundle else None
            ragged = find_ragged(program.exported) if ragged is None else ragged
            lists = tuple(Lists(each.divider, each.form, each.values) for each in ragged)
        self.interface = Interface(
            "outsize_bundle" if bundle else "pytorch_pt2",
            {DEFAULT_SIGNATURE: Signature(inputs, _ports(program.outputs), lists=lists)},
            bool(bundle and bundle.independent_rows),
            is_proven=has_example,
            is_published=bool(bundle and bundle.is_published),
        )

    def successor(self, folder: Path) -> "TorchServable | None":
        """One for a published version of the same graph, without loading that again."""
        is_alike = self.interface.is_published and find_model(folder).path.name == MANIFEST
        try:
            bundle = self._bundle._with_values_of(folder) if self._bundle and is_alike else None
        except BundleError as error:
            raise ServingError(Code.DATA_LOSS, str(error)) from error
        if bundle is None:
            return None
        twin = copy.copy(self)
        twin._bundle, twin._program = bundle, bundle.program
        return twin

    def warm(self) -> None:
        self._program.prepare()
        if self._has_example:
            with running(self._device):
                self._run(self._program.example())
        if self._bundle and (encoding := self._bundle.encoding):
            encoding.encode({name: [0] for name in encoding.inputs})

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        if self._takes_arrays and (results := self._program.run_arrays(inputs)):
            return {name: results[name] for name in outputs}
        with answering(self._device):
            return self._predict(inputs, outputs)

    def _predict(self, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        results: Mapping[str, torch.Tensor]
        if self._bundle and self._bundle.encoding:
            results = self._bundle.predict(_columns(inputs))
        else:
            results = self._run({name: to_tensor(a) for name, a in inputs.items()})
        return {name: to_array(results[name]) for name in outputs}

    def _run(self, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return self._program.run(tensors)


class RecommenderServable(TorchServable):
    """Answers as `outsize recommend` would."""

    def __init__(self, program: Program, bundle: bundles.Bundle | None, has_example: bool) -> None:
        super().__init__(program, bundle, has_example)
        assert bundle
        self._model = Recommender(bundle)
        signature = Signature(
            (_column(self._model.user, "categorical"),),
            (Port("items", "string", (None, None)), Port("scores", "float32", (None, None))),
            overrides=(
                _column("exclude", "list"),
                Port("exclude_seen", "bool", None, any_number=True),
                Port("top", "int64", None, any_number=True),
            ),
        )
        self.interface = replace(self.interface, signatures={DEFAULT_SIGNATURE: signature})

    def _predict(self, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        exclude = _cells(inputs["exclude"]) if "exclude" in inputs else None
        top, seen = _setting(inputs, "top", TOP), _setting(inputs, "exclude_seen", 0)
        users = _cells(inputs[self._model.user])
        ids, scores = self._model.recommend(users, top, exclude, bool(seen))
        found: Arrays = {"items": np.asarray(_as_bytes(ids)), "scores": scores}
        return {name: found[name] for name in outputs}


def _setting(inputs: Arrays, name: str, default: int) -> int:
    values = set(inputs[name].ravel().tolist()) if name in inputs else {default}
    if len(values) != 1 or not float(value := values.pop()).is_integer():
        raise ValueError(f'"{name}" must be one whole number for all of a request.')
    return int(value)


_as_bytes: Any = np.frompyfunc(str.encode, 1, 1)


class VolumeServable(TorchServable):
    """Answers as `outsize apply` would: by patches or tiles, within a budget."""

    def __init__(self, saved: _Saved, device: torch.device, loading: Loading) -> None:
        # Here, so that other models' processes do without them.
        from outsize import volumes
        from outsize.volumes.processing import Training
        from outsize.volumes.programs import Exported

        super().__init__(*saved)
        self._takes_arrays = False
        bundle, exported = saved.bundle, saved.program.exported
        training = Training.recorded(bundle.metadata, bundle.path) if bundle else Training()
        patch = None if training.patch == "whole" else training.patch
        share = loading.gpu and int(loading.gpu.total_bytes * loading.gpu_fraction * _FOR_TILES)
        self._apply = functools.partial(
            volumes.apply,
            Exported(exported),
            memory=loading.volume_bytes or _VOLUME_BYTES,
            patch=patch,
            normalize=training.normalize,
            device=device,
            device_memory=share or None,
        )
        self._device, self._outputs = device, output_specs(exported, numbers=True)
        if len(input_specs(exported)) != exported.call_spec.in_spec.num_leaves:
            message = "a model that runs in a memory budget must take tensors only."
            raise ServingError(Code.UNIMPLEMENTED, message)
        signature = self.interface.signature(DEFAULT_SIGNATURE)
        if patch:
            signature = Signature(_any_size(signature.inputs), _any_size(signature.outputs))
        self.interface = replace(
            self.interface,
            signatures={DEFAULT_SIGNATURE: signature},
            runs_alone=True,
            is_published=False,
        )

    def _run(self, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        results = pytree.tree_leaves(self._apply([tensors[s.name] for s in self._program.inputs]))
        return {spec.name: results[position] for position, spec in self._outputs.items()}


def _any_size(ports: Iterable[Port]) -> tuple[Port, ...]:
    """A graph may be fixed to one patch, but a volume keeps only its channels."""
    return tuple(
        replace(port, shape=(None, port.shape[1], *[None] * (len(port.shape) - 2)))
        if port.shape and len(port.shape) >= 4
        else port
        for port in ports
    )


def _ports(specs: Iterable[TensorSpec]) -> tuple[Port, ...]:
    ports = tuple(Port(spec.name, spec.dtype, spec.shape) for spec in specs)
    for port in ports:
        if port.dtype not in DTYPES:
            message = f'"{port.name}" is {port.dtype}, which no protocol carries.'
            raise ServingError(Code.UNIMPLEMENTED, message)
    return ports


def _column(name: str, kind: str) -> Port:
    dtype = "float32" if kind == "numeric" else "string"
    return Port(name, dtype, (None,), raw=True, is_list=kind == "list")


def _columns(inputs: Arrays) -> dict[str, list[object]]:
    return inputs.columns() if type(inputs) is Rows else {n: _cells(a) for n, a in inputs.items()}


def _cells(column: Array) -> list[object]:
    # NumPy's floats keep their width, which decides how large an id they can hold.
    return list(column) if column.dtype.kind == "f" else column.tolist()
