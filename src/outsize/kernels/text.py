"""Hash many texts at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from outsize.errors import ArgumentError
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Hash
from outsize.kernels.launch import launch

_TEXTS_PER_PART = 16384


def hash_texts(offsets: NDArray[np.integer[Any]], data: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return XXH64, with seed 0, of each `data[offsets[i]:offsets[i + 1]]`."""
    offsets = np.ascontiguousarray(offsets, np.int64)
    data = np.ascontiguousarray(data, np.uint8)
    if not len(offsets) or (np.diff(offsets, prepend=0, append=len(data)) < 0).any():
        raise ArgumentError(f"text offsets must rise within the {len(data)} bytes of data.")
    hashes = np.empty(len(offsets) - 1, np.int64)
    job = Hash(data.ctypes.data, offsets.ctypes.data, len(hashes), hashes.ctypes.data)
    launch(Kernel("xxh64"), [(job, -(-len(hashes) // _TEXTS_PER_PART))])
    return hashes
