"""Paths as users write them."""

import os
from pathlib import Path


def at_home(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, leave a name such as `~old.csv` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
