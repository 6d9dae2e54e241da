"""Find the rows in which a table differs from an earlier version's file, and write only those.

A patch always refers to a whole file, never to another patch, so a lookup consults two at most.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outsize.storage.checksums import Checksum
from outsize.storage.raw_files import opened, read_into
from outsize.storage.tensor_files import tensor_offsets, write_pieces
from outsize.tables.segments.records import CHUNK_BYTES, Bytes, Ids, as_bytes

WORTH_SHARING = 1 << 20  # bytes


def most_patched(rows: int) -> int:
    """With more changes than this, a table is written whole, for later versions to share."""
    return rows // 4


class Matrix(NamedTuple):
    """Rows to go through in chunks. If they are in a `file`, its pages are kept unmapped."""

    tensor: Tensor
    file: Path | None = None

    def chunks(self) -> Iterator[tuple[int, Bytes]]:
        """The first row of each chunk, and its bytes."""
        count, size = len(self.tensor), self.tensor[0].nbytes
        step = max(CHUNK_BYTES // size, 1)
        if self.file is None:
            for start in range(0, count, step):
                yield start, as_bytes(self.tensor[start : start + step])
            return
        [offset] = tensor_offsets(self.file).values()
        with opened(self.file) as descriptor:
            for start in range(0, count, step):
                chunk = np.empty((min(step, count - start), size), np.uint8)
                read_into(descriptor, chunk.data, offset + start * size)
                yield start, chunk


def changed_rows(new: Matrix, old: Matrix, most: int) -> Ids | None:
    """The rows of `new` that differ from `old` or lie beyond it. None if more than `most` do."""
    if not 0 <= (count := len(new.tensor) - len(old.tensor)) <= most:
        return None
    found = []
    for (start, before), (_, after) in zip(old.chunks(), new.chunks(), strict=False):
        word = f"u{np.gcd(before.shape[1], 8)}"
        differs = before.view(word) != after[: len(before)].view(word)
        if differs.any():
            found.append(np.flatnonzero(differs.any(axis=1)) + start)
            if (count := count + len(found[-1])) > most:
                return None
    return np.concatenate([*found, np.arange(len(old.tensor), len(new.tensor))])


def with_moved_keys(changed: Ids, keys: Ids, index: Matrix, most: int) -> Ids | None:
    """Add the rows that the old `index` gives to another key. None if it has a key too many."""
    moved, count = [], 0
    for _, chunk in index.chunks():
        slots = chunk.view(np.int64)
        slots = slots[slots[:, 1] > 0]  # a key, and its row plus one
        moved.append(slots[keys.take(slots[:, 1] - 1, mode="clip") != slots[:, 0]])
        if (count := count + len(moved[-1])) > most:
            return None
    old_keys, rows = np.concatenate(moved).T
    changed = np.union1d(changed, rows - 1)
    if len(changed) > most or (changed >= len(keys)).any():  # The index is not yet verified.
        return None
    return changed if np.isin(old_keys, keys[changed]).all() else None


def write_patch(path: Path, name: str, matrix: Matrix, changed: Ids) -> Checksum:
    def pieces() -> Iterator[Tensor]:
        for start, chunk in matrix.chunks():
            first, last = changed.searchsorted([start, start + len(chunk)])
            yield torch.from_numpy(chunk[changed[first:last] - start])

    like = matrix.tensor.new_empty(len(changed), matrix.tensor.shape[1], device="meta")
    return write_pieces(path, name, like, pieces())
