"""Data parallelism for a user's own model, with or without tables."""

from outsize.train.parallel.replicas import (
    average_gradients,
    needs_every_worker,
    no_sync,
    parallel,
)

__all__ = ["average_gradients", "needs_every_worker", "no_sync", "parallel"]
