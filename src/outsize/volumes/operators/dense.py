"""Convolution by torch, on channels-last tiles that we pad ourselves, so that few shapes occur.

On small tiles torch would unfold the input into a matrix, which takes ten times the time and
27 times the memory. So this asks for oneDNN outright wherever that applies.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.volumes.buffers import Buffers
from outsize.volumes.graph import Gradients, Tile, Value
from outsize.volumes.operators.linear import Convolution
from outsize.volumes.operators.windows import Window, reframe, within
from outsize.volumes.regions import crop, overlap

_UNFOLDS_UP_TO = 20480  # elements in the first four axes of a batch of one


class Dense(Convolution):
    def __init__(
        self,
        windows: Sequence[Window],
        transposed: bool,
        groups: int,
        dtype: torch.dtype,
        on_gpu: bool,
    ) -> None:
        super().__init__("conv", windows, transposed, groups)
        self._on_gpu = on_gpu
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
        unfolded = 0 if self._onednn or self._on_gpu else taps
        products = batch * taps * max(x.shape[1] // self.groups, 2) * max(result.shape[1], 16)
        self.time_per_voxel = products / 50 + 0.2 * x.voxel_bytes
        self.time_per_call = 200_000 + 0.5 * weight.nbytes
        if self.transposed:
            self.time_per_voxel /= math.prod(self.stride) ** 0.7
            self.workspace = (before + unfolded * result.voxel_bytes, 2 * after)
        else:
            self.workspace = (before, after + unfolded * x.voxel_bytes)

    def run(self, tile: Tile) -> Tensor:
        x, holds, weight = tile.inputs[0], tile.regions[0], tile.wholes[0]
        bias = tile.wholes[1] if len(tile.wholes) > 1 else None
        if not self.transposed:
            result = self._gather(reframe(tile, x, holds, self.covered(tile.region)), weight, bias)
        elif overlap(covered := self.covered(holds), tile.region) == tile.region:
            fine = self._spread(reframe(tile, x, holds, holds), weight, bias)
            result = crop(fine, covered, tile.region)
        else:  # Some voxels lie under no window, and hold the bias alone.
            fine = self._spread(reframe(tile, x, holds, holds), weight, None)
            result = reframe(tile, fine, covered, tile.region)
            result += 0 if bias is None else bias.view(-1, *[1] * len(holds))
        return result.add_(tile.inputs[1]) if len(tile.inputs) > 1 else result

    def pull_linear(self, tile: Tile, grad: Tensor, of_x: bool, of_weight: bool) -> Gradients:
        grads: Gradients = [None, None]
        sides = (tile.inputs[0], tile.regions[0]), (grad, tile.region)
        (fine, fine_region), (coarse, region) = sides[:: -1 if self.transposed else 1]
        weight, covered = tile.wholes[0], self.covered(region)
        fine = reframe(tile, fine, fine_region, covered)
        coarse = reframe(tile, coarse, region, region)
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
            fine: Tensor = torch.ops.mkldnn._convolution_transpose_pointwise(
                coarse, weight, bias, zeros, zeros, stride, dilation, self.groups, "none", [], ""
            )
            return fine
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
