"""Find the files that a user means by paths, folders and patterns."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from outsize.errors import ArgumentError, DataError
from outsize.storage.paths import at_home

Files: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"


def find_files(files: Files) -> list[Path]:
    """Entries keep their order. Within a folder or a pattern, day_2 comes before day_10."""
    entries = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not entries:
        raise ArgumentError("the list of files is empty.")
    found = [path for entry in entries for path in _expand(at_home(entry))]
    seen = set()
    for path in found:
        if (real := path.resolve()) in seen:
            raise ArgumentError(f"{path} is among the files twice, so its rows would be too.")
        seen.add(real)
    return found


def _expand(entry: Path) -> list[Path]:
    if entry.is_dir():
        found = [path for path in entry.rglob("*") if _is_data(path.relative_to(entry).parts)]
        if not (found := [path for path in found if not path.is_dir()]):
            raise DataError(f"{entry} is a folder without files.")
    elif entry.exists():  # first, since a real name may hold brackets
        return [entry]
    else:
        root = next((folder for folder in entry.parents if folder.is_dir()), Path())
        pattern = str(entry.relative_to(root))
        if glob.escape(pattern) == pattern:
            raise DataError(f"{entry} does not exist.")
        matches = map(root.joinpath, glob.iglob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
        wanted = entry.name.startswith((".", "_"))
        found = [path for path in matches if wanted or _is_data([path.name])]
        if not (found := [path for path in found if not path.is_dir()]):
            raise DataError(f"no file matches {entry}.")
    return sorted(found, key=_by_numbers)


def _is_data(parts: Iterable[str]) -> bool:
    """Spark and Hadoop leave marks such as _SUCCESS and .part-0.crc beside the data."""
    return not any(part.startswith((".", "_")) for part in parts)


def _by_numbers(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(path)
