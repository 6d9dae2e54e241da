"""Check the inputs of torch's own lookups, where a bad one would harm the whole process.

Some bad offsets crash it on the CPU. On a GPU any id out of range ends the process's use of CUDA.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule

from outsize.bundles.placing import graphs
from outsize.bundles.state import TORCH_BAGS, TORCH_LOOKUPS
from outsize.errors import ArgumentError, IdError
from outsize.tables.serving.verified import verifier_of

aten = torch.ops.aten


def guard_lookups(module: GraphModule, *, on_gpu: bool) -> None:
    """Put checks before every lookup in `module` and in its branches."""
    for part in graphs(module):
        for node in list(part.graph.nodes):
            operator = getattr(node.target, "overloadpacket", None)
            with part.graph.inserting_before(node):
                if operator in TORCH_BAGS:
                    part.graph.call_function(check_offsets, node.args[1:3])
                if on_gpu and operator in (*TORCH_LOOKUPS, aten.embedding_renorm_):
                    part.graph.call_function(check_ids, node.args[:2])
                elif operator in TORCH_LOOKUPS:
                    part.graph.call_function(verify_rows, node.args[:2])
        part.recompile()


def verify_rows(weight: Tensor, ids: Tensor) -> None:
    if verify := verifier_of(weight):
        verify(ids.long().numpy().reshape(-1))


def check_ids(weight: Tensor, ids: Tensor) -> None:
    if ids.numel():
        for extreme in torch.stack(ids.aminmax()).tolist():
            if not 0 <= extreme < len(weight):
                raise IdError(f"id {extreme} is outside [0, {len(weight)}).")


def check_offsets(ids: Tensor, offsets: Tensor) -> None:
    starts = offsets.numpy(force=True)
    if not len(starts):
        if len(ids):
            raise ArgumentError(f"there are {len(ids)} ids, but no offsets.")
    elif starts[0] != 0 or starts[-1] > len(ids) or (starts[1:] < starts[:-1]).any():
        raise ArgumentError(
            f"offsets must ascend from 0 to at most the number of ids, {len(ids)}, "
            f"but they are {starts[:8].tolist()}{' and more' if len(starts) > 8 else ''}."
        )
