"""Start a model from given weights: a `state_dict`, safetensors, a snapshot or a bundle."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from outsize.bundles.manifest import find_versions, is_bundle
from outsize.bundles.weights import read_weights
from outsize.errors import ArgumentError
from outsize.feed.names import listed
from outsize.storage.commits import numbered_folders
from outsize.tables.handle import Handle, is_keyed
from outsize.train import snapshots

_KEYED_ENTRIES = ("keys", "seed", "initial")
_WRAPPERS = ("module.", "_orig_mod.")  # DistributedDataParallel's and torch.compile's


def load_weights(model: nn.Module, path: Path, *, strict: bool, advice: str = "") -> list[str]:
    """Without `strict`, what is missing or has another shape stays as it is. Return its names.

    `advice` ends the error if only some of the weights fit.
    """
    if path.is_file():
        return _load_state(model, _read_file(path), path, strict, advice)
    if any(map(is_bundle, [path, *numbered_folders(path).values()])):
        return _load_state(model, read_weights(find_versions(path)[-1]), path, strict, advice)
    folder = path / "snapshots" if (path / "snapshots").is_dir() else path
    if snapshots.load(folder, random_state=False, strict=strict, model=model) is None:
        raise ArgumentError(f"{path} holds neither a saved model nor a snapshot.")
    return []


def _read_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (
        *(pickle.UnpicklingError, safetensors.SafetensorError),
        *(EOFError, LookupError, RuntimeError, ValueError, OSError),
    ):
        state = None
    for usual in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(usual), Mapping):
            state = state[usual]
    if not isinstance(state, Mapping) or not any(map(torch.is_tensor, state.values())):
        raise ArgumentError(
            f"{path} is damaged, or is neither safetensors nor a state_dict of plain tensors. "
            "Write it with torch.save(model.state_dict(), path)."
        )
    return dict(state)


def _load_state(
    model: nn.Module, state: dict[str, Any], path: Path, strict: bool, advice: str
) -> list[str]:
    own = model.state_dict(keep_vars=True)
    for prefix in _WRAPPERS:
        if all(name.startswith(prefix) and name not in own for name in state):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    tables = {
        name: weight
        for name, weight in model.named_parameters(remove_duplicate=False)
        if isinstance(weight, Handle)
    }
    chosen: dict[str, Any] = {}
    faults = {}
    entries = {name[:-6] + entry for name in tables for entry in (*_KEYED_ENTRIES, "share")}
    for name, ours in ({k: v for k, v in own.items() if k not in entries} | tables).items():
        prefix, theirs = name.removesuffix("weight"), state.get(name)
        keyed = name in tables and is_keyed(ours)
        if theirs is None or (keyed and prefix + "keys" not in state):
            faults[name] = "is missing"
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
    try:
        model.load_state_dict(chosen, strict=False)
    except RuntimeError as error:
        raise ArgumentError(f"{path} does not fit the model: {error}") from None
    return list(faults)
