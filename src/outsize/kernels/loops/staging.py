"""Copy bricks of a volume to and from a thread's scratch memory.

Staged rows are dense, padded with zeros and free of strides, so the inner loops know no borders.
"""

from typing import Any

from numpy import float32, int64

from outsize.kernels.jobs import Bricks, View, Window
from outsize.kernels.loops.intrinsics import (
    Layout,
    even_lanes,
    jit,
    load,
    load_lanes,
    pointer_to,
    splat,
    store,
    store_lanes,
)


@jit
def locate(bricks: Bricks, number: int) -> tuple[int, int, int, int, int]:
    """Return a brick's sample, group, and first plane, row and column."""
    x, number = number % bricks.across, number // bricks.across
    y, number = number % bricks.down, number // bricks.down
    z, number = number % bricks.deep, number // bricks.deep
    sample, group = number // bricks.groups, number % bricks.groups
    return sample, group, z * bricks.planes, y * bricks.rows, x * bricks.columns


@jit
def point_at_taps(table: int, taps: Any, count: int, ring: int, window: Window, z: int) -> None:
    """Turn (plane, offset) pairs into addresses in the ring as it is for the results' plane `z`."""
    addresses, turn = pointer_to(int64, table), z * window.step_z % window.planes
    for tap in range(count):
        slot = turn + taps[2 * tap]
        slot -= window.planes if slot >= window.planes else 0
        addresses[tap] = ring + slot * window.plane_bytes + taps[2 * tap + 1]


def row_reader(vector: Layout) -> Any:
    lanes = vector.lanes

    @jit
    def read_row(target: int, size: int, source: int, step: int, start: int, stop: int) -> None:
        """Take elements `start` to `stop` from `source`; the rest of `size`, rounded up, is 0."""
        if step == 4:
            for at in range(0, size, lanes):
                if start <= at and at + lanes <= stop:
                    value = load(vector, source, 0, at)
                else:
                    value = load_lanes(vector, source + 4 * at, start - at, stop - at)
                store(vector, target, 0, at, value)
        elif step == 8:
            for at in range(0, size, lanes):
                low, high = 2 * (start - at), 2 * (stop - at) - 1
                first = load_lanes(vector, source + 8 * at, low, high)
                second = load_lanes(vector, source + 8 * at + 4 * lanes, low - lanes, high - lanes)
                store(vector, target, 0, at, even_lanes(first, second))
        else:
            for at in range(0, size, lanes):
                store(vector, target, 0, at, splat(vector, 0.0))
            for at in range(start, stop):
                pointer_to(float32, target)[at] = pointer_to(float32, source + at * step)[0]

    return read_row


def ring_filler(vector: Layout) -> Any:
    read_row = row_reader(vector)

    @jit
    def fill_ring(
        ring: int,
        view: View,
        window: Window,
        origin: int,
        corner: tuple[int, int, int],
        rows: int,
        fresh: bool,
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
                start = max(-(left // step), 0)
                stop = min(-((left - view.width) // step), pitch) if 0 <= depth < view.depth else 0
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
                            stop if 0 <= height < view.height else 0,
                        )
                    layer += window.layer_bytes

    return fill_ring


def row_writer(vector: Layout) -> Any:
    lanes = vector.lanes

    @jit
    def write_row(
        target: int, step: int, size: int, source: int, bias: float, add: int, add_step: int
    ) -> None:
        """Write `source + bias + add`. `add` may be 0 for none, or the target itself."""
        if step == 4 and (add == 0 or add_step == 4):
            whole = size - size % lanes
            for at in range(0, whole, lanes):
                value = load(vector, source, 0, at) + bias
                store(vector, target, 0, at, value + load(vector, add, 0, at) if add else value)
            if whole < size:
                value = load(vector, source, 0, whole) + bias
                if add:
                    value = value + load_lanes(vector, add + 4 * whole, 0, size - whole)
                store_lanes(target + 4 * whole, size - whole, value)
        else:
            for at in range(size):
                one = pointer_to(float32, source)[at] + bias
                if add:
                    one += pointer_to(float32, add + at * add_step)[0]
                pointer_to(float32, target + at * step)[0] = one

    return write_row
