"""Snapshots of a training run: whole or absent, exact, incremental, for any number of workers."""

from outsize.train.snapshots.reader import load
from outsize.train.snapshots.writer import save

__all__ = ["load", "save"]
