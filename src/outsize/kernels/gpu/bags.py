"""Find a bag's ids and an id's bag, in a job that starts with `bag_words`.

Bad offsets leave bounds that lie within the ids but need not ascend. Results are then meaningless,
but stay within range.
"""

import triton.language as tl

from outsize.kernels.gpu.launching import address, fields, jit
from outsize.kernels.gpu.operands import Bags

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
