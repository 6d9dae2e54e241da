"""What a graph takes from its model's library, and how a process without that library does.

A class among the arguments or results, such as a dataclass, is replaced by `Fields`. An operator
is imported, or if its module is not to be had, defined again from its pickled function.
"""

import base64
import contextlib
import copy
import functools
import importlib
import io
import json
import pickle
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import torch
from pydantic import BaseModel
from torch.export import ExportedProgram

from outsize.bundles.graph import graphs
from outsize.errors import BundleError
from outsize.torch_private import python_operator, pytree, schema_of

_FIELDS = "outsize.Fields"
_PYTHON = "{}.{}".format(*sys.version_info)
_Step = tuple[str, Any]
"""How a child is reached: by "name", "key" or "idx", and which."""
_KEYS = {"name": pytree.GetAttrKey, "key": pytree.MappingKey, "idx": pytree.SequenceKey}


class Fields:
    """Stands for an object whose class is not imported. It gives its fields by name or position."""

    def __init__(self, steps: Sequence[Sequence[Any]], values: Sequence[Any]) -> None:
        self._steps, self._values = [list(step) for step in steps], list(values)

    def __getitem__(self, key: int | str) -> Any:
        return self._values[key] if isinstance(key, int) else self._named()[key]

    def __getattr__(self, name: str) -> Any:
        if "_values" not in vars(self) or name not in self._named():
            raise AttributeError(name)
        return self[name]

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Fields({', '.join(f'{key}={value!r}' for key, value in self._named().items())})"

    def _named(self) -> dict[Any, Any]:
        return {key: value for (_, key), value in zip(self._steps, self._values, strict=True)}

    def _keyed(self) -> tuple[list[Any], Any]:
        keys = (_KEYS[kind](key) for kind, key in self._steps)
        return list(zip(keys, self._values, strict=True)), self._steps


pytree.register_pytree_node(
    Fields,
    lambda fields: (fields._values, fields._steps),
    lambda values, steps: Fields(steps, list(values)),
    serialized_type_name=_FIELDS,
    flatten_with_keys_fn=Fields._keyed,
)


class _Operator(BaseModel):
    module: str
    schema_text: str = ""
    function: str = ""
    """Pickled, in base64. Only the release of Python that wrote it can run it."""
    python: str = ""


class Needs(BaseModel):
    """What the saving process knew of a graph's classes and operators. It lies in the archive."""

    fields: dict[str, list[_Step]] = {}
    operators: dict[str, _Operator] = {}

    @classmethod
    def of(cls, program: ExportedProgram) -> "Needs":
        specs = program.call_spec.in_spec, program.call_spec.out_spec
        fields = dict(pair for spec in specs for pair in _classes(spec))
        return cls(fields=fields, operators=dict(_operators(program)))

    def provide_operators(self) -> None:
        for name, operator in self.operators.items():
            if _exists(name):
                continue
            with contextlib.suppress(ImportError):
                if operator.module:
                    importlib.import_module(operator.module)
            with contextlib.suppress(ImportError):
                if not _exists(name) and operator.python == _PYTHON:
                    function = pickle.loads(base64.b64decode(operator.function))
                    torch.library.define(name, operator.schema_text)
                    torch.library.impl(name, "default", function)
            if not _exists(name):
                raise BundleError(
                    f"the model needs operator {name}, which is not defined here. Install "
                    f"{operator.module or 'its library'}, or import that first: for the server, "
                    "in a handler.py."
                )

    def readable(self, layout: str) -> str:
        """A saved pytree layout, with `Fields` for each class that this process lacks."""
        protocol, root = json.loads(layout)
        changed = self._readable(protocol, root)
        return layout if changed == root else json.dumps([protocol, changed])

    def _readable(self, protocol: int, node: dict[str, Any]) -> dict[str, Any]:
        children = [self._readable(protocol, child) for child in node["children_spec"]]
        node = node | {"children_spec": children}
        try:
            pytree.treespec_loads(json.dumps([protocol, node]))
        except (ImportError, NotImplementedError):
            steps = self.fields.get(_label(node)) or _guess(node["context"], len(children))
            return node | {"type": _FIELDS, "context": json.dumps(steps)}
        return node


def _label(node: dict[str, Any]) -> str:
    return f"{node['type']} {node['context']}"


def _guess(context: Any, count: int) -> list[_Step]:
    """For an archive that says nothing: as `register_dataclass` and Hugging Face write theirs."""
    with contextlib.suppress(TypeError, ValueError):
        match json.loads(context):
            case [[*names], [*_]] if len(names) == count:
                return [("name", name) for name in names]
            case [*keys] if len(keys) == count and all(isinstance(key, str) for key in keys):
                return [("key", key) for key in keys]
    return [("idx", index) for index in range(count)]


def _classes(spec: Any) -> Iterator[tuple[str, list[_Step]]]:
    if spec.is_leaf():
        return
    node = json.loads(pytree.treespec_dumps(spec))[1]
    if not node["type"].startswith(("builtins.", "outsize.")):
        whole = spec.unflatten(range(spec.num_leaves))
        children = pytree.tree_leaves_with_path(whole, is_leaf=lambda each: each is not whole)
        keys = [path[0] for path, _ in children]
        steps = [(kind, getattr(key, kind)) for key in keys for kind in _KEYS if hasattr(key, kind)]
        yield _label(node), [(kind, k if isinstance(k, int) else str(k)) for kind, k in steps]
    for child in spec.children():
        yield from _classes(child)


class _WithoutFolders(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles functions without saying where their source lay."""

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file of a function's code by itself only since 3.1.3.
        if isinstance(value, CodeType) and "/" in value.co_filename:
            return copy.copy, (value.replace(co_filename=Path(value.co_filename).name),)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            _, its_globals, *_ = reduced[1]
            its_globals.pop("__file__", None)
            its_globals.pop("__path__", None)
        return reduced


def _operators(program: ExportedProgram) -> Iterator[tuple[str, _Operator]]:
    targets = (node.target for part in graphs(program.graph_module) for node in part.graph.nodes)
    for name in sorted({schema.name for schema in map(schema_of, targets) if schema}):
        if (namespace := name.partition("::")[0]) in ("aten", "outsize"):
            continue
        if not (found := python_operator(name)):  # A compiled library is named as its operators.
            yield name, _Operator(module=namespace if namespace in sys.modules else "")
            continue
        function, schema = found
        operator = _Operator(module=function.__module__.removeprefix("__main__"))
        with contextlib.suppress(Exception):  # Its module may yet be there.
            _WithoutFolders(pickled := io.BytesIO()).dump(function)
            operator.function = base64.b64encode(pickled.getvalue()).decode()
            operator.schema_text, operator.python = schema, _PYTHON
        yield name, operator


def _exists(name: str) -> bool:
    with contextlib.suppress(AttributeError):
        return bool(functools.reduce(getattr, name.split("::"), torch.ops))
    return False
