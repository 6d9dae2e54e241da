"""Find a lookup's distinct ids, and group them by the worker that holds their rows."""

from typing import Any

from numpy import int64

from outsize.kernels.jobs import BAD_ID, KEY_SCRAMBLER, Route
from outsize.kernels.loops.intrinsics import address_of, jit, pointer_to
from outsize.kernels.loops.noise import mix


@jit
def _owner(job: Route, key: int) -> Any:
    if job.limit >= 0:
        return key % job.workers
    return (((key * KEY_SCRAMBLER >> 32) & 0xFFFFFFFF) * job.workers) >> 32


@jit
def route(job: Route, part: int, parts: int) -> int:
    seen = job.scratch
    places = pointer_to(int64, address_of(seen) + 8 * job.size)
    buckets = pointer_to(int64, address_of(places) + 8 * job.size)
    mask = job.capacity - 1
    for bucket in range(job.capacity):
        buckets[bucket] = -1

    count = 0
    for position in range(job.size):
        key = job.ids[position]
        if job.limit >= 0 and not 0 <= key < job.limit:
            return BAD_ID
        bucket = mix(key) & mask
        while buckets[bucket] >= 0 and seen[buckets[bucket]] != key:
            bucket = (bucket + 1) & mask
        if buckets[bucket] < 0:
            buckets[bucket], seen[count] = count, key
            count += 1
        job.slots[position] = buckets[bucket]

    # A counting sort: `ends[w]` is w's number of ids, then their start, and ends as their end.
    for worker in range(job.workers):
        job.ends[worker] = 0
    for number in range(count):
        places[number] = _owner(job, seen[number])
        job.ends[places[number]] += 1
    start = 0
    for worker in range(job.workers):
        job.ends[worker], start = start, start + job.ends[worker]
    for number in range(count):
        worker = places[number]
        places[number] = job.ends[worker]
        job.ends[worker] += 1
        job.distinct[places[number]] = seen[number]
    for position in range(job.size):
        job.slots[position] = places[job.slots[position]]
    return 0
