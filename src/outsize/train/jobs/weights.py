"""Start a model from given weights: a checkpoint file, a snapshot or a bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from outsize.bundles.manifest import find_versions, is_bundle, read_manifest
from outsize.bundles.tensors import read_weights
from outsize.errors import ArgumentError
from outsize.feed.names import listed
from outsize.storage.commits import numbered_folders
from outsize.tables.interface import is_handle, load_table, store_of
from outsize.train import snapshots
from outsize.train.jobs.checkpoints import read_state

_KEYED_ENTRIES = ("keys", "seed", "initial")


def load_weights(model: nn.Module, path: Path, *, strict: bool, advice: str = "") -> list[str]:
    """Without `strict`, what is missing or has another shape stays as it is. Return its names.

    `advice` ends the error if only some of the weights fit.
    """
    if path.is_file():
        chosen, left = _choose(model, read_state(path, model), path, strict, advice)
        _set(model, chosen, path)
        return left
    if version := _newest_version(path):
        return _load_bundle(model, version, strict, advice)
    if snapshots.load(path, random_state=False, strict=strict, model=model) is None:
        raise ArgumentError(f"{path} holds neither a saved model nor a snapshot.")
    return []


def saved_with(path: Path) -> Mapping[str, Any]:
    """What lies beside the weights: a bundle's metadata, or a snapshot's plain values."""
    if path.is_file():
        return {}
    if version := _newest_version(path):
        return read_manifest(version).metadata
    return snapshots.load(path, random_state=False) or {}


def _newest_version(path: Path) -> Path | None:
    has_any = any(map(is_bundle, [path, *numbered_folders(path).values()]))
    return find_versions(path)[-1] if has_any else None


def _load_bundle(model: nn.Module, version: Path, strict: bool, advice: str) -> list[str]:
    """Its on-disk tables are streamed. Until all is seen to fit, meta tensors stand for them."""
    state, filed = read_weights(version), {}
    for table in read_manifest(version).disk_tables:
        length, width, _ = table.shape
        folder, saved = table.saved(version)
        if length is None:  # New keys start as this model's do.
            saved = saved.model_copy(update={"initial": None})
        for name in table.names:
            filed[name] = [saved], folder
            state[name] = torch.empty(
                table.rows if length is None else length, width, device="meta"
            )
            if length is None:
                state[name.removesuffix("weight") + "keys"] = torch.empty(table.rows, device="meta")
    model = _within_wrappers(model, state)
    chosen, left = _choose(model, state, version, strict, advice)
    _set(model, {k: value for k, value in chosen.items() if not value.is_meta}, version)
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name in {id(weights[name]): name for name in filed if name in chosen}.values():
        with torch.no_grad():
            load_table(weights[name], *filed[name])
    return left


def _within_wrappers(model: nn.Module, state: dict[str, Any]) -> nn.Module:
    """The network inside modules that add only a prefix to its names, as `Tiled` does."""
    inner = model
    while (names := inner.state_dict(keep_vars=True).keys()).isdisjoint(state):
        holders = {name.partition(".")[0] for name in names}
        children = dict(inner.named_children())
        if len(holders) != 1 or (holder := holders.pop()) not in children:
            return model
        inner = children[holder]
    return inner


def _choose(
    model: nn.Module, state: dict[str, Any], path: Path, strict: bool, advice: str
) -> tuple[dict[str, Any], list[str]]:
    """The entries of `state` that fit the model, and the names of those that it lacks."""
    own = model.state_dict(keep_vars=True)
    tables = {
        name: weight
        for name, weight in model.named_parameters(remove_duplicate=False)
        if is_handle(weight)
    }
    chosen: dict[str, Any] = {}
    faults = {}
    entries = {name[:-6] + entry for name in tables for entry in (*_KEYED_ENTRIES, "share")}
    for name, ours in ({k: v for k, v in own.items() if k not in entries} | tables).items():
        prefix, theirs = name.removesuffix("weight"), state.get(name)
        keyed = name in tables and store_of(ours).is_keyed
        if theirs is None or (keyed and prefix + "keys" not in state):
            faults[name] = "is missing"
        elif name != prefix and prefix + "keys" in state and not (keyed or prefix + "keys" in own):
            faults[name] = "was saved with keys"
        elif torch.is_tensor(ours) and not torch.is_tensor(theirs):
            faults[name] = "is not a tensor"
        elif torch.is_tensor(ours) and theirs.shape[keyed:] != ours.shape[keyed:]:
            faults[name] = f"has shape {tuple(theirs.shape)}, not {tuple(ours.shape)}"
        else:
            beside = (prefix + entry for entry in (*_KEYED_ENTRIES, "share") if name in tables)
            chosen |= {key: state[key] for key in (name, *beside) if key in state}
    # A bundle also holds its graph's constants, so only a file can be said to hold too much.
    spare = [name for name in state if name not in {*own, *entries}] if path.is_file() else []
    if not chosen or (strict and (faults or spare)):
        found = [f'"{name}" {fault}' for name, fault in faults.items()][:5]
        found += [f"the model has no {listed(spare)}"] if spare else []
        fix = f" {advice}" if chosen and advice else ""
        raise ArgumentError(f"{path} does not fit the model: {'; '.join(found)}.{fix}")
    return chosen, list(faults)


def _set(model: nn.Module, chosen: dict[str, Any], path: Path) -> None:
    try:
        model.load_state_dict(chosen, strict=False)
    except RuntimeError as error:
        raise ArgumentError(f"{path} does not fit the model: {error}") from None
