"""Check offsets before torch's own `embedding_bag` sees them: some bad ones crash the process."""

import torch
from torch.fx import GraphModule

from outsize.errors import ArgumentError


def guard_offsets(module: GraphModule) -> None:
    """Put a check before every bag lookup in `module` and in its branches."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in list(part.graph.nodes):
            if getattr(node.target, "overloadpacket", None) is torch.ops.aten.embedding_bag:
                with part.graph.inserting_before(node):
                    part.graph.call_function(check_offsets, node.args[1:3])
        part.recompile()


def check_offsets(ids: torch.Tensor, offsets: torch.Tensor) -> None:
    starts = offsets.numpy()
    if not len(starts):
        if len(ids):
            raise ArgumentError(f"there are {len(ids)} ids, but no offsets.")
    elif starts[0] != 0 or starts[-1] > len(ids) or (starts[1:] < starts[:-1]).any():
        raise ArgumentError(
            f"offsets must ascend from 0 to at most the number of ids, {len(ids)}, "
            f"but they are {starts[:8].tolist()}{' and more' if len(starts) > 8 else ''}."
        )
