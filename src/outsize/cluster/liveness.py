"""Whether the other workers are alive, so that every wait for one has an end."""

import json
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple, NoReturn, TypeVar

from torch.distributed import Store  # type: ignore[attr-defined]

from outsize.cluster import network
from outsize.cluster.courier import TICK, Courier
from outsize.errors import ClusterError

# Decide, from what is known of the other workers, whether a wait can still end.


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


# How workers see that the others are alive.
#
# Each worker hosts a TCPStore, its beacon. A native thread serves it, so it answers however long
# the worker computes or holds the GIL. It falls silent when the process is frozen or cut off, and
# its connections close when the process dies. No worker depends on a third to learn of a second.


class Beacon:
    """This worker's store: it holds our wait, and the farewells that peers have left."""

    def __init__(self, address: str) -> None:
        self._store = network.host_store(address)
        self._farewells: dict[int, Farewell] = {}
        self._store.set("wait", "null")
        self._store.set("farewells", "")
        self.port = port = self._store.port
        os.register_at_fork(after_in_child=lambda: network.disown_sockets(address, port))

    def show(self, wait: Wait) -> None:
        self._store.set("wait", json.dumps(wait))

    def farewells(self) -> dict[int, Farewell]:
        for line in self._store.get("farewells").splitlines()[len(self._farewells) :]:
            rank, fields = json.loads(line)
            self._farewells[rank] = Farewell(*fields)
        return self._farewells


class Probe:
    """Talks to one peer's beacon, on a thread, since a call to a frozen peer never returns."""

    def __init__(self, name: str, store: Store) -> None:
        self._name, self._store = name, store
        self._requests: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._asked = self._answered = 0
        self._wait: Wait | None = None
        self._gone, self._silence = False, 0.0
        # Now, since Python 3.12 starts no thread at exit, which is when we say farewell.
        threading.Thread(target=self._serve, name="outsize-probe", daemon=True).start()

    @property
    def busy(self) -> bool:
        return self._answered < self._asked and not self._gone

    def look(self, elapsed: float, farewell: Farewell | None, awaited: bool) -> Peer:
        """Report what is known, and ask again. `elapsed` is the time since the last look.

        A peer that has finished is silent only for as long as its last message is `awaited`.
        """
        silent = awaited if farewell else self.busy
        self._silence = elapsed + self._silence if silent else 0
        if not self.busy and farewell is None:
            self._request(None)
        return Peer(self._name, self._wait, farewell, self._gone, self._silence)

    def forget_silence(self) -> None:
        if not self.busy:
            self._silence = 0

    @property
    def gone(self) -> bool:
        return self._gone

    def tell(self, rank: int, farewell: Farewell) -> None:
        self._request(json.dumps([rank, farewell]) + "\n")

    def _request(self, line: str | None) -> None:
        self._asked += 1
        self._requests.put(line)

    def _serve(self) -> None:
        try:
            while True:
                if line := self._requests.get():
                    self._store.append("farewells", line)  # type: ignore[attr-defined]
                fields = json.loads(self._store.get("wait"))  # This also confirms the append.
                self._wait = fields and Wait(*fields)
                self._answered += 1
        except RuntimeError:
            self._gone = True


# Waits that end: this worker watches the others for as long as it waits for one.

T = TypeVar("T")
_INQUEST = 3.0  # seconds to look for the reason behind a broken connection
FOREVER = timedelta(days=3650)  # The watch ends a wait, never Gloo or NCCL.


class LinkError(Exception):
    """Gloo's or NCCL's own error, told apart from those of torch's operators."""


def _patience(failure: str | None) -> float:
    """For how many seconds a worker that leaves may linger."""
    return 2.0 if failure is None else 0.5


class Watch:
    """A wait shorter than a tick costs no message. After the first failure, every call fails."""

    def __init__(
        self, rank: int, beacon: Beacon, probes: dict[int, Probe], courier: Courier, timeout: float
    ) -> None:
        self.rank, self.timeout = rank, timeout
        self._beacon, self._probes, self._courier = beacon, probes, courier
        self.failure: str | None = None
        self.awaited: Collection[int] = ()  # the peers on whose links the courier waits just now
        self._meetings = [0] * (len(probes) + 1)
        self._purpose = ""
        self._peers: list[int] = []
        self._ahead: Sequence[int] = ()
        self._looked: float | None = None
        self._said_farewell = False

    @property
    def stuck(self) -> bool:
        """Whether one of our threads is in a native call that may never return."""
        return self._courier.busy or any(probe.busy for probe in self._probes.values())

    def begin(self, purpose: str, peers: list[int]) -> None:
        """Count a meeting with each of `peers`. See `Wait` for `purpose`."""
        if self.failure is not None:
            raise ClusterError(f"the cluster has failed, and cannot be used again: {self.failure}")
        self._purpose, self._peers = purpose, peers
        self.advance(peers)

    def advance(self, peers: Sequence[int]) -> None:
        """Count one more meeting with some of the present peers."""
        for peer in peers:
            self._meetings[peer] += 1

    def wait(self, job: Callable[[], T], ahead: Sequence[int] = ()) -> T:
        """Return `job()`, which does not need the last meeting with those in `ahead`."""
        self._ahead, self._looked = ahead, None
        return self._courier.call(job, self._check)

    def explain(self, error: Exception) -> NoReturn:
        """Turn a `LinkError`, which names a socket, into one that names a worker and a cause."""
        deadline = time.monotonic() + _INQUEST
        while time.monotonic() < deadline:
            self._check()
            time.sleep(TICK / 10)
        self.fail(f"worker {self.rank} lost its link to {name_workers(self._peers)}: {error}")

    def fail(self, reason: str) -> NoReturn:
        self.say_farewell(reason)
        raise ClusterError(reason) from None

    def say_farewell(self, failure: str | None) -> None:
        """Tell the others that we take no further part. Only the first call counts."""
        if self._said_farewell:
            return
        self._said_farewell = True
        self.failure = failure
        farewell = Farewell(self._meetings, failure, time.time() + _patience(failure) / 2)
        left = self._beacon.farewells()
        for rank, probe in self._probes.items():
            # Calling one that has exited would make torch print a stack trace.
            if rank not in left or (not left[rank].failure and time.time() < left[rank].until):
                probe.tell(self.rank, farewell)

    def linger(self) -> None:
        """Let our farewell arrive, and our last message too: closing a Gloo link discards it."""
        deadline = time.monotonic() + _patience(self.failure)
        while time.monotonic() < deadline:
            left = self._beacon.farewells()
            if not any(
                probe.busy or not (self.failure or probe.gone or rank in left)
                for rank, probe in self._probes.items()
            ):
                return
            time.sleep(0.002)

    def _check(self) -> None:
        now, wait = time.monotonic(), Wait(self._purpose, self._peers, self._meetings, self._ahead)
        if self._looked is None:
            self._looked = now - TICK
            self._beacon.show(wait)
            for probe in self._probes.values():
                probe.forget_silence()
        # Time for which we were suspended ourselves does not count against the others.
        elapsed, self._looked = min(now - self._looked, 5 * TICK), now
        # In this order, since a peer that leaves says farewell before its beacon goes.
        gone = {rank for rank, probe in self._probes.items() if probe.gone}
        farewells = self._beacon.farewells()
        peers = {}
        for rank, probe in self._probes.items():
            peer = probe.look(elapsed, farewells.get(rank), rank in self.awaited)
            peers[rank] = peer._replace(gone=rank in gone)
        if reason := verdict(self.rank, wait, peers, self.timeout):
            self.fail(reason)
