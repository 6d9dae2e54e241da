"""Make the losses of a step's shares add up to the loss of all their samples at once.

A mean loss divides by the weight of its targets, which is not the number of samples if some targets
are ignored or masked, or if classes have weights. Only the call of torch's loss function shows that
weight, so those calls are watched, wherever the user's code makes them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_OF_CLASSES = (functional.cross_entropy, functional.nll_loss)
_OF_ELEMENTS = (
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
    *(functional.poisson_nll_loss, functional.soft_margin_loss, functional.kl_div),
    *(functional.gaussian_nll_loss, functional.hinge_embedding_loss, functional.multi_margin_loss),
    *(functional.multilabel_margin_loss, functional.multilabel_soft_margin_loss),
    *(functional.margin_ranking_loss, functional.cosine_embedding_loss),
    *(functional.triplet_margin_loss, functional.triplet_margin_with_distance_loss),
)
_WATCHED = frozenset((*_OF_CLASSES, *_OF_ELEMENTS))
_LEGACY = ("size_average", "reduce")  # If either is given, torch ignores `reduction`.


class Term(NamedTuple):
    """One mean that a loss took, and what it divided by."""

    value: float
    weight: float


class Seen(NamedTuple):
    """The loss of one share."""

    samples: int
    terms: tuple[Term, ...]
    is_lone: bool  # whether the loss is its one term, and nothing else


def totals(shares: Sequence[Seen]) -> list[Term]:
    """Each term over all the shares."""
    found = []
    for place in range(max((len(share.terms) for share in shares), default=0)):
        terms = [share.terms[place] for share in shares if place < len(share.terms)]
        weight = sum(term.weight for term in terms)
        found.append(Term(sum(term.value * term.weight for term in terms) / (weight or 1), weight))
    return found


def are_even(shares: Sequence[Seen]) -> bool:
    """Whether the shares are weighted by their samples, and that weights every term rightly."""
    samples, whole = sum(share.samples for share in shares), totals(shares)
    return not any(share.is_lone for share in shares) and all(
        math.isclose(term.weight * samples, total.weight * share.samples, rel_tol=1e-6)
        for share in shares
        for term, total in zip(share.terms, whole, strict=False)
    )


class Means(TorchFunctionMode):
    """Notes the means that are taken within it, for one share after another."""

    def __init__(self) -> None:
        super().__init__()
        self._in_forward: dict[bool, bool] = {}  # by whether gradients are on
        self.begin(watch=False)

    def begin(self, *, watch: bool, whole: Sequence[Term] = (), part: float = 1.0) -> None:
        """Given the `whole` terms, each mean has that value, and this share's part of its gradient.

        That holds once the loss is multiplied by `part`.
        """
        self._watch, self._whole, self._part = watch, whole, part
        self._results: list[tuple[Tensor, Tensor]] = []

    def seen(self, loss: object, samples: int) -> Seen:
        results, self._results = self._results, []
        terms = tuple(Term(float(result.detach()), float(weight)) for result, weight in results)
        return Seen(samples, terms, len(results) == 1 and loss is results[0][0])

    def in_loss(self) -> AbstractContextManager[object]:
        return self if self._watch else nullcontext()

    @contextmanager
    def in_forward(self) -> Iterator[None]:
        """Watching slows every operator, so it ends if a model's first call takes no mean."""
        learns = torch.is_grad_enabled()
        with self.in_loss() if self._in_forward.get(learns, True) else nullcontext():
            yield
        if self._watch:
            self._in_forward.setdefault(learns, bool(self._results))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func in _WATCHED and _is_mean(options):
            return self._mean(func, args, options)
        return func(*args, **options)

    def _mean(self, func: Callable[..., Tensor], args: Sequence[Any], options: Any) -> Tensor:
        """It reads no tensor's value, so that `torch.compile` can trace it."""
        unreduced = {name: value for name, value in options.items() if name not in _LEGACY}
        losses = func(*args, **{**unreduced, "reduction": "none"})
        weight = _weight(func, args[0], args[1], options, losses)
        # Torch's mean of nothing is NaN, where this share must add nothing.
        result = losses.to(weight.dtype).sum() / weight.where(weight != 0, 1)
        if (place := len(self._results)) < len(self._whole):
            value, total = self._whole[place]
            result = value + (result - result.detach()) * (weight / (total or 1) / self._part)
        self._results.append((result := result.to(losses.dtype), weight))
        return result


class Weighing:
    """What each batch of a validation counts for, so that the loss is that of all at once."""

    def __init__(self, means: Means) -> None:
        self._means = means
        self.restart()

    def restart(self, whole: Sequence[Term] = ()) -> None:
        """Begin a pass. Given the `whole` terms, every mean in it has that value."""
        self._whole = whole
        self.seen: list[Seen] = []

    def begin_batch(self) -> None:
        self._means.begin(watch=True, whole=self._whole)

    def weight(self, loss: object, samples: int) -> float:
        self.seen.append(seen := self._means.seen(loss, samples))
        return seen.terms[0].weight if seen.is_lone and not self._whole else samples


def _is_mean(options: dict[str, Any]) -> bool:
    legacy = [options[name] for name in _LEGACY if options.get(name) is not None]
    return all(legacy) if legacy else options.get("reduction", "mean") in ("mean", "batchmean")


def _weight(func: object, output: Tensor, target: Tensor, options: Any, losses: Tensor) -> Tensor:
    weights, dtype = options.get("weight"), torch.promote_types(losses.dtype, torch.float32)
    total: Tensor = losses.new_full((), losses.numel(), dtype=dtype)
    if func in (functional.mse_loss, functional.l1_loss) and weights is not None:
        total = weights.to(dtype).sum()
    elif options.get("reduction") == "batchmean" and output.ndim:
        total = losses.new_full((), len(output), dtype=dtype)
    elif func in _OF_CLASSES and target.shape != output.shape:  # Else it holds probabilities.
        counted = target != options.get("ignore_index", -100)
        if weights is not None:
            counted = weights[target.long().where(counted, 0)] * counted
        total = counted.to(dtype).sum()
    return total.detach()
