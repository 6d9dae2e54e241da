"""Initial values."""

import dataclasses
import math
from typing import Any

from outsize.kernels.jobs import Fill
from outsize.kernels.loops.intrinsics import Layout, jit, store
from outsize.kernels.loops.noise import mix, mix_lanes, normal, random_bits, uniform
from outsize.kernels.loops.shares import key_of, share


def fill(layout: Layout) -> Any:
    # A draw is a long chain of arithmetic, so many run side by side, in blocks of equal length.
    blocks = math.ceil(layout.width / (10 * layout.lanes))
    layout = dataclasses.replace(
        layout, registers=math.ceil(layout.width / (blocks * layout.lanes))
    )
    width, block = layout.width, layout.block

    @jit
    def task(job: Fill, part: int, parts: int) -> int:
        start, stop = share(job.size, part, parts)
        for row in range(job.first + start, job.first + stop):
            state = mix(job.seed ^ mix(key_of(job, row)))
            for column in range(0, width, block):
                bits = random_bits(layout, state, column)
                draw = normal(bits, mix_lanes(bits + state)) if job.normal else uniform(bits)
                store(layout, job.table, row, column, draw * job.scale + job.shift)
        return 0

    return task
