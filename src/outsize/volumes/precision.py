"""Where `precision="bfloat16"` takes effect: by the processor, so that reruns keep their bits."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, get_args

import torch

from outsize.devices.choice import is_gpu
from outsize.errors import ArgumentError
from outsize.kernels.target import host

Precision = Literal["float32", "bfloat16"]

_LEAST_CHANNELS, _LEAST_TAPS = 32, 9


def checked(precision: object, name: str = "precision") -> Precision:
    """Torch's dtypes stand for their names."""
    for known in get_args(Precision):
        if precision in (known, getattr(torch, known)):
            found: Precision = known
            return found
    raise ArgumentError(f'{name} must be "float32" or "bfloat16", not {precision!r}.')


@functools.cache
def instructions() -> Literal["matrices", "vectors"] | None:
    """What this processor multiplies in bfloat16."""
    if not torch.backends.mkldnn.is_available():
        return None
    return "matrices" if host().has("amx-bf16") else "vectors" if host().has("avx512bf16") else None


def is_lowered(precision: Precision, device: torch.device) -> bool:
    return precision == "bfloat16" and not is_gpu(device) and instructions() is not None


def suits_bfloat16(weight_shape: Sequence[int], groups: int, by_winograd: bool) -> bool:
    """Whether a convolution has so many products that they outweigh converting its operands.

    Vectors of bfloat16 double the rate of products, which Winograd's algorithm does in float32.
    """
    return (
        min(weight_shape[0] // groups, weight_shape[1]) >= _LEAST_CHANNELS
        and math.prod(weight_shape[2:]) >= _LEAST_TAPS
        and (instructions() == "matrices" or not by_winograd)
    )
