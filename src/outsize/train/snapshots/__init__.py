"""Snapshots of a training run: whole or absent, exact, incremental, for any number of workers."""

from outsize.train.snapshots.loading import load
from outsize.train.snapshots.saving import save

__all__ = ["load", "save"]
