"""Split a lookup in a sharded table into an order for each owner, and its gradient likewise."""

from typing import Any

from numpy import float32, int64

from outsize.kernels.jobs import BAD_ID, BAD_OFFSETS, PADDING, SUMMED, UNTOUCHED, Order, Spread
from outsize.kernels.loops.ids import copy_bounds, owner_of, read_integer
from outsize.kernels.loops.intrinsics import (
    Layout,
    address_of,
    fma,
    jit,
    load,
    pointer_to,
    prefetch,
    splat,
    store,
)
from outsize.kernels.loops.noise import mix
from outsize.kernels.loops.shares import AHEAD, bag_scale, bag_start, share


@jit
def most_rows(ids: int, sums: int, width: int, item_bytes: int, weighted: bool) -> int:
    """Up to how many distinct rows take no more bytes in a step than this many ids and sums.

    Ids, bounds and weights travel twice, and rows, sums and their float32 gradients once.
    """
    by_sums = 2 * ids * (12 if weighted else 8) + sums * (16 + 8 * width)
    return by_sums // (16 + (item_bytes + 4) * width)


@jit
def _area(job: Order, start: int) -> Any:
    return pointer_to(int64, address_of(job.scratch) + 8 * start)


@jit
def _per_worker(job: Order, number: int, value: int) -> Any:
    words = _area(job, 3 * job.size + number * job.workers)
    for worker in range(job.workers):
        words[worker] = value
    return words


@jit
def _as_stored(job: Order, key: int) -> Any:
    return key >> job.shift if job.shift >= 0 else key // job.workers


@jit
def _count_sums(job: Order) -> Any:
    """Fill in the heads as for sums, and return how many rows would be as good."""
    sizes, sums, last = _per_worker(job, 0, 0), _per_worker(job, 1, 0), _per_worker(job, 2, -1)
    for bag in range(job.bags):
        for position in range(job.bounds[bag], job.bounds[bag + 1]):
            owner = job.slots[position]
            if owner >= 0:
                sizes[owner] += 1
                sums[owner] += last[owner] != bag
                last[owner] = bag
    weighted = address_of(job.weights) != 0
    all_ids = all_sums = 0
    for worker in range(job.workers):
        size, count = sizes[worker], sums[worker]
        words = size + count + 1 + weighted * ((size + 1) // 2)
        job.heads[3 * worker], job.heads[3 * worker + 1] = size, count
        job.heads[3 * worker + 2] = words if size else 0
        all_ids, all_sums = all_ids + size, all_sums + count
    return most_rows(all_ids, all_sums, job.width, job.item_bytes, weighted)


@jit
def _order_sums(job: Order) -> None:
    starts, slots, marks = _per_worker(job, 0, 0), _per_worker(job, 1, 0), _per_worker(job, 2, 0)
    filled, last = _per_worker(job, 3, 0), _per_worker(job, 4, -1)
    start = slot = 0
    for worker in range(job.workers):
        starts[worker], slots[worker], marks[worker] = start, slot, start + job.heads[3 * worker]
        start, slot = start + job.heads[3 * worker + 2], slot + job.heads[3 * worker + 1]
    weights = pointer_to(float32, address_of(job.orders))
    used = stop = 0
    for bag in range(job.bags):
        start, stop, members = stop, job.bounds[bag + 1], 0
        for position in range(start, stop):
            owner = job.slots[position]  # The new slots never overtake these.
            if owner >= 0:
                place = filled[owner]
                if last[owner] != bag:
                    last[owner], job.orders[marks[owner]], job.slots[used] = (
                        bag,
                        place,
                        slots[owner],
                    )
                    marks[owner] += 1
                    slots[owner] += 1
                    used += 1
                job.orders[starts[owner] + place] = _as_stored(job, job.scratch[position])
                if address_of(job.weights):
                    after = starts[owner] + job.heads[3 * owner] + job.heads[3 * owner + 1] + 1
                    weights[2 * after + place] = job.weights[position]
                filled[owner] = place + 1
                members += 1
        job.bounds[bag + 1] = used
        for slot in range(job.bounds[bag], used if address_of(job.shares) else 0):
            job.shares[slot] = float32(1) / float32(members)
    for worker in range(job.workers):
        if filled[worker]:
            job.orders[marks[worker]] = filled[worker]


@jit
def _order_rows(job: Order, most: int) -> bool:
    """Give up, with no result touched, on finding more than `most` distinct ids."""
    numbers, distinct = _area(job, job.size), _area(job, 2 * job.size)
    buckets, capacity = _area(job, 3 * job.size + 5 * job.workers), 2
    while capacity < 2 * most:
        capacity *= 2
    for bucket in range(capacity):
        buckets[bucket] = job.size
    # As in `grouping`, no branch asks whether an id is new: a free bucket stands for the next one.
    count = 0
    for position in range(job.size):
        if job.slots[position] >= 0:
            distinct[count] = key = job.scratch[position]
            bucket = mix(key) & (capacity - 1)
            found = min(buckets[bucket], count)
            while distinct[found] != key:
                bucket = (bucket + 1) & (capacity - 1)
                found = min(buckets[bucket], count)
            buckets[bucket] = numbers[position] = found
            count += found == count
            if count > most:
                return False

    cursors, start = _per_worker(job, 0, 0), 0
    for number in range(count):
        cursors[owner_of(job, distinct[number])] += 1
    for worker in range(job.workers):
        size = cursors[worker]
        job.heads[3 * worker], job.heads[3 * worker + 1], job.heads[3 * worker + 2] = size, 0, size
        cursors[worker], start = start, start + size
    for number in range(count):  # Each gives way to its slot.
        key = distinct[number]
        owner = owner_of(job, key)
        distinct[number] = slot = cursors[owner]
        job.orders[slot], cursors[owner] = _as_stored(job, key), slot + 1
    for position in range(job.size):
        if job.slots[position] >= 0:
            job.slots[position] = distinct[numbers[position]]
    return True


@jit
def order(job: Order, part: int, parts: int) -> int:
    if job.length >= 0:
        for bag in range(job.bags + 1):
            job.bounds[bag] = bag * job.length
    elif copy_bounds(job):
        return BAD_OFFSETS
    for position in range(job.size):
        key = read_integer(job.ids + position * job.id_stride, job.id_bytes)
        if job.limit >= 0 and not 0 <= key < job.limit:
            return BAD_ID
        job.scratch[position] = key
        job.slots[position] = PADDING if job.padded and key == job.padding else owner_of(job, key)
    most = job.size
    if job.may_sum and job.bags < job.size == job.bounds[job.bags]:
        most = min(most, _count_sums(job))
    if _order_rows(job, most):
        return 0
    _order_sums(job)
    return SUMMED


def spread(layout: Layout) -> Any:
    width, block = layout.width, layout.block

    @jit
    def task(job: Spread, part: int, parts: int) -> int:
        first, last = share(job.size, part, parts)
        start = 0
        for worker in range(job.workers):
            stop = start + job.targets[2 * worker + 1]
            for slot in range(max(start, first), min(stop, last)):
                job.places[slot] = job.targets[2 * worker] + 4 * width * (slot - start) + 1
            start = stop
        touched = 0
        for bag in range(job.bags):
            source = job.gradients + bag * job.row_bytes
            start, stop = bag_start(job, bag), bag_start(job, bag + 1)
            common = bag_scale(job, start, stop)
            for line in range(0, 4 * width, 64):
                prefetch(source + AHEAD // 2 * job.row_bytes + line)
            for position in range(start, stop):
                slot = job.rows[position]
                if first <= slot < last:
                    weight = job.weights[position] if address_of(job.weights) else float32(1)
                    is_new = job.places[slot] & 1
                    job.places[slot] = target = job.places[slot] - is_new
                    touched += is_new
                    for line in range(0, 4 * width, 64):  # New slots follow one another.
                        prefetch(target + AHEAD // 2 * 4 * width + line)
                    for column in range(0, width, block):
                        total = splat(layout, 0.0) if is_new else load(layout, target, 0, column)
                        total = fma(common * weight, load(layout, source, 0, column), total)
                        store(layout, target, 0, column, total)
        return UNTOUCHED if touched < last - first else 0

    return task
