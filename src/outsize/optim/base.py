"""What all our optimizers share: sort the parameters, and step every table in one launch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsize.errors import ArgumentError, UnsupportedError
from outsize.storage.memory import require
from outsize.tables.interface import (
    Change,
    Numbers,
    Piece,
    RowGradient,
    RowState,
    Slot,
    Store,
    choose_partners,
    claim,
    end_step,
    is_table,
    pieces_of,
    store_of,
    update,
)
from outsize.torch_private import uncompiled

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


class _Stepping(NamedTuple):
    """The parameters of one group that have a gradient in this step."""

    group: Group
    rule: Rule
    # Of each table: its weight, store and pieces, its state, and its place among all parameters.
    tables: list[tuple[Tensor, Store, Sequence[Piece], RowState, int]]
    dense: list[Tensor]


class TableOptimizer(torch.optim.Optimizer):
    """A subclass says how to step rows (`_rule`, `_numbers`) and all else (`_step_dense`)."""

    def __init__(self, params: Parameters, defaults: Group) -> None:
        self._forget()
        super().__init__(params, defaults)

    def _forget(self) -> None:
        self._row_states: dict[int, RowState] = {}  # by the `id` of the weight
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
                if is_table(weight) and weight in self.state:
                    store_of(weight).follow(self._row_state(weight), self._rule(group).slots)
        state = super().state_dict()
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        orders = {
            number: self._unchecked.get(param) or store_of(param).row_order()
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
                    order = None
                    if orders is not None:
                        order = store_of(param).check_state(state, slots, orders.get(number))
                    tables.append((param, state, slots, order))
        super().load_state_dict({**state_dict, "state": others})
        for param, state, slots, order in tables:
            self.state[param] = dict(state)
            if order:
                self._unchecked[param] = order
            elif orders is None:  # It matches the rows, and must follow them from now on.
                store_of(param).follow(self._row_state(param), slots)

    def _check_keys(self) -> None:
        """This waits until the state is used, since the table may be loaded after it."""
        for weight, order in self._unchecked.items():
            store_of(weight).check_keys(order)
        self._unchecked.clear()

    def _partners(self) -> list[Tensor]:
        if self._chosen is None:
            self._chosen = choose_partners(self._all_parameters())
        return self._chosen

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            groups = self._with_gradients()
            changes = self._changes(groups)
            # A GPU gets its work first, and does it while the host waits for gradients and steps.
            for group, _, _, params in groups:
                if params and not params[0].is_cpu:
                    self._step_dense(group, params, _gradients(params))
            if changes:
                update(changes)
                _count_step(groups)
            for group, _, _, params in groups:
                if params and params[0].is_cpu:
                    self._step_dense(group, params, _gradients(params))
        return loss

    def _with_gradients(self) -> list[_Stepping]:
        groups, place = [], 0
        for group in self.param_groups:
            groups.append(found := _Stepping(group, self._rule(group), [], []))
            for param in group["params"]:
                place += 1
                if (gradient := param.grad) is None:
                    continue
                if type(gradient) is RowGradient or is_table(param):
                    pieces = pieces_of(param, gradient, group["maximize"])
                    own = self._row_state(param)
                    found.tables.append((param, store_of(param), pieces, own, place))
                else:
                    found.dense.append(param)
            self._check_dense(found.dense)
        return groups

    def _check_dense(self, params: list[Tensor]) -> None:
        """Raise if `_step_dense` would, while no table has been changed yet."""

    def _row_state(self, weight: Tensor) -> RowState:
        """What the table's store knows this optimizer by. A replaced entry is new state."""
        entry, own = self.state[weight], self._row_states.get(key := id(weight))
        if own is None or own.entry is not entry:
            own = self._row_states[key] = RowState(entry)
        return own

    def _changes(self, groups: list[_Stepping]) -> list[Change]:
        """Have the stores provide the state, and describe each update. No weight is changed yet."""
        if self._unchecked:
            self._check_keys()
        # Pages are free until touched, so the total is checked before any is allocated.
        if new := [
            store.state_bytes(own, slots)
            for _, (_, slots), tables, _ in groups
            if slots
            for _, store, _, own, _ in tables
            if slots[0].name not in own.entry
        ]:
            require(sum(new), "the optimizer's state")
        changes = []
        for group, (rule, slots), tables, _ in groups:
            partners, last = self._partners() if tables else [], 0
            for _, store, pieces, own, place in tables:
                rows, state = store.state(own, slots, partners)
                if (step := int(own.entry.get("step", 0)) + 1) != last:
                    numbers, last = self._numbers(group, step), step
                seed = step << 20 ^ place  # State alone decides it, so a resumed run repeats it.
                changes.append(Change(rule, rows, pieces, seed, state, numbers))
        return changes

    def _settle(self) -> dict[int, tuple[Sequence[Slot], dict[str, str]]]:
        """Line the state up with the rows, as the next step would, so that both can be saved.

        By the `id` of each table's weight, return its slots and what `Store.settle` says of them.
        """
        self._check_keys()
        found: dict[int, tuple[Sequence[Slot], dict[str, str]]] = {}
        for group in self.param_groups:
            slots = self._rule(group).slots
            for weight in filter(is_table, group["params"]):
                own = self._row_state(weight) if weight in self.state else RowState({})
                found[id(weight)] = slots, store_of(weight).settle(own, slots)
                if own.entry:
                    self.state[weight] = own.entry
        return found

    def _state_of(self, weight: Tensor, group: Group) -> dict[str, Tensor]:
        """A table's slots as the next step would find them, in the order of its store's `rows`."""
        rule, own = self._rule(group), self._row_state(weight)
        table = weight, store_of(weight), (), own, 0
        [change] = self._changes([_Stepping(group, rule, [table], [])])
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


def _gradients(params: list[Any]) -> list[Tensor]:
    return [param.grad for param in params]


def _count_step(groups: list[_Stepping]) -> None:
    stepped = []
    for group in groups:
        for weight, store, pieces, own, _ in group.tables:
            own.entry["step"] = count = own.entry.get("step", 0) + 1
            store.note_steps(int(count))
            stepped.append((weight, store, pieces))
    end_step(stepped)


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
