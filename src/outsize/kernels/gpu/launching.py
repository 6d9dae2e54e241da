"""Run many jobs, such as one for each table, in one launch of a kernel.

A job is a record of 8-byte words: integers, addresses and float64s. A kernel's first argument is a
block that holds the number of jobs, the words in each, each job's first program, and the records.
Sizes travel in the records, so they are 64-bit, and no new size makes Triton compile again.

A `while` loop carries only scalars: with a tile, Triton 3.7's layout passes can crash.
"""

import functools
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

_COMPILED: dict[tuple[object, ...], Any] = {}


def current_stream(device: torch.device) -> int:
    return triton.runtime.driver.active.get_current_stream(device.index)  # type: ignore[no-any-return]


class Batch:
    """Jobs on their way to the device. The last `floats` words of each are float64."""

    def __init__(self, device: torch.device, work: Sequence[Work], floats: int = 0) -> None:
        jobs, programs = zip(*work, strict=True)
        *firsts, self._programs = itertools.accumulate(programs, initial=0)
        count, words = len(jobs), len(jobs[0])
        layout = f"{2 + count}q" + f"{words - floats}q{floats}d" * count
        packed = struct.pack(layout, count, words, *firsts, *itertools.chain(*jobs))
        self._device = device
        self._stream = current_stream(device)
        self._block = _uploaded(packed, device, self._stream)
        self._launchers: dict[int, Any] = {}  # by the `id` of the kernel
        self._packed = packed
        self._ends = range(8 * (2 + count + words), len(packed) + 1, 8 * words)  # of the jobs

    def amend(self, tails: Sequence[bytes]) -> None:
        """Give each job other last words, for the launches from now on."""
        packed = bytearray(self._packed)
        for end, tail in zip(self._ends, tails, strict=True):
            packed[end - len(tail) : end] = tail
        self._block = _uploaded(bytes(packed), self._device, self._stream)

    def run(self, kernel: Any, *arguments: Any, warps: int = 4) -> None:
        """Queue a kernel. It fuses a product with a sum only where its source says `fma`.

        An argument is a constant, or a tensor that starts where its allocation does. So their
        values and dtypes tell the compiled code, which Triton takes several launches' time to find.
        A batch may run a kernel again, with arguments that tell the same.
        """
        if not self._programs:
            return
        if (launcher := self._launchers.get(id(kernel))) is not None:
            with on(self._device):
                launcher(self._block, *arguments, stream=self._stream)
            return
        kinds = [each.dtype if type(each) is Tensor else each for each in arguments]
        key, grid = (kernel.fn, self._device, warps, *kinds), (self._programs, 1, 1)
        with on(self._device):
            if (compiled := _COMPILED.get(key)) is not None:
                launcher = self._launchers[id(kernel)] = compiled[grid]
                launcher(self._block, *arguments, stream=self._stream)
            else:
                options = {"num_warps": warps, "enable_fp_fusion": False}
                _COMPILED[key] = kernel[grid](self._block, *arguments, **options)


@functools.lru_cache(maxsize=64)
def _uploaded(block: bytes, device: torch.device, stream: int) -> Tensor:
    """A training loop gets the same addresses from torch again and again, so its blocks recur."""
    staged = link(device).buffer([len(block) // 8], torch.int64)
    staged.numpy().data.cast("B")[:] = block
    return staged.to(device, non_blocking=True)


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
