"""Dropout whose mask depends on a seed and the position, so any tile can draw its part again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.volumes.graph import Gradients, Operator, Tile, Value
from outsize.volumes.operators.calls import Call, Result, rule
from outsize.volumes.operators.local import Local
from outsize.volumes.operators.statistics import along_rows

_MULTIPLIERS = (0x7FEB352D, 0x2C1B3C6D)


class Dropout(Operator):
    """Each channel and each index along an axis has a random key. A voxel hashes their sum."""

    name, time_per_call = "dropout", 200_000

    def __init__(self, x: Value, rate: float, generator: torch.Generator) -> None:
        def keys(*shape: int) -> Tensor:
            return torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)

        self._channel_keys = keys(*x.leading, *[1] * x.axes)
        self._axis_keys = [keys(size) for size in x.spatial]
        self._threshold, self._gain = min(round(rate * 2**32), 2**32 - 1) - 2**31, _gain(rate)
        self.workspace = (0, 16 * self._channel_keys.numel() + 4)
        self.time_per_voxel = 3.0 * self._channel_keys.numel()

    def _drop(self, tile: Tile, x: Tensor, result: Tensor) -> Tensor:
        places = x.new_zeros((), dtype=torch.int32)
        for keys, (start, stop) in zip(self._axis_keys, tile.region, strict=True):
            places = places[..., None] + tile.near(keys[start:stop])
        bits, shifted = tile.buffers.like(x, torch.int32), tile.buffers.like(x, torch.int32)
        torch.add(tile.near(self._channel_keys), places, out=bits)
        for multiplier in _MULTIPLIERS:
            bits.bitwise_xor_(
                torch.bitwise_right_shift(bits, 15, out=shifted).bitwise_and_(0x1FFFF)
            )
            bits.mul_(multiplier)
        mask = torch.ge(bits, self._threshold, out=tile.buffers.like(x))
        return torch.mul(x, mask.mul_(self._gain), out=result)

    def run(self, tile: Tile) -> Tensor:
        return self._drop(tile, tile.inputs[0], tile.inputs[0] if tile.spare else tile.empty())

    def pull(self, tile: Tile, grad: Tensor, wanted: Sequence[bool]) -> Gradients:
        return [self._drop(tile, grad, tile.buffers.like(grad))]


def _gain(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout", also_whole=True)
def dropout(call: Call) -> Result:
    graph, x, rate = call.graph, call.x, call["p"]
    if not call["train"] or not rate:
        return x
    if "alpha" in call.name:
        call.refuse("has no rule for training")
    seed = graph.draw_seed()
    if call.name == "dropout" and x.volume:
        return graph.add(
            Dropout(x, rate, torch.Generator().manual_seed(seed)), x.shape, x.dtype, [x]
        )
    if x.volume:
        call.expect_layer(graph.axes)
    shape = x.shape if call.name == "dropout" else (*x.shape[:2], *[1] * (len(x.shape) - 2))

    def draw(device: torch.device) -> Tensor:
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed), device=device)
        return noise.ge(rate).to(x.dtype) * _gain(rate)

    if x.volume:
        mask = draw(HOST)
        op = Local("dropout", lambda t: t * along_rows(mask, t), views=False)
        return graph.add(op, x.shape, x.dtype, [x])
    return graph.compute("dropout", lambda t: t * draw(t.device), x)
