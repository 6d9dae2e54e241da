"""Verify each block of a mapped table when a lookup first needs it.

A load then takes no longer for a larger table, and still no damaged row is ever answered with.
"""

import base64
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from outsize.storage.checksums import (
    BLOCK_BYTES,
    BLOCK_DIGEST_BYTES,
    Checksum,
    block_digest,
    mismatch,
)
from outsize.storage.splitmix import GAMMA, mix
from outsize.tables.segments.records import Ids

Verifier = Callable[[Ids], None]
"""Raises `DamagedError` if one of these rows is damaged. Rows that do not exist are ignored."""

_VERIFIER = "_outsize_verifier"
_LONGEST_PROBE = 2048  # slots; the chance of a longer one is below 1e-30


def verify_on_use(matrix: Tensor, verifier: Verifier) -> None:
    setattr(matrix, _VERIFIER, verifier)


def verifier_of(matrix: Tensor | None) -> Verifier | None:
    return getattr(matrix, _VERIFIER, None)


class Blocks:
    """The `Verifier` of a matrix that ends its file. The file has passed its sample."""

    def __init__(self, path: Path, checksum: Checksum, matrix: Tensor) -> None:
        self._path, self._digests = path, base64.b64decode(checksum.blocks)
        self._data = matrix.detach().view(-1).view(torch.uint8).numpy().data
        self._start = checksum.size - matrix.nbytes
        self._count, self._row_bytes = len(matrix), matrix.shape[1] * matrix.itemsize
        self._unseen = np.ones(len(self._digests) // BLOCK_DIGEST_BYTES, bool)
        self._unseen[0] = False  # It holds the header, and is the first piece of the sample.
        self._is_whole = False

    def __call__(self, rows: Ids) -> None:
        if self._is_whole:
            return
        starts = rows[(rows >= 0) & (rows < self._count)] * self._row_bytes + self._start
        within = [*range(0, self._row_bytes, BLOCK_BYTES), self._row_bytes - 1]
        blocks = (starts[:, None] + within) // BLOCK_BYTES
        if not len(wanted := blocks[self._unseen[blocks]]):
            return
        for block in np.unique(wanted).tolist():
            data = self._data[block * BLOCK_BYTES - self._start :][:BLOCK_BYTES]
            if not self._digests.startswith(block_digest(data), block * BLOCK_DIGEST_BYTES):
                raise mismatch(self._path)
            self._unseen[block] = False
        self._is_whole = not self._unseen[self._unseen.argmax()]


def probed_slots(keys: Tensor, slots: int) -> Ids:
    """The first and last slot of an index that the search for each key can reach."""
    homes = mix(keys.numpy().astype(np.uint64).reshape(-1, 1) + np.uint64(GAMMA)).view(np.int64)
    found: Ids = (homes + np.array([0, _LONGEST_PROBE])) & (slots - 1)
    # The header pushes the last slots into a block of their own, which a search may pass through.
    return np.append(found, slots - 1)
