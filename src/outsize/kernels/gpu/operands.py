"""The operands of the GPU kernels, and how a kernel finds their bags."""

from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from outsize.kernels.gpu.launching import address, fields, jit

# What the GPU kernels take. Each record stands for one in `kernels.jobs`, but holds tensors.
#
# All the tensors of one call lie on one device. They are contiguous unless a field says otherwise.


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

    rule: str  # as in `kernels.catalog`, or "assign" to set rows to their gradients
    table: Tensor
    gradients: Sequence[Gradient]
    seed: int  # of stochastic rounding
    state: Sequence[Tensor]  # float32
    numbers: Sequence[float]  # rate, decay, shrink, first_beta, second_beta, epsilon
    numbering: tuple[int, int] = (0, 1)  # the id of the first row, and the step to the next


# Find a bag's ids and an id's bag, in a job that starts with `bag_words`.
#
# Bad offsets leave bounds that lie within the ids but need not ascend. Results are then
# meaningless, but stay within range.

BAG_WORDS = 8
ROWS, SIZE, BAGS, _HALVINGS, BOUNDS, LENGTH, WEIGHTS, MEAN = fields(BAG_WORDS)


def bag_words(bags: Bags) -> tuple[int, ...]:
    _, rows, size, count, bounds, length, weights, mean = bags
    return rows, size, count, count.bit_length(), bounds, length, address(weights), mean


@jit
def bag_spans(job: tl.tensor, bags: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each bag's first position and length. Bags past the last are empty."""
    exists = bags < tl.load(job + BAGS)
    if tl.load(job + BOUNDS) != 0:
        bounds = tl.load(job + BOUNDS).to(tl.pointer_type(tl.int64)) + bags
        starts = tl.load(bounds, exists, other=0)
        lengths = tl.load(bounds + 1, exists, other=0) - starts
    else:
        starts = bags * tl.load(job + LENGTH)
        lengths = tl.where(exists, tl.load(job + LENGTH), 0)
    return starts, lengths


@jit
def rows_and_bags(job: tl.tensor, positions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the row and the bag at each position. The row is negative where there is no bag."""
    count = tl.load(job + BAGS)
    if tl.load(job + BOUNDS) != 0:
        bounds = tl.load(job + BOUNDS).to(tl.pointer_type(tl.int64))
        end = tl.where(count > 0, tl.load(bounds + count), 0)
        bags = positions * 0
        for _ in range(tl.load(job + _HALVINGS)):  # The bag is one of the `count` from `bags` on.
            half = count >> 1
            bags = tl.where(tl.load(bounds + bags + half) <= positions, bags + half, bags)
            count -= half
    else:
        end = count * tl.load(job + LENGTH)
        bags = positions // tl.maximum(tl.load(job + LENGTH), 1)
    rows = tl.load(job + ROWS).to(tl.pointer_type(tl.int64))
    return tl.load(rows + positions, positions < end, other=-1), bags
