"""Decide which versions to serve, the next step, and their processes. No clock, thread or disk."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from outsize.serve.settings import Execution, Gpu, Loading, Policy, Settings
from outsize.serve.versions.source import Candidate


@dataclass(frozen=True)
class Load:
    candidate: Candidate


@dataclass(frozen=True)
class Unload:
    candidate: Candidate


def choose(
    policy: Policy,
    found: Iterable[Candidate],
    loaded: Collection[Candidate],
    failed: Collection[Candidate],
) -> list[Candidate]:
    """The newest of `found`, which comes newest first, that have not failed to load.

    A failure displaces nothing: a version whose rewritten folder fails goes on as it was loaded,
    and if nothing loads, all that is loaded stays. So it does while no version that the policy
    names is on disk yet. Only an empty base path wants nothing.
    """
    serving = {candidate.number: candidate for candidate in loaded}
    wanted: list[Candidate] = []
    is_empty = not policy.numbers
    for candidate in found:
        is_empty = False
        if candidate not in failed:
            wanted.append(candidate)
        elif candidate.number in serving:
            wanted.append(serving[candidate.number])
        if len(wanted) == policy.count:
            break
    return wanted if wanted or is_empty else list(loaded)


def next_change(wanted: Sequence[Candidate], loaded: Collection[Candidate]) -> Load | Unload | None:
    """One step towards `wanted`. Loads come first, so a model is never between versions."""
    for candidate in wanted:
        if candidate not in loaded:
            return Load(candidate)
    for candidate in loaded:
        if candidate not in wanted:
            return Unload(candidate)
    return None


def plan_instances(
    settings: Settings, own: Execution, gpus: Sequence[Gpu], cores: int
) -> list[Loading]:
    """What each of a version's processes is told. They share `cores` between them."""
    places: list[Gpu | None] = list(gpus) or [None]
    places *= own.instances or settings.instances
    threads = own.threads or settings.loading.threads or max(cores // len(places), 1)
    volume_bytes = own.volume_bytes or settings.loading.volume_bytes
    loading = replace(settings.loading, threads=threads, volume_bytes=volume_bytes)
    return [replace(loading, gpu=gpu, contents=own.contents) for gpu in places]


def count_codecs(settings: Settings, cores: int) -> int:
    """How many run at once. An operator who has limited the models' threads means these too."""
    threads = 0
    for own in (model.execution for model in settings.models):
        each = own.threads or settings.loading.threads or cores
        threads += each * (own.instances or settings.instances)
    return min(threads or cores, cores)
