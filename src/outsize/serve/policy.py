"""Decide which versions to serve, and the next step towards them. No clock, thread or disk."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from outsize.serve.source import Candidate


@dataclass(frozen=True)
class Load:
    candidate: Candidate


@dataclass(frozen=True)
class Unload:
    candidate: Candidate


def latest(
    found: Iterable[Candidate], loaded: Collection[Candidate], failed: Collection[Candidate]
) -> list[Candidate]:
    """The newest of `found`, which comes newest first, that has not failed to load.

    If they all have, what is loaded stays. Only an empty base path wants nothing.
    """
    wanted = []
    for candidate in found:
        if candidate not in failed:
            return [candidate]
        wanted = list(loaded)
    return wanted


def next_change(wanted: Sequence[Candidate], loaded: Collection[Candidate]) -> Load | Unload | None:
    """One step towards `wanted`. Loads come first, so a model is never between versions."""
    for candidate in wanted:
        if candidate not in loaded:
            return Load(candidate)
    for candidate in loaded:
        if candidate not in wanted:
            return Unload(candidate)
    return None
