"""Decide when a connection has had its time, or has wasted ours. No socket or clock."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from outsize.serve.http2.frames import Fault, PeerError
from outsize.serve.settings import Channel

_BURST, _PER_SECOND = 5000, 1000
# Clients send pings and window updates along with their calls and their data.
_PER_CALL, _BYTES_FOR_ONE = 8, 1024
# How long a client has to acknowledge a warning, and to hang up after our last word.
_COURTESY_SECONDS = 1


class Step(Enum):
    PING = auto()
    WARN = auto()
    """Tell it to open no more streams. Those on their way are still served."""
    SEAL = auto()
    """Tell it which stream was the last."""
    CLOSE = auto()
    ABORT = auto()


@dataclass(slots=True)
class Lifetime:
    """When each thing happened. What has not is infinitely far ahead."""

    channel: Channel
    read_seconds: float
    born: float
    heard: float
    """Any bytes."""
    midway: float
    """Since when the greeting, or one frame, has been arriving."""
    idle: float
    pinged: float = math.inf
    warned: float = math.inf
    hung_up: float = math.inf
    is_sealed: bool = False

    def next_step(self, now: float, blocked_since: float) -> Step | None:
        channel = self.channel
        if (
            now - min(self.midway, blocked_since, self.hung_up) > self.read_seconds
            or now - self.pinged > channel.ping_timeout_seconds
            or now - self.born > channel.age_seconds + channel.grace_seconds
        ):
            return Step.ABORT
        if self.hung_up < math.inf:  # A client that still speaks may still be reading its reply.
            return Step.CLOSE if now - max(self.hung_up, self.heard) > _COURTESY_SECONDS else None
        if self.warned == math.inf:
            if now - self.idle > channel.idle_seconds or now - self.born > channel.age_seconds:
                return Step.WARN
        elif not self.is_sealed and now - self.warned > _COURTESY_SECONDS:
            return Step.SEAL
        if self.pinged == math.inf and now - self.heard > channel.ping_seconds:
            return Step.PING
        return None


class Patience:
    """Frames that carry no request are allowed in proportion to time, calls and data."""

    def __init__(self, now: float) -> None:
        self._left: float = _BURST
        self._seen = now, 0, 0

    def spend(self, now: float, calls: int, nbytes: int) -> None:
        """One such frame, given the connection's totals so far."""
        then, calls_then, nbytes_then = self._seen
        earned = (now - then) * _PER_SECOND + (calls - calls_then) * _PER_CALL
        earned += (nbytes - nbytes_then) / _BYTES_FOR_ONE
        self._left, self._seen = min(self._left + earned, _BURST) - 1, (now, calls, nbytes)
        if self._left < 0:
            reason = "too many pings, settings, resets or empty frames"
            raise PeerError(reason, Fault.ENHANCE_YOUR_CALM)
