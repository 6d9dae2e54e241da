"""A verified snapshot as one worker reads it, and how the given parts pair with what it holds."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize.devices.choice import HOST
from outsize.storage.tensor_files import read_tensor, tensor_offsets
from outsize.tables.interface import SavedRows, misfit
from outsize.train.snapshots import trees
from outsize.train.snapshots.manifest import Contents, SavedPart, SavedTensor, tensors_file
from outsize.train.snapshots.parts import Parts, parameters_of, state_of
from outsize.train.snapshots.trees import tagged


class Found(NamedTuple):
    """A tree, and the worker's contents that its tensors and tables are listed in."""

    tree: Any
    contents: Contents

    @property
    def is_table(self) -> bool:
        return tagged(self.tree, "$table") is not None

    def shape(self) -> tuple[int | None, ...] | None:
        """Of a tensor or a whole table. A keyed table has None rows."""
        if (name := trees.tagged(self.tree, "$tensor")) is not None:
            return self.contents.tensors[name].shape
        if (name := trees.tagged(self.tree, "$table")) is not None:
            table = self.contents.tables[name]
            return table.length, *table.layout[0].shape
        return None


class Source:
    """A verified snapshot, as one worker reads it."""

    def __init__(self, path: Path, saved: Sequence[Contents], rank: int) -> None:
        """A worker continues the saved one of its own rank, counted round if there were fewer."""
        self.path = path
        self.own = saved[rank % len(saved)]
        # Under `cluster.split`, what this worker holds now may have been another's.
        self._saved = [self.own, *(contents for contents in saved if contents is not self.own)]
        self._offsets = functools.cache(lambda worker: tensor_offsets(tensors_file(path, worker)))

    def part_names(self) -> list[str]:
        return list(dict.fromkeys(name for contents in self._saved for name in contents.parts))

    def versions(self, name: str) -> Iterator[tuple[SavedPart, Contents]]:
        """A part as each worker saved it, this worker's first."""
        return ((saved.parts[name], saved) for saved in self._saved if name in saved.parts)

    def shares(self, found: Found) -> list[SavedRows]:
        """All that makes up a table."""
        name = trees.tagged(found.tree, "$table")
        if (table := found.contents.tables[name]).placement.workers == 1:
            return [table]
        shares = [contents.tables[name] for contents in self._saved]
        return sorted(shares, key=lambda share: share.placement)

    def decode(self, found: Found, device: torch.device = HOST) -> Any:
        """Tensors go to `device` a chunk at a time. Scalars, such as counts of steps, stay here."""

        def read(name: str) -> Tensor:
            saved = found.contents.tensors[name]
            home = device if saved.shape else HOST
            out = torch.empty(saved.shape, dtype=getattr(torch, saved.dtype), device=home)
            self._read(saved, out)
            return out

        return trees.decode(found.tree, read)

    def read_into(self, found: Found, out: Tensor) -> None:
        self._read(found.contents.tensors[trees.tagged(found.tree, "$tensor")], out)

    def _read(self, saved: SavedTensor, out: Tensor) -> None:
        path, offsets = tensors_file(self.path, saved.worker), self._offsets(saved.worker)
        read_tensor(path, offsets[saved.key], getattr(torch, saved.dtype), out)


class Match:
    """Pairs the given parts with what a snapshot holds, and lists misfits. Nothing changes."""

    def __init__(self, parts: Parts, source: Source) -> None:
        self._parts, self._source = parts, source
        self.faults: list[str] = []
        # Entries of modules that the snapshot lacks or has in another shape.
        self.unfit: list[str] = []
        # For each part, the state of this worker's predecessor, or else of another worker.
        self.states: dict[str, Found] = {}
        self.entries: dict[str, dict[str, Found]] = {}  # by module, then by name
        self.parameters: dict[str, list[Found | None]] = {}  # by optimizer, then by place
        self.saved_names: set[str] = set()
        self.given_names: set[str] = set()
        kinds: Any = (
            ("list", parts.lists, self._list),
            ("module", parts.modules, self._module),
            ("optimizer", parts.optimizers, self._optimizer),
            ("object", parts.objects, self._same_type),
        )
        for kind, members, pair in kinds:
            for name, part in members.items():
                versions = [v for v in source.versions(name) if v[0].kind == kind]
                if versions:
                    self.states[name] = Found(versions[0][0].state, versions[0][1])
                    pair(name, part)
                else:
                    held = ", ".join(source.part_names()) or "no part"
                    self.faults.append(f'it has no {kind} "{name}" (it holds {held})')

    def _list(self, name: str, length: int) -> None:
        if (saved := self.states[name].tree) != length:
            self.faults.append(f'"{name}" has {length} items, but {saved} were saved')

    def _same_type(self, name: str, part: object) -> None:
        saved, given = self.states[name].contents.parts[name].type, type(part).__name__
        if saved != given and isinstance(part, Optimizer | torch.optim.lr_scheduler.LRScheduler):
            self.faults.append(f'"{name}" is {given}, but {saved} was saved')

    def _module(self, part: str, module: nn.Module) -> None:
        saved: dict[str, Found] = {}
        for version, contents in self._source.versions(part):
            for name, tree in version.state["entries"].items():
                saved.setdefault(name, Found(tree, contents))
        self.saved_names |= {f"{part}.{name}" for name in saved}
        self.entries[part] = {}
        for name, value in state_of(module).items():
            self.given_names.add(f"{part}.{name}")
            if name not in saved:
                if not torch.nn.parameter.is_lazy(value):
                    self.unfit.append(f'"{part}.{name}" was not saved')
            elif fault := misfit(value, saved[name].shape(), by_rows=saved[name].is_table):
                self.unfit.append(f'"{part}.{name}" {fault}')
            else:
                self.entries[part][name] = saved[name]

    def _optimizer(self, part: str, optimizer: Optimizer) -> None:
        self._same_type(part, optimizer)
        own, given = self.states[part], parameters_of(optimizer)
        if (groups := len(own.tree["groups"])) != len(optimizer.param_groups):
            self.faults.append(
                f'"{part}" has {len(optimizer.param_groups)} parameter groups, but {groups} were '
                "saved"
            )
        by_name: dict[str | None, Found] = {}
        for version, contents in self._source.versions(part):
            for entry in version.state["parameters"]:
                by_name.setdefault(entry["name"], Found(entry, contents))
        by_name.pop(None, None)
        in_order = [Found(entry, own.contents) for entry in own.tree["parameters"]]
        self.parameters[part] = []
        for place, parameter in enumerate(given):
            name = self._parts.names.get(id(parameter))
            found = by_name.get(name)
            if found is None and len(in_order) == len(given):
                found = in_order[place]
                found = None if name and found.tree["name"] else found
            if parameter.is_meta:
                found = None
            else:
                label = f'"{name}"' if name else f"parameter {place}"
                is_table = self._parts.table_name(parameter) is not None
                faults = _state_faults(parameter, found and found.tree, is_table)
                self.faults += [f'{label} of "{part}" {fault}' for fault in faults]
            self.parameters[part].append(found)


def _state_faults(
    parameter: Tensor, entry: Mapping[str, Any] | None, is_table: bool
) -> Iterator[str]:
    if entry is None:
        yield "was not in the saved optimizer"
    elif not is_table and any(tagged(tree, "$column") for tree in entry["state"].values()):
        yield "has its state saved with the rows of its table: pass the model as well"
    elif entry["shape"] is not None and (fault := misfit(parameter, entry["shape"], by_rows=False)):
        yield fault
