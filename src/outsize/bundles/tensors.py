"""Move a program's tensors out to files and back in, or read those files as a `state_dict`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from outsize.bundles.manifest import (
    WEIGHTS,
    DiskTable,
    Manifest,
    Stored,
    find_damage,
    read_manifest,
    sampled_files,
)
from outsize.bundles.signature import dtype_name
from outsize.bundles.table_files import Named, TableFiles
from outsize.errors import BundleError
from outsize.storage.checksums import Checksum, check_file
from outsize.storage.tensor_files import DTYPES, map_tensors, write_tensors
from outsize.tables.interface import (
    Blocks,
    FiledStore,
    PatchedStore,
    ReadOnlyStore,
    TableTensors,
    stand_in,
    verify_on_use,
)
from outsize.torch_private import BAG_OPERATORS

# A tensor this large is treated as a table, whichever module it belongs to.
_TABLE_BYTES = 64 << 20
aten = torch.ops.aten
TORCH_BAGS = BAG_OPERATORS
TORCH_LOOKUPS = (*TORCH_BAGS, aten.embedding)


def move_out(
    program: ExportedProgram,
    tables: Iterable[TableTensors],
    disk_tables: Sequence[DiskTable],
    files: TableFiles,
    folder: Path,
) -> tuple[list[Stored], dict[str, Checksum]]:
    """Write the tensors under `folder`, and leave one-element stand-ins in `program`.

    What safetensors cannot hold as it is (sparse, complex, strided, a subclass) stays in.
    """
    known = {identity(table.weight): table for table in tables if _is_plain(table.weight)}
    on_disk = {name for table in disk_tables for name in table.names}
    tied: dict[object, Named] = {}
    for holder, name, tensor in _tensors(program):
        if not (_is_plain(tensor) and (tensor.is_contiguous() or identity(tensor) in known)):
            continue
        holder[name] = like(tensor, torch.zeros(1, dtype=tensor.dtype))
        if name not in on_disk:
            names, _ = tied.get(identity(tensor), ((), None))
            tied[identity(tensor)] = Named((*names, name), tensor.detach())

    indexes = {k: tied.pop(identity(t.pairs)) for k, t in known.items() if t.pairs is not None}
    stored, dense, looked_up = [], {}, _only_looked_up(program)
    for key, named in tied.items():
        names, tensor = named
        if key in known or tensor.nbytes >= _TABLE_BYTES:
            keys = known[key].keys if key in known else None
            may_patch = key in known and looked_up.issuperset(names)
            stored += files.add(named, indexes.get(key), keys, may_patch=may_patch)
        else:
            dense[names[0]], dtype = tensor, dtype_name(tensor.dtype)
            stored.append(Stored(names=names, file=WEIGHTS, dtype=dtype, shape=tuple(tensor.shape)))
    return stored, {WEIGHTS: write_tensors(folder / WEIGHTS, dense), **files.checksums}


def move_in(program: ExportedProgram, manifest: Manifest, folder: Path, *, on_gpu: bool) -> None:
    """Replace the stand-ins. Tables stay in their files; the rest, which calls read, is copied.

    Of the `sampled_files`, those that only lookups read are verified on use, and the others now.
    """
    holders = {name: holder for holder, name, _ in _tensors(program)}
    dense = map_tensors(folder / WEIGHTS)
    unverified = {folder / name: manifest.files[name] for name in sampled_files(manifest)}
    looked_up = _only_looked_up(program, torchs_too=not on_gpu) if unverified else set()
    sources: list[tuple[Sequence[str], ReadOnlyStore]] = [
        (table.names, FiledStore(table.saved(folder))) for table in manifest.disk_tables
    ]
    for entry in manifest.tensors:
        path, key = folder / entry.file, entry.names[0]
        if patch := entry.patch:
            [index] = map_tensors(folder / patch.index).values()
            (count, width), dtype = entry.shape, getattr(torch, entry.dtype)
            rows = PatchedStore(path, folder / patch.rows, index, (count, width), dtype, unverified)
            sources.append((entry.names, rows))
            continue
        tensor = map_tensors(path)[key] if entry.is_table else dense[key].clone()
        for name in entry.names:
            holders[name][name] = like(holders[name][name], tensor)
        if path in unverified and tensor.ndim == 2 and looked_up.issuperset(entry.names):
            blocks = Blocks(path, unverified[path], tensor)
            for name in entry.names:
                verify_on_use(holders[name][name], blocks)
        elif path in unverified:
            check_file(path, unverified[path], whole=True)
    for names, source in sources:
        for name in names:
            holders[name][name] = stand_in(source)


def _only_looked_up(program: ExportedProgram, *, torchs_too: bool = False) -> set[str]:
    """The parameters and buffers that no other operator than a lookup reads."""
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}

    def looks_up(user: Node, node: Node) -> bool:
        if torchs_too and getattr(user.target, "overloadpacket", None) in TORCH_LOOKUPS:
            return node not in user.args[1:]
        return bool(user.target == torch.ops.outsize.lookup.default)

    return set(names.values()) - {
        names.get(node.name)
        for node in program.graph.find_nodes(op="placeholder")
        if not all(looks_up(user, node) for user in node.users)
    }


def _tensors(program: ExportedProgram) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    for holder in (program.state_dict, program.constants):
        for name, value in holder.items():
            if isinstance(value, torch.Tensor):
                yield holder, name, value


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor.data) is torch.Tensor
        and tensor.layout == torch.strided
        and tensor.dtype in DTYPES
    )


def identity(tensor: torch.Tensor) -> object:
    """Equal for tied weights, even when they are separate objects."""
    if not _is_plain(tensor):
        return id(tensor)
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`new`, as a frozen parameter if `old` is a parameter."""
    return nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new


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
