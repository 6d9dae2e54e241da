"""One step of the optimizers, the same for any number of workers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from outsize import cluster
from outsize.cluster import collectives
from outsize.errors import ArgumentError
from outsize.torch_private import RunningNorm
from outsize.train.means import Means, Seen, Term, are_even, totals
from outsize.train.parallel import average_gradients, needs_every_worker, no_sync
from outsize.train.placing import Autocast
from outsize.train.snapshots import generators


class Share(NamedTuple):
    """This worker's `count` samples of a batch of `total`, and the feed's weight for them."""

    batch: Any
    count: int  # type: ignore[assignment]
    total: int
    weight: float


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    loss: Callable[[Any, int], Tensor]  # of a batch, in an epoch counted from 1
    optimizers: Sequence[torch.optim.Optimizer]
    schedules: Sequence[LRScheduler] = ()
    summed: bool = False  # whether the loss is a sum over the samples, and not their mean
    clip_norm: float | None = None
    autocast: Autocast = nullcontext
    means: Means | None = None  # which `loss` runs within

    def must_run_empty_shares(self) -> bool:
        """Many models fail on no samples, so they get none unless other workers wait for them."""
        return needs_every_worker(self.model)

    @property
    def rate(self) -> float:
        return float(self.optimizers[0].param_groups[0]["lr"])

    def differentiate(self, shares: Sequence[Share], epoch: int) -> float:
        """Leave the gradient of all the batches, as if they were one, on every worker.

        Summed over the workers, the result is the sum of the samples' losses.
        """
        is_split = len(shares) > 1 or cluster.size() > 1
        if self.means is None or self.summed or not is_split:
            return self._pass(shares, epoch)[0]
        random_state = generators.capture()
        found, own = self._pass(shares, epoch, watch=True)
        reports = collectives.gather_objects((found, own), what="weighting the losses")
        if any(math.isnan(loss) for loss, _ in reports):
            return math.nan
        seen = [share for _, of_worker in reports for share in of_worker]
        whole = totals(seen)
        if all(share.is_lone for share in seen):
            factor = sum(share.total for share in shares) / (whole[0].weight or 1)
            self._scale_gradients(factor)
            return found * factor
        if are_even(seen):
            return found
        # Each term needs a factor of its own, which is known only now.
        self.forget_gradients()
        generators.restore(random_state, but=())
        with _keeping_statistics(self.model):  # Norms have counted these samples already.
            return self._pass(shares, epoch, watch=True, whole=whole)[0]

    def _pass(
        self, shares: Sequence[Share], epoch: int, watch: bool = False, whole: Sequence[Term] = ()
    ) -> tuple[float, list[Seen]]:
        """A share counts by its samples, or if its loss is one mean, by the weight of that."""
        samples, means = sum(share.total for share in shares), self.means or Means()
        found, seen = 0.0, []
        for place, share in enumerate(shares, 1):
            last = place == len(shares)
            if not share.count and not self.must_run_empty_shares():
                if last:
                    average_gradients(self.model)
                continue
            with nullcontext() if last else no_sync(self.model), explaining_empty(share.count):
                means.begin(watch=watch, whole=whole, part=max(share.count, 1) / samples)
                with self.autocast():
                    loss = checked_loss(self.loss(share.batch, epoch))
                # Averaging over the workers divides by their number, which this makes up for.
                stands_for = share.weight * share.total
                if (this := means.seen(loss, share.count)).is_lone and not whole:
                    stands_for = this.terms[0].weight * cluster.size()
                scale = stands_for / max(share.count, 1) if self.summed else stands_for / samples
                (loss if scale == 1 else loss * scale).backward()
            if share.count:  # The mean of no samples is NaN.
                found += loss.item() * (scale if self.summed else stands_for)
                seen.append(this)
        return found / cluster.size(), seen

    def _scale_gradients(self, factor: float) -> None:
        if factor == 1:
            return
        gradients = (each.grad for each in self._parameters if each.grad is not None)
        # Autograd may give two parameters views of one gradient.
        for gradient in {_memory_of(each): each for each in gradients}.values():
            gradient.mul_(factor)

    def update(self) -> None:
        if self.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self.clip_norm)
        for optimizer in self.optimizers:
            optimizer.step()
        self.forget_gradients()
        for schedule in self.schedules:
            if not isinstance(schedule, ReduceLROnPlateau):
                schedule.step()

    def forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def validated(self, loss: float) -> None:
        for schedule in self.schedules:
            if isinstance(schedule, ReduceLROnPlateau):
                schedule.step(loss)

    @cached_property
    def _parameters(self) -> list[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]


@contextmanager
def _keeping_statistics(model: nn.Module) -> Iterator[None]:
    norms = (module for module in model.modules() if isinstance(module, RunningNorm))
    kept = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    yield
    for buffer, before in kept:
        buffer.copy_(before)


def _memory_of(gradient: Tensor) -> object:
    is_dense = type(gradient) is Tensor and gradient.layout is torch.strided
    return (gradient.device, gradient.data_ptr(), gradient.numel()) if is_dense else id(gradient)


@contextmanager
def explaining_empty(count: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not count:
            error.add_note(
                "This worker's share of the batch was empty, and the model's tables or batch norms "
                "need every worker. Let it take no samples, as x.flatten(1) does and "
                "x.view(len(x), -1) does not."
            )
        raise


def checked_loss(loss: object) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise ArgumentError(
        f"the loss must be a tensor of one number, the mean over the batch, but it gave {found}."
    )
