"""Prefetch the rows that will be copied next, a few at a time between blocks of arithmetic.

Otherwise the processor would take turns at waiting for memory and at multiplying.
"""

from typing import NamedTuple

from outsize.kernels.jobs import View, Window
from outsize.kernels.loops.intrinsics import jit, prefetch, rolled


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
