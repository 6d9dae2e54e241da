"""Give every worker worker 0's values."""

import torch
from torch import Tensor, nn

from outsize import cluster
from outsize.cluster.collectives import broadcast, exchange
from outsize.tables.interface import is_handle, take_rows_from_first


def take_from_first(tensor: Tensor, what: str) -> None:
    if is_handle(tensor):
        take_rows_from_first(tensor, what)
    elif tensor.layout is torch.strided:
        broadcast(tensor.data, 0, what=what)


def share_buffers(parts: list[nn.Module]) -> None:
    """Only those that a `state_dict` holds: the others are caches, which may differ."""
    places = [
        (part, name, buffer)
        for part in parts
        for name, buffer in part._buffers.items()
        if buffer is not None
        and buffer.layout is torch.strided
        and name not in part._non_persistent_buffers_set
    ]
    if not places:
        return
    what = "sharing worker 0's buffers"
    if cluster.rank() == 0:
        own = [buffer for _, _, buffer in places]
        exchange(dict.fromkeys(range(1, cluster.size()), own), [], what=what)
        return
    for (part, name, buffer), first in zip(places, exchange({}, [0], what=what)[0], strict=True):
        first = first.to(buffer.device)
        if first.shape != buffer.shape:
            setattr(part, name, first.clone())
        elif not (buffer.is_cpu and torch.equal(first, buffer)):  # Comparing would await a GPU.
            buffer.data.copy_(first)  # Through `data`: a retained graph must not see a new version.
