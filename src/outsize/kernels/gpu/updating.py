"""Apply pending gradients to rows, each distinct row once."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.kernels.gpu.grouping import Entries, Span, group
from outsize.kernels.gpu.launching import Batch, Work, address_to_read, alignment, parts
from outsize.kernels.gpu.operands import Gradient, Step
from outsize.kernels.gpu.rows import STORED, tile_columns
from outsize.kernels.gpu.rules import NUMBERS, apply_rule
from outsize.kernels.gpu.summing import CHUNK, sum_carries

# Elements of a tile for each warp.
_SUMMED_PER_WARP = 512
_UPDATED_PER_WARP = 512


def update(steps: Sequence[Step]) -> None:
    """Sum each distinct row's gradients and apply a rule. No two steps may share a table."""
    if steps:
        tables = [(step.gradients, step.table.shape[0]) for step in steps]
        _apply(steps, *group(tables, steps[0].table.device))


def coalesce(
    gradients: Sequence[Gradient], limit: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the distinct rows below `limit`, ascending, and their summed float32 gradients."""
    entries, [span] = group([(gradients, limit)], device)
    keys, places = torch.unique_consecutive(entries.keys, return_inverse=True)
    rows = keys[: int((keys < limit).sum())].long()
    values = torch.empty(len(rows), width, dtype=torch.float32, device=device)
    step = Step("assign", values, gradients, 0, (), (0.0,) * NUMBERS)
    _apply([step], entries._replace(keys=places), [span._replace(limit=len(rows))])
    return rows, values


def _apply(steps: Sequence[Step], entries: Entries, spans: Sequence[Span]) -> None:
    kinds: defaultdict[tuple[str, torch.dtype, int], list[tuple[Step, Span]]] = defaultdict(list)
    for step, span in zip(steps, spans, strict=True):
        if span.entries:
            kinds[step.rule, step.table.dtype, step.table.shape[1]].append((step, span))
    device = entries.keys.device
    in_order = torch.empty_like(entries.sources), torch.empty_like(entries.scales)
    for (rule, dtype, width), alike in kinds.items():
        work: list[Work] = []
        addresses: list[int] = []
        chunks = 0
        for (_, table, gradients, seed, state, numbers, numbering), span in alike:
            matrices = (table.data_ptr(), *[tensor.data_ptr() for tensor in state], 0, 0)[:3]
            seed *= dtype is not torch.float32  # Only rounding reads it.
            programs = parts(span.entries, CHUNK)
            work.append(((*span, chunks, *matrices, seed, *numbering, *numbers), programs))
            chunks += programs
            addresses += matrices
            for gradient in gradients:
                addresses += (address_to_read(gradient.values), 4 * gradient.values.stride(0))
        wide = tile_columns(width)
        shape = (width, alignment(width, addresses), wide)
        carries = torch.empty(chunks, width, dtype=torch.float32, device=device)
        batch = Batch(device, work, floats=NUMBERS)
        warps = parts(CHUNK * wide, _SUMMED_PER_WARP)
        batch.run(sum_carries, *entries, *in_order, carries, *shape, warps=warps)
        scratch = (entries.keys, *in_order, carries)
        warps = parts(CHUNK * wide, _UPDATED_PER_WARP)
        batch.run(apply_rule, *scratch, rule, STORED[dtype], *shape, warps=warps)
