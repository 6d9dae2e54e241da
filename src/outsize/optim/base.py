"""What all our optimizers share: sort the parameters, and step every table in one launch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.errors import ArgumentError, UnsupportedError
from outsize.tables.parameter import Handle, claim, is_keyed, is_paged, is_table, rows_of
from outsize.tables.step.gradient import RowGradient
from outsize.tables.step.update import Change, Numbers, Piece, update
from outsize.tables.stores.disk import partners
from outsize.tables.stores.disk.store import disk_store
from outsize.tables.stores.state import (
    RowState,
    Slot,
    check_fits,
    check_keys,
    columns,
    needs,
    on_disk,
    row_order,
)

Group = dict[str, Any]
Parameters = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]
ROW_ORDERS = "row_orders"
"""The entry of a `state_dict` that says, by parameter, which rows a table's state belongs to.

It is None in a snapshot's, whose state has just been dealt out with the rows.
"""
_NOT_HONOURED = ("amsgrad", "capturable", "dampening", "differentiable")


class Rule(NamedTuple):
    """A row-update kernel, and the state that it keeps."""

    name: str
    slots: tuple[Slot, ...] = ()


class _Table(NamedTuple):
    """A table that has a gradient in this step."""

    weight: Tensor
    group: Group
    rule: Rule
    pieces: list[Piece]
    state: dict[str, Any]
    place: int  # among all the optimizer's parameters


class TableOptimizer(torch.optim.Optimizer):
    """A subclass says how to step rows (`_rule`, `_numbers`) and all else (`_step_dense`)."""

    def __init__(self, params: Parameters, defaults: Group) -> None:
        self._forget()
        super().__init__(params, defaults)

    def _forget(self) -> None:
        self._row_state = RowState()
        self._unchecked: dict[Tensor, str] = {}  # the row orders of keyed tables' loaded state
        self._chosen: list[Tensor] | None = None

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _numbers(self, group: Group, step: int) -> Numbers:
        """The rule's numbers for a table's `step`, which counts from 1."""
        raise NotImplementedError

    def _step_dense(self, group: Group, params: list[Tensor], gradients: list[Tensor]) -> None:
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        _check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        claim(self, self.param_groups[-1]["params"])
        self._chosen = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()
        for group in self.param_groups:
            claim(self, group["params"])
            for name, value in self.defaults.items():
                group.setdefault(name, value)

    def _all_parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """As torch's, and for each table's state the rows that it belongs to."""
        for group in self.param_groups:
            for weight in group["params"]:
                if is_keyed(weight) and not is_paged(weight) and weight in self.state:
                    self._row_state.follow(
                        self.state[weight], self._rule(group).slots, weight.store
                    )
        state = super().state_dict()
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        orders = {
            number: self._unchecked.get(param) or row_order(param)
            for number, param in zip(numbers, self._all_parameters(), strict=True)
            if number in state["state"] and is_table(param)
        }
        return state | {ROW_ORDERS: orders} if orders else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but a table's state stays float32, and must be that of the same rows."""
        others, orders, tables = dict(state_dict["state"]), state_dict.get(ROW_ORDERS, {}), []
        for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=False):
            _check(saved)
            for number, param in zip(saved["params"], own["params"], strict=False):
                if number in others and is_table(param):
                    slots, state = self._rule(own | saved).slots, others.pop(number)
                    if orders is not None:
                        check_fits(param, state, slots, orders.get(number))
                    order = orders and orders.get(number)
                    has_rows = any(slot.name in state for slot in slots)
                    tables.append((param, state, order if has_rows and is_keyed(param) else None))
        super().load_state_dict({**state_dict, "state": others})
        for param, state, order in tables:
            self.state[param] = dict(state)
            if order:
                self._unchecked[param] = order

    def _check_keys(self) -> None:
        """This waits until the state is used, since the table may be loaded after it."""
        for weight, order in self._unchecked.items():
            check_keys(weight, order)
        self._unchecked.clear()

    def _partners(self) -> list[Tensor]:
        if self._chosen is None:
            self._chosen = partners.choose(self._all_parameters())
        return self._chosen

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            tables, dense = [], []
            place = 0
            for group in self.param_groups:
                params, rule = [], self._rule(group)
                for param in group["params"]:
                    place += 1
                    if (gradient := param.grad) is None:
                        continue
                    if type(gradient) is RowGradient or is_table(param):
                        pieces = _pieces(param, gradient, group["maximize"])
                        tables.append(_Table(param, group, rule, pieces, self.state[param], place))
                    else:
                        params.append(param)
                self._check_dense(params)
                dense.append((group, params))
            changes = self._changes(tables)
            # A GPU gets its work first, and does it while the host waits for gradients and steps.
            for group, params in dense:
                if params and not params[0].is_cpu:
                    self._step_dense(group, params, [param.grad for param in params])
            if tables:
                update(changes)
                _count_step(tables)
            for group, params in dense:
                if params and params[0].is_cpu:
                    self._step_dense(group, params, [param.grad for param in params])
        return loss

    def _check_dense(self, params: list[Tensor]) -> None:
        """Raise if `_step_dense` would, while no table has been changed yet."""

    def _changes(self, tables: list[_Table]) -> list[Change]:
        """Provide the state, and describe each update. No weight is changed yet."""
        wanted, cached, all_rows = [], {}, []
        if self._unchecked:
            self._check_keys()
        for weight, _, rule, _, state, place in tables:
            if type(weight) is Handle and (store := disk_store(weight)):
                if not store.partners.are_met and (dense := self._partners()):
                    store.meet(dense)
                cached[place] = on_disk(state, rule.slots, store)
            elif type(weight) is Handle:
                self._row_state.follow(state, rule.slots, weight.store)
            all_rows.append(rows := rows_of(weight))
            wanted += [] if place in cached else needs(state, rule.slots, rows)
        if wanted:
            self._row_state.provide(wanted)
        changes = []
        for (_, group, rule, pieces, state, place), rows in zip(tables, all_rows, strict=True):
            step = int(state.get("step", 0)) + 1
            seed = step << 20 ^ place  # State alone decides it, so a resumed run repeats it.
            slots = cached[place] if place in cached else [state[s.name] for s in rule.slots]
            numbers = self._numbers(group, step)
            changes.append(Change(rule.name, rows, pieces, seed, slots, numbers))
        return changes

    def _settle(self) -> dict[int, Sequence[Slot]]:
        """Line the state up with the rows, as the next step would, so that both can be saved.

        Return the slots that each table has, by the `id` of its weight.
        """
        self._check_keys()
        found: dict[int, Sequence[Slot]] = {}
        for group in self.param_groups:
            slots = self._rule(group).slots
            for weight in filter(is_table, group["params"]):
                if store := disk_store(weight):
                    self.state.get(weight, {}).pop("step", None)
                    if (count := store.steps_of(columns(slots, weight.shape[1]))) is not None:
                        self.state[weight]["step"] = count
                        found[id(weight)] = slots
                    continue
                state = self.state.get(weight, {})
                found[id(weight)] = held = [slot for slot in slots if slot.name in state]
                if held and is_keyed(weight):
                    self._row_state.follow(state, held, weight.store)
                    self._row_state.provide(needs(state, held, rows_of(weight)))
        return found

    def _state_of(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        """A table's slots as the next step would find them, in the order of `rows_of(weight)`."""
        rule = self._rule(group)
        [change] = self._changes([_Table(weight, group, rule, [], self.state[weight], 0)])
        return {slot.name: held for slot, held in zip(rule.slots, change.state, strict=True)}

    def _dense_state(
        self, params: list[Tensor], name: str, make: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        for param in params:
            if name not in self.state[param]:
                self.state[param][name] = make(param)
        return [self.state[param][name] for param in params]

    def _dense_steps(self, group: Group, params: list[Tensor]) -> list[Tensor]:
        """Torch's fused kernels count on the parameter's device, and its others on the host."""

        def zero(param: Tensor) -> Tensor:
            device = param.device if group["fused"] else "cpu"
            return torch.zeros((), dtype=torch.float32, device=device)

        return self._dense_state(params, "step", zero)


def _count_step(tables: list[_Table]) -> None:
    for table in tables:
        table.state["step"] = table.state.get("step", 0) + 1
        if type(table.weight) is Handle and (store := disk_store(table.weight)):
            store.step = int(table.state["step"])
    torch.autograd.graph.increment_version([table.weight for table in tables])


def _pieces(weight: Tensor, gradient: Any, maximize: bool) -> list[Piece]:
    """A table's gradient is compact, unless DDP reduced it or its weight was also used directly."""
    if type(gradient) is RowGradient:
        pending = gradient.pending
        if pending.dense is None:
            pending.check_sent()
            return pending.scaled(-1.0) if maximize else pending.pieces
        gradient = pending.dense
    if is_paged(weight):
        raise UnsupportedError("an on-disk table's gradient must come from its own lookups.")
    if gradient.is_sparse:
        gradient = gradient.coalesce()
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        rows, values = gradient.indices()[0], gradient.values()
    else:
        gradient = gradient.to_dense()
        rows = gradient.any(dim=1).nonzero()[:, 0]
        values = gradient[rows]
    limit = int(rows.max()) + 1 if len(rows) else 0
    piece = Piece.of_rows(rows.contiguous(), values.float().contiguous(), limit)
    return [piece._replace(factor=-1.0 if maximize else 1.0)]


def _check(group: Group) -> None:
    for name in _NOT_HONOURED:
        if group.get(name):
            raise UnsupportedError(f"{name}={group[name]!r} is not supported by outsize.optim.")
    for name in ("lr", "lr_decay", "momentum", "weight_decay", "eps", "initial_accumulator_value"):
        if not group.get(name, 0) >= 0:
            raise ArgumentError(f"{name} must be at least 0, not {group[name]}.")
    if not all(0 <= beta < 1 for beta in group.get("betas", ())):
        raise ArgumentError(f"betas must lie in [0, 1), not {group['betas']}.")
    if group.get("nesterov") and not group.get("momentum"):
        raise ArgumentError("nesterov=True needs a momentum above 0.")
