"""When a convolution runs by Winograd's algorithm, and in which strips, chunks and shares.

The algorithm runs along the planes and the rows, where it saves up to three quarters of the
multiplications. Vectors lie along the columns, whose three taps are summed directly.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.kernels import convolution
from outsize.kernels.blocks import FORMS, GRADIENT_STRIP, Form, winograd_block
from outsize.kernels.catalog import Kernel
from outsize.kernels.convolution import PACKED_BYTES, Array, Operands, Stencil, odd_lines, round_up
from outsize.kernels.jobs import View, Winograd
from outsize.kernels.target import Target, host
from outsize.kernels.threads import current_team

_ROWS = FORMS[0]
_LEAST_CHANNELS = 8
_CHUNK, _SHARES = 16, (64, 32, 16)  # channels
_LONGEST_STRIP = 96
_LONGEST_TURN = 32
_GRADIENT_CHANNELS, _GRADIENT_TASKS = 32, 32
# Cycles, for one point: of a vector of one channel's transform, and of one packed weight.
_TRANSFORM, _PACK = 12, 1.2


class Choice(NamedTuple):
    cycles: float
    form: Form
    strip: int
    share: int


@functools.lru_cache(maxsize=512)
def choose(stencil: Stencil, target: Target) -> Choice | None:
    """None if the direct kernel is faster. Threads have no say, since a form has its rounding."""
    z, y, x, inputs, outputs = stencil.z, stencil.y, stencil.x, stencil.inputs, stencil.outputs
    if (
        target.lanes < 8  # Such processors lack masked loads.
        or stencil.groups > 1
        or min(inputs, outputs) < _LEAST_CHANNELS
        or not (z.is_dense and y.is_dense and x.is_dense and y.filter == x.filter == 3)
    ):
        return None
    block, choices = winograd_block(target), []
    band, forms = block.vectors * target.lanes, [f for f in FORMS if f.taps == z.filter]
    for form, strip, most in itertools.product(
        forms, range(band, _LONGEST_STRIP + 1, band), _SHARES
    ):
        points, shares = form.points * _ROWS.points, -(-outputs // most)
        share = round_up(-(-outputs // shares), block.channels)
        weights = 3 * inputs * shares * share
        vectors = -(-_line(stencil, form) // (strip - 2)) * strip // target.lanes
        each = weights / 2 * (1 + 4 / strip) + _TRANSFORM * (inputs * shares + outputs)
        if 4 * points * weights // shares <= PACKED_BYTES:
            choices.append(Choice(points * (vectors * each + _PACK * weights), form, strip, share))
    plane = round_up(y.size * (x.size + 2), band) // target.lanes
    direct = math.prod(stencil.weight_shape) * (stencil.samples * z.size * plane / 2 + _PACK)
    return min((choice for choice in choices if choice.cycles < direct), default=None)


def _line(stencil: Stencil, form: Form) -> int:
    deep, down = -(-stencil.z.size // form.results), -(-stencil.y.size // _ROWS.results)
    return stencil.samples * deep * down * (stencil.x.size + 2)


@functools.cache
def _weight_factors(form: Form) -> NDArray[np.float64]:
    """The matrix that takes a filter's taps to its points."""
    if form.taps == 1:
        return np.ones((1, 1))
    finite = np.array([0, *(sign * root for root in form.roots for sign in (1, -1))])
    gaps = np.subtract.outer(finite, finite) + np.eye(len(finite))
    return np.vstack([np.vander(finite, 3, True) / gaps.prod(axis=1, keepdims=True), [0, 0, 1]])


@functools.cache
def _mix(form: Form) -> NDArray[np.float32]:
    return np.kron(_weight_factors(form), _weight_factors(_ROWS)).astype(np.float32)


@functools.lru_cache(maxsize=512)
def _fields(stencil: Stencil, choice: Choice, chunk: int, sum_floats: int) -> dict[str, Any]:
    _, form, strip, share = choice
    points, line = form.points * _ROWS.points, _line(stencil, form)
    spare, source, sums = (odd_lines(4 * n) for n in (strip + 16, chunk * strip + 2, sum_floats))
    return {
        "inputs": stencil.inputs,
        "chunk": chunk,
        "share": share,
        "form": FORMS.index(form),
        "planes": form.results,
        "reach": form.points,
        "start_z": stencil.z.start,
        "start_y": stencil.y.start,
        "start_x": stencil.x.start,
        "deep": -(-stencil.z.size // form.results),
        "down": -(-stencil.y.size // _ROWS.results),
        "line": line,
        "strip": strip,
        "strips": -(-(line - 2) // (strip - 2)),
        "spare_bytes": spare,
        "source_bytes": source,
        "sum_bytes": sums,
    } | convolution.lay_out(
        points * spare,
        source_at=points * source,
        sums_at=points * sums,
        pieces_at=48 * (strip // 3 + 2),
    )


def _has_one_sign(weights: NDArray[np.float32]) -> bool:
    """Such filters count or average, and models rely on their exact zeros and their sign.

    A learnt filter is told by its first output's weights, without a pass over the rest.
    """
    return not any(part.min() < 0 < part.max() for part in (weights[:, 0], weights))


def convolve(stencil: Stencil, operands: Operands) -> bool:
    """Return whether it was done. If not, `out` may have changed, but no other operand has.

    A NaN, an infinity or the rounding of a huge fill value would spread over a whole tile, so such
    work is left to the direct kernel.
    """
    source, _, _, add, out = operands
    choice = choose(stencil, host())
    if (
        choice is None
        or not all(one is None or one.has_dense_rows for one in (source, add, out))
        or (add and add.entries["address"][0, 0] == out.entries["address"][0, 0])
        or _has_one_sign(operands.weights)
    ):
        return False
    chunk = -(-stencil.inputs // -(-stencil.inputs // _CHUNK))
    fields = _fields(stencil, choice, chunk, choice.share * choice.strip)
    threads, mix = current_team().size, _mix(choice.form)
    _, of_output, of_input, *strides = operands.weights.strides
    z, y, x = (
        np.array(axis.phases[0].taps) * stride
        for axis, stride in zip((stencil.z, stencil.y, stencil.x), strides, strict=True)
    )
    taps, places = np.add.outer(np.arange(stencil.inputs) * of_input, x), np.add.outer(z, y)
    bounds = 3 * np.append(np.arange(0, stencil.inputs, fields["chunk"]), stencil.inputs)
    most = PACKED_BYTES // (4 * len(mix) * taps.size * choice.share) * choice.share
    for weights, target, other, bias in operands.portions(most):
        outputs = weights.shape[1]
        rows = np.minimum(np.arange(round_up(outputs, choice.share)), outputs - 1) * of_output
        rows = rows.reshape(-1, choice.share // (size := winograd_block(host()).channels), size)
        packed = convolution.pack(weights, rows, taps, bounds, (places, mix))
        count = len(rows) * fields["strips"]
        parts, turn = min(threads, count), min(count // (16 * threads) + 1, _LONGEST_TURN)
        cursor, area = convolution.scratch(parts * fields["scratch_bytes"])
        given = source.view(), target, other, packed, bias, area, cursor
        job = Winograd(*given, outputs=outputs, turn=turn, **fields)
        if convolution.run(Kernel("winograd"), job, parts):
            return False
    return True


def correlate(stencil: Stencil, source: Array, grad: Array) -> NDArray[np.float32] | None:
    """Return the gradient of the weights, or None as `convolve` returns False.

    `grad` is read as it is. Threads have no say in the turns, since these decide the rounding.
    """
    target, choice = host(), choose(stencil, host())
    if choice is None or not (source.has_dense_rows and grad.has_dense_rows):
        return None
    lanes, block = target.lanes, winograd_block(target)
    chunk = min(round_up(stencil.inputs, block.channels), _GRADIENT_CHANNELS)
    share = min(round_up(stencil.outputs, lanes), _GRADIENT_CHANNELS)
    choice = choice._replace(strip=GRADIENT_STRIP, share=share)
    fields = dict(_fields(stencil, choice, chunk, share * (GRADIENT_STRIP + 2 + lanes)))
    mix, pairs = _mix(choice.form), -(-stencil.inputs // chunk) * -(-stencil.outputs // share)
    fields["products_at"] = fields["scratch_bytes"]
    fields["scratch_bytes"] += 4 * len(mix) * chunk * 3 * share
    turn = max(-(-fields["strips"] // -(-_GRADIENT_TASKS // pairs)), 16)
    totals = np.zeros((-(-fields["strips"] // turn), *stencil.weight_shape), np.float32)
    parts = min(current_team().size, len(totals) * pairs)
    cursor, area = convolution.scratch(parts * fields["scratch_bytes"])
    given = source.view(), grad.view(), View(), totals.ctypes.data, mix.ctypes.data, area, cursor
    job = Winograd(*given, outputs=stencil.outputs, turn=turn, **fields)
    convolution.run(Kernel("winograd_gradient"), job, parts)
    with np.errstate(invalid="ignore", over="ignore"):
        gradient: NDArray[np.float32] = totals[0] if len(totals) == 1 else totals.sum(axis=0)
        return gradient if np.isfinite(gradient.sum()) else None
