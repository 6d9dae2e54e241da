"""Move a program's tensors out to files and back in, or read those files as a `state_dict`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from outsize.bundles.manifest import (
    WEIGHTS,
    Manifest,
    Stored,
    StoredTable,
    find_damage,
    read_manifest,
    sampled_files,
)
from outsize.bundles.signature import dtype_name
from outsize.errors import BundleError
from outsize.storage.checksums import Checksum, check_file
from outsize.storage.tensor_files import DTYPES, map_tensor, map_tensors, write_tensors
from outsize.tables.interface import (
    SavedRows,
    TableFiles,
    TableTensors,
    open_table,
    saved_entries,
    verify_blocks_on_use,
)
from outsize.torch_private import BAG_OPERATORS

# A tensor this large gets a file of its own, whichever module it belongs to.
_TABLE_BYTES = 64 << 20
aten = torch.ops.aten
TORCH_BAGS = BAG_OPERATORS
TORCH_LOOKUPS = (*TORCH_BAGS, aten.embedding)


def move_out(
    program: ExportedProgram,
    tables: Iterable[TableTensors],
    on_disk: Mapping[tuple[str, ...], SavedRows],
    files: TableFiles,
    folder: Path,
) -> dict[str, Any]:
    """Write the tensors under `folder`, and leave one-element stand-ins in `program`.

    Return the manifest's fields that describe them. What safetensors cannot hold as it is (sparse,
    complex, strided, a subclass) stays in.
    """
    known = {identity(table.weight): table for table in tables if _is_plain(table.weight)}
    written = {name for names in on_disk for name in names}
    tied: dict[object, tuple[list[str], Tensor]] = {}
    for holder, name, tensor in _tensors(program):
        if _is_plain(tensor) and (tensor.is_contiguous() or identity(tensor) in known):
            holder[name] = like(tensor, torch.zeros(1, dtype=tensor.dtype))
            if name not in written:
                tied.setdefault(identity(tensor), ([], tensor.detach()))[0].append(name)

    indexes = {k: tied.pop(identity(t.pairs))[0] for k, t in known.items() if t.pairs is not None}
    stored_tables = [
        StoredTable(names=names, is_only_looked_up=True, **dict(rows))
        for names, rows in on_disk.items()
    ]
    stored, dense, looked_up = [], {}, _only_looked_up(program)
    for key, (names, tensor) in tied.items():
        if key in known and tensor.ndim == 2:
            table = known[key]._replace(weight=tensor)
            rows = files.add_table(names, table, may_patch=(only := looked_up.issuperset(names)))
            named: Any = {"names": names, "index": indexes.get(key, ()), "is_only_looked_up": only}
            stored_tables.append(StoredTable(**named, **dict(rows)))
            continue
        if key in known or tensor.nbytes >= _TABLE_BYTES:
            file = files.add_tensor(names, tensor)
        else:
            dense[names[0]], file = tensor, WEIGHTS
        dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
        stored.append(Stored(names=tuple(names), file=file, dtype=dtype, shape=shape))
    checksums: dict[str, Checksum] = {WEIGHTS: write_tensors(folder / WEIGHTS, dense)}
    return {"tensors": stored, "tables": stored_tables, "files": checksums | files.checksums}


def move_in(
    program: ExportedProgram, manifest: Manifest, folder: Path, *, on_gpu: bool
) -> set[str]:
    """Replace the stand-ins, and return the names of the tensors that only lookups read."""
    holders = {name: holder for holder, name, _ in _tensors(program)}
    looked_up = _only_looked_up(program, torchs_too=not on_gpu)
    parameters = {name for _, name, old in _tensors(program) if isinstance(old, nn.Parameter)}
    for name, tensor in open_tensors(manifest, folder, looked_up, parameters).items():
        holders[name][name] = tensor
    return looked_up


def open_tensors(
    manifest: Manifest,
    folder: Path,
    looked_up: Set[str],
    parameters: Set[str] = frozenset(),
    budget: int | None = None,
) -> dict[str, Tensor]:
    """Tables stay in their files; the rest, which calls read, is copied.

    Of the `sampled_files`, those that only lookups read are verified on use, and the others now.
    """
    unverified = {folder / name: manifest.files[name] for name in sampled_files(manifest, budget)}
    found: dict[str, Tensor] = {}

    def put(names: tuple[str, ...], tensor: Tensor) -> list[Tensor]:
        for name in names:
            found[name] = nn.Parameter(tensor, False) if name in parameters else tensor
        return [found[name] for name in names]

    def put_mapped(names: tuple[str, ...], file: str) -> None:
        tensors = put(names, map_tensor(path := folder / file))
        if path in unverified and tensors[0].ndim == 2 and looked_up >= set(names):
            verify_blocks_on_use(tensors, path, unverified[path])
        elif path in unverified:
            check_file(path, unverified[path], whole=True)

    dense = map_tensors(folder / WEIGHTS)
    for entry in manifest.tensors:
        if entry.file == WEIGHTS:
            put(entry.names, dense[entry.names[0]].clone())
        else:
            put_mapped(entry.names, entry.file)
    for table in manifest.tables:
        if (weight := open_table(folder, table, unverified)) is None:
            put_mapped(table.names, table.matrices[0].file)
        else:
            found |= dict.fromkeys(table.names, weight)
        if table.matrices and (index := table.matrices[0].index):
            put_mapped(table.index, index)
    return found


def _only_looked_up(program: ExportedProgram, *, torchs_too: bool = False) -> set[str]:
    """The parameters and buffers that no other operator than a lookup or a search reads."""
    signature = program.graph_signature
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}

    def looks_up(user: Node, node: Node) -> bool:
        if torchs_too and getattr(user.target, "overloadpacket", None) in TORCH_LOOKUPS:
            return node not in user.args[1:]
        if user.target == torch.ops.outsize.search.default:
            return node is not user.args[2]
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
    """Verify every byte first. Meta tensors stand for tables that may not fit in memory."""
    manifest = read_manifest(folder)
    for damage in find_damage(folder, manifest, every_byte=True):
        raise BundleError(damage)
    dense = map_tensors(folder / WEIGHTS)
    state: dict[str, Tensor] = {}
    for entry in manifest.tensors:
        tensor = dense[entry.names[0]] if entry.file == WEIGHTS else map_tensor(folder / entry.file)
        state |= dict.fromkeys(entry.names, tensor)
    for table in manifest.tables:
        entries = saved_entries(folder, table)
        state |= dict.fromkeys(table.names, entries.pop("weight"))
        for name, (last, value) in itertools.product(table.names, entries.items()):
            state[name.removesuffix("weight") + last] = value
    return state
