"""Move an exported program's tensors out to files of their own, and back in."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram

from outsize.bundles.manifest import WEIGHTS, Stored
from outsize.bundles.signature import dtype_name
from outsize.storage.checksums import Checksum
from outsize.storage.tensor_files import DTYPES, map_tensors, write_tensors

# A tensor this large is treated as a table, whichever module it belongs to.
_TABLE_BYTES = 64 << 20


class Written(NamedTuple):
    """A table that is in its file already."""

    name: str
    file: str
    checksum: Checksum
    tensor: torch.Tensor  # mapped


def move_out(
    program: ExportedProgram,
    tables: Iterable[torch.Tensor],
    folder: Path,
    written: Sequence[Written],
) -> tuple[list[Stored], dict[str, Checksum]]:
    """Write the tensors under `folder`, and leave one-element stand-ins in `program`.

    What safetensors cannot hold as it is (sparse, complex, strided, a subclass) stays in.
    """
    table_identities = {_identity(table) for table in tables if _is_plain(table)}
    tied: dict[object, list[tuple[dict[str, Any], str]]] = {}
    for holder, name, tensor in _tensors(program):
        if _is_plain(tensor) and (tensor.is_contiguous() or _identity(tensor) in table_identities):
            tied.setdefault(_identity(tensor), []).append((holder, name))

    stored = []
    files: dict[str, dict[str, torch.Tensor]] = {WEIGHTS: {}}
    for identity, places in tied.items():
        names = tuple(name for _, name in places)
        tensor = places[0][0][names[0]]
        if done := next((entry for entry in written if entry.name in names), None):
            file, names = done.file, tuple(dict.fromkeys((done.name, *names)))
        else:
            is_table = identity in table_identities or tensor.nbytes >= _TABLE_BYTES
            file = table_file(len(written) + len(files) - 1) if is_table else WEIGHTS
            files.setdefault(file, {})[names[0]] = tensor
        dtype = dtype_name(tensor.dtype)
        stored.append(Stored(names=names, file=file, dtype=dtype, shape=tuple(tensor.shape)))
        for holder, name in places:
            holder[name] = _like(holder[name], torch.zeros(1, dtype=tensor.dtype))

    if len(files) > 1:
        (folder / "tables").mkdir(exist_ok=True)
    checksums = {file: write_tensors(folder / file, held) for file, held in files.items()}
    return stored, checksums | {entry.file: entry.checksum for entry in written}


def table_file(number: int) -> str:
    return f"tables/{number}.safetensors"


def move_in(program: ExportedProgram, stored: Iterable[Stored], folder: Path) -> None:
    """Replace the stand-ins. Tables are mapped; the rest, which every call reads, is copied."""
    holders = {name: holder for holder, name, _ in _tensors(program)}
    files: dict[str, dict[str, torch.Tensor]] = {}
    for entry in stored:
        if entry.file not in files:
            files[entry.file] = map_tensors(folder / entry.file)
        tensor = files[entry.file][entry.names[0]]
        if not entry.is_table:
            tensor = tensor.clone()
        for name in entry.names:
            holders[name][name] = _like(holders[name][name], tensor)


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


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tied weights, even when they are separate objects."""
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
