"""Move bricks of a volume through a thread's scratch memory, with their rows prefetched."""

from typing import Any, NamedTuple

from numpy import float32, int64

from outsize.kernels.jobs import Bricks, View, Window
from outsize.kernels.loops.intrinsics import (
    Layout,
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


@jit
def locate(bricks: Bricks, number: int) -> tuple[int, int, int, int, int]:
    """Return a brick's sample, group, and first plane, row and column."""
    x, number = number % bricks.across, number // bricks.across
    y, number = number % bricks.down, number // bricks.down
    z, number = number % bricks.deep, number // bricks.deep
    sample, group = number // bricks.groups, number % bricks.groups
    return sample, group, z * bricks.planes, y * bricks.rows, x * bricks.columns


@jit
def address_in(view: View, sample: int, channel: int, corner: Corner) -> int:
    inside = corner[0] * view.plane + corner[1] * view.row + corner[2] * view.column
    return view.address + sample * view.sample + channel * view.channel + inside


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
    lanes = vector.lanes

    @jit
    def read_row(target: int, size: int, source: int, step: int, start: int, stop: int) -> None:
        """Take elements `start` to `stop` from `source`, and zero the rest of `size`.

        Less than a vector after the row may be zeroed too.
        """
        at, last = start, stop - lanes
        for head in range(0, start, lanes):
            rolled()
            store(vector, target, 0, head, splat(vector, 0.0))
        if step == 4 and start <= last:
            while at < last:
                rolled()
                store(vector, target, 0, at, load(vector, source, 0, at))
                at += lanes
            store(vector, target, 0, last, load(vector, source, 0, last))
        elif step == 8 and start <= last:
            while at < stop:
                rolled()
                own = min(at, last)
                first = load(vector, source, 0, 2 * own)
                second = load(vector, source, 0, 2 * own + lanes - 1)
                store(vector, target, 0, own, every_other(first, second))
                at += lanes
        else:
            while at < stop:
                rolled()
                pointer_to(float32, target)[at] = pointer_to(float32, source + at * step)[0]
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
                    source = origin + channel * view.channel + depth * view.plane
                    for row in range(rows + window.halo):
                        height = top + row * window.step_y
                        read_row(
                            layer + 4 * row * pitch,
                            pitch,
                            source + height * view.row + left * view.column,
                            step * view.column,
                            start,
                            stop
                            if 0 <= height < view.height and 0 <= depth < view.depth
                            else start,
                        )
                    layer += window.layer_bytes

    return fill_ring


def row_writer(vector: Layout) -> Any:
    lanes = vector.lanes

    @jit
    def write_row(
        target: tuple[int, int],
        add: tuple[int, int],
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
        at, dense = 0, step == 4 and (other == 0 or other_step == 4)
        if dense and ways == 1 and size >= lanes:
            last = size - lanes
            end = load(vector, source, 0, last) + bias
            end = end + load(vector, other, 0, last) if other else end
            while at < last:
                rolled()
                value = load(vector, source, 0, at) + bias
                store(vector, out, 0, at, value + load(vector, other, 0, at) if other else value)
                at += lanes
            store(vector, out, 0, last, end)
            return
        while dense and ways == 2 and at + lanes <= size:
            rolled()
            evens, odds = load(vector, source, 0, at >> 1), load(vector, source + gap, 0, at >> 1)
            value = interleave(evens, odds) + bias
            store(vector, out, 0, at, value + load(vector, other, 0, at) if other else value)
            at += lanes
        way, place = 0, at >> 1
        while at < size:
            rolled()
            one = pointer_to(float32, source + way * gap)[place] + bias
            if other:
                one += pointer_to(float32, other + at * other_step)[0]
            pointer_to(float32, out + at * step)[0] = one
            at, way = at + 1, way + 1
            if way == ways:
                way, place = 0, place + 1

    return write_row


# Prefetch the rows that will be copied next, a few at a time between blocks of arithmetic.
#
# Otherwise the processor would take turns at waiting for memory and at multiplying.


class Rows(NamedTuple):
    """`height` rows of `size` bytes in each of `planes` planes of `channels` channels."""

    address: int
    channel: int  # strides
    plane: int
    row: int
    channels: int
    planes: int
    height: int
    size: int
    each: int  # rows per turn


@jit
def rows_of(
    view: View, address: int, extent: tuple[int, int, int, int], step: int, turns: int
) -> Rows:
    """Spread a box of (channels, planes, rows `step` apart, columns) over `turns` fetches."""
    channels, planes, rows, columns = extent
    wanted = view.column == 4 and min(planes, rows, columns) > 0
    each = -(-channels * planes * rows // turns) if wanted else 0
    return Rows(
        address,
        view.channel,
        view.plane,
        step * view.row,
        channels,
        planes,
        rows,
        4 * columns,
        each,
    )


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
    address = origin + front * view.plane + top * view.row + left * view.column
    extent = window.channels, min(back, view.depth) - front, bottom - top, right - left
    ahead: Rows = rows_of(view, address, extent, 1, turns)
    return ahead


@jit
def fetch(rows: Rows, cursor: tuple[int, int, int]) -> tuple[int, int, int]:
    """Take one turn from (channel, plane, row), and return where the next one starts."""
    channel, plane, row = cursor
    for _ in range(rows.each):
        if channel >= rows.channels:
            break
        at = rows.address + channel * rows.channel + plane * rows.plane
        at += row * rows.row
        stop = at + rows.size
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
