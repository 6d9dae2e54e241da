"""The one way in which tensors cross workers: a checked, watched meeting, over Gloo's send.

Gloo trusts both ends to agree on size and dtype, and aborts or garbles data if they do not. So two
workers first swap envelopes. A receive for the next envelope is always posted, which lets a small
message cross in one trip. What does not fit follows in pieces, once both sides are seen to agree.
Workers on one host keep their envelopes in shared memory, and Gloo only says that one is ready.
Tensors on a GPU follow by NCCL if every worker has a GPU of its own, and else go through the host.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from outsize.cluster import envelopes, neighbours
from outsize.cluster.envelopes import (
    Envelope,
    Side,
    Spec,
    Step,
    allocate,
    batches,
    blank_like,
    is_packed,
    packed,
)
from outsize.cluster.liveness import FOREVER, LinkError, Watch
from outsize.cluster.nccl import Nccl
from outsize.cluster.trust import Signer
from outsize.devices.choice import HOST, KIND, checked, runtime
from outsize.errors import ClusterError

_ENVELOPE, _HEADER, _PIECE, _NEVER, _LANES = range(5)  # Gloo's tags
_MIB = 1 << 20
ARENA = 258 * _MIB  # bytes that each worker has for `buckets`, if all share a host
_Parcels = dict[int, list[Tensor]]
Started = list[tuple[int, Any]]  # Gloo's operations, each with its peer


class Wire:
    def __init__(self, group: Any, watch: Watch, size: int, signer: Signer) -> None:
        self.signer = signer
        self.watch, self.rank, self.size = watch, watch.rank, size
        self._group, self._pid, self._lock = group, os.getpid(), threading.Lock()
        self.nccl: Nccl | None = None
        # Two batches are under way at once, in both directions, with every peer.
        self._batch = 32 * _MIB // size
        capacity = min(4 * _MIB, self._batch)
        self.others = peers = [peer for peer in range(size) if peer != self.rank]
        self._inboxes = {peer: Envelope(_blank(capacity)) for peer in peers}
        self._outboxes = {peer: Envelope(_blank(capacity)) for peer in peers}
        self._slots = {peer: inbox.buffer for peer, inbox in self._inboxes.items()}  # Gloo's
        # For each peer on this host, an inbox and an outbox: of the next meeting, and of the last.
        self._shared: dict[int, list[tuple[Envelope, Envelope]]] = {}
        self._bell = torch.zeros(1, dtype=torch.uint8, device="cpu")
        self.arenas: list[Tensor] = []  # every worker's, or none
        self._arrivals: dict[int, Any] = {}
        # Each operation with its peer. After a failure, Gloo may still use their buffers.
        self._posted: list[tuple[int, Any]] = []
        for peer in peers:
            self._listen(peer)

    def share_memory(self, nearby: Sequence[int]) -> None:
        """Every worker calls this once, with the workers that seem to be on its host, and itself.

        Each pair has two envelopes each way. A worker fills one again only after the next meeting,
        for which its peer is ready only when it has emptied that one.
        """
        capacity = 16 * _MIB // self.size // 4096 * 4096
        nbytes, step = 2 * capacity * self.size + ARENA, Step("sharing memory")

        def tell(words: Sequence[int]) -> dict[int, list[int]]:
            own = [torch.tensor(words, dtype=torch.int64, device="cpu")]
            found = self.meet(step, dict.fromkeys(self.others, own), self.others)
            return {peer: found.get(peer, own)[0].tolist() for peer in range(self.size)}

        with neighbours.offered(nbytes) as offer:
            offers = tell(offer)
            tried = {w: neighbours.accept(neighbours.Offer(*offers[w]), nbytes) for w in nearby}
            regions = {worker: region for worker, region in tried.items() if region is not None}
            reached = tell(list(regions))

        def box(writer: int, reader: int, turn: int) -> Envelope:
            start = (2 * reader + turn) * capacity
            return Envelope(regions[writer][start : start + capacity], is_shared=True)

        for peer in self.others:
            if all({self.rank, peer} <= set(reached[worker]) for worker in (self.rank, peer)):
                self._shared[peer] = [
                    (box(peer, self.rank, turn), box(self.rank, peer, turn)) for turn in (0, 1)
                ]
        if all(len(own) == self.size for own in reached.values()):
            self.arenas = [regions[worker][-ARENA:] for worker in range(self.size)]

    def blank_for(self, peer: int, spec: Spec) -> Tensor:
        """A tensor for the very next meeting with `peer`. As the last one given, it needs no copy.

        It may lie in an envelope, and so is of no use after that meeting.
        """
        is_near = peer in self._shared and self.is_usable and not self._lock.locked()
        lent = self._shared[peer][0][1].last(spec) if is_near else None
        return allocate(spec) if lent is None else lent

    def meet(
        self,
        step: Step,
        outgoing: Mapping[int, Sequence[Tensor]],
        sources: Collection[int],
        into: Mapping[int, Sequence[Tensor]] | None = None,
        meanwhile: Callable[[], None] | None = None,
        borrows: bool = False,
    ) -> dict[int, list[Tensor]]:
        """Give `outgoing` and take from `sources`, into new tensors unless `into` has some.

        `meanwhile` is called once, when the bulk of what this worker gives is on its way. With
        `borrows`, a peer's last tensor may lie in its envelope, and lasts until the next meeting.
        """
        for tensors in (*outgoing.values(), *(into or {}).values()):
            for tensor in tensors:
                envelopes.require_plain(tensor)
        with self.turn(step):
            peers = sorted({*outgoing, *sources})
            self.watch.begin(_purpose(step, bool(outgoing)), peers)
            return self._meet(step, peers, outgoing, sources, into or {}, meanwhile, borrows)

    @property
    def is_usable(self) -> bool:
        """It is not after a failure, or in a child of the worker."""
        return os.getpid() == self._pid and self.watch.failure is None

    def start(self, lane: int, gives: Mapping[int, Tensor], takes: Mapping[int, Tensor]) -> Started:
        """Begin a transfer of packed tensors outside any meeting, for `finish` to wait for.

        Nothing is checked: both ends must know the sizes, and start the same `lane` once. This
        never waits or fails, so workers may start lanes in any order among their meetings.
        """
        started: Started = []
        for operation, tensors in ((self._group.recv, takes), (self._group.send, gives)):
            for peer, tensor in tensors.items():
                work = None
                with contextlib.suppress(RuntimeError):
                    work = operation([tensor], peer, _LANES + lane)
                started.append((peer, work))
        return started

    def finish(self, step: Step, started: Started) -> None:
        """A meeting of all workers, each of which has started the same lanes before it."""
        self.meet(step, dict.fromkeys(self.others, ()), self.others)
        with self.turn(step):
            self._posted += started
            self._complete(len(self._posted))

    @contextlib.contextmanager
    def turn(self, step: Step) -> Iterator[None]:
        """Have the wire alone for a block. Any error in it ends the cluster."""
        if os.getpid() != self._pid:
            raise ClusterError(f"{step} was called in a child of worker {self.rank}.")
        if not self._lock.acquire(blocking=False):
            raise ClusterError(
                f"worker {self.rank} called {step} during another transfer. "
                "Use the cluster from one thread at a time."
            )
        try:
            yield
        except LinkError as error:
            self.watch.explain(error)
        except BaseException as error:  # The peers are left in the middle of a meeting.
            self.watch.say_farewell(f"worker {self.rank} was stopped in {step} by {error!r}.")
            raise
        finally:
            self._lock.release()

    def sever(self) -> None:
        """Close every link, which wakes most waits. A receive that times out does just that."""
        for peer in self._inboxes:
            with contextlib.suppress(RuntimeError):
                nothing = torch.empty(1, device="cpu")
                self._group.recv([nothing], peer, _NEVER).wait(timedelta(milliseconds=1))

    def _meet(
        self,
        step: Step,
        peers: list[int],
        outgoing: Mapping[int, Sequence[Tensor]],
        sources: Collection[int],
        into: Mapping[int, Sequence[Tensor]],
        meanwhile: Callable[[], None] | None,
        borrows: bool,
    ) -> dict[int, list[Tensor]]:
        sides, unsent, unfilled, incoming = {}, {}, {}, {}
        by_nccl: tuple[_Parcels, _Parcels] = {}, {}  # what leaves, and what arrives
        for peer in peers:
            gives = tuple(map(envelopes.spec, outgoing[peer])) if peer in outgoing else None
            takes = tuple(map(envelopes.spec, into[peer])) if peer in into else peer in sources
            sides[peer] = Side(step, gives, takes)
            header = envelopes.encode(sides[peer])
            by_gloo, by_nccl[0][peer] = self._routes(outgoing.get(peer, ()))
            if is_shared := peer in self._shared:
                self._inboxes[peer], self._outboxes[peer] = self._shared[peer][0]
                self._shared[peer].reverse()
            message, unsent[peer] = self._outboxes[peer].fill(header, by_gloo)
            self._post(self._group.send, self._bell if is_shared else message, peer, _ENVELOPE)
        if meanwhile and not any(unsent.values()):
            meanwhile()
        sent = len(self._posted)
        self._posted += [(peer, self._arrivals.pop(peer, None)) for peer in peers]
        self._complete(2 * sent)
        for peer, theirs in self._read_sides(sides).items():
            if not envelopes.agree(sides[peer], theirs):
                self.watch.fail(envelopes.disagreement({self.rank: sides[peer], peer: theirs}))
            if theirs.gives is not None:
                if peer in into:
                    given = into[peer]
                elif borrows and (lent := self._lent(peer, theirs.gives)) is not None:
                    given = [*self._allocate(theirs.gives[:-1], outgoing), lent]
                else:
                    given = self._allocate(theirs.gives, outgoing)
                incoming[peer] = list(given)
                by_gloo, by_nccl[1][peer] = self._routes(given)
                unfilled[peer] = self._inboxes[peer].empty_into(by_gloo)
        staged = []
        if streaming := [peer for peer in peers if unsent[peer] or unfilled.get(peer)]:
            # A meeting of its own: a peer may still be held up by the envelope of a third worker.
            self.watch.begin(_purpose(step, bool(outgoing)), streaming)
            staged = self._stream(unsent, unfilled)
        for peer in peers:  # The last pieces travel meanwhile.
            self._listen(peer)
        if meanwhile and any(unsent.values()):
            meanwhile()
        self._complete(len(self._posted), staged)
        if self.nccl:
            self.nccl.swap(*by_nccl, _purpose(step, bool(outgoing)))
        return incoming

    def _lent(self, peer: int, specs: Sequence[Spec]) -> Tensor | None:
        return self._inboxes[peer].lend(specs[-1]) if specs else None

    def _routes(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
        """Those that travel by Gloo, and those that travel by NCCL."""
        if not self.nccl:
            return tensors, []
        return [t for t in tensors if t.is_cpu], [t for t in tensors if not t.is_cpu]

    def _allocate(
        self, specs: Sequence[Spec], outgoing: Mapping[int, Sequence[Tensor]]
    ) -> list[Tensor]:
        """What left a GPU arrives on ours: that of our own tensors, or else the current one."""
        gpu = self.nccl.device if self.nccl else HOST
        if not self.nccl and any(on_gpu for _, _, on_gpu in specs) and runtime().device_count():
            own = (t.device for tensors in outgoing.values() for t in tensors if not t.is_cpu)
            gpu = next(own, None) or checked(KIND)
        return [allocate(spec, gpu if spec[2] else HOST) for spec in specs]

    def _read_sides(self, own: dict[int, Side]) -> dict[int, Side]:
        """A header that lists very many tensors follows its envelope."""
        long = {}
        for peer, side in own.items():
            if not self._outboxes[peer].holds(self._outboxes[peer].header_length()):
                header = torch.frombuffer(bytearray(envelopes.encode(side)), dtype=torch.uint8)
                self._post(self._group.send, header, peer, _HEADER)
            if not self._inboxes[peer].holds(length := self._inboxes[peer].header_length()):
                long[peer] = allocate((torch.uint8, (length,), False))
                self._post(self._group.recv, long[peer], peer, _HEADER)
        self._complete(len(self._posted))
        return {
            peer: envelopes.decode(
                long[peer].numpy().tobytes() if peer in long else self._inboxes[peer].header()
            )
            for peer in own
        }

    def _stream(self, unsent: _Parcels, unfilled: _Parcels) -> list[tuple[Tensor, Tensor]]:
        """Post each round before the last is awaited. Return what the final one stages.

        Each round counts as a meeting, since one slow peer keeps the next round from all.
        """
        lanes = [(peer, False, tensors) for peer, tensors in unfilled.items()]
        lanes += [(peer, True, tensors) for peer, tensors in unsent.items()]
        cut = [batches([t.detach() for t in tensors], self._batch) for _, _, tensors in lanes]
        copies = not all(is_packed(t) for _, _, tensors in lanes for t in tensors)
        staged: list[tuple[Tensor, Tensor]] = []
        for round_ in zip_longest(*cut, fillvalue=()):
            earlier, landed, staged = len(self._posted), staged, []
            met = sorted({lane[0] for lane, batch in zip(lanes, round_, strict=True) if batch})
            self.watch.advance(met)
            for (peer, sending, _), batch in zip(lanes, round_, strict=True):
                for piece in batch:
                    if sending:
                        self._post(self._group.send, packed(piece), peer, _PIECE)
                    elif is_packed(piece):
                        self._post(self._group.recv, piece, peer, _PIECE)
                    else:
                        staged.append((piece, blank_like(piece)))
                        self._post(self._group.recv, staged[-1][1], peer, _PIECE)
            if copies:  # Otherwise nothing takes memory, and all rounds may be posted at once.
                self._complete(earlier, landed, ahead=met)
        return staged

    def _listen(self, peer: int) -> None:
        with contextlib.suppress(RuntimeError):  # A peer may leave, unless we meet it again.
            self._arrivals[peer] = self._group.recv([self._slots[peer]], peer, _ENVELOPE)

    def _post(self, operation: Any, tensor: Tensor, peer: int, tag: int) -> None:
        try:
            self._posted.append((peer, operation([tensor], peer, tag)))
        except RuntimeError as error:
            raise LinkError(error) from None

    def _complete(
        self, count: int, staged: Sequence[tuple[Tensor, Tensor]] = (), ahead: Sequence[int] = ()
    ) -> None:
        """Wait for the oldest `count` operations, and put what they staged in its place."""
        if count:
            self.watch.wait(partial(_await, self._posted, count, self.watch), ahead)
            del self._posted[:count]
        for piece, buffer in staged:
            piece.copy_(buffer)


def _blank(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def _await(works: list[tuple[int, Any]], count: int, watch: Watch) -> None:
    try:
        for peer, work in works[:count]:
            watch.awaited = (peer,)
            if work is None:
                raise LinkError("the connection is closed")
            work.wait(FOREVER)
    except RuntimeError as error:
        raise LinkError(error) from None


def _purpose(step: Step, sending: bool) -> str:
    if step.operation != envelopes.TRANSFER:
        return f"{{}} in {step}"
    return "{} to receive a tensor" if sending else "a tensor from {}"
