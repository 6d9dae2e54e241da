"""Find a network in a checkpoint file from any library, without running any of its code."""

import os
import pickle
import re
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from outsize.errors import ArgumentError
from outsize.torch_private import pytree

State = dict[str, Any]

_OLD_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")  # begins a file from before torch 1.6
_DEEPEST = 4  # of dictionaries around a state_dict
_A_NETWORK = re.compile("model|net|module|generator|student|teacher", re.IGNORECASE)
_FOR_TRAINING = re.compile("loss|criterion|metric", re.IGNORECASE)


def read_state(path: Path, model: nn.Module) -> State:
    """The network in the file that fits `model` best, under the names that `model` has."""
    content = read_checkpoint(path)
    if isinstance(content, Mapping) and "pytorch-lightning_version" in content:
        content = {"state_dict": content.get("state_dict")}  # Its callbacks keep copies.
    own = model.state_dict(keep_vars=True)
    # Buffers that lie outside the network are those of a module that wraps it.
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)] or [*own]
    wrappers = [*_prefixes(os.path.commonprefix(names))]  # noqa: RUF071
    matches = [
        match
        for place, state in _states(content, (), set())
        for match in _best_matches(place, state, own, wrappers)
    ]
    if not matches:
        raise ArgumentError(
            f"{path} is damaged, or is neither safetensors nor a state_dict of plain tensors, nor "
            "a checkpoint that holds one. Write it with torch.save(model.state_dict(), path)."
        )
    best = max(match.fit for match in matches)
    first, *rivals = (match for match in matches if match.fit == best)
    state = first.renamed(own)
    rivals = [match for match in rivals if best[0] and _differ(state, match.renamed(own), own)]
    if rivals:
        choices = " and ".join(str(match) for match in (first, *rivals))
        raise ArgumentError(
            f"{path} holds {len(rivals) + 1} networks that fit the model: {choices}. Write the "
            "state_dict of the one that you want to a file of its own."
        )
    return state


class _Match(NamedTuple):
    """The entries of `state` that begin with `theirs`, as the model's that begin with `ours`."""

    place: tuple[str, ...]
    state: State
    theirs: str
    ours: str
    fit: tuple[int, int]  # how many entries have the model's shapes, and how many its names

    def __str__(self) -> str:
        keys = "".join(f'["{key}"]' for key in self.place)
        return " under ".join(filter(None, (keys, self.theirs and f'"{self.theirs}"'))) or "the top"

    def renamed(self, own: State) -> State:
        """What lies beside the network is dropped, unless it may be a layer of that network."""
        is_moved = self.ours != self.theirs
        state = {name: own[name] for name in own if is_moved and not name.startswith(self.ours)}
        is_whole = _A_NETWORK.search(self.theirs.removesuffix(".").rpartition(".")[2])
        for name, value in self.state.items():
            is_layer = getattr(value, "ndim", 0) > 1 or name.endswith("bias")
            is_needed = name in own or (is_layer and not (is_whole or _FOR_TRAINING.search(name)))
            if is_needed and not name.startswith(self.theirs):
                state[name] = value
        inside = (name for name in self.state if name.startswith(self.theirs))
        return state | {self.ours + n.removeprefix(self.theirs): self.state[n] for n in inside}


def _prefixes(name: str) -> Iterator[str]:
    yield ""
    yield from (name[: dot.end()] for dot in re.finditer(r"\.", name))


def _best_matches(
    place: tuple[str, ...], state: State, own: State, wrappers: list[str]
) -> list[_Match]:
    groups: dict[str, list[str]] = defaultdict(list)
    for name in state:
        for prefix in _prefixes(name):
            groups[prefix].append(name)
    matches = []
    for theirs, names in groups.items():
        if len(names) < len(state) and any(map(str.isdigit, theirs.split("."))):
            continue  # one layer of several
        for ours in wrappers:
            pairs = [(own.get(ours + name.removeprefix(theirs)), state[name]) for name in names]
            known = [(a, b) for a, b in pairs if torch.is_tensor(a) and torch.is_tensor(b)]
            fit = sum(a.shape == b.shape for a, b in known), len(known)
            matches.append(_Match(place, state, theirs, ours, fit))
    best = max(match.fit for match in matches)
    matches = [match for match in matches if match.fit == best]
    # Names that agree as they stand settle it. The longest prefix leaves out most of the rest.
    unmoved = [match for match in matches if match.theirs == match.ours]
    return [max(unmoved, key=lambda match: len(match.ours))] if unmoved else matches


def _differ(state: State, other: State, own: State) -> bool:
    pairs = ((state.get(name), other.get(name)) for name in own)
    return not all(
        torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else type(a) is type(b)
        for a, b in pairs
    )


def _states(
    content: Any, place: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], State]]:
    """Each dictionary that holds tensors, with the keys that lead to it."""
    if not isinstance(content, dict) or len(place) > _DEEPEST or id(content) in seen:
        return
    seen.add(id(content))
    named = {name: value for name, value in dict.items(content) if isinstance(name, str)}
    if any(map(torch.is_tensor, named.values())):
        yield place, {name: value for name, value in named.items() if _is_real(value)}
    for name, value in named.items():
        yield from _states(value, (*place, name), seen)


def _is_real(value: Any) -> bool:
    return not any(isinstance(leaf, _StandIn | type) for leaf in pytree.tree_leaves(value))


def read_checkpoint(path: Path) -> Any:
    """None if it is damaged."""
    with path.open("rb") as file:
        head = file.read(32)
    is_archive = zipfile.is_zipfile(path)
    try:
        if head[8:9] == b"{":
            return safetensors.torch.load_file(path)
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=is_archive)
        except pickle.UnpicklingError:
            if not is_archive:
                raise
        # Two kinds of file would get past our unpickler. TorchScript has raised another error
        # above, and mmap refuses the old format.
        module = ModuleType("inert_pickle")
        vars(module)["Unpickler"] = _Unpickler
        return torch.load(path, "cpu", module, weights_only=False, mmap=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can raise any kind.
        if isinstance(error, pickle.UnpicklingError) and _OLD_MAGIC in head:
            raise ArgumentError(
                f"{path} has the format from before torch 1.6, which torch {torch.__version__} "
                "cannot read safely. If you trust it, write it anew with "
                "torch.save(torch.load(path, weights_only=False), new_path)."
            ) from None
        return None


class _StandIn(dict[Any, Any]):
    """Takes whatever a pickle does to an object, and keeps only a dictionary's items."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *_: Any, **__: Any) -> "_StandIn":
        return _StandIn()

    def _ignore(self, _: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


def _stand_in(*_: Any) -> type[_StandIn]:
    return type("StandIn", (_StandIn,), {})


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage, offset, size, stride)


class _Unpickler(pickle.Unpickler):
    """Imports nothing. A pickle can set attributes of what it gets, so each answer is new."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *args: _tensor(*args)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":  # a subclass, such as MetaTensor
                return lambda build, _kind, args, _state: build(*args)
            case "torch.storage", "UntypedStorage":
                return SimpleNamespace(dtype=torch.uint8)
            case "builtins" | "__builtin__", "getattr":  # It may stand for a nested class.
                return lambda *_: _stand_in()
        return _stand_in()
