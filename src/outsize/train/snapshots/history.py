"""What this process knows of the snapshots in a folder, and which of them may go."""

import contextlib
from collections.abc import Sequence, Set
from pathlib import Path

from outsize.storage.commits import retire
from outsize.train.snapshots.manifest import find_snapshots

# By folder, the snapshot last written or verified. Only such a one is built upon.
_trusted: dict[Path, Path] = {}
_damaged: set[Path] = set()
_peeked: list[set[object]] = []


def trust(snapshot: Path) -> None:
    snapshot = snapshot.resolve()
    _trusted[snapshot.parent] = snapshot
    _damaged.discard(snapshot)


def distrust(snapshot: Path) -> None:
    _damaged.add(snapshot.resolve())
    _trusted.pop(snapshot.resolve().parent, None)


def trusted(folder: Path) -> Path | None:
    return _trusted.get(folder.resolve())


def verified_files(*, will_load_again: bool) -> set[object]:
    """A load of no parts is a look at the values. The next load need not repeat its checks."""
    files = _peeked.pop() if _peeked and not will_load_again else set()
    _peeked[:] = [files] if will_load_again else []
    return files


def outdated(snapshots: Sequence[Path], damaged: Set[Path], keep: int) -> Sequence[Path]:
    """Those that are older than the `keep` newest whole ones."""
    whole = [place for place, snapshot in enumerate(snapshots) if snapshot not in damaged]
    return snapshots[: whole[-keep]] if len(whole) >= keep else []


def prune(folder: Path, keep: int) -> None:
    """Each snapshot has names of its own for the files that it shares, so any can go."""
    for snapshot in outdated(list(find_snapshots(folder.resolve())), _damaged, keep):
        with contextlib.suppress(OSError):  # The next snapshot tries again.
            retire(snapshot)
