"""Serve a model under the inputs and outputs that a configuration declares for it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from outsize.serve.codes import Code, ServingError
from outsize.serve.servable import DEFAULT_SIGNATURE, Arrays, Lists, Port, Servable
from outsize.serve.settings import Contents, Declared

# These take their tensors by position, so a configuration is free to name them.
_BY_POSITION = ("outsize_bundle", "pytorch_pt2", "pytorch_libtorch", "torch_aoti")


class DeclaredServable:
    """It changes the default signature of a model that has been warmed."""

    def __init__(self, model: Servable, contents: Contents) -> None:
        self._model, interface = model, model.interface
        own = interface.signature(DEFAULT_SIGNATURE)
        by_position = interface.platform in _BY_POSITION and not own.takes_records
        inputs = match(contents.inputs, tuple(own.ports.values()), "input", by_position)
        outputs = match(contents.outputs, own.outputs, "output", by_position)
        inputs = inputs or {port.name: port for port in own.inputs}
        outputs = outputs or {port.name: port for port in own.outputs}
        for port in own.inputs:
            if port.name not in inputs and not port.default:
                raise _conflict(f'lacks the model\'s input "{port.name}"')
        self._inputs = {port.name: name for name, port in inputs.items()}
        self._outputs = {port.name: name for name, port in outputs.items()}
        lists = (
            Lists(inputs[divider].name, form, tuple(inputs[name].name for name in values))
            for divider, form, values in own.lists
        )
        signature = replace(
            own,
            inputs=tuple(inputs.values()),
            outputs=tuple(outputs.values()),
            overrides=tuple(port for port in own.overrides if port.name not in inputs),
            lists=tuple(lists),
        )
        signatures = {**interface.signatures, DEFAULT_SIGNATURE: signature}
        self.interface = replace(interface, signatures=signatures)

    def warm(self) -> None:
        """The model has been."""

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        if signature != DEFAULT_SIGNATURE:
            return self._model.predict(signature, inputs, outputs)
        given = {self._inputs.get(name, name): array for name, array in inputs.items()}
        results = self._model.predict(signature, given, tuple(self._outputs[n] for n in outputs))
        return {name: results[self._outputs[name]] for name in outputs}


def match(
    declared: Sequence[Declared], own: Sequence[Port], role: str, by_position: bool
) -> dict[str, Port]:
    """The declared ports, by the model's names for them.

    All go by the model's names; or, as in Triton, by the number in `NAME__0`; or by their order.
    """
    named = {port.name.rpartition(".")[2]: port for port in own} if by_position else {}
    named |= {port.name: port for port in own}
    numbers = [re.fullmatch(r".*__([0-9]+)", each.name) for each in declared]
    strangers = [each.name for each in declared if each.name not in named]
    if not strangers:
        ports = [named[each.name] for each in declared]
    else:
        places = [int(found[1]) for found in numbers if found] if all(numbers) else None
        places = places or list(range(len(declared)))
        # Where only some names are the model's, order could cross them without a word.
        is_crossed = any(
            named.get(each.name, port) is not port
            for each, port in zip(declared, own, strict=False)
        )
        if not by_position or is_crossed or max(places) >= len(own):
            known = ", ".join(port.name for port in own)
            raise _conflict(f'has {role} "{strangers[-1]}", but the model\'s {role}s are {known}')
        ports = [own[place] for place in places]
    matched = {p.name: _merged(each, p, role) for each, p in zip(declared, ports, strict=True)}
    if len(matched) < len(declared):
        raise _conflict(f"names one {role} twice")
    return matched


def _merged(declared: Declared, own: Port, role: str) -> Port:
    port = Port(declared.name, declared.dtype or own.dtype, declared.shape)
    shape = own.shape if port.shape is None else port.shape
    agrees = port.dtype == own.dtype or own.raw or own.any_number
    if own.shape is not None and port.shape is not None:
        pairs = list(zip(own.shape, port.shape, strict=False))
        agrees &= len(own.shape) == len(port.shape)
        agrees &= all(None in pair or pair[0] == pair[1] for pair in pairs)
        shape = tuple(theirs if ours is None else ours for ours, theirs in pairs)
    if not agrees:
        raise _conflict(f'says that {role} "{port.name}" is {port}, but in the model it is {own}')
    is_guess = own.any_number and not declared.dtype
    return replace(own, name=port.name, dtype=port.dtype, shape=shape, any_number=is_guess)


def _conflict(fault: str) -> ServingError:
    return ServingError(Code.FAILED_PRECONDITION, f"the model's configuration {fault}.")
