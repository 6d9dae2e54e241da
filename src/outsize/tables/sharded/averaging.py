"""Average gradients over the workers when `backward()` ends.

Nothing is sent from inside the graph, whose shape and order may differ between workers. At its end
each worker says which parameters gained a gradient, and all of them average every one that was
named. So a parameter that only some workers used is right, and one that none used keeps `None`.
"""

import enum
import functools
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
import xxhash
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from outsize.cluster import members
from outsize.cluster.collectives import all_reduce, gather_objects
from outsize.cluster.members import Member
from outsize.cluster.membership import size
from outsize.cluster.rounds import all_to_all, by_worker, send_messages, to_all
from outsize.errors import ClusterError
from outsize.storage.tensor_files import tensor_bytes
from outsize.tables.parameter import Handle, is_spread
from outsize.tables.sharded import gradients
from outsize.tables.sharded.gradients import Parcel
from outsize.tables.step.gradient import RowGradient, is_compact

_unaveraged: set[Member] = set()
_scheduled: set[int] = set()  # the backward passes at whose end `_finish` runs
_scheduling = threading.Lock()  # The host and each GPU run their part of a pass on its own thread.
_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
_writes_before = 0  # when the copies were last seen to be equal


class Form(enum.IntEnum):
    """How a gradient travels."""

    DENSE = 0
    SPARSE = 1  # torch's own, from `sparse=True`
    COMPACT = 2  # an unsharded table's touched rows, to every worker
    SHARDED = 3  # touched rows, to their owners


def enrol(parameter: Tensor) -> Member:
    """Average this parameter's gradient from now on. Workers must enrol in the same order."""
    if (member := members.by_identity.get(id(parameter))) is not None:
        return member
    if parameter.is_floating_point() or parameter.is_complex():
        trainable = parameter.requires_grad  # A frozen one needs the hook for when it is thawed.
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(_note)
        parameter.requires_grad_(trainable)
    watch_optimizers()
    return members.add(parameter)


def _note(parameter: Tensor) -> None:
    member = members.by_identity[id(parameter)]
    _unaveraged.add(member)
    if not member.pauses:
        _schedule()


def _schedule() -> None:
    with _scheduling:
        if (task := torch._C._current_graph_task_id()) not in _scheduled:
            _scheduled.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(_finish)


def _finish() -> None:
    if (node := torch._C._current_autograd_node()) is None:
        _scheduled.clear()
        average(())
        return

    # This pass ran within a node of another, as a reentrant checkpoint's does. Workers that take
    # different branches run different numbers of those, so only the outermost may average.
    def hand_over(*_: object) -> None:
        hook.remove()
        _schedule()

    hook = node.register_hook(hand_over)


@torch.no_grad()
def average(even_if_paused: Iterable[Member]) -> None:
    forced = set(even_if_paused)
    due = {member for member in _unaveraged if not member.pauses or member in forced}
    _unaveraged.difference_update(due)
    own = {
        member.number: parameter
        for member in sorted(due, key=lambda member: member.number)
        if (parameter := member.parameter()) is not None and parameter.grad is not None
    }
    forms, parcels = _announce(own)
    named = {number: members.find(number) for number in sorted(forms)}
    gradients.receive({named[number][1]: parcels[number] for number in sorted(parcels)})
    by_form = defaultdict(list)
    for number, (_, parameter) in named.items():
        by_form[forms[number]].append(parameter)
    _average_rows(by_form[Form.COMPACT], by_form[Form.SPARSE])
    _average_dense(by_form[Form.DENSE])
    for sequel in dict.fromkeys(member.sequel for member, _ in named.values()):
        if sequel is not None:
            sequel()


def _form(parameter: Tensor) -> Form:
    if is_spread(parameter):
        return Form.SHARDED
    if is_compact(gradient := parameter.grad):
        return Form.COMPACT
    is_sparse = gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1
    return Form.SPARSE if is_sparse else Form.DENSE


def _announce(own: Mapping[int, Tensor]) -> tuple[dict[int, Form], dict[int, Parcel]]:
    """Learn which gradients any worker has. Those of sharded tables travel in the same round."""
    listing = [(number, _form(parameter)) for number, parameter in own.items()]
    sent = gradients.for_owners([own[n] for n, form in listing if form is Form.SHARDED])
    heading = to_all(torch.tensor([(count_writes(), 0), *listing], dtype=torch.int64, device="cpu"))
    columns = [heading, *(column for parcel in sent for column in parcel)]

    forms: dict[int, Form] = {}
    arrived: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    writes = set()
    for heading_there, *tensors in send_messages(by_worker(columns), "the end of backward()"):
        rest, [(count, _), *listed] = iter(tensors), heading_there.tolist()
        writes.add(count)
        for number, form in listed:
            if forms.setdefault(number, Form(form)) != form:
                forms[number] = Form.DENSE  # Some worker also used the weight directly.
            if form == Form.SHARDED:
                arrived[number].append((next(rest), next(rest)))
    if len(writes) > 1:
        compare_copies()
    return forms, {number: Parcel(*zip(*parts, strict=True)) for number, parts in arrived.items()}


def _average_rows(compact: Sequence[Tensor], sparse: Sequence[Tensor]) -> None:
    if not compact and not sparse:
        return
    own = [*map(gradients.for_replicas, compact), *map(_sparse_rows, sparse)]
    columns = [to_all(tensor) for pair in own for tensor in pair]
    arrived = iter(all_to_all(columns, "averaging the gradients of rows"))
    gradients.receive({weight: Parcel(next(arrived), next(arrived)) for weight in compact})
    for weight in sparse:
        ids, values = torch.cat(tuple(next(arrived))), torch.cat(tuple(next(arrived)))
        weight.grad = torch.sparse_coo_tensor(
            ids[None], values / size(), weight.shape, device=weight.device, check_invariants=False
        ).coalesce()


def _sparse_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    if weight.grad is None:
        return weight.new_empty(0, dtype=torch.int64), weight.new_empty(0, *weight.shape[1:])
    gradient = weight.grad.coalesce()
    return gradient.indices()[0], gradient.values()


def _average_dense(parameters: Sequence[Tensor]) -> None:
    if not parameters:
        return
    gradients, storages = [], set()
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            gradient = parameter.grad = torch.zeros_like(parameter)
        elif gradient.is_sparse or isinstance(gradient, RowGradient):
            gradient = parameter.grad = gradient.to_dense()
        elif gradient.untyped_storage().data_ptr() in storages:
            # Autograd may give two parameters views of one gradient, which would be divided twice.
            gradient = parameter.grad = gradient.clone()
        storages.add(gradient.untyped_storage().data_ptr())
        gradients.append(gradient)
    torch._foreach_div_(gradients, size())  # First, so that a sum of 16-bit values cannot overflow.
    all_reduce(gradients, what="averaging dense gradients")


def _copies() -> dict[int, Tensor]:
    """By number, the trained parameters that every worker holds whole."""
    held = ((member.number, member.parameter()) for member in list(members.by_identity.values()))
    return {n: p for n, p in held if p is not None and p.requires_grad and not is_spread(p)}


def count_writes() -> int:
    """How often this worker has changed its copies. If all have alike, they are not compared."""
    return sum(parameter._version for parameter in _copies().values()) - _writes_before


def compare_copies() -> None:
    """Every worker calls this, when their `writes` differ."""
    global _writes_before
    own = _copies()
    digests = gather_objects({n: _digest(p) for n, p in own.items()}, what="comparing parameters")
    for rank, other in enumerate(digests):
        for number in sorted(other.keys() & digests[0].keys() & own.keys()):
            if other[number] != digests[0][number]:
                raise ClusterError(
                    f"a parameter of shape {tuple(own[number].shape)} differs between workers 0 "
                    f"and {rank}, since one has changed it alone. Every worker must take each "
                    "optimizer step, and make each put, add or load of an unsharded table."
                )
    _writes_before += count_writes()


def _digest(parameter: Tensor) -> bytes:
    digest = xxhash.xxh3_128()
    values = parameter.store.rows().matrix if isinstance(parameter, Handle) else parameter
    for chunk in tensor_bytes(values.detach()):
        digest.update(chunk)
    return digest.digest()


@functools.cache
def watch_optimizers() -> None:
    """From now on, look at every optimizer's first step."""
    register_optimizer_step_pre_hook(_warn_of_strays)


def _warn_of_strays(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or optimizer in _checked:
        return
    _checked.add(optimizer)
    strays = [
        parameter
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and id(parameter) not in members.by_identity
    ]
    if strays:
        warnings.warn(
            f"{len(strays)} of this {type(optimizer).__name__}'s parameters, the first with shape "
            f"{tuple(strays[0].shape)}, will drift apart between the workers, unless you average "
            "their gradients yourself. Pass their model to outsize.train.parallel, and again "
            "after copying it or replacing its parameters.",
            stacklevel=3,
        )
