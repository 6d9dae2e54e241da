"""Pickling of functions and results for another process."""

import marshal
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from io import BytesIO
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor

_REGISTRY = threading.RLock()  # cloudpickle has one for the whole process.


def dump(value: object, file: IO[bytes]) -> None:
    """Pickle `value`, with the code of whatever a new process could not import by name.

    cloudpickle does so for `__main__` and for closures. This adds modules that were loaded from a
    path, as pytest's tests and a job's model file are.
    """
    with _REGISTRY:
        _dump(value, file)


def _dump(value: object, file: IO[bytes]) -> None:
    registered: list[ModuleType] = []
    seen = set(cloudpickle.list_registry_pickle_by_value()) | {"__main__"}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: object) -> Any:
            if type(item) is Tensor and _is_small_view(item):
                return item.clone().__reduce_ex__(self.proto)
            if isinstance(item, CodeType):  # cloudpickle drops the file, which tracebacks need.
                return marshal.loads, (marshal.dumps(item),)
            name = item.__module__ if isinstance(item, type | FunctionType) else None
            if isinstance(item, ModuleType):
                name = item.__name__
            if isinstance(name, str) and name not in seen:
                seen.add(name)
                module = sys.modules.get(name)
                if module is not None and module.__name__ == name and not _importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    registered.append(module)
            return super().reducer_override(item)

    try:
        Pickler(file).dump(value)
    finally:
        for module in registered:
            cloudpickle.unregister_pickle_by_value(module)


def dumps(value: object) -> bytes:
    file = BytesIO()
    dump(value, file)
    return file.getvalue()


def _is_small_view(tensor: Tensor) -> bool:
    """torch would pickle all the memory behind it: a whole table, for one row."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.requires_grad or vars(tensor):
        return False
    return tensor.untyped_storage().nbytes() > 2 * tensor.nbytes


def _importable(module: ModuleType) -> bool:
    """Whether importing the module's name in a new process finds the same file."""
    file = getattr(module, "__file__", None)
    if file is None or module.__name__.partition(".")[0] in {"torch", *sys.stdlib_module_names}:
        return True
    parts = module.__name__.split(".")
    path: list[str] | None = None
    spec = None
    for depth in range(1, len(parts) + 1):
        spec = next(_specs(".".join(parts[:depth]), path), None)
        if spec is None:
            # An installed package may make up submodules, which importing it brings back.
            return depth > 1 and "site-packages" in file
        path = list(spec.submodule_search_locations or ())
    return spec is not None and (spec.origin == file or "site-packages" in file)


def _specs(name: str, path: list[str] | None) -> Iterator[ModuleSpec]:
    for finder in sys.meta_path:
        try:
            spec = finder.find_spec(name, path)
        except (AttributeError, ImportError, KeyError):
            continue
        if spec is not None:
            yield spec
