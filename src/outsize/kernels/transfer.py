"""Move runs of a file to or from memory on all threads."""

import ctypes
import functools
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Transfer
from outsize.kernels.launch import launch, load
from outsize.kernels.threads import current_team

Way = Literal["pread", "pwrite"]


def transfer(way: Way, descriptor: int, starts: NDArray[np.int64], length: int, data: int) -> bool:
    """Runs of `length` bytes follow each other at the address `data`. Return whether all moved."""
    job = Transfer(_address_of(way), descriptor, starts.ctypes.data, len(starts), length, data)
    load(Kernel("transfer"), apart=True)
    # A file takes one write at a time.
    return not launch(Kernel("transfer"), [(job, 1 if way == "pwrite" else current_team().size)])[0]


@functools.cache
def _address_of(way: Way) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(None), way), ctypes.c_void_p).value or 0
