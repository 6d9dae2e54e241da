"""Run many jobs, such as one for each table, in one launch of a kernel.

A job is a record of 8-byte words: integers, addresses and float64s. A kernel's first argument is a
block that holds the number of jobs, the words in each, each job's first program, and the records.
Sizes travel in the records, so they are 64-bit, and no new size makes Triton compile again.

A `while` loop carries only scalars: with a tile, Triton 3.7's layout passes can crash.
"""

import itertools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from outsize.devices.choice import on
from outsize.devices.transfers import link

jit: Callable[[Callable[..., Any]], Any] = triton.jit

# `data_ptr` would copy all the memory that a tensor shares copy-on-write.
address_to_read: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)

# A job's words, and the number of programs that share it.
Work = tuple[tuple[Any, ...], int]


class Batch:
    """Jobs on their way to the device. The last `floats` words of each are float64."""

    def __init__(self, device: torch.device, work: Sequence[Work], floats: int = 0) -> None:
        jobs, programs = zip(*work, strict=True)
        *firsts, self._programs = itertools.accumulate(programs, initial=0)
        count, words = len(jobs), len(jobs[0])
        layout = f"{2 + count}q" + f"{words - floats}q{floats}d" * count
        staged = link(device).buffer([2 + count * (1 + words)], torch.int64)
        block = staged.numpy().data
        struct.pack_into(layout, block, 0, count, words, *firsts, *itertools.chain(*jobs))
        self._block = staged.to(device, non_blocking=True)

    def run(self, kernel: Any, *arguments: Any, warps: int = 4) -> None:
        """Queue a kernel. It fuses a product with a sum only where its source says `fma`."""
        if self._programs:
            with on(self._block.device):
                launch = kernel[(self._programs,)]
                launch(self._block, *arguments, num_warps=warps, enable_fp_fusion=False)


def fields(count: int, first: int = 0) -> list[Any]:
    """Number a job's words, as constants that a kernel may name."""
    return [tl.constexpr(place) for place in range(first, first + count)]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def alignment(width: int, addresses: Iterable[int]) -> int:
    """The bytes, up to 16, that divide the addresses and a row of float32: the widest access."""
    return math.gcd(16, 4 * width, *addresses)


def parts(count: int, size: int) -> int:
    return -(-count // size)


@jit
def find_job(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's job, and its number among that job's programs."""
    program = tl.program_id(0).to(tl.int64)
    count = tl.load(block)
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) >> 1
        started = tl.load(block + 2 + middle) <= program
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    return block + 2 + count + low * tl.load(block + 1), program - tl.load(block + 2 + low)


@jit
def number(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True).to(tl.float32)


@jit
def pointer(word: tl.tensor, element: tl.constexpr, aligned: tl.constexpr = 1) -> tl.tensor:
    """Read an address. Unless told its alignment, Triton moves one element at a time."""
    return tl.multiple_of(tl.load(word).to(tl.pointer_type(element)), aligned)
