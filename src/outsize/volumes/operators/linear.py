"""What the two ways of computing a convolution share, and the way that uses our own kernel."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from outsize.volumes import direct
from outsize.volumes.graph import Gradients, Tile, Value
from outsize.volumes.operators.statistics import channel_sums
from outsize.volumes.operators.windows import Sliding, Window


class Convolution(Sliding):
    """Its wholes are the weight and any bias. A second input is added to the result."""

    def __init__(self, name: str, windows: Sequence[Window], transposed: bool, groups: int) -> None:
        super().__init__(name + "_transpose" * transposed, windows, transposed)
        self.groups = groups

    def estimate(self, x: Value, weight: Value, result: Value) -> None:
        raise NotImplementedError

    def pull_linear(self, tile: Tile, grad: Tensor, of_x: bool, of_weight: bool) -> Gradients:
        raise NotImplementedError

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        count = len(tile.inputs)
        of_x, of_weight = self.pull_linear(tile, grad, wanted[0], wanted[count])
        grads = [of_x, *[grad] * (count - 1), of_weight]
        if len(tile.wholes) > 1:
            grads.append(channel_sums(grad, len(tile.region)).sum(0).flatten())
        return grads


class Direct(Convolution):
    """Reads and writes views, and pads without a copy."""

    def estimate(self, x: Value, weight: Value, result: Value) -> None:
        products = x.shape[0] * math.prod(weight.shape)
        self.time_per_voxel = products / 55 / (math.prod(self.stride) if self.transposed else 1)
        self.time_per_call = 400_000 + weight.nbytes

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

    def run(self, tile: Tile) -> Tensor:
        result, (x, *added), (weight, *bias) = tile.empty(), map(_deep, tile.inputs), tile.wholes
        options = self._options(tile)
        options["add"] = added[0] if added else None
        convolve = direct.conv_input_grad if self.transposed else direct.conv
        convolve(x, _deep(weight), *bias, out=_deep(result), **options)
        return result

    def pull_linear(self, tile: Tile, grad: Tensor, of_x: bool, of_weight: bool) -> Gradients:
        grads: Gradients = [None, None]
        x, weight, options = tile.inputs[0], tile.wholes[0], self._options(tile)
        if of_weight:
            fine, coarse = map(_deep, (grad, x) if self.transposed else (x, grad))
            found = direct.conv_weight_grad(fine, coarse, _deep(weight).shape, **options)
            grads[1] = found.view(weight.shape)
        if of_x:
            grads[0] = result = tile.buffers.take(x.shape, x.dtype)
            convolve = direct.conv if self.transposed else direct.conv_input_grad
            convolve(_deep(grad), _deep(weight), out=_deep(result), **options)
        return grads


def _deep(x: Tensor) -> Tensor:
    return x if x.ndim == 5 else x.unsqueeze(2)


def direct_wins(x: Value, weight: Value, windows: Sequence[Window], groups: int) -> bool:
    flat = (1,) * (3 - x.axes)
    return direct.wins(
        (*x.leading, *flat, *x.spatial),
        (*weight.leading, *flat, *weight.spatial),
        (*flat, *(window.stride for window in windows)),
        (*flat, *(window.dilation for window in windows)),
        groups,
        x.dtype,
    )
