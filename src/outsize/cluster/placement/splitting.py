"""Place the submodules of an unmodified model on workers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from outsize.cluster.collectives import broadcast, exchange, gather_objects
from outsize.cluster.membership import check_worker, rank, size
from outsize.cluster.placement import inputs, nests
from outsize.cluster.placement.chain import Chain
from outsize.cluster.placement.layout import Layout, lay_out
from outsize.cluster.placement.lockstep import Lockstep, stand_in
from outsize.cluster.placement.shares import guard_share
from outsize.errors import ArgumentError, ClusterError, UnsupportedError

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
        lockstep, given = self._lockstep, nests.tensors_in(call)
        found = inputs.compare(given, self._model.training, "split: inputs")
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
            yield nests.substitute(call, given, new[: len(given)])
        finally:
            lockstep.following = False
            self._register(new[len(given) :], state)

    def _register(self, old: list[Tensor], new: list[Tensor]) -> None:
        for (slots, _), before, after in zip(self._slots, old, new, strict=True):
            for module, key in slots if before is not after else ():
                (module._parameters if key in module._parameters else module._buffers)[key] = after  # type: ignore[assignment]

    def _finish(self, result: Any) -> Any:
        lockstep, what = self._lockstep, "split: output"
        made, outputs, counted = nests.tensors_in(result), [], []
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
        return nests.substitute(result, made, outputs)


@contextlib.contextmanager
def _without(mode: Lockstep) -> Iterator[None]:
    """A placed module runs as in one process, where torch's fast paths see no mode."""
    if torch.overrides._get_current_function_mode() is not mode:  # The model has entered another.
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()
