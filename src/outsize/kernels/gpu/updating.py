from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.kernels.gpu.operands import Gradient, Step


def update(steps: Sequence[Step]) -> None:
    """Sum each distinct row's gradients and apply a rule. No two steps may share a table."""
    raise NotImplementedError


def coalesce(
    gradients: Sequence[Gradient], limit: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the distinct rows below `limit`, ascending, and their summed float32 gradients."""
    raise NotImplementedError
