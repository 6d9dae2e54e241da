"""What is left of a norm once convolutions apply it: its statistics, and its gradients."""

from typing import Any

from outsize.kernels.jobs import Deactivate, Moments
from outsize.kernels.loops.emitter import (
    DOUBLE,
    FLOAT,
    Variable,
    fma,
    load,
    load_masked,
    numbered,
    prefetch,
    share,
    steps,
    store,
    sum_lanes,
    to_double,
    to_int32,
    vector_of,
    where,
)
from outsize.kernels.loops.staging import Channel, entry_of, store_part
from outsize.kernels.target import Target

_AHEAD = 2048  # bytes


def moments(target: Target, job: Moments, part: Any, parts: Any) -> None:
    source, count = job.source, 2 * target.lanes
    for plane in share(job.channels * source.depth, part, parts):
        channel = Channel(entry_of(source, 0, plane // source.depth))
        pivot = to_double(load(FLOAT, channel.start))
        wide, single = (
            [Variable(0, kind) for _ in range(2)] for kind in (vector_of(count, DOUBLE), DOUBLE)
        )
        whole = 4 * (source.width - source.width % count)
        for row in steps(source.height):
            start = channel.address(plane % source.depth, row, 0)
            for (total, squares), kind, span in (
                (wide, vector_of(count), (whole, 0, 4 * count)),
                (single, FLOAT, (4 * source.width, whole, 4)),
            ):
                for at in steps(*span):
                    for line in range(0, 4 * count * (kind is not FLOAT), 64):
                        prefetch(start + at + _AHEAD + line)
                    deviation = to_double(load(kind, start, at)) - pivot
                    total.add(deviation)
                    squares.set(fma(deviation, deviation, squares))
        for power in range(2):
            store(sum_lanes(wide[power]) + single[power], job.sums, 8 * (2 * plane + power))


def deactivate(target: Target, job: Deactivate, part: Any, parts: Any) -> None:
    """A row is summed in float32, by lane, and all else in float64."""
    lanes, size = target.lanes, job.source
    for plane in share(job.samples * job.channels * size.depth, part, parts):
        number, z = plane // size.depth, plane % size.depth
        channels = [
            Channel(entry_of(view, number // job.channels, number % job.channels))
            for view in (job.source, job.grad, job.out)
        ]
        scale, shift, floor, slope = channels[0].factors
        totals = [Variable(0, vector_of(lanes, DOUBLE)) for _ in range(3)]
        for row in steps(size.height):
            starts = [channel.address(z, row, 0) for channel in channels]
            sums = of_scale, of_shift, of_slope = [Variable(0, vector_of(lanes)) for _ in totals]
            for column in steps(size.width, 0, lanes):
                mask = numbered(lanes, column) < to_int32(size.width)
                *sources, out = (start + 4 * column for start in starts)
                for address in sources:
                    prefetch(address + _AHEAD)
                x, grad = (load_masked(address, mask) for address in sources)
                y = fma(x, scale, shift)
                pulled = where(y <= 0, where(floor == 0, 0, grad * slope), grad)
                of_scale.set(fma(pulled, x, of_scale))
                of_shift.add(pulled)
                of_slope.add(where(y <= 0, grad * y, 0))
                store_part(pulled * scale, out, mask, column + lanes <= size.width)
            for total, of_row in zip(totals, sums, strict=True):
                total.add(to_double(of_row))
        for factor, total in enumerate(totals):
            store(sum_lanes(total), job.sums, 8 * (3 * plane + factor))
