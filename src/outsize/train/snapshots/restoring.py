"""Put a snapshot's state into the parts, in place, so that nothing big exists twice."""

import copy
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize.optim.base import ROW_ORDERS, TableOptimizer
from outsize.optim.state import RowState
from outsize.storage.memory import GrowingTensor
from outsize.tables.disk.partners import Partners
from outsize.tables.disk.store import disk_store, disk_stores
from outsize.tables.handle import Handle
from outsize.train.snapshots import filling
from outsize.train.snapshots.matching import Match
from outsize.train.snapshots.parts import Parts, parameters_of, state_of
from outsize.train.snapshots.source import Found, Source
from outsize.train.snapshots.trees import tagged


@torch.no_grad()
def restore(parts: Parts, source: Source, match: Match) -> None:
    # These come first, since only they can still refuse their state.
    for name, part in parts.objects.items():
        part.load_state_dict(source.decode(match.states[name]))

    wanted: defaultdict[int, list[str]] = defaultdict(list)
    for name, optimizer in parts.optimizers.items():
        optimizer.state.clear()
        if isinstance(optimizer, TableOptimizer):
            optimizer._row_state = RowState()
        for parameter, found in zip(parameters_of(optimizer), match.parameters[name], strict=True):
            trees = found.tree["state"].values() if found else ()
            wanted[id(parameter)] += filter(None, (tagged(tree, "$column") for tree in trees))

    columns: dict[int, dict[str, filling.RowMemory]] = {}
    for name, module in parts.modules.items():
        live = state_of(module)
        for entry, found in match.entries[name].items():
            if tagged(found.tree, "$table") and id(weight := live[entry]) not in columns:
                shares = source.shares(found)
                columns[id(weight)] = filling.load_table(
                    weight, shares, source.path, wanted[id(weight)]
                )
        _restore_module(module, live, source, match.entries[name], match.states[name])
    for name, optimizer in parts.optimizers.items():
        _restore_optimizer(optimizer, source, match.parameters[name], match.states[name], columns)
    if stores := disk_stores(w for w in parts.tables.values() if id(w) in columns):
        loaded = Partners.loaded(
            p for module in parts.modules.values() for p in module.parameters()
        )
        for store in stores:
            store.partners = copy.copy(loaded)


def _restore_module(
    module: nn.Module, live: dict[str, Any], source: Source, entries: dict[str, Found], own: Found
) -> None:
    """Tensors are filled where they lie. `load_state_dict` then runs hooks and sets the rest."""
    state: Any = OrderedDict()
    state._metadata = source.decode(Found(own.tree["metadata"], own.contents))
    for name, found in entries.items():
        value = live[name]
        if tagged(found.tree, "$tensor") and _is_own(value, name):
            source.read_into(found, value)
        elif not tagged(found.tree, "$table"):
            value = source.decode(found)
        if not isinstance(value, Handle):
            state[name] = value
    module.load_state_dict(state, strict=False)


def _is_own(value: object, name: str) -> bool:
    is_extra = name.rpartition(".")[2] == "_extra_state"
    return isinstance(value, Tensor) and not is_extra and not torch.nn.parameter.is_lazy(value)


def _restore_optimizer(
    optimizer: Optimizer,
    source: Source,
    entries: list[Found | None],
    own: Found,
    columns: dict[int, dict[str, filling.RowMemory]],
) -> None:
    state: dict[int, dict[str, Any]] = {}
    for place, (parameter, found) in enumerate(zip(parameters_of(optimizer), entries, strict=True)):
        for key, tree in found.tree["state"].items() if found else ():
            assert found is not None
            if (column := tagged(tree, "$column")) is None:
                value = source.decode(Found(tree, found.contents), parameter.device)
                state.setdefault(place, {})[key] = value
            elif column in columns.get(id(parameter), ()):
                state.setdefault(place, {})[key] = columns[id(parameter)][column].tensor
        if found and (store := disk_store(parameter)):
            named = filter(None, (tagged(tree, "$column") for tree in found.tree["state"].values()))
            store.steps[next(named, "")] = int(state.get(place, {}).get("step", 0))
    groups, rest = (source.decode(Found(own.tree[key], own.contents)) for key in ("groups", "rest"))
    if isinstance(optimizer, TableOptimizer):
        rest[ROW_ORDERS] = None
    optimizer.load_state_dict(rest | _with_state(optimizer, groups, state))
    if not isinstance(optimizer, TableOptimizer):
        return
    for parameter in parameters_of(optimizer):
        for memory in columns.get(id(parameter), {}).values():
            if isinstance(memory, GrowingTensor):
                optimizer._row_state.adopt(optimizer.state[parameter], memory)


def _with_state(
    optimizer: Optimizer, settings: list[dict[str, Any]], state: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    """A `state_dict` for this optimizer's own parameters."""
    groups, start = [], 0
    for group, saved in zip(optimizer.param_groups, settings, strict=True):
        numbers = range(start, start := start + len(group["params"]))
        groups.append({**saved, "params": list(numbers)})
    return {"state": state, "param_groups": groups}
