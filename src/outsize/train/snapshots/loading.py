"""Find the newest whole snapshot, and restore from it. All workers choose alike."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from outsize import cluster
from outsize.cluster.collectives import gather_objects
from outsize.errors import ArgumentError, StorageError
from outsize.storage.checksums import DamagedError, TooNewError
from outsize.tables.segments.shared_folder import not_shared, require_visible, together
from outsize.train.snapshots import generators, history, manifest
from outsize.train.snapshots.manifest import Contents
from outsize.train.snapshots.matching import Match
from outsize.train.snapshots.parts import Parts
from outsize.train.snapshots.restoring import restore
from outsize.train.snapshots.source import Found, Source
from outsize.train.snapshots.verifying import Verifier

_MOST_FAULTS = 8
_log = logging.getLogger(__name__)


class Values(dict[str, Any]):
    """The plain values of a snapshot, and the `path` that they came from."""

    path: Path


def load(
    path: str | os.PathLike[str],
    /,
    *,
    random_state: bool = True,
    strict: bool = True,
    **parts: Any,
) -> Values | None:
    """Restore `parts` in place, and return the plain values that were saved with them.

    `path` is a snapshot, or a folder of them, whose newest whole one is taken. If there is no
    snapshot at all, the result is None. Every worker calls this; their number need not be the one
    that saved. Nothing is changed until every byte is verified and the parts are seen to fit.

    Args:
        random_state: If False, leave the generators of Python, NumPy, torch and GPUs alone.
        strict: If False, leave those of a module's tensors alone that the snapshot lacks or has in
            another shape, with a warning.
    """
    folder, given = manifest.holder_of_snapshots(manifest.checked_path(path)), Parts(parts)
    chosen = _newest_whole(folder, history.verified_files(will_load_again=not parts))
    if chosen is None:
        return None
    source = Source(*chosen, cluster.rank())
    match = Match(given, source)
    _check_fit(source.path, match, strict)
    step = {"subject": f"a table that is loaded from {source.path}", "what": "train.load"}
    together(lambda: restore(given, source, match), **step)
    history.trust(source.path)
    given.flush(source.path, is_saved=False)

    values = Values()
    values.path = source.path
    for name in source.part_names():
        part, contents = next(source.versions(name))
        if part.kind == "value":
            values[name] = source.decode(Found(part.state, contents))
    gpus = given.gpus()
    own = _own_generators(gpus, saved_workers=len(chosen[1]))
    if random_state:
        generators.restore(source.decode(Found(source.own.random, source.own)), own, gpus)
    return values


def _own_generators(gpus: Sequence[torch.device], saved_workers: int) -> list[str]:
    """An added worker keeps what it has seeded differently, or it would repeat another's draws."""
    if cluster.size() <= saved_workers:
        return []
    found = gather_objects(generators.digests(gpus), what="train.load")
    own = found[cluster.rank() if cluster.rank() >= saved_workers else 0]
    return [name for name, first in found[0].items() if own[name] != first]


def _newest_whole(path: Path, whole: set[object]) -> tuple[Path, list[Contents]] | None:
    step = {"subject": str(path), "what": "train.load"}
    names = together(lambda: _list(path), **step)
    together(lambda: _check_shared(path, names[0]), **step)
    verifier = Verifier(whole, cluster.rank(), cluster.size(), repairs=True)
    passed: list[str] = []
    for snapshot in (path / name for name in reversed(names[0])):
        saved: list[Contents] = []

        def verify(snapshot: Path = snapshot, saved: list[Contents] = saved) -> str | None:
            try:
                saved += manifest.read_all(snapshot)
            except TooNewError:
                raise  # Falling back would discard a later release's work.
            except DamagedError as error:
                return str(error)
            return next(verifier.find_damage(snapshot, saved), None)

        if damage := next(filter(None, together(verify, **step)), None):
            history.distrust(snapshot)
            passed.append(damage)
            continue
        for damage in passed if cluster.rank() == 0 else ():
            _log.warning("%s Falling back to %s, the newest whole snapshot.", damage, snapshot)
        return snapshot, saved
    if passed:
        raise StorageError(f"{path} holds no whole snapshot. {' '.join(passed)}")
    return None


def _list(path: Path) -> list[str]:
    if path.exists() and not path.is_dir():
        raise ArgumentError(f"{path} is a file. Name a snapshot's folder, or a folder of them.")
    try:
        return [str(snapshot.relative_to(path)) for snapshot in manifest.find_snapshots(path)]
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from error


def _check_shared(path: Path, of_first: Sequence[str]) -> None:
    if of_first:
        require_visible(path / of_first[-1], path)
    elif _list(path):
        raise not_shared(path)


def _check_fit(snapshot: Path, match: Match, strict: bool) -> None:
    """Workers judge together, since each may hold only some of a model."""
    reports = gather_objects((match.faults, match.unfit, match.given_names), what="train.load")
    faults = [fault for report in reports for fault in report[0]]
    unfit = [fault for report in reports for fault in report[1]]
    spare = match.saved_names.difference(*(report[2] for report in reports))
    unfit += [f'"{name}" was saved, but is not in the model' for name in sorted(spare)]
    if faults or (strict and unfit):
        raise ArgumentError(
            f"{snapshot} does not fit, so nothing was loaded: {_listed([*unfit, *faults])}."
        )
    if unfit and cluster.rank() == 0:
        _log.warning("Some of %s was not loaded: %s.", snapshot, _listed(unfit))


def _listed(faults: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(faults))
    more = len(distinct) - _MOST_FAULTS
    return "; ".join(distinct[:_MOST_FAULTS]) + (f"; and {more} more" if more > 0 else "")
