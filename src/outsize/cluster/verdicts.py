"""Decide, from what is known of the other workers, whether a wait can still end."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Wait(NamedTuple):
    """Where a worker was when it last waited for long."""

    purpose: str  # completes "waits for", with {} for the peers
    peers: list[int]
    meetings: list[int]  # how many it has begun with each worker
    ahead: Sequence[int] = ()  # those whose last meeting it has begun, but does not yet wait for

    def describe(self, peers: list[int]) -> str:
        return self.purpose.replace("{}", name_workers(peers), 1)


class Farewell(NamedTuple):
    """What a worker tells the others when it takes no further part."""

    meetings: list[int]
    failure: str | None = None
    until: float = 0.0  # the time of day up to which it listens for ours; only a hint


class Peer(NamedTuple):
    name: str
    wait: Wait | None = None
    farewell: Farewell | None = None
    gone: bool = False
    silence: float = 0.0


def name_workers(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"worker {ranks[0]}"
    return f"workers {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


def verdict(me: int, wait: Wait, peers: Mapping[int, Peer], timeout: float) -> str | None:
    """Say why worker `me` waits in vain. None if the others may be merely slow."""

    def meanwhile(rank: int) -> str:
        awaited = [rank] if rank in wait.peers else wait.peers
        return f"while worker {me} waited for {wait.describe(awaited)}"

    present = {rank: peer for rank, peer in peers.items() if peer.farewell is None}
    for rank, peer in present.items():
        if peer.gone:
            return f"{peer.name} was killed or crashed {meanwhile(rank)}."
    for peer in peers.values():
        if peer.farewell and peer.farewell.failure:
            return peer.farewell.failure
    for rank in wait.peers:
        farewell = peers[rank].farewell
        if farewell and farewell.meetings[me] < wait.meetings[rank]:
            return (
                f"{peers[rank].name} had finished {meanwhile(rank)}. "
                "Workers must make matching calls in the same order."
            )
    if silent := [rank for rank, peer in peers.items() if peer.silence >= timeout]:
        return (
            f"{' and '.join(peers[rank].name for rank in silent)} did not answer for {timeout:g} s "
            f"{meanwhile(silent[0])}: frozen, or cut off from the network."
        )
    waits = {rank: peer.wait for rank, peer in present.items() if peer.wait} | {me: wait}
    if cycle := find_cycle(me, waits):
        links = sorted(zip(cycle, [*cycle[1:], cycle[0]], strict=True))
        told = "; ".join(f"worker {a} waits for {waits[a].describe([b])}" for a, b in links)
        return f"{name_workers(sorted(cycle))} wait for each other: {told}."
    return None


def find_cycle(start: int, waits: Mapping[int, Wait]) -> list[int] | None:
    """Find workers that each wait for a meeting which the next has yet to begin.

    The reports may be of any age. Each link says that one wait must end before another can, so a
    cycle is a deadlock whenever its links were observed, and no clock is needed.
    """

    def awaited(rank: int) -> list[int]:
        own = waits[rank]
        known = (peer for peer in own.peers if peer in waits)
        needed = {peer: own.meetings[peer] - (peer in own.ahead) for peer in known}
        return [peer for peer, count in needed.items() if waits[peer].meetings[rank] < count]

    path, choices, seen = [start], [awaited(start)], {start}
    while path:
        if not choices[-1]:
            path.pop()
            choices.pop()
        elif (peer := choices[-1].pop()) in path:
            return path[path.index(peer) :]
        elif peer not in seen:
            seen.add(peer)
            path.append(peer)
            choices.append(awaited(peer))
    return None
