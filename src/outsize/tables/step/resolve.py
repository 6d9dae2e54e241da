"""Turn the ids and offsets of some requests into rows and bounds, or say what is wrong.

The results are private copies, so a caller may reuse its buffers before the optimizer steps.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outsize.devices.choice import HOST
from outsize.devices.transfers import Arrival, link
from outsize.kernels.catalog import Kernel
from outsize.kernels.jobs import BAD_ID, BAD_OFFSETS, SOME_ABSENT
from outsize.kernels.launch import Work, launch
from outsize.tables.journal import note_places, open_journals
from outsize.tables.parameter import Handle, is_keyed, is_paged, rows_of, store_of
from outsize.tables.request import Request, outside_error, words
from outsize.tables.rows import Rows, readable
from outsize.tables.step.transfers import bring_inputs
from outsize.tables.stores.base import PAGING, Store
from outsize.tables.stores.memory import Lookup, complete_together

Check = Callable[[], None]
_Growing = tuple[Request, Store, int]  # a lookup that may insert, and its flags

_RESOLVE = Kernel("resolve")
_IDS_PER_PART = 8192
_NO_OFFSETS = (0,) * 6


def resolve(requests: Sequence[Request], checks: list[Check] | None = None) -> list[Rows]:
    """Check every request, then insert the new keys of those that may. Return each one's table.

    A check that waits for a GPU may be added to `checks`, for the caller to make once it has
    queued more work. Until then the rows are safe to pool, but not to write.
    """
    for request in requests:
        if request.uses_gpu:
            return _resolve_with_gpus(requests, checks)
    return _resolve_on_host(requests)


def _resolve_with_gpus(requests: Sequence[Request], checks: list[Check] | None) -> list[Rows]:
    bring_inputs(requests)
    on_host, on_gpus = [], defaultdict(list)
    for request in requests:
        if request.weight.is_cpu:
            on_host.append(request)
        else:
            on_gpus[request.weight.device, request.ids.is_cpu].append(request)
    found: dict[Request, Rows] = {}
    waiting: list[Check] = []
    for (device, has_host_ids), group in on_gpus.items():
        tables = [rows_of(request.weight) for request in group]
        found.update(zip(group, tables, strict=True))
        if has_host_ids:
            _run(group, tables)
            memory = link(device).up(group[0].memory).get()
            for request in group:
                request.place(memory, memory.data_ptr(), request.start)
        else:
            from outsize.tables.step import on_gpu

            flags = on_gpu.resolve(group, tables, device)
            waiting.append(functools.partial(_check_on_arrival, group, flags))
    if checks is not None and not any(r.inserts and is_keyed(r.weight) for r in on_host):
        checks += waiting
    else:
        for check in waiting:
            check()
    if on_host:
        found.update(zip(on_host, _resolve_on_host(on_host), strict=True))
    return [found[request] for request in requests]


def _resolve_on_host(requests: Sequence[Request]) -> list[Rows]:
    paged = [r for r in requests if type(r.weight) is Handle and r.weight.store.is_paged]
    if not paged:
        return _resolve_in_memory(requests)
    with PAGING:
        _resolve_in_memory([request for request in requests if not is_paged(request.weight)])
        for request in paged:  # One at a time, since tied tables share their cache.
            _page_in(request)
        return [rows_of(request.weight) for request in requests]


def _page_in(request: Request) -> None:
    store = store_of(request.weight)
    [flags] = _run([request], [store.rows()])
    if flags and store.length is not None:
        lowest, highest = request.ids.aminmax()
        if int(lowest) < 0 or int(highest) >= store.length:
            raise outside_error(request)
    store.hold(request)
    try:
        sightings = request.sightings if request.inserts else None
        places = request.row_tensor()
        store.complete(request.ids, places, some_absent=bool(flags), sightings=sightings)
        _note_new_keys(request, flags)
    except BaseException:  # The traceback may keep the request alive.
        store.release(request)
        raise


def _resolve_in_memory(requests: Sequence[Request]) -> list[Rows]:
    tables = [rows_of(request.weight) for request in requests]
    growing, may_learn = [], torch.is_grad_enabled()
    for request, flags in zip(requests, _run(requests, tables), strict=True):
        if type(request.weight) is Handle and (request.inserts or may_learn):
            (store := request.weight.store).hold(request)
            if request.inserts and (flags & SOME_ABSENT or store.usage):
                growing.append((request, store, flags))
    if not growing:
        return tables
    del tables  # They would pin the rows in place.
    while growing := _complete_one_each(growing):
        # An earlier request may have admitted some of their keys.
        later, stores, _ = zip(*growing, strict=True)
        found = _run(later, [store.rows() for store in stores])
        growing = list(zip(later, stores, found, strict=True))
    return [rows_of(request.weight) for request in requests]


def _complete_one_each(growing: Sequence[_Growing]) -> list[_Growing]:
    """Complete the first request of each store, and return the others."""
    first: dict[Store, _Growing] = {}
    later = [each for each in growing if first.setdefault(each[1], each) is not each]
    complete_together(
        [
            Lookup(store, request.ids, request.row_tensor(), bool(flags), request.sightings)
            for request, store, flags in first.values()
        ]
    )
    for request, _, flags in first.values():
        _note_new_keys(request, flags)
    return later


def _note_new_keys(request: Request, flags: int) -> None:
    if flags and open_journals and request.inserts and is_keyed(request.weight):
        note_places(request.weight, request.row_tensor())


def _run(requests: Sequence[Request], tables: Sequence[Rows]) -> list[int]:
    """Resolve ids that are on the host. Of rows, which need not be, only the number is read."""
    memory = torch.empty(words(requests), dtype=torch.int64, device=HOST)
    base, start = memory.data_ptr(), 0
    work: list[Work] = []
    alive = []
    for request, table in zip(requests, tables, strict=True):
        ids, offsets, count = request.ids, request.offsets, request.count
        start = request.place(memory, base, start)
        if type(ids) is not Tensor or not (source := ids.data_ptr()):
            request.ids = ids = readable(ids)
            source = ids.data_ptr()
        id_bytes = id_stride = ids.itemsize
        if not ids.is_contiguous():
            if request.length != 1 or request.settings.mode is None:  # Or it is one column.
                alive.append(ids := ids.reshape(-1))
            source, id_stride = ids.data_ptr(), id_bytes * ids.stride(0)
        if (padding := request.settings.padding_idx) is not None:
            padding = request.skipped_id(
                keyed=request.pairs is not None or is_keyed(request.weight)
            )
        pairs = table.pairs if request.pairs is None else request.pairs
        index, slots = (0, 0) if pairs is None else (pairs.data_ptr(), pairs.shape[0])
        job = (  # a `jobs.Resolve`
            source, id_bytes, id_stride, count, table.count, padding is not None, padding or 0,
            index, slots, request.rows,
        ) + (_NO_OFFSETS if offsets is None else _offset_fields(request, offsets))  # fmt: skip
        work.append((job, count // _IDS_PER_PART + 1))

    found = launch(_RESOLVE, work, parallel=start > _IDS_PER_PART)
    if any(found):
        check_flags(requests, found)
    return found


def _check_on_arrival(requests: Sequence[Request], flags: Arrival) -> None:
    check_flags(requests, flags.get().tolist())


def check_flags(requests: Sequence[Request], found: Sequence[int]) -> None:
    """Raise what a kernel has found wrong with their ids or offsets."""
    for request, flags in zip(requests, found, strict=True):
        if flags & BAD_OFFSETS:
            raise request.error(_explain_offsets(request))
        if flags & BAD_ID:
            raise outside_error(request)


def _offset_fields(request: Request, offsets: Tensor) -> tuple[int, ...]:
    request.offsets = offsets = readable(offsets)
    size = offsets.itemsize
    given = offsets.data_ptr(), size, offsets.stride(0) * size, offsets.shape[0]
    return *given, request.bags, request.bounds


def _explain_offsets(request: Request) -> str:
    assert request.offsets is not None
    offsets, count = request.offsets.cpu(), request.count
    if offsets[0] != 0:
        return f"offsets must start at 0, not {int(offsets[0])}."
    place = int(((offsets[1:] < offsets[:-1]) | (offsets[1:] > count)).nonzero()[0]) + 1
    value = int(offsets[place])
    if value > count:
        return f"offset {value} at position {place} is past the end of the {count} ids."
    return (
        f"offsets must not fall, but {value} at position {place} follows {int(offsets[place - 1])}."
    )
