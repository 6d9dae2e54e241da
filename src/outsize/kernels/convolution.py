"""Run the convolution kernels on views that the caller has checked and keeps alive."""

import threading

import numpy as np
from numpy.typing import NDArray

from outsize.kernels.bricks import plan_convolve, plan_correlate
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import Convolve, Correlate, View, words
from outsize.kernels.launch import launch
from outsize.kernels.stencils import Stencil
from outsize.kernels.target import host
from outsize.kernels.threads import current_team

_LINE = 64
_kept = threading.local()


def convolve(
    stencil: Stencil, source: View, weights: NDArray[np.float32], bias: int, add: View, out: View
) -> None:
    """`weights` has the axes (groups, outputs, inputs, *filter). `bias` is an address, or 0."""
    threads = current_team().size
    plan = plan_convolve(stencil, host(), threads)
    packed = weights.reshape(stencil.groups, -1).take(plan.order, axis=1)
    parts = min(threads, plan.fields["bricks"].total)
    cursor, scratch = _scratch(parts * plan.fields["scratch_bytes"])
    job = Convolve(source, out, add, packed.ctypes.data, bias, scratch, cursor, **plan.fields)
    launch(Kernel("convolve"), [(words(job), parts)])


def correlate(stencil: Stencil, source: View, grad: View) -> NDArray[np.float64]:
    """Return the gradient of `convolve`'s weights, with one row per group."""
    plan = plan_correlate(stencil, host())
    fields = plan.fields
    parts = min(current_team().size, fields["shares"])
    totals = np.zeros(
        (fields["shares"], stencil.groups, fields["left_count"] * fields["tap_count"])
    )
    cursor, scratch = _scratch(parts * fields["scratch_bytes"])
    job = Correlate(source, grad, totals.ctypes.data, scratch, cursor, **fields)
    launch(Kernel("correlate"), [(words(job), parts)])
    with np.errstate(invalid="ignore"):  # Opposite infinities make a NaN, as they do in torch.
        gradient: NDArray[np.float64] = totals.sum(axis=0).take(plan.order, axis=1)
    return gradient


def _scratch(size: int) -> tuple[int, int]:
    """Return the addresses of a zero word and of `size` bytes, good until this thread's next call.

    The memory is kept, since fresh pages would cost more than a small tile's convolution.
    """
    if len(getattr(_kept, "memory", ())) < size + 2 * _LINE:
        _kept.memory = None
        _kept.memory = np.zeros(size + 2 * _LINE, np.uint8)
    address = _kept.memory.ctypes.data
    skip = -address % _LINE
    _kept.memory[skip : skip + 8] = 0
    return address + skip, address + skip + _LINE
