"""Move bricks of a volume through a thread's scratch memory, with their rows prefetched."""

from typing import Any

from outsize.kernels.jobs import CHANNEL_BYTES, Bricks, View, Window
from outsize.kernels.loops.emitter import (
    FLOAT,
    Variable,
    either,
    filled,
    fma,
    greatest,
    is_within,
    least,
    load,
    pick,
    pieces,
    prefetch,
    repeating,
    steps,
    store,
    store_masked,
    vector_of,
    when,
    where,
    word,
)

# Copy bricks of a volume to and from a thread's scratch memory.
#
# Staged rows are dense, padded with zeros and free of strides, so the inner loops know no borders.
# A row's last vector overlaps the one before it: masked loads stall when they reach past the data.

Corner = tuple[Any, Any, Any]


def entry_of(view: View, sample: Any, channel: Any) -> Any:
    return view.table + sample * view.sample + channel * CHANNEL_BYTES


class Channel:
    """An entry of a `View`."""

    def __init__(self, entry: Any) -> None:
        self.start, self.plane, self.row, self.column = (word(entry, at) for at in range(4))
        self.factors = [load(FLOAT, entry, at) for at in range(32, CHANNEL_BYTES, 4)]

    def address(self, z: Any, y: Any, x: Any) -> Any:
        return self.start + z * self.plane + y * self.row + x * self.column

    def activated(self, x: Any) -> Any:
        scale, shift, floor, slope = (filled(x.kind, factor) for factor in self.factors)
        y = greatest(floor, fma(x, scale, shift))
        return where(y < 0, y * slope, y)


def locate(bricks: Bricks, number: Any) -> tuple[Any, ...]:
    """Return a brick's sample, group, first plane, row and column, and its rows and columns."""
    x, number = number % bricks.across * bricks.columns, number // bricks.across
    y, number = number % bricks.down * bricks.rows, number // bricks.down
    z, number = number % bricks.deep * bricks.planes, number // bricks.deep
    size = least(bricks.rows, bricks.height - y), least(bricks.columns, bricks.width - x)
    return number // bricks.groups, number % bricks.groups, z, y, x, *size


def clear(lanes: int, start: Any, stop: Any) -> None:
    """Less than a vector after `stop` may be zeroed too."""
    for at in steps(stop, start, 4 * lanes):
        store(filled(vector_of(lanes), 0), at)


def store_part(value: Any, address: Any, mask: Any, is_whole: Any) -> None:
    """Some processors are slow at masked stores, so a whole vector goes without."""
    with either(is_whole) as (whole, partial):
        with whole:
            store(value, address)
        with partial:
            store_masked(value, address, mask)


def point_at_taps(table: Any, taps: Any, count: Any, ring: Any, window: Window, z: Any) -> None:
    """Turn (plane, offset) pairs into addresses in the ring as it is for the results' plane `z`."""
    turn = z * window.step_z % window.planes
    for tap in steps(count):
        slot = turn + word(taps, 2 * tap)
        slot = where(slot >= window.planes, slot - window.planes, slot)
        store(ring + slot * window.plane_bytes + word(taps, 2 * tap + 1), table, 8 * tap)


def read_row(
    lanes: int, target: Any, channel: Channel, source: Any, step: Any, start: Any, stop: Any
) -> None:
    """Take elements `start` to `stop` from `source`, where they lie `step` bytes apart."""
    vector, last = vector_of(lanes), stop - lanes
    is_long = start <= last
    with when(is_long & (step == 4)):
        for at in steps(stop, start, lanes):
            own = 4 * least(at, last)
            store(channel.activated(load(vector, source, own)), target, own)
    with when(is_long & (step == 8)):
        for at in steps(stop, start, lanes):
            own = 4 * least(at, last)
            low, high = (load(vector, source, 2 * own + more) for more in (0, 4 * lanes - 4))
            evens = pick(low, high, [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)])
            store(channel.activated(evens), target, own)
    with when((start > last) | ((step != 4) & (step != 8))):
        for at in steps(stop, start):
            store(channel.activated(load(FLOAT, source, at * step)), target, 4 * at)


def fill_ring(
    lanes: int,
    ring: Any,
    view: View,
    window: Window,
    origin: Any,
    corner: Corner,
    rows: Any,
    fresh: Any,
) -> None:
    """Stage what `rows` rows of results at `corner` need, and the plane before did not."""
    (z, y, x), pitch, step = corner, 4 * window.pitch, window.step_x
    for plane in steps(window.planes, where(fresh, 0, greatest(window.planes - window.step_z, 0))):
        layers = ring + (z * window.step_z + plane) % window.planes * window.plane_bytes
        depth = z * window.step_z + plane + window.start_z
        for phase in steps(window.phases_y * window.phases_x):
            top = y * window.step_y + window.start_y + phase // window.phases_x
            left = x * step + window.start_x + phase % window.phases_x
            stop = greatest(least(pieces(view.width - left, step), window.columns), 0)
            start = least(greatest(pieces(-left, step), 0), stop)
            for number in steps(window.channels):
                channel = Channel(origin + number * CHANNEL_BYTES)
                layer = layers + (phase * window.channels + number) * window.layer_bytes
                for row in steps(rows + window.halo):
                    line, height = layer + row * pitch, top + row * window.step_y
                    inside = is_within(height, view.height) & is_within(depth, view.depth)
                    source, end = channel.address(depth, height, left), where(inside, stop, start)
                    clear(lanes, line, line + 4 * start)
                    read_row(lanes, line, channel, source, step * channel.column, start, end)
                    clear(lanes, line + 4 * end, line + pitch)


def write_row(
    lanes: int,
    channels: tuple[Channel, Channel],
    addresses: tuple[Any, Any],
    results: Any,
    ways: Any,
    gap: Any,
    size: Any,
    bias: Any,
) -> None:
    """Write `bias + add + results`, where the results interleave `ways` rows `gap` bytes apart.

    The channels and addresses are of the target and of `add`, which may be 0 or the target itself.
    """
    (out, add), (target, other), vector = channels, addresses, vector_of(lanes)

    def put(value: Any, place: Any, other_place: Any) -> None:
        total = Variable(value + bias)
        with when(other != 0):
            total.add(add.activated(load(value.kind, other, other_place)))
        store(total, target, place)

    # The last vector may overlap the one before, unless that has changed `add`.
    last, at = size - lanes, Variable(0)
    stop = where((other != target) & (last >= 0) & ((last & (ways - 1)) == 0), size, last + 1)
    with when((out.column == 4) & (add.column == 4) & (ways <= 2)), either(ways == 1) as branches:
        for branch, is_plain in zip(branches, (True, False), strict=True):
            with branch, repeating(lambda: at < stop):
                own = 4 * least(at, last)
                if is_plain:
                    put(load(vector, results, own), own, own)
                else:
                    low, high = (load(vector, row, own >> 1) for row in (results, results + gap))
                    put(pick(low, high, [n // 2 + n % 2 * lanes for n in range(lanes)]), own, own)
                at.add(lanes)
    way, place = Variable(0), Variable(where(ways == 2, at >> 1, at))
    for column in steps(size, at):
        put(load(FLOAT, results + way * gap, 4 * place), column * out.column, column * add.column)
        way.add(1)
        with when(way == ways):
            way.set(0)
            place.add(1)


# Prefetch the rows that will be copied next, a few at a time between blocks of arithmetic.
#
# Otherwise the processor would take turns at waiting for memory and at multiplying.


class Fetcher:
    """Spreads a box of (channels, planes, rows `step` apart, columns) over `turns` fetches."""

    def __init__(
        self, entry: Any, corner: Corner, extent: tuple[Any, ...], step: Any, turns: Any
    ) -> None:
        channels, self._planes, self._rows, self._columns = extent
        is_wanted = (self._columns > 0) & (self._rows > 0) & (self._planes > 0)
        self._left = Variable(where(is_wanted, channels * self._planes * self._rows, 0))
        self._each, self._corner, self._step = pieces(self._left, turns), corner, step
        self._entry, self._plane, self._row = Variable(entry), Variable(0), Variable(0)

    def fetch(self) -> None:
        (z, y, x), count = self._corner, least(self._each, self._left)
        self._left.add(-count)
        for _ in steps(count):
            channel = Channel(self._entry)
            at = channel.address(z + self._plane, y + self._row * self._step, x)
            for line in steps(where(channel.column == 4, at + 4 * self._columns, 0), at & -64, 64):
                prefetch(line)
            self._row.add(1)
            with when(self._row == self._rows):
                self._row.set(0)
                self._plane.add(1)
                with when(self._plane == self._planes):
                    self._plane.set(0)
                    self._entry.add(CHANNEL_BYTES)


def rows_ahead(
    view: View, window: Window, origin: Any, corner: Corner, rows: Any, turns: Any
) -> Fetcher:
    """What `fill_ring` will read for the plane after the one at `corner`."""
    z, y, x = corner
    back = (z + 1) * window.step_z + window.start_z + window.planes
    front = greatest(back - least(window.step_z, window.planes), 0)
    top, left = y * window.step_y + window.start_y, x * window.step_x + window.start_x
    bottom = least(top + (rows + window.halo) * window.step_y, view.height)
    right = least(left + window.columns * window.step_x, view.width)
    top, left = greatest(top, 0), greatest(left, 0)
    extent = window.channels, least(back, view.depth) - front, bottom - top, right - left
    return Fetcher(origin, (front, top, left), extent, 1, turns)
