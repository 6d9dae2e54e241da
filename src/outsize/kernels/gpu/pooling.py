from collections.abc import Sequence

from torch import Tensor

from outsize.kernels.gpu.operands import Bags, Lookup


def pool(lookups: Sequence[Lookup]) -> None:
    """Reduce each bag's rows to one, in float32 and in order. An empty bag gives zeros."""
    raise NotImplementedError


def weight_gradient(table: Tensor, bags: Bags, gradient: Tensor) -> Tensor:
    """Return, for each id, the dot product of its row and its bag's float32 gradient."""
    raise NotImplementedError
