"""The training loop, job files, snapshots and the built-in models."""

from outsize.train.fitting import fit
from outsize.train.loop import Result
from outsize.train.parallel import no_sync, parallel
from outsize.train.snapshots import load, save

__all__ = ["Result", "fit", "load", "no_sync", "parallel", "save"]
