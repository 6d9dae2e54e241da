"""The loop's view: passes over a dataset, the place they have reached, and delivery to a GPU."""

import numbers
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from outsize import cluster
from outsize.cluster.collectives import gather_objects
from outsize.cluster.placement import lockstep
from outsize.devices.choice import Device, checked, is_gpu, use
from outsize.devices.transfers import link
from outsize.errors import ArgumentError, ClusterError, DataError
from outsize.feed.order import Plan, differences
from outsize.feed.readers import Job, Readers
from outsize.feed.samples import Collate, TensorRows, source_for

_LONGEST_TIMEOUT = 86_400.0


class Feed:
    """Batches that depend on the seed, the epoch and the position, and on nothing else.

    `batch_size` is global: with `sharded`, each worker gets its share of every batch, which may
    be empty. `readers` processes keep `prefetch` batches each ahead of the loop. A sample that
    takes over `timeout` seconds is an error. With `device`, each batch is copied to that GPU while
    the loop works on the one before.

    A pass goes on from where the last one stopped. The epoch ends with the pass that got its last
    batch. `epoch` counts from 0, and `position` is the number of its batches given so far.

    For the batch last given, `count` is this worker's samples and `total` is all workers'. A mean
    loss times `weight` has gradients whose average over the workers is the global mean's.
    `waited` is all the seconds that the loop has spent waiting for batches.
    """

    count: int
    total: int
    weight: float
    waited: float

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        prefetch: int = 2,
        readers: int = 0,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        sharded: bool = True,
        timeout: float = 300,
        device: Device | None = None,
    ) -> None:
        self._source = source_for(dataset, collate_fn)
        fingerprint = getattr(dataset, "fingerprint", None)
        self._plan = Plan(
            samples=len(self._source),
            batch_size=_whole("batch_size", batch_size, 1),
            shuffle=bool(shuffle),
            seed=_whole("seed", seed, 0),
            drop_last=bool(drop_last),
            fingerprint=fingerprint if isinstance(fingerprint, str) else None,
        )
        self._readers = _whole("readers", readers, 0)
        self._prefetch = _whole("prefetch", prefetch, 1)
        if readers and isinstance(self._source, TensorRows) and self._source.is_on_gpu:
            raise ArgumentError(
                "the dataset is on a GPU, which readers cannot use. Set readers=0, or keep the "
                "dataset on the host and give the feed a device."
            )
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ArgumentError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        self._timeout = min(float(timeout), _LONGEST_TIMEOUT)
        self._sharded = sharded
        if self._plan.samples and not self._plan.batches:
            warnings.warn(
                f"drop_last leaves no batch: {self._plan.samples} samples do not fill one of "
                f"{batch_size}.",
                stacklevel=2,
            )
        self.dataset = dataset
        self.device = None if device is None else checked(device)
        self.count = self.total = 0
        self.weight = self.waited = 0.0
        self._epoch = self._position = 0
        self._pass: _Pass | None = None

    @property
    def batch_size(self) -> int:
        return self._plan.batch_size

    @property
    def shuffle(self) -> bool:
        return self._plan.shuffle

    @property
    def seed(self) -> int:
        return self._plan.seed

    @property
    def drop_last(self) -> bool:
        return self._plan.drop_last

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def position(self) -> int:
        return self._position

    def __len__(self) -> int:
        return self._plan.batches

    def __iter__(self) -> Iterator[Any]:
        self.close()
        return self._batches()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the pass under way, if any, and free its readers. The feed stays usable."""
        ending, self._pass = self._pass, None
        if ending:
            if ending.finished:
                self._epoch, self._position = self._epoch + 1, 0
            if ending.delivery:
                ending.delivery.close()
            if ending.readers:
                ending.readers.close()

    def rewind(self, epoch: int | None = None) -> None:
        """Go to the start of `epoch`, or of the current one."""
        epoch = self._epoch if epoch is None else _whole("epoch", epoch, 0)
        self.close()
        self._epoch, self._position = epoch, 0

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, the same on every worker. Batches read ahead do not count."""
        return self._plan.state(self._epoch, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place = self._plan.place(state)
        self.close()
        self._epoch, self._position = place

    def _batches(self) -> Iterator[Any]:
        self.close()
        self._pass = ours = _Pass()
        try:
            rank, workers = self._meet()
            asked = time.perf_counter()
            share = partial(self._plan.share, self._epoch, rank=rank, workers=workers)
            remaining = range(self._position, len(self))
            if self._readers:
                job = Job(self._source, share, self._timeout)
                ours.readers = Readers(job, remaining, self._readers, self._prefetch)
                ours.readers.start()

            def read(position: int) -> Any:
                if ours.readers:
                    return ours.readers.take()
                return self._source.read_here(share(position), self._timeout)

            if self.device is not None and is_gpu(device := checked(self.device)):
                ours.delivery = Delivery(read, remaining, device)
            for position in remaining:
                span = share(position)
                # In a list, so that this frame does not keep the batch alive once it is given.
                ready = [ours.delivery.take() if ours.delivery else read(position)]
                self.count, self.total = span.stop - span.start, self._plan.total(position)
                self.weight = self.count * workers / self.total
                self._position = position + 1
                ours.finished = self._position == len(self)
                self.waited += time.perf_counter() - asked
                yield ready.pop()
                asked = time.perf_counter()
                if self._pass is not ours:
                    raise ArgumentError(
                        "this pass was ended by a newer pass, `close`, `rewind` or a loaded state. "
                        "A feed makes one pass at a time: for two at once, make two feeds."
                    )
            ours.finished = True
        finally:
            if self._pass is ours:
                self.close()

    def _meet(self) -> tuple[int, int]:
        """This worker's rank and the number of workers, once they are known to agree."""
        if len(self._source) != self._plan.samples:
            raise DataError(
                f"the dataset had {self._plan.samples} samples when the feed was made, and now "
                f"has {len(self._source)}. Make a new feed."
            )
        if not self._sharded:
            return 0, 1
        cluster.join()
        ours = {**asdict(self._plan), "epoch": self._epoch, "position": self._position}
        first, *others = gather_objects(ours, what="the start of a pass over a feed")
        for rank, other in enumerate(others, 1):
            if found := differences(first, "on worker 0", other, f"on worker {rank}"):
                raise ClusterError(
                    f"the workers' feeds differ: {found}. Give every worker the same data and "
                    "settings, or set sharded=False if each is to read data of its own."
                )
        return cluster.rank(), cluster.size()


class _Pass:
    readers: Readers | None = None
    delivery: "Delivery | None" = None
    finished = False


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number, at least {least}, not {value!r}.")
    return int(value)


@runtime_checkable
class _Movable(Protocol):
    def to(self, device: torch.device) -> Any: ...


class _Sent(NamedTuple):
    get: Callable[[], Any]


class Delivery:
    """Brings each batch to a GPU while the loop works on the one before.

    Call `take` once for each of `positions`, and `close` whatever happens.

    Batches are read by the caller's thread, whose generators and signals a read uses. Only their
    copies into pinned memory, and from there to the GPU, are left to another.
    """

    def __init__(self, read: Callable[[int], Any], positions: range, device: torch.device) -> None:
        self._read, self._positions, self._link = read, iter(positions), link(device)
        self._sender = ThreadPoolExecutor(1, "outsize-feed", use, (device,))
        self._coming: Future[Any] | None = None

    def take(self) -> Any:
        coming = self._coming or self._start()
        assert coming is not None
        # Before the next read, which may reuse this batch's memory on the host.
        batch = lockstep.replace(coming.result(), lambda part: part.get(), _Sent)
        self._coming = self._start()
        return batch

    def close(self) -> None:
        self._sender.shutdown(wait=False)
        self._coming = None

    def _start(self) -> Future[Any] | None:
        if (position := next(self._positions, None)) is None:
            return None
        try:
            batch = self._read(position)
        except Exception as error:  # It is raised in this batch's turn.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        return self._sender.submit(lockstep.replace, batch, self._send, _Movable)

    def _send(self, part: _Movable) -> _Sent:
        plain = type(part) is Tensor and part.layout == torch.strided and part.is_cpu
        if isinstance(part, Tensor) and plain and not (part.requires_grad or part.is_nested):
            return _Sent(self._link.up(part).get)
        return _Sent(partial(part.to, self._link.device))
