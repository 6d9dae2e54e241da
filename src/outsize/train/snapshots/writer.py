"""Write a snapshot. All workers fill one draft folder, and worker 0 renames it."""

import contextlib
import functools
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize import __version__, cluster
from outsize.cluster.shared_folder import on_first, require_visible, together
from outsize.errors import ArgumentError
from outsize.optim.base import ROW_ORDERS, TableOptimizer
from outsize.segments.files import FOLDER
from outsize.storage.checksums import DamagedError
from outsize.storage.commits import commit, draft_folder
from outsize.storage.raw_files import sync_files
from outsize.storage.tensor_files import DTYPES, tensor_bytes, write_tensors
from outsize.tables.interface import KEY, USED, WEIGHT, Saved, SavedRows, StateColumn, store_of
from outsize.torch_private import state_metadata
from outsize.train.snapshots import generators, manifest
from outsize.train.snapshots.manifest import (
    Contents,
    Manifest,
    SavedPart,
    SavedTensor,
    prune,
    trust,
    trusted,
)
from outsize.train.snapshots.parts import Parts, parameters_of, state_of
from outsize.train.snapshots.trees import encode

# For each name of a tensor or table, something that is equal where its contents are.
_Identities = dict[str, object]


def save(folder: str | os.PathLike[str], /, *, keep: int | None = 3, **parts: Any) -> Path:
    """Write the next snapshot under `folder`, and return its path. Every worker calls this.

    A part is a module, an optimizer, anything else with `state_dict()` and `load_state_dict()`, a
    list of those, or a plain value. Every worker's random state is saved too. Of a table, only the
    rows that changed since this process last saved to or loaded from `folder` are written.

    Args:
        keep: How many snapshots to leave in `folder`; None leaves all.
    """
    return save_sharing(manifest.checked_path(folder), keep, parts, None)


def save_sharing(base: Path, keep: int | None, parts: dict[str, Any], other: Path | None) -> Path:
    """As `save`. A first snapshot shares its unchanged rows with the last one saved to `other`."""
    step = {"subject": f"a snapshot in {base}", "what": "train.save"}
    with contextlib.ExitStack() as stack:
        writer = _Writer(base, keep, parts, other)
        identities = together(writer.capture, **step)
        draft = base / on_first(lambda: _new_draft(base, stack), **step)
        saved = together(functools.partial(writer.write_tables, draft, identities), **step)
        together(functools.partial(writer.write_rest, draft, identities, saved), **step)
        snapshot = base / on_first(lambda: _commit(draft, keep), **step)
    trust(snapshot)
    writer.parts.flush(snapshot, is_saved=True)
    return snapshot


def _new_draft(base: Path, stack: contextlib.ExitStack) -> str:
    draft = stack.enter_context(draft_folder(base))
    (draft / FOLDER).mkdir()
    return draft.name


def _commit(draft: Path, keep: int | None) -> str:
    facts = Manifest(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        outsize_version=__version__,
        torch_version=str(torch.__version__),
        workers=cluster.size(),
    )
    manifest.write(draft / manifest.MANIFEST, facts)
    snapshot = commit(draft)
    trust(snapshot)
    if keep is not None:
        prune(snapshot.parent, keep)
    return snapshot.name


class _Writer:
    """One worker's steps. What several workers hold alike is written by the first of them."""

    def __init__(
        self, base: Path, keep: int | None, given: dict[str, Any], other: Path | None
    ) -> None:
        self._base, self._keep, self._given, self._other = base, keep, given, other

    def capture(self) -> tuple[_Identities, _Identities]:
        _check_arguments(self._base, self._keep, self._given)
        self.parts = Parts(self._given)
        self._state = state = Capture(self.parts)
        is_alone = cluster.size() == 1
        return {name: _identity(tensor) for name, tensor in state.tensors.items()}, {
            name: is_alone or store_of(weight).identity(state.columns[name]) or cluster.rank()
            for name, weight in self.parts.tables.items()
        }

    def write_tables(
        self, draft: Path, identities: Sequence[tuple[_Identities, _Identities]]
    ) -> dict[str, SavedRows]:
        require_visible(draft, self._base)
        earlier = _earlier_tables(self._base) or _earlier_tables(self._other)
        unsynced: list[Path] = []
        saved = {
            name: store_of(weight).save(
                draft / FOLDER, self._state.columns[name], earlier.get(name), unsynced
            )
            for name, weight in self.parts.tables.items()
            if _writer_of(name, identities) == cluster.rank()
        }
        sync_files(unsynced)
        return saved

    def write_rest(
        self,
        draft: Path,
        identities: Sequence[tuple[_Identities, _Identities]],
        saved: Sequence[dict[str, SavedRows]],
    ) -> None:
        rank, state = cluster.rank(), self._state
        homes: dict[object, tuple[int, str]] = {}
        for worker, (of_tensors, _) in enumerate(identities):
            for name, identity in of_tensors.items():
                homes.setdefault(identity, (worker, name))
        tensors, own = {}, {}
        for name, tensor in state.tensors.items():
            worker, key = homes[identities[rank][0][name]]
            dtype = str(tensor.dtype).removeprefix("torch.")
            tensors[name] = SavedTensor(dtype=dtype, shape=tensor.shape, worker=worker, key=key)
            if (worker, key) == (rank, name):
                own[name] = tensor if tensor.dtype in DTYPES else _as_bytes(tensor)
        contents = Contents(
            parts=state.saved,
            random=state.random,
            tensors=tensors,
            tables={name: saved[_writer_of(name, identities)][name] for name in state.columns},
            checksum_of_tensors=write_tensors(manifest.tensors_file(draft, rank), own),
        )
        manifest.write(manifest.contents_file(draft, rank), contents)


def _writer_of(table: str, identities: Sequence[tuple[_Identities, _Identities]]) -> int:
    held = [of_tables.get(table) for _, of_tables in identities]
    return held.index(held[cluster.rank()])


def _identity(tensor: Tensor) -> object:
    digest = xxhash.xxh3_128()
    for chunk in tensor_bytes(tensor):
        digest.update(chunk)
    return str(tensor.dtype), tuple(tensor.shape), digest.digest()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().contiguous().view(-1).view(torch.uint8)


def _earlier_tables(base: Path | None) -> dict[str, Saved]:
    if base is None or (snapshot := trusted(base)) is None:
        return {}
    try:
        contents = manifest.read(manifest.contents_file(snapshot, cluster.rank()), Contents)
    except DamagedError:
        return {}
    return {name: Saved(snapshot / FOLDER, table) for name, table in contents.tables.items()}


def _check_arguments(base: Path, keep: object, parts: dict[str, Any]) -> None:
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ArgumentError(f"keep must be at least 1, or None to keep all, not {keep!r}.")
    if reserved := {"random_state", "strict"} & parts.keys():
        raise ArgumentError(f'"{reserved.pop()}" is an option of load, and cannot name a part.')
    if base.exists() and not base.is_dir():
        raise ArgumentError(f"{base} is a file. Snapshots need a folder.")
    if manifest.is_snapshot(base):
        raise ArgumentError(f"{base} is one snapshot. Save to the folder that holds it.")


class Capture:
    """The state of the parts, taken down without copying any tensor."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.tensors: dict[str, Tensor] = {}
        # For each table, the optimizer state that is saved with its rows, by column name.
        self.columns: dict[str, dict[str, StateColumn]] = {name: {} for name in parts.tables}
        self.random = self._encode(generators.capture(parts.gpus()), "random")
        self.saved: dict[str, SavedPart] = {}
        kinds: Any = (
            ("module", parts.modules, self._module),
            ("optimizer", parts.optimizers, self._optimizer),
            ("object", parts.objects, lambda part, name: self._encode(part.state_dict(), name)),
            ("list", parts.lists, self._encode),
            ("value", parts.values, self._encode),
        )
        for kind, members, take_down in kinds:
            for name, part in members.items():
                state = take_down(part, name)
                self.saved[name] = SavedPart(kind=kind, type=type(part).__name__, state=state)

    def _encode(self, value: Any, path: str) -> Any:
        return encode(value, path, self.tensors)

    def _module(self, module: nn.Module, part: str) -> Any:
        state, entries = state_of(module), {}
        for name, value in state.items():
            if (table := self._parts.table_name(value)) is not None:
                entries[name] = {"$table": table}
            elif not torch.nn.parameter.is_lazy(value):
                entries[name] = self._encode(value, f"{part}.{name}")
        return {"entries": entries, "metadata": self._encode(state_metadata(state), part)}

    def _optimizer(self, optimizer: Optimizer, part: str) -> Any:
        settled = optimizer._settle() if isinstance(optimizer, TableOptimizer) else {}
        state = dict(optimizer.state_dict())
        state.pop(ROW_ORDERS, None)  # Here the state is saved with the rows themselves.
        groups, of_parameters = state.pop("param_groups"), state.pop("state")
        numbers = [number for group in groups for number in group["params"]]
        parameters = []
        for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
            name, table = self._parts.names.get(id(parameter)), self._parts.table_name(parameter)
            slots, kept = settled.get(id(parameter), ((), {}))
            fills = {slot.name: slot.initial for slot in slots}
            entries = {key: {"$column": column} for key, column in kept.items()}
            for key, value in of_parameters.get(number, {}).items():
                if table is not None and _is_row_state(value, parameter):
                    is_taken = key in (WEIGHT, KEY, USED.name, "", *self.columns[table])
                    column = f"{part}.{key}" if is_taken else key
                    self.columns[table][column] = StateColumn(value, fills.get(key, 0.0))
                    entries[key] = {"$column": column}
                else:
                    entries[key] = self._encode(value, f"{part}.{name or number}.{key}")
            is_lazy = torch.nn.parameter.is_lazy(parameter)
            shape = None if table or is_lazy else list(parameter.shape)
            held = not parameter.is_meta
            parameters.append({"name": name if held else None, "shape": shape, "state": entries})
        settings = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in groups
        ]
        return {
            "groups": self._encode(settings, part),
            "parameters": parameters,
            "rest": self._encode(state, part),
        }


def _is_row_state(value: object, weight: Tensor) -> bool:
    count = len(store_of(weight).matrix())
    return type(value) is Tensor and value.layout is torch.strided and value.shape[:1] == (count,)
