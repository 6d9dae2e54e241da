"""All workers run the model's Python in step, while each tensor lives only where it is needed.

A worker that does not hold a tensor has a meta tensor in its place. An operation on such tensors
runs on one worker, its site, which tells the others what came out. So nothing is traced, and shapes
and control flow may depend on the data. Tensors that owe nothing to a placed one are made by all.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from outsize.cluster.collectives import gather_objects
from outsize.cluster.membership import rank, size
from outsize.cluster.placement import nests, randomness
from outsize.cluster.placement.chain import Chain
from outsize.cluster.placement.views import Views
from outsize.devices.choice import is_gpu
from outsize.errors import UnsupportedError

# What a stand-in can answer for itself.
_LOCAL = {"shape", "size", "dim", "ndim", "numel", "dtype", "is_floating_point", "__len__"}
_shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


class _Made(NamedTuple):
    """A tensor in a result, as the other workers hear of it."""

    number: int  # among the operands, followed by the new tensors
    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_grad: bool
    base: int | None  # the operand that it is a view of


def stand_in(shape: Sequence[int], dtype: torch.dtype, needs_grad: bool) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="meta", requires_grad=needs_grad)
    if needs_grad:
        tensor.register_hook(_refuse_gradient)
    return tensor


def _refuse_gradient(grad: Tensor | None) -> None:
    if grad is not None:
        raise UnsupportedError(
            "a gradient reached a tensor that another worker holds. Put custom autograd functions "
            "and checkpointed code inside a placed submodule."
        )


def _here(device: torch.device) -> torch.device:
    """Each worker makes `torch.ones(3, device=x.device)` itself, and so on its own GPU."""
    return randomness.gpu_in_use() if is_gpu(device) else device


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Lockstep(TorchFunctionMode):
    def __init__(self, favourite: int | None) -> None:
        super().__init__()
        self.holders: Any = WeakIdKeyDictionary()  # of tensors that not every worker made itself
        self.chain, self._views = Chain(), Views()
        self.following = False  # false outside forward, and while a site does its work
        self._favourite = favourite

    def holders_of(self, tensor: Tensor) -> list[int]:
        return self.holders.get(tensor) or list(range(size()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "an operator")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        if self.following and name not in _LOCAL:
            operands = nests.tensors_in((args, kwargs))
            if any(tensor in self.holders for tensor in operands):
                return self.perform(name, self._cheapest_site(operands), func, args, kwargs)
        return func(*args, **kwargs)

    def perform(
        self,
        name: str,
        site: int,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        buffers: Sequence[Tensor] = (),
    ) -> Any:
        """Call `function` on worker `site`. Other holders of `buffers` get their new values."""
        self.following = False
        try:
            what, operands = f"split: {name}", nests.tensors_in((args, kwargs))
            local = [self.bring(tensor, site, what) for tensor in operands]
            known, report = list(operands), None
            if rank() == site:
                args, kwargs = nests.substitute((args, kwargs), operands, local)
                report = self._call(name, function, args, kwargs, local, known)
            outline, changed, random_state = gather_objects(report, what=what)[site]  # type: ignore[misc]
            if random_state is not None:  # Dropout then draws what it would in one process.
                randomness.restore(random_state)
            for index in changed:
                self._write_back(operands[index], local[index], site, what)
                self._views.note_change(operands[index])
            with torch.no_grad():
                for buffer in buffers:
                    self._write_back(buffer, buffer, site, what)
            if rank() != site:
                outline = nests.replace(outline, _here, torch.device)
            result = nests.replace(outline, partial(self._adopt, name, site, known), _Made)
            for tensor in known[len(operands) :]:
                self.holders[tensor] = [site]
            return result
        finally:
            self.following = True

    def bring(self, tensor: Tensor, site: int, what: str) -> Tensor:
        """On `site`, return the real tensor."""
        self._views.require_current(tensor)
        if site not in (holders := self.holders_of(tensor)):
            if rank() == site:
                return self.chain.receive(holders[0], what)
            if rank() == holders[0]:
                self.chain.send(tensor, site, what)
        return tensor

    def _adopt(self, name: str, site: int, known: list[Tensor], made: _Made) -> Tensor:
        if made.number == len(known):
            known.append(stand_in(made.shape, made.dtype, made.needs_grad))
        if made.base is not None:
            copied = self.holders_of(base := known[made.base]) != [site]
            self._views.add(known[made.number], base, name if copied else None)
        return known[made.number]

    def _cheapest_site(self, operands: list[Tensor]) -> int:
        held = [
            (self.holders[tensor], tensor.nbytes) for tensor in operands if tensor in self.holders
        ]

        def cost(site: int) -> tuple[int, bool]:
            moved = sum(nbytes for holders, nbytes in held if site not in holders)
            return moved, site != self._favourite

        return min((site for holders, _ in held for site in holders), key=cost)  # type: ignore[no-any-return]

    def _call(
        self,
        name: str,
        function: Any,
        args: Any,
        kwargs: Any,
        local: list[Tensor],
        known: list[Tensor],
    ) -> tuple[Any, list[int], Any]:
        """Return the report for the other workers, and add the new tensors to `known`."""
        before = [(_version(tensor), tensor.shape) for tensor in local]
        random_state = randomness.capture()
        result = function(*args, **kwargs)
        if any(tensor.shape != shape for tensor, (_, shape) in zip(local, before, strict=True)):
            raise UnsupportedError(f"{name} changes a shape in place, which split cannot follow.")
        changed = [i for i, tensor in enumerate(local) if _version(tensor) != before[i][0]]
        numbers = {id(tensor): number for number, tensor in enumerate(local)}

        def describe(tensor: Tensor) -> _Made:
            if tensor.is_meta:
                raise UnsupportedError(
                    f"{name} used a tensor that another worker holds. Pass tensors as arguments, "
                    "alone or in tuples, lists, dicts and dataclasses."
                )
            base = None
            if (number := numbers.setdefault(id(tensor), len(known))) == len(known):
                bases = (i for i, one in enumerate(local) if _shares_memory(one, tensor))
                base = next(bases, None)
                known.append(tensor.view_as(tensor) if tensor in self.holders else tensor)
            return _Made(number, tuple(tensor.shape), tensor.dtype, tensor.requires_grad, base)

        outline, after = nests.replace(result, describe), randomness.capture()
        return outline, changed, None if after == random_state else after

    def _write_back(self, tensor: Tensor, changed: Tensor, site: int, what: str) -> None:
        """Repeat a change in place for the tensor's other holders, so that views see it too."""
        for holder in self.holders_of(tensor):
            if holder != site and rank() == site:
                self.chain.send(changed, holder, what)
            elif holder != site and rank() == holder:
                tensor.copy_(self.chain.receive(site, what))
