"""Workers: launch, liveness, checked transfers, and placement of modules."""

from outsize.cluster.launch import run
from outsize.cluster.membership import join, rank, size
from outsize.cluster.transfers import recv, send

__all__ = ["join", "rank", "recv", "run", "send", "size"]
