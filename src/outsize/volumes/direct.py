"""Direct convolution on the CPU, outside autograd, for the layers where torch's own is slow.

Tensors are float32 with the axes N, C, D, H, W; an image has D = 1. Any strides will do, and a last
axis of stride 1 is fastest. `padding` counts implicit zeros before and after each spatial axis, and
crops where it is negative. `out` may be `add`, but must not overlap any other operand.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outsize.errors import ArgumentError
from outsize.kernels.convolution import Axis, Stencil, convolve, correlate, scratch_bytes
from outsize.kernels.jobs import View

Sizes = Sequence[int]
Padding = Sequence[Sequence[int]]

_FIXED_BYTES = 32 << 20  # the loaded kernels, their schedules and the totals of a weight gradient
_THREAD_BYTES = 2 << 20
_MOST_WEIGHTS = 1 << 17
_LEAST_VOXELS = 1 << 15  # Less is not worth loading a kernel for.
_NONE = ((0, 0, 0), [0, 0, 0])
_ONES = (1, 1, 1)
_NO_PADDING = ((0, 0), (0, 0), (0, 0))


def wins(
    x_shape: Sizes,
    weight_shape: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    dtype: torch.dtype,
) -> bool:
    """Whether this convolution and its gradients are faster here than in torch, channels-last.

    If so, none of them needs more than `working_bytes`, whatever the size of `x`.
    """
    if dtype != torch.float32 or len(weight_shape) != 5 or min(weight_shape) < 1:
        return False
    # Torch does well when channels fill its vectors.
    inputs, outputs = weight_shape[1], weight_shape[0] // groups
    if min(inputs, outputs) >= 16 and inputs * outputs > 32 * 32:
        return False
    return _fits(
        tuple(weight_shape), _settings(weight_shape, _NO_PADDING, stride, dilation), groups
    )


def working_bytes(threads: int) -> int:
    """The most that calls for which `wins` holds add to the resident size, results apart."""
    return _FIXED_BYTES + threads * _THREAD_BYTES


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    add: Tensor | None = None,
    padding: Padding = _NO_PADDING,
    stride: Sizes = _ONES,
    dilation: Sizes = _ONES,
    groups: int = 1,
) -> Tensor:
    """Return `conv3d(pad(x), weight, bias) + add`."""
    _check("x", x)
    _check("weight", weight)
    settings = _settings(weight.shape, padding, stride, dilation)
    stencil = _forward(x.shape, weight.shape, settings, groups)
    return _run(stencil, x, weight.unflatten(0, (groups, -1)), bias, add, out)


def conv_input_grad(
    grad: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    add: Tensor | None = None,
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
    _check("grad", grad)
    _check("weight", weight)
    settings = _settings(weight.shape, padding, stride, dilation)
    size = out.shape[2:] if out is not None else None if size is None else tuple(size)
    stencil = _transposed(grad.shape, weight.shape, settings, groups, size)
    return _run(stencil, grad, weight.unflatten(0, (groups, -1)).transpose(1, 2), bias, add, out)


def conv_weight_grad(
    x: Tensor,
    grad: Tensor,
    weight_shape: Sizes,
    *,
    padding: Padding = _NO_PADDING,
    stride: Sizes = _ONES,
    dilation: Sizes = _ONES,
    groups: int = 1,
) -> Tensor:
    """Return the gradient of `conv`'s `weight`. It is summed in float64."""
    _check("x", x)
    settings = _settings(weight_shape, padding, stride, dilation)
    stencil = _forward(x.shape, tuple(weight_shape), settings, groups)
    _check("grad", grad, _result_shape(stencil))
    if not grad.numel():
        return torch.zeros(tuple(weight_shape), dtype=torch.float32, device="cpu")
    totals = correlate(stencil, _view(x), _view(grad))
    return torch.from_numpy(totals).view(tuple(weight_shape)).float()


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
        or math.prod(x.shape[2:]) < _LEAST_VOXELS
        or not (x.is_contiguous() and weight.is_contiguous())
        # Here torch also reorders the channels, so this wins with more of them than `wins` says.
        or weight.shape[1] * weight.shape[0] // groups > 64 * 32
        or not _fits(weight.shape, _settings(weight.shape, _NO_PADDING, stride, dilation), groups)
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
def _fits(weight_shape: Sizes, settings: _Settings, groups: int) -> bool:
    """Many channels, or a wide dilation, make even the least brick too large for the cache."""
    if math.prod(weight_shape) > _MOST_WEIGHTS:
        return False
    sizes = [(k - 1) * d + 1024 * s for k, s, d, _, _ in settings]
    forward = _forward((1, weight_shape[1] * groups, *sizes), weight_shape, settings, groups)
    backward = _transposed(_result_shape(forward), weight_shape, settings, groups, None)
    return scratch_bytes(forward, backward) <= _THREAD_BYTES * 3 // 4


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


def _view(tensor: Tensor | None) -> View:
    if tensor is None:
        return View()
    return View(tensor.data_ptr(), *[4 * stride for stride in tensor.stride()], *tensor.shape[2:])


def _run(
    stencil: Stencil,
    source: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    add: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    shape = _result_shape(stencil)
    out = source.new_empty(shape) if out is None else out
    _check("out", out, shape)
    if add is not None:
        _check("add", add, shape)
    if bias is not None:
        _check("bias", bias, shape[1:2])
        bias = bias.contiguous()
    if math.prod(shape):
        address = 0 if bias is None else bias.data_ptr()
        convolve(stencil, _view(source), weights.detach().numpy(), address, _view(add), _view(out))
    return out
