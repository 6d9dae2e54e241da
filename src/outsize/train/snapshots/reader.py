"""Find the newest whole snapshot, and restore from it. All workers choose alike."""

import logging
import os
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from outsize import cluster
from outsize.cluster.collectives import gather_objects
from outsize.cluster.shared_folder import not_shared, require_visible, together
from outsize.errors import ArgumentError, StorageError
from outsize.optim.base import ROW_ORDERS, TableOptimizer
from outsize.segments.files import FOLDER
from outsize.storage.checksums import DamagedError, TooNewError
from outsize.tables.interface import (
    StateMemory,
    is_table,
    load_table,
    note_loaded_with,
    store_of,
)
from outsize.torch_private import set_state_metadata
from outsize.train.snapshots import generators, manifest
from outsize.train.snapshots.inspection import Verifier
from outsize.train.snapshots.manifest import Contents, distrust, trust, verified_files
from outsize.train.snapshots.match import Found, Match, Source
from outsize.train.snapshots.parts import Parts, parameters_of, state_of
from outsize.train.snapshots.trees import tagged

_MOST_FAULTS = 8
_log = logging.getLogger(__name__)


class Values(dict[str, Any]):
    """The plain values of a snapshot, and the `path` that they came from."""

    path: Path


def load(
    path: str | os.PathLike[str],
    /,
    *,
    random_state: bool = True,
    strict: bool = True,
    **parts: Any,
) -> Values | None:
    """Restore `parts` in place, and return the plain values that were saved with them.

    `path` is a snapshot, or a folder of them, whose newest whole one is taken. If there is no
    snapshot at all, the result is None. Every worker calls this; their number need not be the one
    that saved. Nothing is changed until every byte is verified and the parts are seen to fit.

    Args:
        random_state: If False, leave the generators of Python, NumPy, torch and GPUs alone.
        strict: If False, leave those of a module's tensors alone that the snapshot lacks or has in
            another shape, with a warning.
    """
    folder, given = manifest.holder_of_snapshots(manifest.checked_path(path)), Parts(parts)
    chosen = _newest_whole(folder, verified_files(will_load_again=not parts))
    if chosen is None:
        return None
    source = Source(*chosen, cluster.rank())
    match = Match(given, source)
    _check_fit(source.path, match, strict)
    step = {"subject": f"a table that is loaded from {source.path}", "what": "train.load"}
    together(lambda: restore(given, source, match), **step)
    trust(source.path)
    given.flush(source.path, is_saved=False)

    values = Values()
    values.path = source.path
    for name in source.part_names():
        part, contents = next(source.versions(name))
        if part.kind == "value":
            values[name] = source.decode(Found(part.state, contents))
    gpus = given.gpus()
    own = _own_generators(gpus, saved_workers=len(chosen[1]))
    if random_state:
        generators.restore(source.decode(Found(source.own.random, source.own)), own, gpus)
    return values


def _own_generators(gpus: Sequence[torch.device], saved_workers: int) -> list[str]:
    """An added worker keeps what it has seeded differently, or it would repeat another's draws."""
    if cluster.size() <= saved_workers:
        return []
    found = gather_objects(generators.digests(gpus), what="train.load")
    own = found[cluster.rank() if cluster.rank() >= saved_workers else 0]
    return [name for name, first in found[0].items() if own[name] != first]


def _newest_whole(path: Path, whole: set[object]) -> tuple[Path, list[Contents]] | None:
    step = {"subject": str(path), "what": "train.load"}
    names = together(lambda: _list(path), **step)
    together(lambda: _check_shared(path, names[0]), **step)
    verifier = Verifier(whole, cluster.rank(), cluster.size(), repairs=True)
    passed: list[str] = []
    for snapshot in (path / name for name in reversed(names[0])):
        saved: list[Contents] = []

        def verify(snapshot: Path = snapshot, saved: list[Contents] = saved) -> str | None:
            try:
                saved += manifest.read_all(snapshot)
            except TooNewError:
                raise  # Falling back would discard a later release's work.
            except DamagedError as error:
                return str(error)
            return next(verifier.find_damage(snapshot, saved), None)

        if damage := next(filter(None, together(verify, **step)), None):
            distrust(snapshot)
            passed.append(damage)
            continue
        for damage in passed if cluster.rank() == 0 else ():
            _log.warning("%s Falling back to %s, the newest whole snapshot.", damage, snapshot)
        return snapshot, saved
    if passed:
        raise StorageError(f"{path} holds no whole snapshot. {' '.join(passed)}")
    return None


def _list(path: Path) -> list[str]:
    if path.exists() and not path.is_dir():
        raise ArgumentError(f"{path} is a file. Name a snapshot's folder, or a folder of them.")
    try:
        return [str(snapshot.relative_to(path)) for snapshot in manifest.find_snapshots(path)]
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from error


def _check_shared(path: Path, of_first: Sequence[str]) -> None:
    if of_first:
        require_visible(path / of_first[-1], path)
    elif _list(path):
        raise not_shared(path)


def _check_fit(snapshot: Path, match: Match, strict: bool) -> None:
    """Workers judge together, since each may hold only some of a model."""
    reports = gather_objects((match.faults, match.unfit, match.given_names), what="train.load")
    faults = [fault for report in reports for fault in report[0]]
    unfit = [fault for report in reports for fault in report[1]]
    spare = match.saved_names.difference(*(report[2] for report in reports))
    unfit += [f'"{name}" was saved, but is not in the model' for name in sorted(spare)]
    if faults or (strict and unfit):
        raise ArgumentError(
            f"{snapshot} does not fit, so nothing was loaded: {_listed([*unfit, *faults])}."
        )
    if unfit and cluster.rank() == 0:
        _log.warning("Some of %s was not loaded: %s.", snapshot, _listed(unfit))


def _listed(faults: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(faults))
    more = len(distinct) - _MOST_FAULTS
    return "; ".join(distinct[:_MOST_FAULTS]) + (f"; and {more} more" if more > 0 else "")


@torch.no_grad()
def restore(parts: Parts, source: Source, match: Match) -> None:
    """Put a snapshot's state into the parts, in place, so that nothing big exists twice."""
    # These come first, since only they can still refuse their state.
    for name, part in parts.objects.items():
        part.load_state_dict(source.decode(match.states[name]))

    wanted: defaultdict[int, list[str]] = defaultdict(list)
    for name, optimizer in parts.optimizers.items():
        optimizer.state.clear()
        if isinstance(optimizer, TableOptimizer):
            optimizer._forget()
        for parameter, found in zip(parameters_of(optimizer), match.parameters[name], strict=True):
            trees = found.tree["state"].values() if found else ()
            wanted[id(parameter)] += filter(None, (tagged(tree, "$column") for tree in trees))

    columns: dict[int, dict[str, StateMemory]] = {}
    for name, module in parts.modules.items():
        live = state_of(module)
        for entry, found in match.entries[name].items():
            if tagged(found.tree, "$table") and id(weight := live[entry]) not in columns:
                shares = source.shares(found)
                columns[id(weight)] = load_table(
                    weight, shares, source.path / FOLDER, wanted[id(weight)]
                )
        _restore_module(module, live, source, match.entries[name], match.states[name])
    for name, optimizer in parts.optimizers.items():
        _restore_optimizer(optimizer, source, match.parameters[name], match.states[name], columns)
    note_loaded_with(
        (weight for weight in parts.tables.values() if id(weight) in columns),
        (parameter for module in parts.modules.values() for parameter in module.parameters()),
    )


def _restore_module(
    module: nn.Module, live: dict[str, Any], source: Source, entries: dict[str, Found], own: Found
) -> None:
    """Tensors are filled where they lie. `load_state_dict` then runs hooks and sets the rest."""
    state: Any = OrderedDict()
    set_state_metadata(state, source.decode(Found(own.tree["metadata"], own.contents)))
    for name, found in entries.items():
        value = live[name]
        if tagged(found.tree, "$tensor") and _is_own(value, name):
            source.read_into(found, value)
        elif not tagged(found.tree, "$table"):
            value = source.decode(found)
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
    columns: dict[int, dict[str, StateMemory]],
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
        if found and is_table(parameter):
            named = filter(None, (tagged(tree, "$column") for tree in found.tree["state"].values()))
            steps = int(state.get(place, {}).get("step", 0))
            store_of(parameter).note_steps(steps, next(named, ""))
    groups, rest = (source.decode(Found(own.tree[key], own.contents)) for key in ("groups", "rest"))
    if isinstance(optimizer, TableOptimizer):
        rest[ROW_ORDERS] = None
    optimizer.load_state_dict(rest | _with_state(optimizer, groups, state))
    if not isinstance(optimizer, TableOptimizer):
        return
    for parameter in parameters_of(optimizer):
        for memory in columns.get(id(parameter), {}).values():
            optimizer._row_state(parameter).adopt(memory)


def _with_state(
    optimizer: Optimizer, settings: list[dict[str, Any]], state: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    """A `state_dict` for this optimizer's own parameters."""
    groups, start = [], 0
    for group, saved in zip(optimizer.param_groups, settings, strict=True):
        numbers = range(start, start := start + len(group["params"]))
        groups.append({**saved, "params": list(numbers)})
    return {"state": state, "param_groups": groups}
