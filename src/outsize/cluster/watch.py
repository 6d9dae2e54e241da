"""Waits that end: this worker watches the others for as long as it waits for one."""

import time
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import NoReturn, TypeVar

from outsize.cluster.beacons import Beacon, Probe
from outsize.cluster.courier import TICK, Courier
from outsize.cluster.verdicts import Farewell, Wait, name_workers, verdict
from outsize.errors import ClusterError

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
