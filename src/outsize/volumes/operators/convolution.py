"""Convolution and transposed convolution, by our own kernel or by torch's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.devices.choice import is_gpu
from outsize.errors import ArgumentError
from outsize.torch_private import onednn_transposed_convolution
from outsize.volumes import direct
from outsize.volumes.buffers import Buffers
from outsize.volumes.graph import Gradients, Operator, Tile, Value
from outsize.volumes.operators.calls import Call, Result, rule
from outsize.volumes.operators.statistics import channel_sums
from outsize.volumes.operators.windows import Sliding, Window, reframe, within
from outsize.volumes.precision import is_lowered, suits_bfloat16
from outsize.volumes.regions import Region, crop, overlap, whole

_UNFOLDS_UP_TO = 20480  # elements in the first four axes of a batch of one


class Convolution(Sliding):
    """Its wholes are the weight and any bias. A second input is added to the result."""

    def __init__(self, name: str, windows: Sequence[Window], transposed: bool, groups: int) -> None:
        super().__init__(name + "_transpose" * transposed, windows, transposed)
        self.groups = groups

    def estimate(self, x: Value, weight: Value, result: Value) -> None:
        raise NotImplementedError


class Reading(NamedTuple):
    """The norm and the activation that an input goes through. Their values are among the wholes."""

    factors: Value | None = None
    slope: Value | float = 1.0


def _activated(tile: Tile, readings: Sequence[Reading]) -> list[direct.Activated]:
    wholes = dict(zip(tile.value.wholes, tile.wholes, strict=True))
    return [
        direct.Activated(
            _deep(x),
            None if factors is None else wholes[factors],
            wholes[slope] if isinstance(slope, Value) else slope,
        )
        for x, (factors, slope) in zip(tile.inputs, readings or [Reading()] * 2, strict=False)
    ]


def _pull_readings(
    tile: Tile, readings: Sequence[Reading], grads: Gradients, owned: int
) -> tuple[Gradients, Gradients]:
    """From the gradients of what was read to those of the inputs, and of the readings' wholes.

    The first `owned` may be overwritten.
    """
    inputs, wholes, parts = [*grads], [], _activated(tile, readings)
    for at, (reading, part, grad) in enumerate(zip(readings, parts, grads, strict=False)):
        found: Gradients = [None, None]
        if grad is not None and not part.is_plain:
            inputs[at] = out = grad if at < owned else tile.buffers.take(grad.shape, grad.dtype)
            x, grad = (_with_dense_rows(one, tile.buffers) for one in (part.x, _deep(grad)))
            sums = direct.activation_grad(part._replace(x=x), grad, _deep(out))
            if reading.factors:
                found[0] = sums[:2].reshape(reading.factors.shape)
            if isinstance(reading.slope, Value):
                found[1] = sums[2].sum_to_size(reading.slope.shape)
        wholes += [one for one, of in zip(found, reading, strict=True) if isinstance(of, Value)]
    return inputs, wholes


def _bias_grad(tile: Tile, grad: Tensor) -> Tensor:
    return channel_sums(grad, len(tile.region)).sum(0).flatten()


class ActivatedSum(Operator):
    """Of two volumes, each through a `Reading`, in one pass."""

    name, fills_target, time_per_call = "add", True, 500_000
    readings: Sequence[Reading]

    def run(self, tile: Tile) -> Tensor:
        result, (first, second) = tile.empty(), _activated(tile, self.readings)
        direct.activate([first], _deep(result), [second])
        return result

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        inputs, wholes = _pull_readings(tile, self.readings, [grad, grad], owned=0)
        return [*inputs, *wholes]


class Direct(Convolution):
    """Our own kernels. They read and write views, and pad without a copy.

    The input may come in several parts, and each input have a `Reading`.
    """

    fills_target = True
    readings: Sequence[Reading] = ()
    for_weights: "Dense | None" = None
    """With many channels, torch is faster than the direct kernel at the weights' gradient."""

    def estimate(self, x: Value, weight: Value, result: Value) -> None:
        self._has_bias = len(result.wholes) > 1
        rate = 120 if _suits_winograd(weight, self.windows, self.groups) else 55
        products = x.shape[0] * math.prod(weight.shape)
        self.time_per_voxel = products / rate / (math.prod(self.stride) if self.transposed else 1)
        self.time_per_call = 600_000 + weight.nbytes * (2 if rate > 55 else 0.5)
        # Rows are read a vector at a time only if they are dense.
        self._transposes = x.channels_last and x.shape[1] >= 8
        self.workspace = (x.voxel_bytes * self._transposes, 0)
        if self.for_weights and result.requires_grad:
            self.for_weights.estimate(x, weight, result)
            before, after = self.for_weights.workspace
            self.workspace = (before + x.voxel_bytes, after)

    def _options(self, tile: Tile) -> dict[str, Any]:
        fine, coarse = (tile.regions[0], tile.region)[:: -1 if self.transposed else 1]
        spans = zip(self.covered(coarse), fine, strict=True)
        padding = [(first - start, stop - last) for (start, stop), (first, last) in spans]
        flat = 3 - len(padding)
        return {
            "padding": (*[(0, 0)] * flat, *padding),
            "stride": (*[1] * flat, *self.stride),
            "dilation": (*[1] * flat, *self.dilation),
            "groups": self.groups,
        }

    def _parts(self, tile: Tile) -> list[direct.Activated]:
        parts = _activated(tile, self.readings)
        for at, part in enumerate(parts[: self.windowed] if self._transposes else ()):
            parts[at] = part._replace(x=_with_dense_rows(part.x, tile.buffers))
        return parts

    def run(self, tile: Tile) -> Tensor:
        result, parts = tile.empty(), self._parts(tile)
        x, added = parts[: self.windowed], parts[self.windowed :] or None
        weight, *bias = tile.wholes[: 1 + self._has_bias]
        convolve = direct.conv_input_grad if self.transposed else direct.conv
        convolve(x, _deep(weight), *bias, out=_deep(result), add=added, **self._options(tile))
        return result

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        count, own, weight = len(tile.inputs), 1 + self._has_bias, tile.wholes[0]
        grad = _with_dense_rows(grad, tile.buffers) if grad.shape[1] >= 8 else grad
        of_weight = self._weight_grad(tile, grad).reshape(weight.shape) if wanted[count] else None
        of_bias = [_bias_grad(tile, grad)] if self._has_bias else []
        grads: Gradients = [*[None] * self.windowed, *[grad] * (count - self.windowed)]
        if any(wanted[: self.windowed]) or any(wanted[count + own :]):
            of_x, channels = self._joined(tile), [x.shape[1] for x in tile.inputs[: self.windowed]]
            convolve = direct.conv if self.transposed else direct.conv_input_grad
            convolve(_deep(grad), _deep(weight), out=_deep(of_x), **self._options(tile))
            grads[: self.windowed] = of_x.split_with_sizes(channels, 1)
        inputs, wholes = _pull_readings(tile, self.readings, grads, owned=self.windowed)
        return [*inputs, of_weight, *of_bias, *wholes]

    def _joined(self, tile: Tile) -> Tensor:
        """Room for all parts of the input."""
        first, channels = tile.inputs[0], sum(x.shape[1] for x in tile.inputs[: self.windowed])
        return tile.buffers.take((len(first), channels, *first.shape[2:]), first.dtype)

    def _weight_grad(self, tile: Tile, grad: Tensor) -> Tensor:
        parts, dense = self._parts(tile)[: self.windowed], self.for_weights

        def by_torch() -> Tensor:
            x = tile.inputs[0]
            if len(parts) > 1 or not parts[0].is_plain:
                direct.activate(parts, _deep(x := self._joined(tile)))
            assert dense
            found = dense.pull_linear(replace(tile, inputs=[x]), grad, False, True)[1]
            assert found is not None
            return found

        sides: tuple[direct.Source, direct.Source] = parts, _deep(grad)
        fine, coarse = sides[:: -1 if self.transposed else 1]
        shape, otherwise = _deep(tile.wholes[0]).shape, by_torch if dense else None
        return direct.conv_weight_grad(
            fine, coarse, shape, otherwise=otherwise, **self._options(tile)
        )


def _deep(x: Tensor) -> Tensor:
    return x if x.ndim == 5 else x.unsqueeze(2)


def _with_dense_rows(x: Tensor, buffers: Buffers) -> Tensor:
    return buffers.take(x.shape, x.dtype).copy_(x) if x.stride(-1) != 1 else x


def _suits_winograd(weight: Value, windows: Sequence[Window], groups: int) -> bool:
    return (
        groups == 1
        and min(weight.leading) >= 8
        and weight.spatial in ((3, 3), (1, 3, 3), (3, 3, 3))
        and all(window.stride == window.dilation == 1 for window in windows)
    )


def _choose(call: Call, windows: Sequence[Window], transposed: bool) -> Convolution:
    graph, x, weight, groups = call.graph, call.x, call["weight"], call["groups"]
    dense = Dense(windows, transposed, groups, x.dtype, is_gpu(graph.device))
    if is_gpu(graph.device) or x.dtype != torch.float32:
        return dense
    if is_lowered(graph.precision, graph.device) and suits_bfloat16(
        weight.shape, groups, _suits_winograd(weight, windows, groups)
    ):
        return Lowered(windows, transposed, groups)
    flat = (1,) * (3 - x.axes)
    layer = (
        (*weight.leading, *flat, *weight.spatial),
        (*flat, *dense.stride),
        (*flat, *dense.dilation),
        groups,
    )
    if not direct.takes(*layer):
        return dense
    op = Direct("direct_conv", windows, transposed, groups)
    if graph.learns and not direct.wins((*x.leading, *flat, *x.spatial), *layer, x.dtype):
        op.for_weights = dense
    return op


class Dense(Convolution):
    """By torch, on channels-last tiles that we pad ourselves, so that few shapes occur.

    On small tiles torch would unfold the input into a matrix, which takes ten times the time and
    27 times the memory. So this asks for oneDNN outright wherever that applies.
    """

    def __init__(
        self,
        windows: Sequence[Window],
        transposed: bool,
        groups: int,
        dtype: torch.dtype,
        on_gpu: bool,
    ) -> None:
        super().__init__("conv", windows, transposed, groups)
        self._on_gpu, self._dtype = on_gpu, dtype
        self._onednn = (
            not on_gpu and dtype == torch.float32 and torch.backends.mkldnn.is_available()
        )

    def estimate(self, x: Value, weight: Value, result: Value) -> None:
        batch, taps = x.shape[0], math.prod(self.kernel)
        # Copies in our layout and in oneDNN's, which may round the channels up to 16.
        before, after = (
            value.voxel_bytes + batch * x.dtype.itemsize * (value.shape[1] + 15)
            for value in (x, result)
        )
        if self._on_gpu:  # As much again for cuDNN's workspace, whose size it does not tell ahead.
            before, after = 2 * before, 2 * after
        unfolded = 0 if self._onednn or self._on_gpu or self._dtype != x.dtype else taps
        products = batch * taps * max(x.shape[1] // self.groups, 2) * max(result.shape[1], 16)
        self.time_per_voxel = products / 50 + 0.2 * x.voxel_bytes
        self.time_per_call = 200_000 + 0.5 * weight.nbytes
        if self.transposed:
            self.time_per_voxel /= math.prod(self.stride) ** 0.7
            self.workspace = (before + unfolded * result.voxel_bytes, 2 * after)
        else:
            self.workspace = (before, after + unfolded * x.voxel_bytes)

    def run(self, tile: Tile) -> Tensor:
        result = self._convolve(tile)
        return result.add_(tile.inputs[1]) if len(tile.inputs) > 1 else result

    def _framed(self, tile: Tile, x: Tensor, holds: Region, wanted: Region) -> Tensor:
        return reframe(tile, x, holds, wanted, dtype=self._dtype)

    def _convolve(self, tile: Tile) -> Tensor:
        x, holds, weight = tile.inputs[0], tile.regions[0], tile.wholes[0].to(self._dtype)
        bias = tile.wholes[1].to(self._dtype) if len(tile.wholes) > 1 else None
        if not self.transposed:
            result = self._gather(
                self._framed(tile, x, holds, self.covered(tile.region)), weight, bias
            )
        elif overlap(covered := self.covered(holds), tile.region) == tile.region:
            fine = self._spread(self._framed(tile, x, holds, holds), weight, bias)
            result = crop(fine, covered, tile.region)
        else:  # Some voxels lie under no window, and hold the bias alone.
            fine = self._spread(self._framed(tile, x, holds, holds), weight, None)
            result = reframe(tile, fine, covered, tile.region)
            result += 0 if bias is None else bias.view(-1, *[1] * len(holds))
        return result

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        count = len(tile.inputs)
        of_x, of_weight = self.pull_linear(tile, grad, wanted[0], wanted[count])
        return [
            of_x,
            *[grad] * (count - 1),
            of_weight,
            *[_bias_grad(tile, grad) for _ in tile.wholes[1:]],
        ]

    def pull_linear(self, tile: Tile, grad: Tensor, of_x: bool, of_weight: bool) -> Gradients:
        grads: Gradients = [None, None]
        sides = (tile.inputs[0], tile.regions[0]), (grad, tile.region)
        (fine, fine_region), (coarse, region) = sides[:: -1 if self.transposed else 1]
        weight, covered = tile.wholes[0].to(self._dtype), self.covered(region)
        fine = self._framed(tile, fine, fine_region, covered)
        coarse = self._framed(tile, coarse, region, region)
        if of_weight:
            grads[1] = self._weight_grad(fine, coarse, weight, tile.buffers)
        if of_x and self.transposed:
            grads[0] = self._gather(fine, weight, None)
        elif of_x:
            grads[0] = within(tile, self._spread(coarse, weight, None), covered, fine_region)
        return grads

    def _gather(self, fine: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        zeros, stride, dilation = [0] * len(self.stride), self.stride, self.dilation
        if self._onednn:
            return torch.mkldnn_convolution(
                fine, weight, bias, zeros, stride, dilation, self.groups
            )
        options = (stride, zeros, dilation, False, zeros, self.groups)
        return torch.convolution(fine, weight, bias, *options)

    def _spread(self, coarse: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        zeros, stride, dilation = [0] * len(self.stride), self.stride, self.dilation
        if self._onednn:
            return onednn_transposed_convolution(
                coarse, weight, bias, zeros, zeros, stride, dilation, self.groups
            )
        options = (stride, zeros, dilation, True, zeros, self.groups)
        return torch.convolution(coarse, weight, bias, *options)

    def _weight_grad(
        self, fine: Tensor, coarse: Tensor, weight: Tensor, buffers: Buffers
    ) -> Tensor:
        if self._onednn and len(fine) == 1 and fine.shape[:4].numel() <= _UNFOLDS_UP_TO:
            # Here oneDNN cannot be asked for, but it is chosen for any batch of two.
            half, window = (coarse.shape[2] + 1) // 2, self.windows[0]
            fine = _halves(fine, half * window.stride, window.extent - window.stride, buffers)
            coarse = _halves(coarse, half, 0, buffers)
        zeros = [0] * len(self.stride)
        options = (self.stride, zeros, self.dilation, False, zeros, self.groups)
        grad: Tensor = torch.ops.aten.convolution_backward(
            coarse, fine, weight, None, *options, [False, True, False]
        )[1]
        return grad


class Lowered(Dense):
    """Multiplies in bfloat16 and sums in float32. It hands on float32, for our kernels."""

    def __init__(self, windows: Sequence[Window], transposed: bool, groups: int) -> None:
        super().__init__(windows, transposed, groups, torch.bfloat16, on_gpu=False)
        self.name = f"bfloat16_{self.name}"

    def run(self, tile: Tile) -> Tensor:
        result = tile.empty().copy_(self._convolve(tile))
        return result.add_(tile.inputs[1]) if len(tile.inputs) > 1 else result

    def pull_linear(self, tile: Tile, grad: Tensor, of_x: bool, of_weight: bool) -> Gradients:
        return [
            None if one is None else tile.buffers.take(one.shape, grad.dtype).copy_(one)
            for one in super().pull_linear(tile, grad, of_x, of_weight)
        ]


def _halves(x: Tensor, step: int, halo: int, buffers: Buffers) -> Tensor:
    """Two samples, which start `step` apart along the first spatial axis. Zeros fill the last."""
    if not halo and x.shape[2] == 2 * step:
        return torch.unflatten(x[0], 1, (2, step)).transpose(0, 1)
    both = buffers.take((2, x.shape[1], step + halo, *x.shape[3:]), x.dtype, channels_last=True)
    rest = x[0, :, step:]
    both[0] = x[0, :, : step + halo]
    both[1, :, : rest.shape[1]] = rest
    both[1, :, rest.shape[1] :] = 0
    return both


@rule("conv2d conv3d conv_transpose2d conv_transpose3d convolution _convolution")
def convolve(call: Call) -> Result:
    x, weight, groups = call.x, call["weight"], call["groups"]
    call.expect_layer(len(weight.shape) - 2)
    transposed = call.named.get("transposed", "transpose" in call.name)
    takes, gives = (weight.shape[1] * groups, weight.shape[0])[:: -1 if transposed else 1]
    if x.shape[1] != takes:
        raise ArgumentError(f"{call.name} got {x.shape[1]} channels, but takes {takes}.")
    if x.dtype != weight.dtype:
        raise ArgumentError(
            f"{call.name} got {x.dtype}, but has weights of {weight.dtype}. Convert the input "
            f"with .to({weight.dtype})."
        )
    kernel, stride, dilation = weight.spatial, call.per_axis("stride"), call.per_axis("dilation")
    if isinstance(call["padding"], str):
        same = call["padding"] == "same"
        padding = [(size - 1) * gap * same for size, gap in zip(kernel, dilation, strict=True)]
    else:
        padding = [2 * side for side in call.per_axis("padding")]
    windows = [*map(Window, kernel, stride, dilation, [both // 2 for both in padding])]
    after = [both - both // 2 for both in padding]
    op = _choose(call, windows, transposed)
    if transposed:
        ends = zip(
            op.covered(whole(x.spatial)), after, call.per_axis("output_padding"), strict=True
        )
        spatial = [stop - cut + more for (_, stop), cut, more in ends]
    else:
        spatial = [*map(Window.count, windows, x.spatial, after)]
    value = call.graph.add(op, (x.shape[0], gives, *spatial), x.dtype, [x], call.values[1:])
    value.channels_last = gives > 1 and type(op) is Dense
    op.estimate(x, weight, value)
    return value
