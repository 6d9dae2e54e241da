"""Average gradients over the workers when `backward()` ends.

Nothing is sent from inside the graph, whose shape and order may differ between workers. At its end
each worker says which parameters gained a gradient, and all of them average every one that was
named. So a parameter that only some workers used is right, and one that none used keeps `None`.
"""

import enum
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from outsize.cluster.collectives import all_reduce
from outsize.cluster.membership import size
from outsize.tables.gradient import RowGradient, is_compact
from outsize.tables.handle import is_spread
from outsize.tables.sharding import members, row_gradients, strays
from outsize.tables.sharding.members import Member
from outsize.tables.sharding.rounds import all_to_all, by_worker, send_messages, to_all
from outsize.tables.sharding.row_gradients import Parcel


class Form(enum.IntEnum):
    """How a gradient travels."""

    DENSE = 0
    SPARSE = 1  # torch's own, from `sparse=True`
    COMPACT = 2  # an unsharded table's touched rows, to every worker
    SHARDED = 3  # touched rows, to their owners


_unaveraged: set[Member] = set()
_scheduled: set[int] = set()  # the backward passes at whose end `_finish` runs
_scheduling = threading.Lock()  # The host and each GPU run their part of a pass on its own thread.


def enrol(parameter: Tensor) -> Member:
    """Average this parameter's gradient from now on. Workers must enrol in the same order."""
    if (member := members.by_identity.get(id(parameter))) is not None:
        return member
    if parameter.is_floating_point() or parameter.is_complex():
        trainable = parameter.requires_grad  # A frozen one needs the hook for when it is thawed.
        parameter.requires_grad_(True).register_post_accumulate_grad_hook(_note)
        parameter.requires_grad_(trainable)
    strays.watch_optimizers()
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
    row_gradients.receive({named[number][1]: parcels[number] for number in sorted(parcels)})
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
    sent = row_gradients.for_owners([own[n] for n, form in listing if form is Form.SHARDED])
    heading = to_all(
        torch.tensor([(strays.writes(), 0), *listing], dtype=torch.int64, device="cpu")
    )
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
        strays.compare_copies()
    return forms, {number: Parcel(*zip(*parts, strict=True)) for number, parts in arrived.items()}


def _average_rows(compact: Sequence[Tensor], sparse: Sequence[Tensor]) -> None:
    if not compact and not sparse:
        return
    own = [*map(row_gradients.for_replicas, compact), *map(_sparse_rows, sparse)]
    columns = [to_all(tensor) for pair in own for tensor in pair]
    arrived = iter(all_to_all(columns, "averaging the gradients of rows"))
    row_gradients.receive({weight: Parcel(next(arrived), next(arrived)) for weight in compact})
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
