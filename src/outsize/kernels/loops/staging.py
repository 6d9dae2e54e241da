"""Move bricks of a volume through a thread's scratch memory, with their rows prefetched."""

from typing import Any, NamedTuple

from numpy import float32, int64

from outsize.kernels.jobs import CHANNEL_BYTES, Bricks, View, Window
from outsize.kernels.loops.intrinsics import (
    Layout,
    activated,
    every_other,
    interleave,
    jit,
    load,
    pointer_to,
    prefetch,
    rolled,
    splat,
    store,
)

# Copy bricks of a volume to and from a thread's scratch memory.
#
# Staged rows are dense, padded with zeros and free of strides, so the inner loops know no borders.
# A row's last vector overlaps the one before it: masked loads stall when they reach past the data.

Corner = tuple[int, int, int]
Factors = tuple[float, float, float, float]


@jit
def locate(bricks: Bricks, number: int) -> tuple[int, int, int, int, int]:
    """Return a brick's sample, group, and first plane, row and column."""
    x, number = number % bricks.across, number // bricks.across
    y, number = number % bricks.down, number // bricks.down
    z, number = number % bricks.deep, number // bricks.deep
    sample, group = number // bricks.groups, number % bricks.groups
    return sample, group, z * bricks.planes, y * bricks.rows, x * bricks.columns


@jit
def entry_of(view: View, sample: int, channel: int) -> int:
    return view.table + sample * view.sample + channel * CHANNEL_BYTES


@jit
def address_in(entry: int, z: int, y: int, x: int) -> tuple[int, int, int]:
    """Return the address of a channel's voxel, and the strides of its rows and columns."""
    words = pointer_to(int64, entry)
    return words[0] + z * words[1] + y * words[2] + x * words[3], words[2], words[3]


@jit
def factors_of(entry: int) -> Factors:
    floats = pointer_to(float32, entry + 32)
    return floats[0], floats[1], floats[2], floats[3]


@jit
def clear(start: int, stop: int) -> None:
    """What another job left in scratch memory may look like denormal floats, which are slow."""
    for at in range((stop - start) >> 3):
        pointer_to(int64, start)[at] = 0


@jit
def point_at_taps(table: int, taps: Any, count: int, ring: int, window: Window, z: int) -> None:
    """Turn (plane, offset) pairs into addresses in the ring as it is for the results' plane `z`."""
    addresses, turn = pointer_to(int64, table), z * window.step_z % window.planes
    for tap in range(count):
        rolled()
        slot = turn + taps[2 * tap]
        slot -= window.planes if slot >= window.planes else 0
        addresses[tap] = ring + slot * window.plane_bytes + taps[2 * tap + 1]


def row_reader(vector: Layout) -> Any:
    lanes, single = vector.lanes, Layout("float32", 1, vector.lanes)

    @jit
    def read_row(
        target: int, size: int, source: int, step: int, start: int, stop: int, factors: Factors
    ) -> None:
        """Take elements `start` to `stop` from `source`, and zero the rest of `size`.

        Less than a vector after the row may be zeroed too.
        """
        at, last = start, stop - lanes
        for head in range(0, start, lanes):
            rolled()
            store(vector, target, 0, head, splat(vector, 0.0))
        if step == 4 and start <= last:
            while at < stop:
                rolled()
                own = min(at, last)
                store(vector, target, 0, own, activated(load(vector, source, 0, own), factors))
                at += lanes
        elif step == 8 and start <= last:
            while at < stop:
                rolled()
                own = min(at, last)
                first = load(vector, source, 0, 2 * own)
                second = load(vector, source, 0, 2 * own + lanes - 1)
                store(vector, target, 0, own, activated(every_other(first, second), factors))
                at += lanes
        else:
            while at < stop:
                rolled()
                value = load(single, source + at * step, 0, 0)
                store(single, target, 0, at, activated(value, factors))
                at += 1
        for tail in range(stop, size, lanes):
            rolled()
            store(vector, target, 0, tail, splat(vector, 0.0))

    return read_row


def ring_filler(vector: Layout) -> Any:
    read_row = row_reader(vector)

    @jit
    def fill_ring(
        ring: int, view: View, window: Window, origin: int, corner: Corner, rows: int, fresh: bool
    ) -> None:
        """Stage what `rows` rows of results at `corner` need, and the plane before did not."""
        z, y, x = corner
        pitch, step = window.pitch, window.step_x
        for plane in range(0 if fresh else max(window.planes - window.step_z, 0), window.planes):
            layer = ring + (z * window.step_z + plane) % window.planes * window.plane_bytes
            depth = z * window.step_z + plane + window.start_z
            for phase in range(window.phases_y * window.phases_x):
                top = y * window.step_y + window.start_y + phase // window.phases_x
                left = x * step + window.start_x + phase % window.phases_x
                stop = max(min(-((left - view.width) // step), window.columns), 0)
                start = min(max(-(left // step), 0), stop)
                for channel in range(window.channels):
                    entry = origin + channel * CHANNEL_BYTES
                    source, down, across = address_in(entry, depth, top, left)
                    factors = factors_of(entry)
                    for row in range(rows + window.halo):
                        height = top + row * window.step_y
                        inside = (0 <= height < view.height) & (0 <= depth < view.depth)
                        end = stop if inside else start
                        line = layer + 4 * row * pitch
                        read_row(line, pitch, source, step * across, start, end, factors)
                        source += window.step_y * down
                    layer += window.layer_bytes

    return fill_ring


def row_writer(vector: Layout) -> Any:
    lanes, single = vector.lanes, Layout("float32", 1, vector.lanes)

    @jit
    def write_row(
        target: tuple[int, int],
        add: tuple[int, int],
        factors: Factors,
        source: int,
        ways: int,
        gap: int,
        size: int,
        bias: float,
    ) -> None:
        """Write `bias + add + results`, where the results interleave `ways` rows `gap` bytes apart.

        `target` and `add` are an address and a step. `add` may be 0 for none, or the target itself.
        """
        (out, step), (other, other_step) = target, add
        at = 0
        if (step == 4) & (other_step == 4) & (ways <= 2):
            # The last vector may overlap the one before, unless that has changed `add`.
            last = size - lanes
            stop = size if (other != out) & (last >= 0) & (last & (ways - 1) == 0) else last + 1
            while at < stop:
                rolled()
                own = min(at, last)
                if ways == 1:
                    value = load(vector, source, 0, own)
                else:
                    evens = load(vector, source, 0, own >> 1)
                    value = interleave(evens, load(vector, source + gap, 0, own >> 1))
                value = value + bias
                if other:
                    value = value + activated(load(vector, other, 0, own), factors)
                store(vector, out, 0, own, value)
                at += lanes
        way, place = 0, at >> 1 if ways == 2 else at
        while at < size:
            rolled()
            one = load(single, source + way * gap, 0, place) + bias
            if other:
                one = one + activated(load(single, other + at * other_step, 0, 0), factors)
            store(single, out + at * step, 0, 0, one)
            at, way = at + 1, way + 1
            if way == ways:
                way, place = 0, place + 1

    return write_row


# Prefetch the rows that will be copied next, a few at a time between blocks of arithmetic.
#
# Otherwise the processor would take turns at waiting for memory and at multiplying.


class Rows(NamedTuple):
    """`height` rows of `size` bytes in each of `planes` planes of `channels` channels."""

    entry: int  # of the first channel
    z: int
    y: int
    x: int
    step: int  # from one row to the next
    channels: int
    planes: int
    height: int
    size: int
    each: int  # rows per turn


@jit
def rows_of(
    entry: int, corner: Corner, extent: tuple[int, int, int, int], step: int, turns: int
) -> Rows:
    """Spread a box of (channels, planes, rows `step` apart, columns) over `turns` fetches."""
    channels, planes, rows, columns = extent
    wanted = (planes > 0) & (rows > 0) & (columns > 0)
    each = -(-channels * planes * rows // turns) if wanted else 0
    z, y, x = corner
    return Rows(entry, z, y, x, step, channels, planes, rows, 4 * columns, each)


@jit
def rows_ahead(
    view: View, window: Window, origin: int, corner: tuple[int, int, int], rows: int, turns: int
) -> Rows:
    """Return what `fill_ring` will read for the plane after the one at `corner`."""
    z, y, x = corner
    back = (z + 1) * window.step_z + window.start_z + window.planes
    front = max(back - min(window.step_z, window.planes), 0)
    top, left = y * window.step_y + window.start_y, x * window.step_x + window.start_x
    bottom = min(top + (rows + window.halo) * window.step_y, view.height)
    right = min(left + window.columns * window.step_x, view.width)
    top, left = max(top, 0), max(left, 0)
    extent = window.channels, min(back, view.depth) - front, bottom - top, right - left
    ahead: Rows = rows_of(origin, (front, top, left), extent, 1, turns)
    return ahead


@jit
def fetch(rows: Rows, cursor: tuple[int, int, int]) -> tuple[int, int, int]:
    """Take one turn from (channel, plane, row), and return where the next one starts."""
    channel, plane, row = cursor
    for _ in range(rows.each):
        if channel >= rows.channels:
            break
        entry = rows.entry + channel * CHANNEL_BYTES
        at, _, across = address_in(entry, rows.z + plane, rows.y + row * rows.step, rows.x)
        stop = at + rows.size if across == 4 else 0
        at &= -64
        while at < stop:
            rolled()
            prefetch(at)
            at += 64
        row += 1
        if row == rows.height:
            row, plane = 0, plane + 1
            if plane == rows.planes:
                plane, channel = 0, channel + 1
    return channel, plane, row
