"""Copies to and from a device. One with pinned memory counts as done only after a wait."""

import torch

from simulated_gpu import memory, streams


def copy_(target, source, non_blocking=False):
    memory.start()
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source)
    if source.is_meta or target.is_meta:
        torch.empty_like(target, device="meta" if target.is_meta else "cpu").copy_(
            source if source.is_meta else torch.empty_like(source, device="meta")
        )
        return target
    stream = streams.current_stream((target if source.is_cpu else source).device)
    peer = None if target.is_cpu else streams.current_stream(target.device)
    stream.wait_stream(peer or stream)
    tick = stream.tick()
    for tensor, written in ((source, False), (target, True)):
        if not tensor.is_cpu:
            memory.use(tensor, stream, written, "a copy")
            if not (source.is_cpu or target.is_cpu) and (block := memory.block_of(tensor)):
                block.recorded.add(stream)
    (peer or stream).wait_stream(stream)
    into, outof = (each if each.is_cpu else memory.host_view(each) for each in (target, source))
    if non_blocking and target.is_cpu and memory.is_pinned(target):
        streams.pending.append((stream, tick, _arriving_late(memory.host_view(into), outof)))
        return target
    if non_blocking and source.is_cpu and memory.is_pinned(source):
        streams.pending.append((stream, tick, _left_alone(memory.host_view(outof))))
    elif target.is_cpu or (source.is_cpu and not non_blocking):
        stream.synchronize()
    into.copy_(outof)
    return target


def _arriving_late(target, source):
    values = source.clone()
    target.fill_(torch.nan if target.is_floating_point() else 113)
    return lambda: target.copy_(values)


def _left_alone(source):
    before = source.clone()

    def check():
        if not ((source == before) | (before != before)).all():
            raise memory.RaceError("a pinned buffer was written before its copy was waited for")

    return check


def to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    form = memory_format or torch.preserve_format
    result = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=form)
    if non_blocking and result.is_cpu:
        memory.pin(result)
    return result.copy_(tensor, non_blocking)


def moved(tensor, device):
    if not tensor.is_sparse:
        return tensor.to(device)
    parts = tensor._indices().to(device), tensor._values().to(device)
    coalesced = tensor.is_coalesced()
    return torch.sparse_coo_tensor(
        *parts, tensor.shape, is_coalesced=coalesced, check_invariants=False
    )
