"""A lookup's ids: resolve them to rows, index new keys, and route them to workers."""

from typing import Any

from numpy import int32, int64

from outsize.kernels.jobs import (
    ABSENT,
    BAD_ID,
    BAD_OFFSETS,
    KEY_SCRAMBLER,
    PADDING,
    SOME_ABSENT,
    Admit,
    Insert,
    Move,
    Place,
    Resolve,
    Route,
    Stamp,
)
from outsize.kernels.loops.intrinsics import address_of, jit, pointer_to, prefetch, read_unaligned
from outsize.kernels.loops.noise import mix
from outsize.kernels.loops.shares import AHEAD, share

# From a user's ids and offsets to rows and bounds that the other kernels can trust.
#
# A keyed table's index is an open-addressed array of (key, row + 1) pairs, probed linearly from
# `mix(key)`. A zero in place of the row marks a free pair, so no key is reserved.

_PROBES_AHEAD = 2 * AHEAD  # A probe is shorter work than a row.


@jit
def read_integer(address: int, size: int) -> Any:
    return read_unaligned(int64, address) if size == 8 else int64(read_unaligned(int32, address))


@jit
def _prefetch_home(job: Any, key: int) -> None:
    prefetch(address_of(job.pairs) + 16 * (mix(key) & (job.capacity - 1)))


@jit
def probe(job: Any, key: int) -> Any:
    """Return the place of the key's pair, or of the free pair where it belongs."""
    place = mix(key) & (job.capacity - 1)
    for _ in range(job.capacity):  # Bounded, since a damaged file may hold a full index.
        if job.pairs[2 * place] == key or job.pairs[2 * place + 1] == 0:
            break
        place = (place + 1) & (job.capacity - 1)
    return 2 * place


@jit
def copy_bounds(job: Any) -> int:
    previous = 0
    for bag in range(job.offset_count):
        bound = read_integer(job.offsets + bag * job.offset_stride, job.offset_bytes)
        if bound < previous or bound > job.size or (bag == 0 and bound != 0):
            return BAD_OFFSETS
        job.bounds[bag] = previous = bound
    if job.offset_count == job.bags:
        job.bounds[job.bags] = job.size if job.bags else 0
    return 0


@jit
def resolve(job: Resolve, part: int, parts: int) -> int:
    flags: int = copy_bounds(job) if part == 0 and address_of(job.bounds) else 0
    start, stop = share(job.size, part, parts)
    for position in range(start, stop):
        job.rows[position] = read_integer(job.ids + position * job.id_stride, job.id_bytes)
    keyed = address_of(job.pairs) != 0
    for position in range(start, stop):
        row = key = job.rows[position]
        if keyed:
            _prefetch_home(job, job.rows[min(position + _PROBES_AHEAD, stop - 1)])
            place = probe(job, key)
            row = job.pairs[place + 1] - 1 if job.pairs[place] == key else ABSENT
        if job.padded and key == job.padding:
            row = PADDING
        elif row < 0 or row >= job.limit:
            flags |= SOME_ABSENT if keyed else BAD_ID
            row = ABSENT
        job.rows[position] = row
    return flags


@jit
def insert(job: Insert, part: int, parts: int) -> int:
    used = job.used[0]
    every = address_of(job.rows) == 0
    for position in range(job.size):
        if every or job.rows[position] == ABSENT:
            _prefetch_home(job, job.ids[min(position + _PROBES_AHEAD, job.size - 1)])
            key = job.ids[position]
            place = probe(job, key)
            if job.pairs[place + 1] == 0:
                job.keys[used] = job.pairs[place] = key
                used += 1
                job.pairs[place + 1] = used
            if not every:
                job.rows[position] = job.pairs[place + 1] - 1
    job.used[0] = used
    return 0


@jit
def admit(job: Admit, part: int, parts: int) -> int:
    """Meanwhile, an id's row is its place among those that wait, counted down from `ABSENT`."""
    due = ahead = 0
    for position in range(job.size):
        if job.rows[position] == ABSENT:
            for _ in range(1 if ahead else AHEAD):  # It stays so many absent ids in front.
                while ahead < job.size and job.rows[ahead] != ABSENT:
                    ahead += 1
                _prefetch_home(job, job.ids[min(ahead, job.size - 1)])
                ahead += 1
            key = job.ids[position]
            home = probe(job, key)
            if job.pairs[home + 1] == 0:
                job.keys[job.used[0]] = job.pairs[home] = key
                job.used[0] += 1
                job.pairs[home + 1] = job.used[0]
            own = job.pairs[home + 1] - 1
            job.counts[own] += job.sightings[position] if address_of(job.sightings) else job.each
            job.seen[own], job.rows[position] = job.now, ABSENT - own
    for position in range(job.size):
        if job.rows[position] <= ABSENT and job.counts[ABSENT - job.rows[position]] < job.enough:
            job.rows[position] = PADDING
    for position in range(job.size):
        if job.rows[position] <= ABSENT:
            job.counts[ABSENT - job.rows[position]], job.rows[position] = 0, ABSENT
            due += 1
    return due


@jit
def stamp(job: Stamp, part: int, parts: int) -> int:
    start, stop = share(job.size, part, parts)
    for position in range(start, stop):
        prefetch(address_of(job.steps) + 4 * job.rows[min(position + _PROBES_AHEAD, stop - 1)])
        if job.rows[position] >= 0:
            job.steps[job.rows[position]] = job.now
    return 0


@jit
def move(job: Move, part: int, parts: int) -> int:
    start, stop = share(job.size, part, parts)
    for position in range(start, stop):
        ahead = job.targets[min(position + AHEAD // 2, stop - 1)] * job.row_bytes
        for line in range(0, job.row_bytes, 64):
            prefetch(address_of(job.data) + ahead + line)
        source = job.sources[position] * job.row_bytes
        target = job.targets[position] * job.row_bytes
        for byte in range(job.row_bytes):
            job.data[target + byte] = job.data[source + byte]
    return 0


@jit
def place(job: Place, part: int, parts: int) -> int:
    for position in range(job.size):
        _prefetch_home(job, job.ids[min(position + _PROBES_AHEAD, job.size - 1)])
        home = probe(job, job.ids[position])
        job.pairs[home], job.pairs[home + 1] = job.ids[position], job.rows[position] + 1
    return 0


@jit
def erase(job: Place, part: int, parts: int) -> int:
    """Take keys out. Each later pair of the run moves back into the gap, if it may lie there."""
    mask = job.capacity - 1
    for position in range(job.size):
        _prefetch_home(job, job.ids[min(position + _PROBES_AHEAD, job.size - 1)])
        gap = slot = probe(job, job.ids[position]) // 2
        for _ in range(job.capacity if job.pairs[2 * gap + 1] else 0):
            slot = (slot + 1) & mask
            key, row = job.pairs[2 * slot], job.pairs[2 * slot + 1]
            if row == 0:
                break
            if (slot - (mix(key) & mask)) & mask >= (slot - gap) & mask:
                job.pairs[2 * gap], job.pairs[2 * gap + 1] = key, row
                gap = slot
        job.pairs[2 * gap] = job.pairs[2 * gap + 1] = 0
    return 0


# Find a lookup's distinct ids, and group them by the worker that holds their rows.


@jit
def owner_of(job: Any, key: int) -> Any:
    if job.limit >= 0:
        mask = job.workers - 1
        return key % job.workers if job.workers & mask else key & mask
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
        places[number] = owner_of(job, seen[number])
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
