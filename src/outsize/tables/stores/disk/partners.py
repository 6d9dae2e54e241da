"""The parameters that an on-disk table is trained with, which its folder does not hold.

Rows mean something only to the layers that learnt with them. So a save notes digests of some of
those, and a later run that has none of them is stopped before its first step. They are the
parameters of the module whose call looks the table up, or else those of the table's optimizer.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from outsize.torch_private import backward_number, called_module

_MOST = 16  # parameters
_SAMPLE = 4096  # elements of each


class Partners:
    """The digests that one table was saved with, and the parameters that it now follows."""

    def __init__(self, saved: Iterable[str] = ()) -> None:
        self._saved = set(saved)
        self._live: list[Tensor] = []
        self._untrained: set[str] = set()  # With the same seed, a new model has these too.
        self._model: weakref.ref[nn.Module] | None = None

    @classmethod
    def loaded(cls, parameters: Iterable[Tensor]) -> "Partners":
        """Those that were restored together with the table."""
        return cls(map(_digest, filter(_is_partner, parameters)))

    def note_model(self) -> None:
        """Remember the outermost module that is being called."""
        frames = traceback.walk_stack(sys._getframe())
        if called := [one for frame, _ in frames if (one := called_module(frame)) is not None]:
            self._model = weakref.ref(called[-1])

    def of_model(self) -> list[Tensor]:
        """Within `backward()`."""
        chosen = _of_model(self._model, backward_number())
        return [parameter for reference in chosen if (parameter := reference()) is not None]

    @property
    def are_met(self) -> bool:
        return bool(self._live)

    def meet(self, live: list[Tensor], *, accepts_any: bool) -> bool:
        """Follow these parameters from now on, unless they are all strangers."""
        found = set(map(_digest, live))
        if found and self._saved and found.isdisjoint(self._saved) and not accepts_any:
            return False
        self._live, self._untrained = live, found - self._saved
        return True

    def digests(self) -> tuple[str, ...]:
        return tuple(sorted(set(map(_digest, self._live)) - self._untrained or self._saved))


def choose_partners(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The last ones tend to be nearest the loss, and so to change in every step."""
    return list(filter(_is_partner, parameters))[-_MOST:]


@functools.lru_cache(maxsize=1)
def _of_model(model: Any, task: int) -> "list[weakref.ref[Tensor]]":
    """A model may have thousands of tables, so it is searched once for all."""
    module = model and model()
    return [] if module is None else list(map(weakref.ref, choose_partners(module.parameters())))


def _is_partner(tensor: Tensor) -> bool:
    is_usual = type(tensor) is nn.Parameter and tensor.layout is torch.strided
    return is_usual and tensor.requires_grad and not tensor.is_meta and tensor.numel() > 0


def _digest(parameter: Tensor) -> str:
    flat = parameter.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE | 1].to("cpu", copy=True).contiguous()
    return xxhash.xxh3_64_hexdigest(sample.view(torch.uint8).numpy().data)
