"""What the GPU kernels take. Each record stands for one in `kernels.jobs`, but holds tensors.

All the tensors of one call lie on one device. They are contiguous unless a field says otherwise.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Bags(NamedTuple):
    """Where the resolved ids of one lookup lie. Addresses save making a view for each table."""

    memory: Tensor  # int64; holds what `rows` and `bounds` point to
    rows: int  # the address of one row for each id; negative ones are skipped
    size: int  # the number of ids
    bags: int
    bounds: int = 0  # the address of `bags + 1` bounds; without them, each bag has `length` rows
    length: int = 1
    weights: Tensor | None = None  # float32, one for each id
    mean: bool = False


class Ids(NamedTuple):
    """A user's int32 or int64 ids and offsets, with any strides, and where to copy them."""

    ids: Tensor
    offsets: Tensor | None  # `bags` of them, or one more if the last bag's end is given
    limit: int  # the table's number of rows
    padding: int | None  # the id that becomes `PADDING`
    into: Bags


class Lookup(NamedTuple):
    table: Tensor
    bags: Bags
    pooled: Tensor  # written: one row for each bag, of the table's dtype
    is_max: bool = False
    winners: Tensor | None = None  # written: int32, each maximum's place in its bag, or -1


class Gradient(NamedTuple):
    """The gradient of one lookup."""

    bags: Bags
    values: Tensor  # float32, one row for each bag; the rows may have any stride
    factor: float = 1.0


class Step(NamedTuple):
    """One table's update."""

    rule: str  # as in `kernels.catalog`
    table: Tensor
    gradients: Sequence[Gradient]
    seed: int  # of stochastic rounding
    state: Sequence[Tensor]  # float32; for "assign", one byte for each row, or nothing
    numbers: Sequence[float]  # rate, decay, shrink, first_beta, second_beta, epsilon
    numbering: tuple[int, int] = (0, 1)  # the id of the first row, and the step to the next
