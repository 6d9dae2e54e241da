"""What passes between a GPU and the host in a lookup: inputs, results and gradients.

Each takes one transfer for all the tables of a call, since a transfer has a fixed cost.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from outsize.devices.transfers import link
from outsize.tables.request import Request
from outsize.tables.rows import readable
from outsize.tables.step.update import Kept

_ALIGNMENT = 128  # elements; a GPU's fast kernels want their operands aligned


def bring_inputs(requests: Sequence[Request]) -> None:
    """Move each request's inputs to its rows. Inputs that are in place cost no transfer.

    Ids and offsets that are both on the host stay there, where checking them waits for no GPU.
    """
    moves: defaultdict[tuple[torch.device, torch.device, bool], list[tuple[Request, str]]]
    moves = defaultdict(list)
    for request in requests:
        if not request.uses_gpu:
            continue
        home = request.weight.device
        stay = request.ids.is_cpu and (request.offsets is None or request.offsets.is_cpu)
        for role in ("scales",) if stay else ("ids", "offsets", "scales"):
            if (tensor := getattr(request, role)) is not None and tensor.device != home:
                moves[tensor.device, home, role == "scales"].append((request, role))
    for (source, home, are_scales), places in moves.items():
        tensors = [readable(getattr(*place)) for place in places]
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
        if are_scales:
            joined = joined.to(home)  # Within autograd, since they may be trained.
        elif home.type == "cpu":
            joined = link(source).down(joined).get()
        else:
            joined = link(home).up(joined).get()
        parts = joined.split_with_sizes([tensor.numel() for tensor in tensors])
        for (request, role), tensor, part in zip(places, tensors, parts, strict=True):
            setattr(request, role, part.view(tensor.shape))


def deliver(
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    destination: torch.device,
    write: Callable[[list[Tensor]], None],
) -> list[Tensor]:
    """Have `write` fill tensors on the host, and return them on a GPU without waiting for it."""
    sizes = (-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape in shapes)
    *starts, total = itertools.accumulate(sizes, initial=0)

    def cut(flat: Tensor) -> list[Tensor]:
        # With `data`, autograd sees separate tensors, each of which may be changed in place.
        pairs = zip(starts, shapes, strict=True)
        return [flat[start : start + math.prod(shape)].view(shape).data for start, shape in pairs]

    staged = link(destination).buffer([total], dtype)
    write(cut(staged))
    return cut(link(destination).up(staged, staged=True).get())


def keep_gradients(gradients: Mapping[Request, Tensor]) -> dict[Request, Kept]:
    """Copy the matrices that are on a GPU. Those of rows on the host start on their way there."""
    groups: defaultdict[tuple[torch.device, bool], defaultdict[int, list[Request]]]
    groups = defaultdict(lambda: defaultdict(list))
    for request, matrix in gradients.items():
        if not matrix.is_cpu:
            groups[matrix.device, request.memory.is_cpu][matrix.shape[1]].append(request)
    kept = {}
    for (device, goes_down), by_width in groups.items():
        sizes = [sum([gradients[r].numel() for r in alike]) for alike in by_width.values()]
        flat = torch.empty(sum(sizes), dtype=torch.float32, device=device)
        for (width, alike), block in zip(by_width.items(), flat.split(sizes), strict=True):
            torch.cat([readable(gradients[r].detach()) for r in alike], out=block.view(-1, width))
        arrival = link(device).down(flat) if goes_down else None
        ordered = [request for alike in by_width.values() for request in alike]
        flat = flat if arrival is None else arrival.tensor
        parts = flat.split_with_sizes([gradients[request].numel() for request in ordered])
        for request, part in zip(ordered, parts, strict=True):
            kept[request] = Kept.of_private(part.view(gradients[request].shape), arrival)
    return kept
