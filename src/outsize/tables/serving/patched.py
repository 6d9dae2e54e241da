"""A mapped table, of which some rows are replaced by those of a second file, its patch.

The two files are mapped side by side as one matrix, so the usual kernels pool from both.
"""

import math
import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from outsize.storage.checksums import Checksum, DamagedError
from outsize.storage.raw_files import map_files
from outsize.storage.tensor_files import tensor_offsets
from outsize.tables.request import Request, Settings
from outsize.tables.rows import Rows, readable
from outsize.tables.segments.records import Ids
from outsize.tables.serving.sources import Plan
from outsize.tables.serving.verified import Blocks, verify_on_use

_SIEVE_PER_SLOT = 8


class PatchedRows:
    def __init__(
        self,
        base: Path,
        patch: Path,
        index: Tensor,
        shape: tuple[int, int],
        dtype: torch.dtype,
        unverified: Mapping[Path, Checksum],
    ) -> None:
        """`shape` is the base's. `index` leads from an id or a key to its row in the patch."""
        self.shape, self.dtype, self._index = shape, dtype, index
        matrix, self._first = _map_together(base, patch, shape[1], dtype)
        self._rows = Rows(matrix)
        self._base, self._patch = matrix[: shape[0]], matrix[self._first :]
        parts = [
            (Blocks(path, unverified[path], rows), first)
            for path, rows, first in ((base, self._base, 0), (patch, self._patch, self._first))
            if path in unverified
        ]

        def verify(rows: Ids) -> None:
            for blocks, first in parts:
                blocks(rows - first)

        if parts:
            verify_on_use(matrix, verify)
        # By the low bits of an id, whether it may be in the patch. A probe costs ten times as much.
        self._sieve = np.zeros(_SIEVE_PER_SLOT * len(index), bool)
        for slots in (chunk.numpy() for chunk in index.split(1 << 18)):
            self._sieve[slots[slots[:, 1] > 0, 0] & (len(self._sieve) - 1)] = True

    def plan(self, request: Request) -> Plan:
        given, request.weight = request.settings, self._base
        ids = readable(request.ids).numpy().reshape(-1)
        [suspects] = self._sieve.take(ids & (len(self._sieve) - 1)).nonzero()
        if not len(suspects):
            return Plan([request], self._rows, lambda: None)
        # Only a numbered `Embedding` reads its padding row.
        skips_padding = given.mode is not None or request.pairs is not None
        settings = Settings(given.label, padding_idx=given.padding_idx if skips_padding else None)
        probe = Request(settings, self._patch, torch.from_numpy(ids[suspects]), pairs=self._index)

        def redirect() -> None:
            memory = request.memory.numpy()
            places = memory[probe.start : probe.start + probe.count]
            [found] = (places >= 0).nonzero()
            memory[request.start :][suspects[found]] = places[found] + self._first

        return Plan([request, probe], self._rows, redirect)


def _map_together(base: Path, patch: Path, width: int, dtype: torch.dtype) -> tuple[Tensor, int]:
    """A matrix that starts with the base and ends with the patch, and where that begins."""
    [start], [patch_start] = (tensor_offsets(path).values() for path in (base, patch))
    if start != patch_start:
        raise DamagedError(f"{patch} does not belong to {base}: their headers differ in length.")
    row_bytes = width * dtype.itemsize
    unit = math.lcm(row_bytes, mmap.PAGESIZE)
    place = -(-base.stat().st_size // unit) * unit
    pages = map_files(place + patch.stat().st_size, {base: 0, patch: place})
    return torch.frombuffer(pages, dtype=dtype, offset=start).view(-1, width), place // row_bytes
