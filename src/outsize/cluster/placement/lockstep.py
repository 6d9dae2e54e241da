"""The lockstep in which workers run a split model, with its views and its random state."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from outsize.cluster.collectives import gather_objects
from outsize.cluster.membership import rank, size
from outsize.cluster.placement.chain import Chain
from outsize.devices.choice import HOST, KIND, checked, is_gpu, runtime
from outsize.devices.state import generator_state, set_generator_state
from outsize.errors import UnsupportedError
from outsize.torch_private import shares_memory, version_of

# Tensors inside arguments and results. Nothing here makes a cycle that would keep one alive.


def replace(value: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """Apply `change` to each `kind` in `value`. A container that holds none is not copied."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple | list) and not isinstance(value, Size):
        items = [replace(item, change, kind) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        fields = dict(value)
    elif isinstance(value, SimpleNamespace):
        fields = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    result = value
    for key, old in fields.items():
        if (new := replace(old, change, kind)) is not old:
            result = copy.copy(value) if result is value else result
            if isinstance(result, MutableMapping):
                result[key] = new
            else:
                object.__setattr__(result, key, new)
    return result


def tensors_in(value: Any) -> list[Tensor]:
    """Each tensor once, in order."""
    found: dict[int, Tensor] = {}
    replace(value, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def substitute(value: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    by_id = dict(zip(map(id, old), new, strict=True))
    return replace(value, lambda tensor: by_id.get(id(tensor), tensor))


# A view that is made on another worker than its base is a view of a copy.
#
# In one process, a change in place to either shows in both. Here it leaves the other out of date,
# which matters only if that one is used again.


@dataclass
class _Memory:
    """What would be one block of memory in one process."""

    changes: int = 0
    copied_by: str = ""


@dataclass
class _Copy:
    of: _Memory
    changes: int = 0


class Views:
    """Every worker makes the same calls, so all refuse together."""

    def __init__(self) -> None:
        self._copies: Any = WeakIdKeyDictionary()

    def add(self, view: Tensor, base: Tensor, copied_by: str | None) -> None:
        """`copied_by` names the operation, if it did not have the only copy of `base`."""
        copy = self._copies.setdefault(base, _Copy(_Memory()))
        if copied_by is not None:
            copy.of.copied_by = copied_by
            copy = _Copy(copy.of, copy.changes)
        self._copies[view] = copy

    def note_change(self, tensor: Tensor) -> None:
        if copy := self._copies.get(tensor):
            copy.changes = copy.of.changes = copy.of.changes + 1

    def require_current(self, tensor: Tensor) -> None:
        if (copy := self._copies.get(tensor)) and copy.changes != copy.of.changes:
            raise UnsupportedError(
                f"{copy.of.copied_by} returned a view of another worker's tensor. One of the two "
                "was changed in place, and the other is used afterwards. Place it on that worker, "
                "or make the change out of place."
            )


# Random state that passes between workers, so that they draw as one process would.


class RandomState(NamedTuple):
    host: bytes
    gpu: bytes | None


def gpu_in_use() -> torch.device:
    """The current GPU, or the CPU in a process that has used none."""
    return checked(KIND) if runtime().is_initialized() else HOST


def capture() -> RandomState:
    gpu = generator_state(gpu_in_use())
    return RandomState(_bytes(torch.get_rng_state()), None if gpu is None else _bytes(gpu))


def restore(state: RandomState) -> None:
    torch.set_rng_state(_tensor(state.host))
    if state.gpu is not None:
        set_generator_state(gpu_in_use(), _tensor(state.gpu))


def _bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


# All workers run the model's Python in step, while each tensor lives only where it is needed.
#
# A worker that does not hold a tensor has a meta tensor in its place. An operation on such tensors
# runs on one worker, its site, which tells the others what came out. So nothing is traced, and
# shapes and control flow may depend on the data. Tensors that owe nothing to a placed one are made
# by all.

# What a stand-in can answer for itself.
_LOCAL = {"shape", "size", "dim", "ndim", "numel", "dtype", "is_floating_point", "__len__"}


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
    return gpu_in_use() if is_gpu(device) else device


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
            operands = tensors_in((args, kwargs))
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
            what, operands = f"split: {name}", tensors_in((args, kwargs))
            local = [self.bring(tensor, site, what) for tensor in operands]
            known, report = list(operands), None
            if rank() == site:
                args, kwargs = substitute((args, kwargs), operands, local)
                report = self._call(name, function, args, kwargs, local, known)
            outline, changed, random_state = gather_objects(report, what=what)[site]  # type: ignore[misc]
            if random_state is not None:  # Dropout then draws what it would in one process.
                restore(random_state)
            for index in changed:
                self._write_back(operands[index], local[index], site, what)
                self._views.note_change(operands[index])
            with torch.no_grad():
                for buffer in buffers:
                    self._write_back(buffer, buffer, site, what)
            if rank() != site:
                outline = replace(outline, _here, torch.device)
            result = replace(outline, partial(self._adopt, name, site, known), _Made)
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
        before = [(version_of(tensor), tensor.shape) for tensor in local]
        random_state = capture()
        result = function(*args, **kwargs)
        if any(tensor.shape != shape for tensor, (_, shape) in zip(local, before, strict=True)):
            raise UnsupportedError(f"{name} changes a shape in place, which split cannot follow.")
        changed = [i for i, tensor in enumerate(local) if version_of(tensor) != before[i][0]]
        numbers = {id(tensor): number for number, tensor in enumerate(local)}

        def describe(tensor: Tensor) -> _Made:
            if tensor.is_meta:
                raise UnsupportedError(
                    f"{name} used a tensor that another worker holds. Pass tensors as arguments, "
                    "alone or in tuples, lists, dicts and dataclasses."
                )
            base = None
            if (number := numbers.setdefault(id(tensor), len(known))) == len(known):
                bases = (i for i, one in enumerate(local) if shares_memory(one, tensor))
                base = next(bases, None)
                known.append(tensor.view_as(tensor) if tensor in self.holders else tensor)
            return _Made(number, tuple(tensor.shape), tensor.dtype, tensor.requires_grad, base)

        outline, after = replace(result, describe), capture()
        return outline, changed, None if after == random_state else after

    def _write_back(self, tensor: Tensor, changed: Tensor, site: int, what: str) -> None:
        """Repeat a change in place for the tensor's other holders, so that views see it too."""
        for holder in self.holders_of(tensor):
            if holder != site and rank() == site:
                self.chain.send(changed, holder, what)
            elif holder != site and rank() == holder:
                tensor.copy_(self.chain.receive(site, what))
