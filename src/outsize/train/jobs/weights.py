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
from outsize.segments.files import FOLDER
from outsize.storage.commits import numbered_folders
from outsize.tables.interface import fit_entries, load_table
from outsize.train import snapshots
from outsize.train.jobs.checkpoints import read_checkpoint, read_state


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
    """What lies beside the weights: a bundle's metadata, or the entries of a snapshot or file."""
    if path.is_file():
        content = read_checkpoint(path)
        return content if isinstance(content, Mapping) else {}
    if version := _newest_version(path):
        return read_manifest(version).metadata
    return snapshots.load(path, random_state=False) or {}


def _newest_version(path: Path) -> Path | None:
    has_any = any(map(is_bundle, [path, *numbered_folders(path).values()]))
    return find_versions(path)[-1] if has_any else None


def _load_bundle(model: nn.Module, version: Path, strict: bool, advice: str) -> list[str]:
    """Tables that `read_weights` leaves in their files are streamed, once all is seen to fit."""
    state = read_weights(version)
    filed = {n: t for t in read_manifest(version).tables for n in t.names if state[n].is_meta}
    model = _within_wrappers(model, state)
    chosen, left = _choose(model, state, version, strict, advice)
    _set(model, {k: value for k, value in chosen.items() if not value.is_meta}, version)
    weights = dict(model.named_parameters(remove_duplicate=False))
    for name in {id(weights[name]): name for name in filed if name in chosen}.values():
        with torch.no_grad():
            load_table(weights[name], [filed[name].as_pretrained()], version / FOLDER)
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
    chosen, faults, spare = fit_entries(model, state)
    # A bundle also holds its graph's constants, so only a file can be said to hold too much.
    spare = spare if path.is_file() else []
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
