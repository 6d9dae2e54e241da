"""Split a model: who owns each part, and the checks on its calls and its gradients."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from outsize.cluster import envelopes
from outsize.cluster.collectives import broadcast, exchange, gather_objects
from outsize.cluster.membership import check_worker, rank, size
from outsize.cluster.placement import lockstep
from outsize.cluster.placement.chain import Chain
from outsize.cluster.placement.lockstep import Lockstep, stand_in, substitute, tensors_in
from outsize.errors import ArgumentError, ClusterError, UnsupportedError
from outsize.suggestions import closest
from outsize.torch_private import (
    after_unscaling,
    before_clipping,
    innermost_function_mode,
    own_buffers,
    own_modules,
    own_parameters,
)

# Which workers own each module, parameter and buffer of a model.


class Layout(NamedTuple):
    units: dict[nn.Module, tuple[str, int]]  # each runs whole on one worker: its name, that worker
    owners: dict[Tensor, list[int]]
    slots: dict[Tensor, list[tuple[nn.Module, str]]]  # where each is registered


def own_state(module: nn.Module) -> dict[str, Tensor]:
    found = own_parameters(module) | own_buffers(module)
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def lay_out(model: nn.Module, placement: Mapping[str, int]) -> Layout:
    """A module belongs to its nearest placed ancestor's worker, or else to worker 0."""
    modules = dict(model.named_modules(remove_duplicate=False))
    placed: dict[nn.Module, str] = {}
    for name in placement:
        if name not in modules:
            close = closest(str(name), modules)
            hint = f"Did you mean {close!r}?" if close else "See model.named_modules()."
            raise ArgumentError(f"the model has no submodule {name!r}. {hint}")
        if placement[other := placed.setdefault(modules[name], name)] != placement[name]:
            raise ArgumentError(
                f"{other!r} and {name!r} are one module, so they cannot be on two workers. "
                "Make two modules, and tie their parameters."
            )
    layout = Layout({}, {}, {})

    def visit(name: str, module: nn.Module, worker: int) -> None:
        if module in placed:
            worker = placement[placed[module]]
        whole = all(placement[placed[m]] == worker for m in module.modules() if m in placed)
        if name and whole and (module in placed or any(map(own_state, module.modules()))):
            layout.units.setdefault(module, (name, worker))
        for key, tensor in own_state(module).items():
            layout.owners[tensor] = sorted({*layout.owners.get(tensor, ()), worker})
            if (module, key) not in layout.slots.setdefault(tensor, []):
                layout.slots[tensor].append((module, key))
        for key, child in own_modules(module).items():
            if child is not None:
                visit(f"{name}.{key}" if name else key, child, worker)

    visit("", model, 0)
    return layout


# Check that the workers call a split model alike.


class Input(NamedTuple):
    holders: list[int]
    needs_grad: bool


def compare(tensors: list[Tensor], training: bool, what: str) -> list[Input]:
    """Find who holds each input, and give every worker the random state of worker 0."""
    call = (
        tuple((t.dtype, tuple(t.shape), False) for t in tensors),
        training,
        torch.is_grad_enabled(),
    )
    samples = [None if t.is_meta else (_sample(t), t.requires_grad) for t in tensors]
    calls = gather_objects((call, samples, lockstep.capture()), what=what)
    for worker, (other, _, _) in enumerate(calls):
        if other != calls[0][0]:
            raise ClusterError(
                f"worker 0 calls the split model {_describe(*calls[0][0])}, "
                f"but worker {worker} calls it {_describe(*other)}."
            )
    lockstep.restore(calls[0][2])
    inputs = []
    for index in range(len(tensors)):
        real = {worker: one for worker, (_, given, _) in enumerate(calls) if (one := given[index])}
        if not real:
            raise ArgumentError(
                f"input {index} of the split model is a meta tensor on all workers."
            )
        values, needs_grad = real[first := min(real)]
        for worker, (other_values, other_needs) in real.items():
            close = torch.isclose(other_values, values, rtol=1e-4, atol=1e-6, equal_nan=True)
            if other_needs != needs_grad or not close.all():
                raise ClusterError(
                    f"input {index} of the split model differs between workers {first} and {worker}"
                    f" in {'its values' if other_needs == needs_grad else 'requires_grad'}. "
                    "Pass the same tensor, or a meta tensor."
                )
        inputs.append(Input(list(real), needs_grad))
    return inputs


def _sample(tensor: Tensor) -> Tensor:
    """A few values catch the usual mistake: that each worker drew a batch of its own."""
    grid = tuple(slice(None, None, -(-length // 3) or 1) for length in tensor.shape)
    return tensor.detach()[grid].flatten()[:256].cpu().to(torch.complex128, copy=True)


def _describe(specs: tuple[envelopes.Spec, ...], training: bool, gradients: bool) -> str:
    mode = "train" if training else "eval"
    return f"on {envelopes.show(specs)} in {mode} mode with{'' if gradients else 'out'} gradients"


# Keep torch's tools that judge all gradients together from judging by one worker's share.
#
# A share is ordinary tensors, and these tools have no hooks, so a process that splits wraps them.

_MODELS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def guard_share(model: nn.Module) -> None:
    _MODELS.add(model)
    _refuse_clipping()
    _share_overflows()


def _parameters() -> Iterator[Tensor]:
    return (parameter for model in _MODELS for parameter in model.parameters())


@functools.cache
def _refuse_clipping() -> None:
    """It cannot be made right: nothing tells whether the others are clipping the same thing."""

    def check(gradients: list[Tensor]) -> None:
        given = set(map(id, gradients))
        if any(id(parameter.grad) in given for parameter in _parameters()):
            raise UnsupportedError(
                "torch's clip_grad_norm_ would see only this worker's share of a split model. "
                "Call cluster.clip_grad_norm_(model, max_norm) on every worker."
            )

    before_clipping(check)


@functools.cache
def _share_overflows() -> None:
    """Or one worker would skip a step alone, and then unscale by another scale than the loss's."""

    def share(optimizer: torch.optim.Optimizer, flags: list[Tensor]) -> None:
        given = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(parameter) in given for parameter in _parameters()):
            anywhere = any(gather_objects(any(flags), what="GradScaler's step"))
            for flag in flags:
                flag.fill_(anywhere)

    after_unscaling(share)


# Place the submodules of an unmodified model on workers.

M = TypeVar("M", bound=nn.Module)
_MARK = "_outsize_split"


def split(model: M, placement: Mapping[str, int], *, output: int | None = None) -> M:
    """Run each named submodule on its worker. Every worker calls this, and then the model.

    The model is changed in place: it keeps only this worker's parameters and buffers. Those that
    are not placed go to worker 0. All workers get the output, unless `output` names one: the
    others then get meta tensors. For gradients, every worker calls `backward`.
    """
    if not isinstance(model, nn.Module) or not isinstance(placement, Mapping):
        raise ArgumentError('split takes a module and a placement such as {"conv1": 0}.')
    if is_split(model):
        raise ArgumentError("this model, or a part of it, has been split already.")
    workers = {name: check_worker(at, f"the worker of {name!r}") for name, at in placement.items()}
    output = None if output is None else check_worker(output, "`output`")
    layout = lay_out(model, workers)
    if size() > 1:
        _check(layout, (sorted(workers.items()), output))
        setattr(model, _MARK, _Split(model, layout, output))
        guard_share(model)
    return model


def gather_state(model: nn.Module, to: int = 0) -> dict[str, Any]:
    """Return a split model's whole `state_dict` on worker `to`, and an empty one on the others."""
    to, own, what = check_worker(to, "`to`"), model.state_dict(), "gather_state"
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    rest = {key: value for key, value in own.items() if key not in tensors}
    everyone = gather_objects((list(tensors), rest), what=what)
    found = exchange({to: list(tensors.values())}, range(size()) if rank() == to else (), what=what)
    whole: dict[str, Any] = {}
    for worker, values in found.items():
        keys, rest = everyone[worker]
        whole |= dict(zip(keys, values, strict=True)) | rest
    return whole


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """As torch's, by the norm of all a split model's gradients. Every worker calls this."""
    placed: _Split | None = getattr(model, _MARK, None)
    if placed is None:
        if size() > 1:
            raise ArgumentError(
                "clip_grad_norm_ takes the model that split returned. For any other, use torch's."
            )
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm, norm_type)
    gradients = [tensor.grad for tensor in placed.answers_for() if tensor.grad is not None]
    own = float(nn.utils.get_total_norm(gradients, norm_type))
    norms = torch.tensor(gather_objects(own, what="clipping gradients"), device="cpu")
    total: Tensor = torch.linalg.vector_norm(norms, norm_type)
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, total)
    return total


def is_split(model: nn.Module) -> bool:
    return any(hasattr(module, _MARK) for module in model.modules())


def _check(layout: Layout, request: object) -> None:
    state = [(layout.slots[t][0][1], t.dtype, tuple(t.shape)) for t in layout.owners]
    (first, expected), *others = gather_objects((request, state), what="split")
    for worker, (other, found) in enumerate(others, 1):
        pairs = zip([first, *expected, None], [other, *found, None], strict=False)
        if differing := next(((a, b) for a, b in pairs if a != b), None):
            raise ClusterError(
                f"workers split different models, or place them differently: worker 0 has "
                f"{differing[0]}, but worker {worker} has {differing[1]}."
            )
    for tensor, owners in layout.owners.items():
        module, key = layout.slots[tensor][0]
        label = f"{type(module).__name__}.{key}"
        if getattr(module, "sharded", False):
            raise UnsupportedError(f"{label} is sharded, so it cannot be placed on one worker.")
        if len(owners) > 1 and type(module).__module__.startswith("outsize.tables"):
            raise UnsupportedError(f"{label} is a table, which cannot be tied across workers.")
        if rank() in owners and tensor.is_meta:
            raise ArgumentError(f"{label} belongs to worker {rank()}, but is a meta tensor there.")


class _Split:
    def __init__(self, model: nn.Module, layout: Layout, output: int | None) -> None:
        self._model, self._output, self._lockstep = model, output, Lockstep(output)
        self._forward, self._absent = model.forward, set[str]()
        self._slots = [(layout.slots[tensor], owners) for tensor, owners in layout.owners.items()]
        for module, (name, worker) in layout.units.items():
            tied = [layout.slots[b][0] for b in module.buffers() if len(layout.owners[b]) > 1]
            if any(rank() not in layout.owners[parameter] for parameter in module.parameters()):
                self._absent.add(name)
            module.forward = functools.partial(self._unit, name, worker, module.forward, tied)
        for tensor, owners in layout.owners.items():
            if rank() not in owners:
                # As a plain attribute it stays in the model's reach, and out of an optimizer's.
                absent = stand_in(tensor.shape, tensor.dtype, tensor.requires_grad)
                for module, key in layout.slots[tensor]:
                    delattr(module, key)
                    setattr(module, key, absent)
            elif len(owners) > 1:
                first, rest = owners[0], owners[1:]
                if rank() == first:
                    exchange(dict.fromkeys(rest, (tensor,)), (), what="split: tied")
                else:
                    tensor.detach().copy_(exchange({}, [first], what="split: tied")[first][0])
        model.forward = self.__call__

    def answers_for(self) -> list[Tensor]:
        """The tensors of which this worker is the first owner, so that a tied one counts once."""
        return [getattr(*slots[0]) for slots, owners in self._slots if owners[0] == rank()]

    def __reduce__(self) -> Any:
        raise UnsupportedError("a split model cannot be copied. Use cluster.gather_state(model).")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Inference tensors have no version, by which we see a change in place.
        gradients = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            with self._started((args, kwargs)) as (args, kwargs), self._lockstep:
                result = self._forward(*args, **kwargs)
            return self._finish(result)

    def _unit(
        self,
        name: str,
        worker: int,
        forward: Callable[..., Any],
        tied: list[tuple[nn.Module, str]],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._lockstep.following:
            buffers = [getattr(module, key) for module, key in tied]
            with _without(self._lockstep):
                return self._lockstep.perform(name, worker, forward, args, kwargs, buffers)
        # A module inside two units belongs to both workers, and has no stand-ins on either.
        if rank() != worker and name in self._absent:
            raise UnsupportedError(f"{name!r} is on worker {worker}. Call the whole model.")
        return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _started(self, call: Any) -> Iterator[Any]:
        lockstep, given = self._lockstep, tensors_in(call)
        found = compare(given, self._model.training, "split: inputs")
        state = [getattr(*slots[0]) for slots, _ in self._slots]
        # New objects, since the caller may pass one tensor again with other holders.
        old = given + state
        new = [tensor.view_as(tensor) for tensor in given] + state
        groups = [one.holders for one in found] + [owners for _, owners in self._slots]
        wanted = [i for i, tensor in enumerate(old) if tensor.requires_grad]
        shared = [i for i in wanted if len(groups[i]) > 1 and rank() in groups[i]]
        lockstep.chain = Chain()
        if torch.is_grad_enabled():
            pairs = [(old[i], groups[i]) for i in shared]
            aliases = lockstep.chain.start(pairs, [old[i] for i in wanted], "split")
            for index, alias in zip(shared, aliases, strict=True):
                new[index] = alias
        for index, (tensor, group) in enumerate(zip(new, groups, strict=True)):
            if index >= len(given) or len(group) < size():
                lockstep.holders[tensor] = group
        self._register(state, new[len(given) :])
        lockstep.following = True
        try:
            yield substitute(call, given, new[: len(given)])
        finally:
            lockstep.following = False
            self._register(new[len(given) :], state)

    def _register(self, old: list[Tensor], new: list[Tensor]) -> None:
        for (slots, _), before, after in zip(self._slots, old, new, strict=True):
            for module, key in slots if before is not after else ():
                holder = own_parameters if key in own_parameters(module) else own_buffers
                holder(module)[key] = after

    def _finish(self, result: Any) -> Any:
        lockstep, what = self._lockstep, "split: output"
        made, outputs, counted = tensors_in(result), [], []
        for tensor in made:
            home = lockstep.holders_of(tensor)[0] if self._output is None else self._output
            tensor = lockstep.bring(tensor, home, what)
            if self._output is None:
                tensor = broadcast(tensor if rank() == home else None, home, what=what)
            elif rank() != home:
                tensor = stand_in(tensor.shape, tensor.dtype, False)
            outputs.append(tensor)
            counted.append(rank() == home)
        if torch.is_grad_enabled():
            needs = gather_objects([tensor.requires_grad for tensor in outputs], what=what)
            outputs = lockstep.chain.finish(outputs, counted, [*map(any, zip(*needs, strict=True))])
        lockstep.chain = Chain()  # The graph now lives only as long as the outputs do.
        return substitute(result, made, outputs)


@contextlib.contextmanager
def _without(mode: Lockstep) -> Iterator[None]:
    """A placed module runs as in one process, where torch's fast paths see no mode."""
    if innermost_function_mode() is not mode:  # The model has entered another.
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
