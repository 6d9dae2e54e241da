"""Cut a job into parts, and its ids into bags."""

from typing import Any

from numpy import float32

from outsize.kernels.loops.intrinsics import address_of, jit

# How many rows ahead of the one being read a loop prefetches.
AHEAD = 16


@jit
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """Return the range of `count` items that belongs to one part."""
    size = (count + parts - 1) // parts
    return min(part * size, count), min(part * size + size, count)


@jit
def key_of(job: Any, row: int) -> Any:
    """The id that a row's random numbers depend on, wherever the row is stored."""
    return job.keys[row] if address_of(job.keys) else job.first_key + job.key_step * row


@jit
def bag_start(job: Any, bag: int) -> Any:
    return job.bounds[bag] if address_of(job.bounds) else bag * job.length


@jit
def bag_scale(job: Any, start: int, stop: int) -> Any:
    """What the gradient of the bag between these positions is multiplied by."""
    if not job.mean:
        return job.factor
    members = 0
    for position in range(start, stop):
        members += job.rows[position] >= 0
    return job.factor / float32(members)
