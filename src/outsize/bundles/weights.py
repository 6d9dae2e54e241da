"""Read a bundle's tensors as a `state_dict`, to go on training from them."""

from pathlib import Path

import torch
from torch import Tensor

from outsize.bundles.manifest import Stored, find_damage, read_manifest
from outsize.errors import BundleError
from outsize.storage.tensor_files import map_tensors


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Verify every byte first. On-disk tables, which may not fit, are left out."""
    manifest = read_manifest(folder)
    for damage in find_damage(folder, manifest, every_byte=True):
        raise BundleError(damage)
    files = {file: map_tensors(folder / file) for file in {each.file for each in manifest.tensors}}
    entries = {name: each for each in manifest.tensors for name in each.names}
    state = {name: files[each.file][each.names[0]] for name, each in entries.items()}
    for entry in manifest.tensors:
        index = entry.names[0].removesuffix("weight") + "index"
        is_keyed = entry.is_table and index in entries and entries[index].is_table
        keys = _keys_of(state[index]) if is_keyed else None
        state |= _named(entry.names, *_patched(folder, entry, state[entry.names[0]], keys))
    return state


def _named(names: tuple[str, ...], rows: Tensor, keys: Tensor | None) -> dict[str, Tensor]:
    state = dict.fromkeys(names, rows)
    return state if keys is None else state | {f"{name[:-6]}keys": keys for name in names}


def _keys_of(index: Tensor) -> Tensor:
    """The slots of a hash index hold a key and its row plus one."""
    used = index[index[:, 1] > 0]
    return used[used[:, 1].argsort(), 0]


def _patched(
    folder: Path, entry: Stored, rows: Tensor, keys: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if entry.patch is None:
        return rows, keys
    [patch], [index] = (
        map_tensors(folder / file).values() for file in (entry.patch.rows, entry.patch.index)
    )
    ids = _keys_of(index)
    if keys is None:
        return rows.index_put_((ids,), patch), None  # The mapping is private.
    kept = ~torch.isin(keys, ids)
    return torch.cat([rows[kept], patch]), torch.cat([keys[kept], ids])
