"""Hash many texts at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from outsize.errors import ArgumentError
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Hash
from outsize.kernels.launch import launch

_TEXTS_PER_PART = 16384
_XXH64 = Kernel("xxh64")


Hashes = tuple[NDArray[np.int64], NDArray[np.intp]]
"""XXH64, with seed 0, of each text, and the positions of those that may not be canonical."""


def hash_texts(offsets: NDArray[np.integer[Any]], data: NDArray[np.uint8]) -> Hashes:
    """Of each `data[offsets[i]:offsets[i + 1]]`."""
    offsets = np.ascontiguousarray(offsets, np.int64)
    data = np.ascontiguousarray(data, np.uint8)
    if not len(offsets) or (np.diff(offsets, prepend=0, append=len(data)) < 0).any():
        raise ArgumentError(f"text offsets must rise within the {len(data)} bytes of data.")
    return _hash(data.ctypes.data, offsets, 0)


def hash_joined(joined: bytes) -> Hashes:
    """Of the texts between NUL bytes, with which `joined` starts and ends."""
    data = np.frombuffer(joined, np.uint8)
    return _hash(data.ctypes.data + 1, (data == 0).nonzero()[0], 1)


def _hash(data: int, offsets: NDArray[np.int64], gap: int) -> Hashes:
    count = len(offsets) - 1
    hashes, odd = np.empty(count, np.int64), np.empty(count, bool)
    job = Hash(data, offsets.ctypes.data, count, hashes.ctypes.data, gap, odd.ctypes.data)
    launch(_XXH64, [(job, -(-count // _TEXTS_PER_PART))])
    return hashes, odd.nonzero()[0]
