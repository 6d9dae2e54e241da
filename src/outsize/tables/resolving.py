"""Turn the ids and offsets of some requests into rows and bounds, or say what is wrong.

The results are private copies, so a caller may reuse its buffers before the optimizer steps.
"""

from collections.abc import Sequence

import torch

from outsize.errors import IdError
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import ABSENT, BAD_ID, BAD_OFFSETS, SOME_ABSENT, Resolve
from outsize.kernels.launch import Work, launch
from outsize.tables.disk.store import disk_store
from outsize.tables.handle import Handle, is_keyed, is_paged, rows_of
from outsize.tables.keyed import KeyedStore
from outsize.tables.request import Request
from outsize.tables.rows import CPU, Rows, readable
from outsize.tables.stores import PAGING

_RESOLVE = Kernel("resolve")
_IDS_PER_PART = 8192


def resolve(requests: Sequence[Request]) -> list[Rows]:
    """Check every request, then insert the new keys of those that may. Return each one's table."""
    if not any(is_paged(request.weight) for request in requests):
        return _resolve_in_memory(requests)
    with PAGING:
        _resolve_in_memory([request for request in requests if not is_paged(request.weight)])
        for request in requests:  # One at a time, since tied tables share their cache.
            _page_in(request)
        return [rows_of(request.weight) for request in requests]


def _page_in(request: Request) -> None:
    if (store := disk_store(request.weight)) is None:
        return
    [flags] = _run([request], [store.rows()])
    if flags and store.length is not None:
        lowest, highest = request.ids.aminmax()
        if int(lowest) < 0 or int(highest) >= store.length:
            raise outside_error(request)
    store.hold(request)
    try:
        store.complete(
            request.ids, request.row_tensor(), some_absent=bool(flags), inserts=request.inserts
        )
    except BaseException:  # The traceback may keep the request alive.
        store.release(request)
        raise


def _resolve_in_memory(requests: Sequence[Request]) -> list[Rows]:
    tables = [rows_of(request.weight) for request in requests]
    growing = [
        (request, request.weight.store)
        for request, flags in zip(requests, _run(requests, tables), strict=True)
        if flags & SOME_ABSENT and request.inserts and isinstance(request.weight, Handle)
    ]
    if not growing:
        return tables
    del tables  # They would pin the rows in place.
    for request, store in growing:
        assert isinstance(store, KeyedStore)
        rows = request.row_tensor()
        store.insert(request.ids.reshape(-1), rows, int((rows == ABSENT).sum()))
    return [rows_of(request.weight) for request in requests]


def _run(requests: Sequence[Request], tables: Sequence[Rows]) -> list[int]:
    sizes = [r.count if r.offsets is None else r.count + r.shape[0] + 1 for r in requests]
    memory = torch.empty(sum(sizes), dtype=torch.int64, device=CPU)
    base, start = memory.data_ptr(), 0
    work: list[Work] = []
    alive = []
    for request, table, size in zip(requests, tables, sizes, strict=True):
        request.ids = ids = readable(request.ids)
        if (offsets := request.offsets) is not None:
            request.offsets = offsets = readable(offsets)
        count = request.count
        request.memory, request.start, request.rows = memory, start, base + 8 * start
        request.bounds = 0 if offsets is None else request.rows + 8 * count
        start += size

        id_bytes = id_stride = ids.itemsize
        if not ids.is_contiguous():
            alive.append(ids := ids.reshape(-1))
            id_stride *= ids.stride(0)
        pairs = table.pairs if request.pairs is None else request.pairs
        # torch's Embedding returns whatever its padding row holds; a keyed table has no such row.
        padding = request.settings.padding_idx
        padded = padding is not None and (
            request.settings.mode is not None
            or request.pairs is not None
            or is_keyed(request.weight)
        )
        job = Resolve(
            ids.data_ptr(),
            id_bytes,
            id_stride,
            count,
            table.count,
            padded,
            padding or 0,
            0 if pairs is None else pairs.data_ptr(),
            0 if pairs is None else pairs.shape[0],
            request.rows,
            *(() if offsets is None else _offset_fields(request, offsets)),
        )
        work.append((job, count // _IDS_PER_PART + 1))

    found = launch(_RESOLVE, work, parallel=start > _IDS_PER_PART)
    for request, flags in zip(requests, found, strict=True):
        if flags & BAD_OFFSETS:
            raise request.error(_explain_offsets(request))
        if flags & BAD_ID:
            raise outside_error(request)
    return found


def _offset_fields(request: Request, offsets: torch.Tensor) -> tuple[int, ...]:
    size, bags = offsets.itemsize, request.shape[0]
    return offsets.data_ptr(), size, offsets.stride(0) * size, len(offsets), bags, request.bounds


def outside_error(request: Request) -> IdError:
    count, width = request.weight.shape
    ids = request.ids.long()
    place = tuple(((ids < 0) | (ids >= count)).nonzero()[0].tolist())
    kind = "EmbeddingBag" if request.settings.mode else "Embedding"
    return IdError(
        f"{request.settings.label}: id {int(ids[place])} at position "
        f"{place[0] if len(place) == 1 else place} is outside [0, {count}). For unbounded ids, use "
        f"{kind}(None, {width})."
    )


def _explain_offsets(request: Request) -> str:
    offsets, count = request.offsets, request.count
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
