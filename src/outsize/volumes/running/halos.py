"""Move halos between workers, in rounds of bounded size."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from outsize.cluster import collectives, rank
from outsize.volumes.buffers import Buffers
from outsize.volumes.graph import Value
from outsize.volumes.planning.chains import Halo
from outsize.volumes.regions import Region, blocks, whole
from outsize.volumes.running.holders import Holder

ROUND_BYTES = 4 << 20
"""The most that a worker sends, or receives, at once."""


def move(
    halos: Sequence[Halo], holders: Mapping[Value, Holder], buffers: Buffers, *, back: bool = False
) -> None:
    """Copy halos from their owners to their readers; or add them `back` to their owners'.

    Every worker passes the same halos, and holders that have room for its own.
    """
    pairs = {(halo.owner, halo.reader) for halo in halos}
    ends = [worker for pair in pairs for worker in pair]
    queues: dict[tuple[int, int], list[tuple[Value, Region]]] = defaultdict(list)
    for halo in halos:
        voxels = 2 * ROUND_BYTES // max(max(map(ends.count, ends)), 2) // halo.value.voxel_bytes
        pair = (halo.reader, halo.owner) if back else (halo.owner, halo.reader)
        region = (halo.span, *whole(halo.value.spatial[1:]))
        queues[pair] += [(halo.value, block) for block in blocks(region, voxels)]
    for turn in itertools.zip_longest(*queues.values()):
        outgoing, expected = {}, {}
        for (sender, receiver), block in zip(queues, turn, strict=True):
            if block and sender == rank():
                outgoing[receiver] = [holders[block[0]].read(block[1], buffers)]
            elif block and receiver == rank():
                expected[sender] = block
        incoming = collectives.exchange(outgoing, expected, what="exchanging halos")
        for sender, (value, region) in expected.items():
            if back:
                holders[value].add(region, incoming[sender][0], buffers)
            else:
                holders[value].write(region, incoming[sender][0], buffers)
