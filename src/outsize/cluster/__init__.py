"""Workers: launch, liveness, checked transfers, and placement of modules."""

from outsize.cluster.launch import run
from outsize.cluster.membership import join, rank, size
from outsize.cluster.placement.splitting import gather_state, split
from outsize.cluster.transfers import recv, send

__all__ = ["gather_state", "join", "rank", "recv", "run", "send", "size", "split"]
