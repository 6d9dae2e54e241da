"""Run a small model from its first input to its last output, for a block of rows at a time.

Every number that the model computes for a row has a slot, which holds it for all the rows of the
block, across the lanes. Sums go term by term, so a row's bits do not depend on the other rows or
on the number of threads. The exception is a large layer for a few rows, which would waste most of
the lanes. `jobs.Step` describes the steps.
"""

from typing import Any, NamedTuple

from numpy import float32, int8, int32, int64, uint8, uint16

from outsize.kernels.jobs import PART_WORDS, STEP_WORDS, Step, Tape
from outsize.kernels.loops.ids import probe
from outsize.kernels.loops.intrinsics import (
    Layout,
    address_of,
    call_on_float,
    fma,
    from_bits,
    jit,
    load,
    pointer_to,
    prefetch,
    read_unaligned,
    rolled,
    splat,
    store,
    sum_lanes,
    where_less,
)
from outsize.kernels.loops.noise import mix
from outsize.kernels.loops.shares import share
from outsize.kernels.target import Target

_LOAD, _SAVE, _ADD, _SUB, _MUL, _DIV, _CHOOSE, _CALL, _DOT, _DENSE, _POOL = map(int, Step)
_BLOCK_BITS = 16  # of the blocks in which a bundle's files are verified
_NONE, _UNFIT = -1, -2


class _Index(NamedTuple):
    pairs: Any
    capacity: int


@jit
def _is_unseen(flags: int, start: int, first: int, last: int) -> bool:
    """Whether either of two bytes of a matrix lies in a block that is yet to be verified."""
    unseen = pointer_to(uint8, flags)
    return flags != 0 and bool(
        unseen[(start + first) >> _BLOCK_BITS] | unseen[(start + last) >> _BLOCK_BITS]
    )


@jit
def _find(parts: int, count: int, key: int) -> Any:
    """The address of a key's row, in the newest part that has it."""
    for number in range(count):
        part = pointer_to(int64, parts + 8 * PART_WORDS * number)
        pairs, capacity, rows, row = pointer_to(int64, part[0]), part[1], part[2], key
        if capacity:
            home, at = 2 * (mix(key) & (capacity - 1)), probe(_Index(pairs, capacity), key)
            end = at if at >= home else 2 * capacity - 2
            if _is_unseen(part[7], part[8], 8 * home, 8 * end + 15):
                return _UNFIT
            if pairs[at] != key or pairs[at + 1] == 0:
                continue
            row = pairs[at + 1] - 1
            if row >= rows:
                return _NONE
        if not 0 <= row < rows or _is_unseen(
            part[5], part[6], row * part[4], (row + 1) * part[4] - 1
        ):
            return _UNFIT
        return part[3] + row * part[4]
    return _NONE


@jit
def _number(address: int, item_bytes: int, width: int, column: int) -> Any:
    if item_bytes == 4:
        return pointer_to(float32, address)[column]
    if item_bytes == 2:
        return from_bits(int32(pointer_to(uint16, address)[column]) << 16)
    return float32(pointer_to(int8, address)[column]) * read_unaligned(float32, address + width)


@jit
def _pool(job: Tape, step: Any, work: Any, lanes: int, first: int, count: int) -> int:
    width, into, columns = step[1], pointer_to(int32, step[2]), pointer_to(int32, step[3])
    ids, length = pointer_to(int64, job.arrays[2 * step[5]]), job.arrays[2 * step[5] + 1]
    parts, has_offsets = step[7], step[6] >= 0
    base = pointer_to(int64, parts + 8 * PART_WORDS * (step[8] - 1))
    for lane in range(count if base[1] and not has_offsets else 0):
        key = ids[(first + lane) * length + columns[0]]
        prefetch(base[0] + 16 * (mix(key) & (base[1] - 1)))
    for lane in range(count):
        start, stop, members = 0, step[4], 0
        if has_offsets:
            offsets, at = pointer_to(int64, job.arrays[2 * step[6]]), first + lane
            start = offsets[at]
            stop = offsets[at + 1] if at + 1 < job.arrays[2 * step[6] + 1] else length
            if not 0 <= start <= stop <= length or (at == 0 and start != 0):
                return 1
        for position in range(start, stop):
            key = ids[position if has_offsets else (first + lane) * length + columns[position]]
            if step[10] and key == step[11]:
                continue
            row = _find(parts, step[8], key)
            if row == _UNFIT:
                return 1
            members += row != _NONE
            for column in range(0 if row == _NONE else width):
                rolled()
                work[into[column] * lanes + lane] += _number(row, base[9], width, column)
        for column in range(width if step[9] and members > 1 else 0):
            rolled()
            work[into[column] * lanes + lane] /= float32(members)
    return 0


@jit
def _three(first: int, count: int) -> Any:
    """Past the last, that comes again."""
    return min(first, count - 1), min(first + 1, count - 1), min(first + 2, count - 1)


def tape_narrow(target: Target) -> Any:
    return _tape(target, target.lanes)


def tape_wide(target: Target) -> Any:
    return _tape(target, 2 * target.lanes)


def _tape(target: Target, lanes: int) -> Any:
    side, is_narrow = target.lanes, lanes == target.lanes  # A slot is one `vector`, or two.
    has_room = target.registers == 32  # for the sums of four rows by six results
    layout, vector = Layout("float32", lanes, side), Layout("float32", side, side)

    @jit
    def read(job: Tape, space: int, slot: int) -> Any:
        if slot < 0:
            return splat(layout, job.constants[-1 - slot])
        return load(layout, space, slot, 0)

    @jit
    def dense(job: Tape, step: Any, space: int) -> None:
        """Six outputs at a time. Past the last, that is computed again."""
        count, into, terms = step[1], pointer_to(int32, step[2]), pointer_to(int32, step[3])
        weights, across, along = pointer_to(float32, step[5]), step[6], step[7]
        for first in range(0, count, 6):
            last = count - 1
            i, j, k = first, min(first + 1, last), min(first + 2, last)
            m, n, p = min(first + 3, last), min(first + 4, last), min(first + 5, last)
            a = b = c = d = e = f = splat(layout, 0.0)
            for term in range(step[4]):
                x, at = load(layout, space, terms[term], 0), term * along
                prefetch(step[5] + 4 * (first + 6) * across + 24 * term)
                a = fma(weights[i * across + at], x, a)
                b = fma(weights[j * across + at], x, b)
                c = fma(weights[k * across + at], x, c)
                d = fma(weights[m * across + at], x, d)
                e = fma(weights[n * across + at], x, e)
                f = fma(weights[p * across + at], x, f)
            store(layout, space, into[i], 0, a)
            store(layout, space, into[j], 0, b)
            store(layout, space, into[k], 0, c)
            store(layout, space, into[m], 0, d)
            store(layout, space, into[n], 0, e)
            store(layout, space, into[p], 0, f)

    @jit
    def read_weights(matrix: int, stride: int, results: Any, block: int) -> Any:
        return (
            load(vector, matrix + stride * results[0], block, 0),
            load(vector, matrix + stride * results[1], block, 0),
            load(vector, matrix + stride * results[2], block, 0),
        )

    @jit
    def add_terms(weights: Any, x: Any, sums: Any) -> Any:
        """Three results' weights, by the terms of one row."""
        return fma(weights[0], x, sums[0]), fma(weights[1], x, sums[1]), fma(weights[2], x, sums[2])

    @jit
    def add_rows(weights: Any, space: int, at: int, is_one: bool, sums: Any) -> Any:
        first = add_terms(weights, load(vector, space, at, 0), sums[0])
        if is_one:
            return first, sums[1], sums[2], sums[3]
        return (
            first,
            add_terms(weights, load(vector, space, at + 1, 0), sums[1]),
            add_terms(weights, load(vector, space, at + 2, 0), sums[2]),
            add_terms(weights, load(vector, space, at + 3, 0), sums[3]),
        )

    @jit
    def put_sums(work: Any, slots: Any, row: int, sums: Any) -> None:
        work[slots[0] * lanes + row] = sum_lanes(sums[0])
        work[slots[1] * lanes + row] = sum_lanes(sums[1])
        work[slots[2] * lanes + row] = sum_lanes(sums[2])

    @jit
    def put_rows(work: Any, into: Any, results: Any, row: int, is_one: bool, sums: Any) -> None:
        slots = into[results[0]], into[results[1]], into[results[2]]
        put_sums(work, slots, row, sums[0])
        if not is_one:
            put_sums(work, slots, row + 1, sums[1])
            put_sums(work, slots, row + 2, sums[2])
            put_sums(work, slots, row + 3, sums[3])

    @jit
    def dense_along(job: Tape, step: Any, space: int, rows: int, shape: Any) -> None:
        """With the terms across the lanes. `shape` is 1 or 4 rows by 3 or 6 results at a time.

        The last slots hold the terms: for each four rows, blocks that have a vector for each.
        """
        count, into, terms = step[1], pointer_to(int32, step[2]), pointer_to(int32, step[3])
        blocks, work = step[4] // side, pointer_to(float32, space)
        matrix, stride = step[5], 4 * step[6]
        spare, passes = (job.slots - step[4]) * (lanes // side), (rows + 3) // 4
        (height, results), is_one = shape, shape[0] == 1
        for row in range(0, rows, 4):
            for term in range(step[4]):
                rolled()
                at = (spare + row * blocks + term // side * height) * side + term % side
                for each in range(height):
                    work[at + each * side] = work[terms[term] * lanes + row + each]
        three = splat(vector, 0.0), splat(vector, 0.0), splat(vector, 0.0)
        # The next weights arrive in thirds, evenly over all passes, while the arithmetic goes on.
        pace, third = 4 * side * (results // 3) // passes, results // 3 * stride
        for first in range(0, count, results):
            ours, more = _three(first, count), _three(first + 3, count)
            ahead = matrix + (first + results) * stride
            for row in range(0, rows, 4):
                a = b = three, three, three, three
                for block in range(blocks):
                    rolled()
                    for each in range(3):
                        prefetch(ahead + each * third)
                    ahead, at = ahead + pace, spare + row * blocks + height * block
                    weights = read_weights(matrix, stride, ours, block)
                    a = add_rows(weights, space, at, is_one, a)
                    if results == 6:
                        weights = read_weights(matrix, stride, more, block)
                        b = add_rows(weights, space, at, is_one, b)
                put_rows(work, into, ours, row, is_one, a)
                if results == 6:
                    put_rows(work, into, more, row, is_one, b)

    @jit
    def is_few(rows: int, terms: int) -> bool:
        """Whether `dense_along` is quicker. Adding up a result's lanes costs about eight blocks."""
        if not has_room:
            return is_narrow and rows <= max(side - 4, side // 2)
        return (rows + 3) // 4 * 4 * (terms // side + 8) < 2 * terms

    @jit
    def compute(job: Tape, step: Any, space: int) -> None:
        kind, into, terms = step[0], pointer_to(int32, step[2]), pointer_to(int32, step[3])
        for number in range(step[1]):
            rolled()
            at = number * step[4]
            a, b = read(job, space, terms[at]), read(job, space, terms[at + 1])
            if kind == _DOT:
                result = a * b
                for pair in range(at + 2, at + step[4], 2):
                    rolled()
                    result = fma(
                        read(job, space, terms[pair]), read(job, space, terms[pair + 1]), result
                    )
            elif kind == _CHOOSE:
                result = where_less(
                    a, b, read(job, space, terms[at + 2]), read(job, space, terms[at + 3])
                )
            elif kind == _MUL:
                result = a * b
            elif kind == _ADD:
                result = a + b
            elif kind == _SUB:
                result = a - b
            else:
                result = a / b
            store(layout, space, into[number], 0, result)

    @jit
    def by_lane(job: Tape, step: Any, work: Any, first: int, count: int) -> None:
        kind, into, terms = step[0], pointer_to(int32, step[2]), pointer_to(int32, step[3])
        array = pointer_to(float32, 0 if kind == _CALL else job.arrays[2 * step[5]])
        for number in range(step[1]):
            own, term = into[number], terms[number]
            for lane in range(count):
                rolled()
                if kind == _LOAD:
                    work[own * lanes + lane] = array[(first + lane) * step[6] + term]
                elif kind == _SAVE:
                    array[(first + lane) * step[1] + number] = work[term * lanes + lane]
                else:
                    work[own * lanes + lane] = call_on_float(step[5], work[term * lanes + lane])

    @jit
    def task(job: Tape, part: int, parts: int) -> int:
        space = job.space + 4 * lanes * job.slots * part
        work = pointer_to(float32, space)
        start, stop = share((job.rows + lanes - 1) // lanes, part, parts)
        for first in range(start * lanes, stop * lanes, lanes):
            count = min(lanes, job.rows - first)
            for number in range(job.length):
                step = pointer_to(int64, address_of(job.steps) + 8 * STEP_WORDS * number)
                kind = step[0]
                for own in range(step[1] if kind in (_LOAD, _CALL, _POOL) else 0):
                    rolled()
                    store(layout, space, pointer_to(int32, step[2])[own], 0, splat(layout, 0.0))
                if kind == _DENSE and step[8] and is_few(job.rows, step[4]):
                    if is_narrow and count == 1:
                        dense_along(job, step, space, 1, (1, 3))
                    elif not has_room or (is_narrow and count <= 4):
                        dense_along(job, step, space, count, (4, 3))
                    else:
                        dense_along(job, step, space, count, (4, 6))
                elif kind == _DENSE:
                    dense(job, step, space)
                elif kind == _POOL:
                    if _pool(job, step, work, lanes, first, count):
                        return 1
                elif kind in (_LOAD, _SAVE, _CALL):
                    by_lane(job, step, work, first, count)
                else:
                    compute(job, step, space)
        return 0

    return task
