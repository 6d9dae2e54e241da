"""Workers: launch, liveness, checked transfers, and placement of modules."""

from outsize.cluster.collectives import recv, send
from outsize.cluster.launch import run
from outsize.cluster.membership import device, join, rank, size
from outsize.cluster.placement.splitting import clip_grad_norm_, gather_state, split

__all__ = [
    "clip_grad_norm_",
    "device",
    "gather_state",
    "join",
    "rank",
    "recv",
    "run",
    "send",
    "size",
    "split",
]
