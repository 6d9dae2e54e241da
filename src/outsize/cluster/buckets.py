"""Dense gradients that travel while the backward pass goes on.

The parameters that were averaged last time are cut into buckets, alike on all workers. A worker
starts a bucket as soon as it has all its gradients, on a lane of its own, and waits for nobody.
When the pass ends the workers compare notes, and each starts what any other has. A bucket whose
gradients changed after it left is thrown away, and they are averaged as those without a bucket are.
If all workers share a host, a bucket lies in shared memory, and starting it only fills it.
Every way gives the same bits, so nothing depends on the timing or on the step before.
"""

import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.cluster.collectives import barrier
from outsize.cluster.envelopes import Step
from outsize.cluster.membership import rank, size, wire
from outsize.cluster.wire import ARENA, Started
from outsize.devices.choice import HOST
from outsize.torch_private import version_of

WHAT = "averaging dense gradients"
STARTED, UNSTARTED, SPOILED = 1, 2, 4
_ENOUGH = 2 << 20  # bytes in a bucket
_MOST = ARENA - (2 << 20)  # bytes in all buckets; the rest is for their padding


def cut(kinds: Sequence[tuple[torch.dtype, int] | None]) -> list[list[int]]:
    """Group parameters, given as their dtype and bytes, or None to leave one out.

    The last come first, as they usually do in a backward pass.
    """
    found: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    room = _MOST
    for place, kind in reversed(list(enumerate(kinds))):
        if kind is not None and 0 < kind[1] <= room:
            dtype, nbytes = kind
            members, held = filling.get(dtype, ([], _ENOUGH))
            if held >= _ENOUGH:
                found.append(members := [])
                held = 0
            members.append(place)
            filling[dtype], room = (members, held + nbytes), room - nbytes
    return found


class _Bucket:
    """Two workers swap all of it. Of more, each sums one slice and then hands that round."""

    def __init__(self, lane: int, offset: int, parameters: Sequence[Tensor]) -> None:
        self.lane, self.offset, self.dtype = lane, offset, parameters[0].dtype
        self.count = -(-sum(map(Tensor.numel, parameters)) // size()) * size()
        self.parameters = [weakref.ref(parameter) for parameter in parameters]
        self.shapes = [parameter.shape for parameter in parameters]
        self.own: list[Tensor] = []  # a view of `flat` for each parameter
        self.is_late = False  # whether its gradients have been seen to grow twice in a pass
        self.reset()

    def reset(self) -> None:
        self.arrived: set[int] = set()
        self.started: Started | None = None
        self.sent: list[tuple[weakref.ref[Tensor], int]] = []  # each gradient, and its version

    def gradients(self) -> list[Tensor] | None:
        """None unless all are there, and still what the bucket was made for."""
        found = []
        for reference, shape in zip(self.parameters, self.shapes, strict=True):
            gradient = None if (parameter := reference()) is None else parameter.grad
            if type(gradient) is not Tensor or gradient.layout is not torch.strided:
                return None
            if not gradient.is_cpu or (gradient.dtype, gradient.shape) != (self.dtype, shape):
                return None
            found.append(gradient)
        return found

    def is_spoiled(self) -> bool:
        if self.started is None:
            return not all(map(self._fits, self.parameters, self.shapes))
        gradients = self.gradients()
        if gradients is None or not self.sent:
            return True
        return any(
            then() is not now or version != version_of(now)
            for (then, version), now in zip(self.sent, gradients, strict=True)
        )

    def _fits(self, reference: "weakref.ref[Tensor]", shape: torch.Size) -> bool:
        held = reference()
        return held is not None and held.is_cpu and (held.dtype, held.shape) == (self.dtype, shape)

    def start_if_full(self) -> None:
        is_due = self.started is None and len(self.arrived) == len(self.shapes)
        if is_due and wire().is_usable and (gradients := self.gradients()) is not None:
            self.start(gradients)

    def start(self, gradients: Sequence[Tensor] | None) -> None:
        """Without gradients it sends zeros, only to match the others."""
        if not self.own:
            self._allocate()
        if gradients is None:
            self.flat.zero_()
        else:
            for gradient, own in zip(gradients, self.own, strict=True):
                torch.div(gradient.detach(), size(), out=own)  # A 16-bit sum could overflow.
            self.sent = [(weakref.ref(gradient), version_of(gradient)) for gradient in gradients]
        gives = {peer: self.slices[peer] for peer in self.theirs}
        self.started = [] if wire().arenas else wire().start(self.lane, gives, self.theirs)

    @torch.inference_mode(False)
    def _allocate(self) -> None:
        workers, nbytes = size(), self.count * self.dtype.itemsize

        def slices(flat: Tensor) -> Sequence[Tensor]:
            return [flat] * 2 if workers == 2 else flat.chunk(workers)

        if flats := [arena[self.offset :][:nbytes].view(self.dtype) for arena in wire().arenas]:
            self.flat = flats[rank()]
            self.theirs = {peer: slices(flats[peer])[rank()] for peer in wire().others}
        else:
            self.flat = torch.zeros(self.count, dtype=self.dtype, device=HOST)
            self.theirs = {peer: torch.empty_like(slices(self.flat)[0]) for peer in wire().others}
        self.slices = slices(self.flat)
        self.own = self._views(self.flat)
        self.others = self._views(self.theirs[1 - rank()]) if workers == 2 else []

    def _views(self, flat: Tensor) -> list[Tensor]:
        sizes = [shape.numel() for shape in self.shapes]
        parts = flat[: sum(sizes)].split_with_sizes(sizes)
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def sum_slice(self) -> None:
        """In the order of the ranks, as `all_reduce` does."""
        own = self.slices[rank()]
        total, *middle, last = (self.theirs.get(peer, own) for peer in range(size()))
        for part in middle:
            total.add_(part)
        torch.add(total, last, out=own)

    def deliver(self) -> None:
        gradients = self.gradients()
        assert gradients is not None
        for place, gradient in enumerate(gradients):
            if self.others:
                torch.add(self.own[place], self.others[place], out=gradient)
            else:
                gradient.copy_(self.own[place])


_buckets: list[_Bucket] = []
_by_identity: dict[int, _Bucket] = {}
_planned: list[tuple[object, ...]] = []
_full: list[_Bucket] = []
_noting = threading.Lock()


def note(parameter: Tensor, *, is_final: bool) -> None:
    """Hear that a gradient has grown, and whether it is to be averaged when this pass ends."""
    with _noting:
        bucket = _by_identity.get(id(parameter))
        if bucket is not None:
            bucket.is_late |= id(parameter) in bucket.arrived
            bucket.sent = []
            bucket.arrived.discard(id(parameter))
        while _full:  # Only now, when the other hooks of its last parameter have run too.
            _full.pop().start_if_full()
        if bucket is not None and is_final:
            bucket.arrived.add(id(parameter))
            _full.extend([] if bucket.is_late else [bucket])


def report() -> list[int]:
    """For each bucket, whether it has been `STARTED` here, and whether it is `SPOILED`."""
    _full.clear()
    for bucket in _buckets:
        bucket.start_if_full()
    return [
        (UNSTARTED if bucket.started is None else STARTED) + SPOILED * bucket.is_spoiled()
        for bucket in _buckets
    ]


def finish(parameters: Sequence[Tensor], progress: Sequence[int]) -> list[Tensor]:
    """Average the buckets that any worker has started, and return the other `parameters`.

    Every worker calls this after each `report`, with the union of all the reports.
    """
    left = {id(parameter): parameter for parameter in parameters}
    started: Started = []
    good = []
    for bucket, flags in zip(_buckets, progress, strict=True):
        if flags & STARTED:
            members = [id(reference()) for reference in bucket.parameters]
            if is_good := not flags & SPOILED and all(member in left for member in members):
                good.append(bucket)
                for member in members:
                    del left[member]
            if bucket.started is None:
                bucket.start(bucket.gradients() if is_good else None)
            started += bucket.started or ()
    step = Step("all_reduce (sum)", WHAT)
    if started or any(flags & STARTED and flags & UNSTARTED for flags in progress):
        wire().finish(step, started)
    if good and size() > 2:
        for bucket in good:
            bucket.sum_slice()
        slices = {peer: [bucket.slices[peer] for bucket in good] for peer in range(size())}
        wire().meet(step, dict.fromkeys(wire().others, slices.pop(rank())), slices, slices)
    for bucket in good:
        bucket.deliver()
    if good and size() == 2 and wire().arenas:
        barrier(what=WHAT)  # The other worker may still be reading.
    _plan(parameters)
    return list(left.values())


def _plan(parameters: Sequence[Tensor]) -> None:
    wanted: list[tuple[object, ...]] = [(id(p), p.dtype, p.shape, p.is_cpu) for p in parameters]
    if wanted == _planned and all(p() is not None for b in _buckets for p in b.parameters):
        for bucket in _buckets:
            bucket.reset()
        return
    groups = cut([(p.dtype, p.nbytes) if p.is_cpu and size() > 1 else None for p in parameters])
    _planned[:] = wanted
    _buckets.clear()
    _by_identity.clear()
    offset = 0
    for lane, group in enumerate(groups):
        _buckets.append(bucket := _Bucket(lane, offset, [parameters[place] for place in group]))
        _by_identity.update({id(parameters[place]): bucket for place in group})
        offset += -(-bucket.count * bucket.dtype.itemsize // 64) * 64
