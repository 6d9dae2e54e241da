"""A verified snapshot, as one worker reads it."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.storage.tensor_files import read_tensor, tensor_offsets
from outsize.train.snapshots import trees
from outsize.train.snapshots.manifest import (
    Contents,
    SavedPart,
    SavedTable,
    SavedTensor,
    tensors_file,
)


class Found(NamedTuple):
    """A tree, and the worker's contents that its tensors and tables are listed in."""

    tree: Any
    contents: Contents

    def shape(self) -> tuple[int | None, ...] | None:
        """Of a tensor or a whole table. A keyed table has None rows."""
        if (name := trees.tagged(self.tree, "$tensor")) is not None:
            return self.contents.tensors[name].shape
        if (name := trees.tagged(self.tree, "$table")) is not None:
            table = self.contents.tables[name]
            return table.length, *table.layout[0].shape
        return None


class Source:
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

    def shares(self, found: Found) -> list[SavedTable]:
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
