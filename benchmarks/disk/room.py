"""Refuse a benchmark that would fill the disk, before it starts."""

import argparse
import shutil
from pathlib import Path

from outsize.units import format_size

_SPARE = 1 << 30


def require_disk(parser: argparse.ArgumentParser, folder: str, nbytes: int) -> None:
    if not Path(folder).is_dir():
        parser.error(f"{folder} is not a folder")
    if (free := shutil.disk_usage(folder).free) < nbytes + _SPARE:
        needed = format_size(nbytes + _SPARE)
        parser.error(f"this size needs {needed} of disk, but {folder} has {format_size(free)} free")
