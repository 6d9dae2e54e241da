"""Run the convolution kernels on views that the caller has checked and keeps alive."""

import threading

import numpy as np
from numpy.typing import NDArray

from outsize.kernels.bricks import LINE_BYTES
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Convolve, Correlate, View, words
from outsize.kernels.launch import launch
from outsize.kernels.loader import load
from outsize.kernels.schedules import schedule_convolve, schedule_correlate
from outsize.kernels.stencils import Stencil
from outsize.kernels.target import host
from outsize.kernels.threads import current_team

_kept = threading.local()


def convolve(
    stencil: Stencil, source: View, weights: NDArray[np.float32], bias: int, add: View, out: View
) -> None:
    """`weights` has the axes (groups, outputs, inputs, *filter). `bias` is an address, or 0."""
    threads = current_team().size
    schedule = schedule_convolve(stencil, host(), threads)
    packed = weights.reshape(stencil.groups, -1).take(schedule.order, axis=1)
    parts = min(threads, schedule.fields["bricks"].total)
    cursor, scratch = _scratch(parts * schedule.fields["scratch_bytes"])
    job = Convolve(source, out, add, packed.ctypes.data, bias, scratch, cursor, **schedule.fields)
    _launch(Kernel("convolve"), job, parts)


def correlate(stencil: Stencil, source: View, grad: View) -> NDArray[np.float64]:
    """Return the gradient of `convolve`'s weights, with one row per group."""
    schedule = schedule_correlate(stencil, host())
    fields = schedule.fields
    parts = min(current_team().size, fields["shares"])
    totals = np.zeros(
        (fields["shares"], stencil.groups, fields["left_count"] * fields["tap_count"])
    )
    cursor, scratch = _scratch(parts * fields["scratch_bytes"])
    job = Correlate(source, grad, totals.ctypes.data, scratch, cursor, **fields)
    _launch(Kernel("correlate"), job, parts)
    with np.errstate(invalid="ignore"):  # Opposite infinities make a NaN, as they do in torch.
        gradient: NDArray[np.float64] = totals.sum(axis=0).take(schedule.order, axis=1)
    return gradient


def scratch_bytes(forward: Stencil, backward: Stencil) -> int:
    """The most that one thread needs for a convolution and its gradients."""
    schedules = [schedule_convolve(stencil, host(), 1) for stencil in (forward, backward)]
    schedules.append(schedule_correlate(forward, host()))
    return max(int(schedule.fields["scratch_bytes"]) for schedule in schedules)


def _launch(kernel: Kernel, job: Convolve | Correlate, parts: int) -> None:
    load(kernel, apart=True)  # The compiler would not fit in the caller's memory budget.
    launch(kernel, [(words(job), parts)])


def _scratch(size: int) -> tuple[int, int]:
    """Return the addresses of a zero word and of `size` bytes, good until this thread's next call.

    The memory is kept, since fresh pages would cost more than a small tile's convolution.
    """
    if len(getattr(_kept, "memory", ())) < size + 2 * LINE_BYTES:
        _kept.memory = None
        _kept.memory = np.zeros(size + 2 * LINE_BYTES, np.uint8)
    address = _kept.memory.ctypes.data
    skip = -address % LINE_BYTES
    _kept.memory[skip : skip + 8] = 0
    return address + skip, address + skip + LINE_BYTES
