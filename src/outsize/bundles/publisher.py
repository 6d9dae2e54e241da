"""`Publisher`: a model's next version, at the cost of what has changed in it."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import inspect
import logging
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from outsize.bundles.manifest import (
    GRAPH,
    MANIFEST,
    WEIGHTS,
    Manifest,
    Stored,
    StoredTable,
    as_earlier,
    read_manifest,
    write_manifest,
)
from outsize.bundles.original import unwrapped
from outsize.bundles.signature import dtype_name
from outsize.bundles.writer import as_json, now, save, write_version
from outsize.errors import ArgumentError, BundleError
from outsize.storage.checksums import DamagedError, check_file, digest_of
from outsize.storage.commits import commit, draft_folder, numbered_folders, retire_unless_held
from outsize.storage.paths import at_home
from outsize.storage.tensor_files import map_tensors, tensor_bytes, write_tensors
from outsize.tables.interface import (
    Changes,
    Journal,
    PublishedFiles,
    SavedRows,
    Table,
    changes_of,
    is_table,
    on_first_worker,
    store_of,
)

_PLAIN = {bool, int, float, complex, str, bytes, type(None)}
_NAMED = (enum.Enum, np.generic, range, torch.dtype, torch.device)  # by their `repr`
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_OF_EVERY_MODULE = {*vars(nn.Module())}
_HOOKS = {name for name in _OF_EVERY_MODULE if name.endswith("hooks") and "forward" in name}
_log = logging.getLogger("outsize.bundles")


class _NeedsTracing(Exception):
    """The model has changed in more than the values of its stored tensors."""


class _Published(NamedTuple):
    folder: Path
    manifest: Manifest
    outline: dict[str, object]
    stamp: object


class Publisher:
    """Publishes `model` again and again under `base_path`, and keeps the `keep` newest versions.

    The other arguments are those of `save`. Among workers, all make one and call it together.
    """

    def __init__(
        self,
        model: nn.Module,
        example_args: tuple[Any, ...] | Mapping[str, Any],
        base_path: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        **options: Any,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ArgumentError(f"keep must be at least 1, or None to keep all, not {keep!r}.")
        inspect.signature(save).bind(model, example_args, base_path, **options)
        self._model, self._example, self._base = model, example_args, at_home(base_path)
        self._keep, self._options = keep, options
        self._journals: dict[int, Journal] = {}  # by the `id` of the weight
        self._last: _Published | None = None

    def publish(self) -> Path:
        """Write the next version, and return its folder. The model must not be used meanwhile.

        The first call is a `save`. Later ones link what has not changed.
        """
        last, self._last = self._last, None  # After a failure, the journals have lost their ids.
        changes = self._take_changes()

        def write() -> Path:
            folder = None
            try:
                folder = last and self._extend(last, changes)
            except (_NeedsTracing, DamagedError, FileNotFoundError) as cause:
                _log.info("The model is traced and saved afresh: %s", cause)
            if not folder:
                given = self._model, self._example, self._base
                folder = write_version(*given, is_published=True, **self._options)
            manifest = read_manifest(folder)
            outline = _outline(unwrapped(self._model), manifest)
            self._last = _Published(folder, manifest, outline, _stamp(folder))
            self._prune()
            return folder

        return on_first_worker(write, self._base)

    def _take_changes(self) -> dict[int, Changes | None]:
        modules = self._model.modules() if isinstance(self._model, nn.Module) else ()
        tables = (each for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        weights = {id(w): w for table in tables for w in table.parameters() if w.dim() == 2}
        journals = self._journals
        self._journals = {key: journals.get(key) or Journal(w) for key, w in weights.items()}
        return {key: changes_of(journal) for key, journal in self._journals.items()}

    def _extend(self, last: _Published, changes: Mapping[int, Changes | None]) -> Path:
        model, old = unwrapped(self._model), last.manifest
        if _stamp(last.folder) != last.stamp:
            raise _NeedsTracing(f"{last.folder} has been replaced.")
        outline = _outline(model, old)
        if differing := [
            k for k in outline | last.outline if outline.get(k) != last.outline.get(k)
        ]:
            raise _NeedsTracing(f'"{differing[0]}" has changed.')
        with draft_folder(self._base) as draft:
            dtype = self._options.get("table_dtype")
            files = PublishedFiles(draft, as_earlier(last.folder, old), dtype)
            files.keep(GRAPH)
            tables = [_next_table(files, model, table, changes) for table in old.tables]
            tensors = _next_tensors(files, model, last, draft)
            new = {"tables": tuple(tables), "tensors": tensors, "files": files.checksums}
            facts = {"created": now(), "metadata": as_json(self._options.get("metadata") or {})}
            write_manifest(draft, old.model_copy(update=new | facts))
            return commit(draft)

    def _prune(self) -> None:
        """Only what a publisher wrote. A version that stays this time is tried again the next."""
        published = []
        for folder in numbered_folders(self._base).values() if self._keep else ():
            with contextlib.suppress(BundleError):
                published += [folder] * read_manifest(folder).is_published
        for folder in published[: -(self._keep or 1)]:
            with contextlib.suppress(OSError):
                retire_unless_held(folder)


def _live(model: nn.Module, names: tuple[str, ...]) -> Tensor | None:
    """The model's tensor that the graph has under these names. A constant may have none."""
    for name in names:
        with contextlib.suppress(AttributeError):
            if isinstance(value := operator.attrgetter(name)(model), Tensor):
                return value
    return None


def _next_table(
    files: PublishedFiles, model: nn.Module, old: StoredTable, changes: Mapping[int, Changes | None]
) -> StoredTable:
    weight = _live(model, old.names)
    own = changes.get(id(weight))
    rows: SavedRows | None
    if own and (old.is_only_looked_up or not (len(own.ids) or len(own.removed))):
        rows = files.extend(old.names[0], old, own)
    else:
        rows = files.compare(old.names, old, weight, may_patch=old.is_only_looked_up)
    if rows is None:
        raise _NeedsTracing(f'any row of "{old.names[0]}" may have changed.')
    return old.model_copy(update=dict(rows))


def _next_tensors(
    files: PublishedFiles, model: nn.Module, last: _Published, draft: Path
) -> tuple[Stored, ...]:
    entries, dense = [], {}
    for old in last.manifest.tensors:
        tensor = _live(model, old.names)
        if old.file == WEIGHTS:
            dense[old.names[0]] = tensor
        elif tensor is None:
            files.keep(old.file)
        else:
            old = old.model_copy(update={"file": files.add_tensor(old.names, tensor.detach())})
        entries.append(old)
    constants: dict[str, Tensor] = {}
    if any(tensor is None for tensor in dense.values()):
        check_file(last.folder / WEIGHTS, last.manifest.files[WEIGHTS], whole=True)
        constants = map_tensors(last.folder / WEIGHTS)
    values = {name: constants[name] if own is None else own for name, own in dense.items()}
    files.checksums[WEIGHTS] = write_tensors(draft / WEIGHTS, values)
    return tuple(entries)


def _stamp(folder: Path) -> object:
    """Tells a version from another that has since been given its number."""
    found = (folder / MANIFEST).stat()
    return found.st_ino, found.st_mtime_ns


def _outline(model: nn.Module, manifest: Manifest) -> dict[str, object]:
    """All that a graph may have been built on, but for the values that are stored beside it."""
    stored, outline = manifest.stored_names, dict[str, object]()
    modules = dict(model.named_modules())
    # What is described under a name of its own. Elsewhere it is enough to say which it is.
    homes = {id(module): path for path, module in modules.items()}
    homes |= {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}

    def add(name: str, value: object) -> None:
        if _is_plain(value):
            outline[name] = repr(value)
        elif isinstance(value, Tensor) and name in stored:
            outline[name] = dtype_name(value.dtype), tuple(value.shape)
        elif homes.setdefault(id(value), name) != name:
            outline[name] = homes[id(value)]
        elif isinstance(value, Tensor):
            outline[name] = tuple(value.shape), _digest(value)
        elif isinstance(value, np.ndarray):
            outline[name] = value.shape, value.dtype, digest_of([value.tobytes()])
        else:
            outline[name] = value if inspect.isroutine(value) else type(value)
            for suffix, part in _parts(value):
                add((name + suffix).lstrip("."), part)

    add("", model)
    for path, module in modules.items():
        if isinstance(module, Table) and module._is_listed:
            outline[f"{path}.keys()".lstrip(".")] = object()  # Equal to nothing.
    return outline


def _is_plain(value: object) -> bool:
    """Whether its `repr` says all."""
    if isinstance(value, dict):
        return {*map(type, value), *map(type, value.values())} <= _PLAIN
    if isinstance(value, _SEQUENCES):
        return {*map(type, value)} <= _PLAIN
    return type(value) in _PLAIN or isinstance(value, _NAMED)


def _digest(tensor: Tensor) -> str | None:
    if tensor.is_meta:
        return None
    chunks = store_of(tensor).values(set()) if is_table(tensor) else [tensor.detach().to_dense()]
    return digest_of(piece for chunk in chunks for piece in tensor_bytes(chunk))


def _parts(value: object) -> Iterable[tuple[str, object]]:
    """What it holds, each with the end of its name."""
    if isinstance(value, dict):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, _SEQUENCES):
        return [(f"[{place}]", part) for place, part in enumerate(value)]
    parts = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        hidden = {name for name in parts if name.startswith("_") and isinstance(value, Table)}
        hidden = (hidden | _OF_EVERY_MODULE) - _HOOKS
        parts = {name: part for name, part in parts.items() if name not in hidden}
        parts |= value.named_parameters(recurse=False, remove_duplicate=False)
        parts |= value.named_buffers(recurse=False, remove_duplicate=False)
        parts |= value.named_children()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    elif not isinstance(value, SimpleNamespace | argparse.Namespace):
        # It may be a trainer, say, which leads to all the data.
        parts = {name: part for name, part in parts.items() if type(part) in _PLAIN}
    return [(f".{name}", part) for name, part in parts.items()]
