"""Our own convolutions on the CPU, outside autograd.

Tensors are float32 with the axes N, C, D, H, W; an image has D = 1. Any strides will do, and a last
axis of stride 1 is fastest. `padding` counts implicit zeros before and after each spatial axis, and
crops where it is negative. `out` may be `add`, but must not overlap any other operand.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outsize.errors import ArgumentError
from outsize.kernels import convolution, winograd
from outsize.kernels.convolution import Array, Axis, Operands, Stencil, correlate, scratch_bytes

Sizes = Sequence[int]
Padding = Sequence[Sequence[int]]

_FIXED_BYTES = 32 << 20  # kernels, schedules, packed weights and the totals of their gradient
_THREAD_BYTES = 2 << 20
_MOST_WEIGHTS = 1 << 17
_LEAST_VOXELS = 1 << 15  # Less is not worth loading a kernel for.
_NONE = ((0, 0, 0), [0, 0, 0])
_ONES = (1, 1, 1)
_NO_PADDING = ((0, 0), (0, 0), (0, 0))


class Activated(NamedTuple):
    """Stands for `leaky_relu(x * scale + shift, slope)`, which is computed as it is read."""

    x: Tensor
    factors: Tensor | None = None
    """Stacks the scale and the shift, each with one value for each sample and channel."""
    slope: Tensor | float = 1.0
    """One, or one for each channel."""

    @property
    def is_plain(self) -> bool:
        return self.factors is None and not isinstance(self.slope, Tensor) and self.slope == 1


Source = Tensor | Sequence[Activated]
"""A list stands for its parts joined along the channels."""


def takes(weight_shape: Sizes, stride: Sizes, dilation: Sizes, groups: int) -> bool:
    """Whether this convolution and its transpose stay within `working_bytes` on any volume."""
    if len(weight_shape) != 5 or min(weight_shape) < 1:
        return False
    if groups > 1 and 8 * math.prod(weight_shape) > convolution.PACKED_BYTES:
        return False
    settings = _settings(weight_shape, _NO_PADDING, stride, dilation)
    return _fits(tuple(weight_shape), settings, groups, False)


def wins(
    x_shape: Sizes,
    weight_shape: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    dtype: torch.dtype,
) -> bool:
    """Whether the gradient of the weights, too, is faster here than in torch, channels-last.

    If so, no part of the convolution needs more than `working_bytes`, whatever the size of `x`.
    """
    if dtype != torch.float32 or len(weight_shape) != 5 or min(weight_shape) < 1:
        return False
    # Torch does well when channels fill its vectors.
    inputs, outputs = weight_shape[1], weight_shape[0] // groups
    if min(inputs, outputs) >= 16 and inputs * outputs > 32 * 32:
        return False
    settings = _settings(weight_shape, _NO_PADDING, stride, dilation)
    return _fits(tuple(weight_shape), settings, groups, True)


def working_bytes(threads: int) -> int:
    """The most that calls which it `takes` or `wins` add to the resident size, results apart."""
    return _FIXED_BYTES + threads * _THREAD_BYTES


def conv(
    x: Source,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    add: Source | None = None,
    padding: Padding = _NO_PADDING,
    stride: Sizes = _ONES,
    dilation: Sizes = _ONES,
    groups: int = 1,
) -> Tensor:
    """Return `conv3d(pad(x), weight, bias) + add`."""
    source = _array("x", x)
    _check("weight", weight)
    settings = _settings(weight.shape, padding, stride, dilation)
    stencil = _forward(_shape(source), weight.shape, settings, groups)
    return _run(stencil, source, weight.unflatten(0, (groups, -1)), bias, add, out)


def conv_input_grad(
    grad: Source,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    add: Source | None = None,
    size: Sizes | None = None,
    padding: Padding = _NO_PADDING,
    stride: Sizes = _ONES,
    dilation: Sizes = _ONES,
    groups: int = 1,
) -> Tensor:
    """Return the gradient of `conv`'s `x`, plus `bias` and `add`: a transposed convolution.

    The result has the spatial size of `out`, or `size`, or else the least that `x` can have had.
    Any size will do, since only the padding before an axis decides what lands where.
    """
    source = _array("grad", grad)
    _check("weight", weight)
    settings = _settings(weight.shape, padding, stride, dilation)
    size = out.shape[2:] if out is not None else None if size is None else tuple(size)
    stencil = _transposed(_shape(source), weight.shape, settings, groups, size)
    return _run(stencil, source, weight.unflatten(0, (groups, -1)).transpose(1, 2), bias, add, out)


def conv_weight_grad(
    x: Source,
    grad: Source,
    weight_shape: Sizes,
    *,
    padding: Padding = _NO_PADDING,
    stride: Sizes = _ONES,
    dilation: Sizes = _ONES,
    groups: int = 1,
    otherwise: Callable[[], Tensor] | None = None,
) -> Tensor:
    """Return the gradient of `conv`'s `weight`. The direct kernel sums it in float64.

    If Winograd's algorithm does not apply, `otherwise` takes the place of that kernel.
    """
    source, settings = _array("x", x), _settings(weight_shape, padding, stride, dilation)
    stencil = _forward(_shape(source), tuple(weight_shape), settings, groups)
    grads = _array("grad", grad, _result_shape(stencil))
    if not math.prod(_shape(grads)):
        return torch.zeros(tuple(weight_shape), dtype=torch.float32, device="cpu")
    if (
        isinstance(grad, Tensor)
        and (found := winograd.correlate(stencil, source, grads)) is not None
    ):
        return torch.from_numpy(found)
    if otherwise:
        return otherwise()
    return torch.from_numpy(correlate(stencil, source, grads)).view(tuple(weight_shape)).float()


def activate(x: Source, out: Tensor, add: Source | None = None) -> Tensor:
    """Return `x + add` in `out`, by a convolution that leaves `x` as it is."""
    channels = out.shape[1]
    return conv(x, out.new_ones(channels, 1, 1, 1, 1), out=out, add=add, groups=channels)


def activation_grad(part: Activated, grad: Tensor, out: Tensor) -> Tensor:
    """Put the gradient of `part.x` in `out`, which may be `grad`. All three have dense rows.

    Stack those of the scale, the shift and the slope, for each sample and channel, in float64.
    """
    shape = tuple(part.x.shape)
    arrays = _array("x", [part]), _array("grad", grad, shape), _array("out", out, shape)
    if not all(array.has_dense_rows for array in arrays):
        raise ArgumentError("an activation's gradient needs dense rows.")
    return torch.from_numpy(convolution.deactivate(*arrays))


def moments(x: Tensor) -> Tensor:
    """Stack each channel's count, mean and sum of squared deviations, in float64."""
    _check("x", x)
    if x.stride(4) != 1 or not x.numel():
        raise ArgumentError(f"moments need dense rows, not {x.shape} with strides {x.stride()}.")
    count, first = math.prod(x.shape[2:]), x.detach().numpy()[:, :, 0, 0, 0]
    if x.stride(3) == x.shape[4]:
        x = x.flatten(3)[:, :, :, None]
    sums, squares = convolution.moments(_array("x", x))
    with np.errstate(invalid="ignore"):
        found = np.full_like(sums, count), first + sums / count, squares - sums * sums / count
        return torch.from_numpy(np.stack([*found[:2], np.maximum(found[2], 0)]))


class Preferred(TorchFunctionMode):
    """While this is entered, a model's large convolutions run here if that is faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = None
        if func is torch.conv3d and len(args) == 7:  # as torch's modules call them
            result = _instead(conv, *args)
        elif func is torch.conv_transpose3d and len(args) == 8 and args[5] in _NONE:
            result = _instead(conv_input_grad, *args[:5], args[7], args[6])
        return func(*args, **kwargs or {}) if result is None else result


def _instead(
    function: Callable[..., Tensor], x: Any, weight: Any, bias: Any, *settings: Any
) -> Tensor | None:
    stride, padding, dilation, groups = settings
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if (
        torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or not all(type(one) in (Tensor, nn.Parameter) and one.is_cpu for one in tensors)
        or not all(one.dtype == torch.float32 for one in tensors)
        or not all(isinstance(one, tuple) and len(one) == 3 for one in (stride, padding, dilation))
        or not x.ndim == weight.ndim == 5
        or math.prod(x.shape[2:]) * max(x.shape[1] // 4, 1) < _LEAST_VOXELS
        or not (x.is_contiguous() and weight.is_contiguous())
        or not takes(weight.shape, stride, dilation, groups)
    ):
        return None
    both = [(side, side) for side in padding]
    return function(x, weight, bias, padding=both, stride=stride, dilation=dilation, groups=groups)


_Settings = tuple[tuple[int, int, int, int, int], ...]  # filter, stride, dilation, before, after


def _settings(weight_shape: Sizes, padding: Padding, stride: Sizes, dilation: Sizes) -> _Settings:
    if (len(weight_shape), len(padding), len(stride), len(dilation)) != (5, 3, 3, 3):
        raise ArgumentError("a direct convolution takes a filter and settings for three axes.")
    if min(*weight_shape, *stride, *dilation) < 1:
        raise ArgumentError(
            f"the weight's shape {tuple(weight_shape)}, stride {tuple(stride)} and dilation "
            f"{tuple(dilation)} must all be at least 1."
        )
    axes = zip(weight_shape[2:], stride, dilation, padding, strict=True)
    return tuple([(k, s, d, before, after) for k, s, d, (before, after) in axes])


@functools.lru_cache(maxsize=512)
def _forward(shape: Sizes, weight_shape: Sizes, settings: _Settings, groups: int) -> Stencil:
    _check_channels(shape, weight_shape, groups, weight_shape[1] * groups)
    axes = [
        Axis.forward((size + before + after - (k - 1) * d - 1) // s + 1, k, s, d, before)
        for size, (k, s, d, before, after) in zip(shape[2:], settings, strict=True)
    ]
    return Stencil(shape[0], groups, weight_shape[1], weight_shape[0] // groups, *axes)


@functools.lru_cache(maxsize=512)
def _transposed(
    shape: Sizes, weight_shape: Sizes, settings: _Settings, groups: int, sizes: Sizes | None
) -> Stencil:
    _check_channels(shape, weight_shape, groups, weight_shape[0])
    least = [
        (size - 1) * s + (k - 1) * d + 1 - before - after
        for size, (k, s, d, before, after) in zip(shape[2:], settings, strict=True)
    ]
    if sizes is not None and len(sizes) != 3:
        raise ArgumentError(f"the result must have three spatial axes, not {tuple(sizes)}.")
    axes = [Axis.transposed(n, *own[:4]) for n, own in zip(sizes or least, settings, strict=True)]
    return Stencil(shape[0], groups, weight_shape[0] // groups, weight_shape[1], *axes)


@functools.cache
def _fits(weight_shape: Sizes, settings: _Settings, groups: int, with_weights: bool) -> bool:
    """Many channels, or a wide dilation, make even the least brick too large for the cache."""
    if with_weights and math.prod(weight_shape) > _MOST_WEIGHTS:
        return False
    sizes = [(k - 1) * d + 1024 * s for k, s, d, _, _ in settings]
    forward = _forward((1, weight_shape[1] * groups, *sizes), weight_shape, settings, groups)
    backward = _transposed(_result_shape(forward), weight_shape, settings, groups, None)
    needs = [*map(scratch_bytes, (forward, backward))]
    needs += [scratch_bytes(forward, of_weights=True)] if with_weights else []
    return max(needs) <= _THREAD_BYTES * 3 // 4


def _check_channels(shape: Sizes, weight_shape: Sizes, groups: int, expected: int) -> None:
    if groups < 1 or weight_shape[0] % groups or shape[1] != expected:
        raise ArgumentError(
            f"a weight of shape {tuple(weight_shape)} in {groups} groups does not fit an input "
            f"of {shape[1]} channels."
        )


def _result_shape(stencil: Stencil) -> tuple[int, ...]:
    size = stencil.z.size, stencil.y.size, stencil.x.size
    if min(size) < 0:
        raise ArgumentError(f"the filter does not fit the padded input: it would leave {size}.")
    return stencil.samples, stencil.groups * stencil.outputs, *size


def _check(name: str, tensor: Tensor, shape: tuple[int, ...] | None = None) -> None:
    fits = tensor.dim() == 5 if shape is None else tensor.shape == shape
    if not (fits and tensor.dtype == torch.float32 and tensor.is_cpu):
        raise ArgumentError(
            f"{name} must be float32 on the CPU with the shape {shape or '(N, C, D, H, W)'}, not "
            f"{tensor.dtype} on {tensor.device} with {tuple(tensor.shape)}."
        )


def _array(name: str, source: Source, shape: tuple[int, ...] | None = None) -> Array:
    if isinstance(source, Tensor):
        _check(name, source, shape)
        return Array.at(source.data_ptr(), tuple(source.shape), source.stride())
    tables = []
    for x, factors, slope in source:
        entries, size = _array(name, x, (len(source[0].x), x.shape[1], *source[0].x.shape[2:]))
        own = entries["factors"]
        if factors is not None:
            own[..., 0], own[..., 1] = factors.detach().numpy().reshape(2, *entries.shape)
        if isinstance(slope, Tensor):
            own[..., 3] = slope.detach().numpy()
        else:  # A floor, unlike a slope of 0, turns minus infinity into 0.
            own[..., 2:] = -np.inf if slope else 0, slope
        tables.append(entries)
    array = Array(tables[0] if len(tables) == 1 else np.concatenate(tables, axis=1), size)
    if shape not in (None, _shape(array)):
        raise ArgumentError(f"{name} must have the shape {shape}, not {_shape(array)}.")
    return array


def _shape(array: Array) -> tuple[int, ...]:
    return (*array.entries.shape, *array.size)


def _run(
    stencil: Stencil,
    source: Array,
    weights: Tensor,
    bias: Tensor | None,
    add: Source | None,
    out: Tensor | None,
) -> Tensor:
    shape = _result_shape(stencil)
    out = weights.new_empty(shape) if out is None else out
    if bias is not None:
        _check("bias", bias, shape[1:2])
        bias = bias.contiguous()
    operands = Operands(
        source,
        weights.detach().numpy(),
        0 if bias is None else bias.data_ptr(),
        None if add is None else _array("add", add, shape),
        _array("out", out, shape),
    )
    if math.prod(shape) and not winograd.convolve(stencil, operands):
        convolution.convolve(stencil, operands)
    return out
