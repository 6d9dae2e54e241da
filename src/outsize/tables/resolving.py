"""Turn the ids and offsets of some requests into rows and bounds, or say what is wrong.

The results are private copies, so a caller may reuse its buffers before the optimizer steps.
"""

from collections.abc import Sequence

import torch

from outsize.errors import IdError
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import ABSENT, BAD_ID, BAD_OFFSETS, SOME_ABSENT, Resolve
from outsize.kernels.launch import Work, launch
from outsize.tables.handle import Handle, rows_of
from outsize.tables.request import Request

_RESOLVE = Kernel("resolve")
_IDS_PER_PART = 8192


def resolve(requests: Sequence[Request]) -> None:
    """Check every request, and only then insert the new keys of those that may."""
    for request, flags in zip(requests, _run(requests), strict=True):
        if flags & SOME_ABSENT and request.inserts and isinstance(request.weight, Handle):
            rows = request.row_tensor()
            request.weight.store.insert(request.ids.reshape(-1), rows, int((rows == ABSENT).sum()))


def _run(requests: Sequence[Request]) -> list[int]:
    sizes = [r.ids.numel() + (0 if r.offsets is None else r.shape[0] + 1) for r in requests]
    memory = torch.empty(sum(sizes), dtype=torch.int64, device="cpu")
    base, start = memory.data_ptr(), 0
    work: list[Work] = []
    alive = []
    for request, size in zip(requests, sizes, strict=True):
        ids = request.ids if request.ids.dim() == 1 else request.ids.reshape(-1)
        count, offsets, settings = ids.shape[0], request.offsets, request.settings
        request.memory, request.start, request.rows = memory, start, base + 8 * start
        request.bounds = 0 if offsets is None else request.rows + 8 * count
        start += size

        matrix, pairs, _ = rows_of(request.weight)
        pairs = request.pairs if pairs is None else pairs
        alive.append((ids, pairs))
        # torch's Embedding returns whatever its padding row holds; a keyed table has no such row.
        padded = settings.padding_idx is not None and (bool(settings.mode) or pairs is not None)
        job = Resolve(
            *_strided(ids),
            matrix.shape[0],
            padded,
            settings.padding_idx or 0,
            *((0, 0) if pairs is None else (pairs.data_ptr(), pairs.shape[0])),
            request.rows,
            *((0, 0, 0, 0) if offsets is None else _strided(offsets)),
            0 if offsets is None else request.shape[0],
            request.bounds,
        )
        work.append((job, count // _IDS_PER_PART + 1))

    found = launch(_RESOLVE, work, parallel=start > _IDS_PER_PART)
    for request, flags in zip(requests, found, strict=True):
        if flags & BAD_OFFSETS:
            raise request.error(_explain_offsets(request))
        if flags & BAD_ID:
            raise IdError(f"{request.settings.label}: {_explain_ids(request)}")
    return found


def _strided(vector: torch.Tensor) -> tuple[int, int, int, int]:
    size = vector.itemsize
    return vector.data_ptr(), size, vector.stride(0) * size, vector.shape[0]


def _explain_ids(request: Request) -> str:
    bad = (request.row_tensor() == ABSENT).view(request.ids.shape)
    place = tuple(bad.nonzero()[0].tolist())
    count, width = request.weight.shape
    kind = "EmbeddingBag" if request.settings.mode else "Embedding"
    return (
        f"id {int(request.ids[place])} at position {place[0] if len(place) == 1 else place} is "
        f"outside [0, {count}). For unbounded ids, use {kind}(None, {width})."
    )


def _explain_offsets(request: Request) -> str:
    offsets, count = request.offsets, request.ids.numel()
    assert offsets is not None
    if offsets[0] != 0:
        return f"offsets must start at 0, not {int(offsets[0])}."
    place = int(((offsets[1:] < offsets[:-1]) | (offsets[1:] > count)).nonzero()[0]) + 1
    value = int(offsets[place])
    if value > count:
        return f"offset {value} at position {place} is past the end of the {count} ids."
    return (
        f"offsets must not fall, but {value} at position {place} follows {int(offsets[place - 1])}."
    )
