from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from outsize.errors import StorageError
from outsize.storage.reports import Report


def command(
    path: Annotated[
        Path,
        typer.Argument(
            help="A model version, a snapshot or an on-disk table, or a folder of them."
        ),
    ],
) -> None:
    """Describe a saved model, snapshot or table, and verify every byte of it."""
    damage = []
    for index, report in enumerate(_reports(path)):
        print(f"\n{report}" if index else report, flush=True)
        damage += report.damage
    if damage:
        raise StorageError("\n       ".join(damage))


def _reports(path: Path) -> Iterable[Report]:
    from outsize.bundles import manifest as bundles
    from outsize.tables.interface import inspect_table, is_table_folder
    from outsize.train.snapshots import inspection as snapshots
    from outsize.train.snapshots.manifest import find_snapshots, holder_of_snapshots

    if any(find_snapshots(folder := holder_of_snapshots(path))):
        return snapshots.inspect(folder)
    if found := [folder for folder in (path, *sorted(path.glob("*/"))) if is_table_folder(folder)]:
        return map(inspect_table, found)
    return bundles.inspect(path)
