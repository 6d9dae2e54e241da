"""Turn a model into a graph, by running its `forward` on tensors that have a shape but no data.

That takes milliseconds, so it is done on every call, and a graph is never out of date. Whatever
the model computes from its weights alone runs as usual, under autograd.

The `check_*` functions refuse what a model may do in torch, but a graph would silently get wrong.
"""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.fx.experimental.symbolic_shapes  # Torch would load these 40 MiB during a first run.
from torch import Tensor, nn

from outsize.devices.choice import HOST, checked
from outsize.errors import ArgumentError, OutsizeError, UnsupportedError
from outsize.torch_private import (
    below_autograd,
    has_backward_hooks,
    is_in_custom_function,
    pytree,
    schema_of,
    version_of,
    without_values,
)
from outsize.volumes.graph import Graph, Value, View
from outsize.volumes.operators.calls import READS_VALUES, Call, Result
from outsize.volumes.operators.choice import apply_rule
from outsize.volumes.operators.composites import COMPOSITES, DECOMPOSED
from outsize.volumes.operators.fusion import fuse
from outsize.volumes.operators.layouts import layout
from outsize.volumes.operators.local import add_local, named_dims
from outsize.volumes.operators.wholes import gathered, scattered

_AUGMENTED = {"__iand__": "__and__", "__ior__": "__or__", "__ixor__": "__xor__"}

CUSTOM_BACKWARD = "is inside an autograd.Function, whose own backward would be left out"
PATCHES = "Any network runs on patches, with patch= in apply or --patch."
_READING = {"item", "is_nonzero", "nonzero_numpy", "tolist", "numpy", "__array__"}
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Symbol(Tensor):
    graph: Graph
    value: Value | str
    """Or why the tensor cannot be used."""
    aliases: list["Symbol"]
    """The tensors that would share its memory, itself included."""
    cut: "_Cut | None" = None
    """Where it lies in the tensor that it was sliced from."""
    is_expanded = False

    @staticmethod
    def __new__(cls: type[Self], graph: Graph, value: Value | str, like: Value) -> Self:
        symbol = without_values(cls, like.shape, like.dtype, graph.home)
        symbol.graph, symbol.value, symbol.aliases = graph, value, [symbol]
        return symbol

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<traced tensor {list(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A model that kept one can still be saved or copied. The copy has no data either."""
        return _kept, (tuple(self.shape), self.dtype)

    def __deepcopy__(self, memo: Any) -> "Symbol":
        if self.graph.outputs or isinstance(self.value, str):
            return _kept(tuple(self.shape), self.dtype)
        return Symbol(self.graph, self.value, self.value)

    @property
    def spatial_dims(self) -> list[int]:
        base, dims = layout(_value(self.graph, self))
        return [at for at, group in enumerate(dims) if base.volume and max(group) >= -base.axes]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and not isinstance(args[0], Symbol):  # As in `weight.to(x)`.
            return args[0].to(args[1].graph.home, args[1].dtype)
        if func is Tensor.contiguous:
            return _maybe_copy(args[0])
        if func == Tensor.requires_grad.__get__ and isinstance(args[0].value, Value):  # type: ignore[attr-defined]
            return args[0].value.requires_grad
        check_method(func)
        args, kwargs = _with_weights_traced(args, kwargs)
        with below_autograd():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name == "sym_size":
            return args[0].shape[args[1]]
        if name == "_assert_tensor_metadata":
            return None
        if name == "result_type":
            return func(
                *pytree.tree_map_only(
                    Symbol, lambda s: torch.empty([0] * s.ndim, dtype=s.dtype), args
                )
            )
        if name in ("new_zeros", "new_ones", "new_full"):
            like = torch.empty(0, dtype=args[0].dtype, device=args[0].graph.home)
            return func(like, *args[1:], **kwargs or {})
        return _record(func, args, kwargs or {})


class _Cut(NamedTuple):
    parent: Symbol
    dim: int
    span: range


def _cut(call: Call, parent: Symbol) -> _Cut | None:
    if call.name not in ("slice", "select"):
        return None
    dim = call["dim"] % parent.ndim
    every = range(parent.shape[dim])
    if call.name == "select":
        return _Cut(parent, dim, every[call["index"] :][:1])
    return _Cut(parent, dim, every[call["start"] : call["end"]]) if call["step"] == 1 else None


def _kept(shape: tuple[int, ...], dtype: torch.dtype) -> Symbol:
    graph = Graph(0, int, HOST, HOST)
    graph.outputs.append(value := graph.add(None, shape, dtype))
    return Symbol(graph, value, value)


def _with_weights_traced(args: Any, kwargs: Any) -> Any:
    """Autograd does not see what a function of a symbol does to a weight, so the graph must."""
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    symbols = [tensor for tensor in tensors if isinstance(tensor, Symbol)]
    if len(symbols) in (0, len(tensors)) or not (graph := symbols[0].graph).learns or graph.outputs:
        return args, kwargs

    def traced(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Symbol) or not tensor.requires_grad:
            return tensor
        return Symbol(graph, value := _value(graph, tensor), value)

    return pytree.tree_map_only(Tensor, traced, (args, kwargs))


def _maybe_copy(symbol: Symbol) -> Symbol:
    """Whether torch copies depends on strides, so a change to either spoils the other."""
    value = _value(symbol.graph, symbol)
    twin = Symbol(symbol.graph, value, value)
    twin.aliases = symbol.aliases
    twin.aliases.append(twin)
    return twin


def _value(graph: Graph, tensor: Tensor) -> Value:
    if not isinstance(tensor, Symbol):
        checked(tensor.device)
        return graph.constant(tensor)
    if tensor.graph is not graph or graph.outputs:
        raise UnsupportedError(
            "this tensor was kept from inside a tiled model, where tensors hold no data. Have the "
            "model return it."
        )
    if isinstance(tensor.value, str):
        raise UnsupportedError(f"{tensor.value} cannot be tiled exactly.")
    if tensor.grad_fn is not None:  # Only an autograd.Function with weights gives a symbol one.
        raise UnsupportedError(
            f"{tensor.grad_fn.name().removesuffix('Backward')} cannot be tiled exactly: it "
            f"{CUSTOM_BACKWARD}."
        )
    return tensor.value


def _record(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Symbol))
    graph, name, schema = first.graph, func.overloadpacket.__name__, schema_of(func)
    if (
        parts := _in_parts(func, Call(graph, name, schema, tuple(args), kwargs))
    ) is not NotImplemented:
        if name == "select":
            parts.cut = _cut(Call(graph, name, schema, tuple(args), kwargs), first)
        return parts
    plain = name if name.endswith("__") else name.removesuffix("_")
    plain = _AUGMENTED.get(name, plain)
    in_place = plain != name
    values = pytree.tree_map_only(Tensor, functools.partial(_value, graph), (tuple(args), kwargs))
    call = Call(graph, plain, schema, *values)
    is_weight = call.x in graph.constants and call.x.requires_grad
    if in_place and (first is not args[0] or is_weight):
        call.refuse("writes into a tensor that does not come from the input; do not work in place")
    check_call(call, func, in_place)
    result = apply_rule(call, func)
    graph.crosses_batch |= _crosses_batch(call)
    graph.calls.append(repr((name, pytree.tree_map(_label, values))))
    made = [result] if isinstance(result, Value) else result
    checked_results = made[:1] if len(schema.returns) > 1 else made  # A norm's others may be empty.
    if any(value is not None and min(value.shape, default=1) < 1 for value in checked_results):
        raise ArgumentError(f"the input is too small for the model: {name} leaves nothing of it.")
    if result is first.value:
        return _maybe_copy(first) if call.named.get("memory_format") is not None else first
    if in_place:
        return _overwrite(call, first, result)
    assert made[0] is not None
    unknown = f"the indices or statistics that {name} returns"
    symbols = [Symbol(graph, value or unknown, value or made[0]) for value in made]
    if schema.returns[0].alias_info and name != "to":
        first.aliases.extend(symbols)
        for symbol in symbols:
            symbol.aliases, symbol.cut = first.aliases, _cut(call, first)
            symbol.is_expanded = name.startswith("expand")
    if isinstance(result, Value):
        return symbols[0]
    return tuple(symbols) if len(schema.returns) > 1 else symbols


def _in_parts(func: Any, call: Call) -> Any:
    """Trace the operators that a call on volumes consists of, if that is how it is tiled."""
    leaves = pytree.tree_leaves((call.args, call.kwargs))
    known = call.name in DECOMPOSED or call.name in COMPOSITES
    if not known or func.namespace != "aten" or call.schema.is_mutable:
        return NotImplemented
    if not any(isinstance(leaf, Symbol) and leaf.spatial_dims for leaf in leaves):
        return NotImplemented
    if call.name in DECOMPOSED:
        return func.decompose(*call.args, **call.kwargs)
    return COMPOSITES[call.name](call)


def _crosses_batch(call: Call) -> bool:
    if call.name == "einsum" or ("batch_norm" in call.name and call.named.get("training")):
        return True
    if call.name in ("index", "index_put"):
        return call["indices"][0] is not None and call.x not in call.graph.constants
    if call.name in ("pad", "constant_pad_nd"):
        return len(call.args[1]) == 2 * len(call.x.shape)
    if call.name in ("unsqueeze", "squeeze", "unflatten") or not call.x.shape:
        return False
    if call.name == "permute":
        return bool(call["dims"][0] % len(call.x.shape))
    names_dims = not call.named.keys().isdisjoint(("dim", "dims", "dim0"))
    return names_dims and 0 in named_dims(call, len(call.x.shape) + (call.name == "stack"))


def _label(argument: Any) -> Any:
    """The same on every worker, whichever GPU it has."""
    if isinstance(argument, torch.device):
        return "device"
    return argument.index if isinstance(argument, Value) else argument


def _overwrite(call: Call, symbol: Symbol, result: Result) -> Symbol:
    if not isinstance(result, Value) or (result.shape, result.dtype) != (
        call.x.shape,
        call.x.dtype,
    ):
        call.refuse("changes a shape or dtype in place")
    changed, part = [(symbol, result)], symbol
    while part.cut and isinstance(old := part.cut.parent.value, Value):  # As in `x[:, 0] = y`.
        if any(alias.is_expanded for alias in symbol.aliases):
            break
        (part, dim, span), graph = part.cut, call.graph
        before, new = Symbol(graph, old, old), Symbol(graph, result, result)
        pieces = [new if new.ndim == part.ndim else new.unsqueeze(dim)]
        if span.start:
            pieces.insert(0, before.narrow(dim, 0, span.start))
        if rest := part.shape[dim] - span.stop:
            pieces.append(before.narrow(dim, span.stop, rest))
        changed.append((part, result := _value(graph, torch.cat(pieces, dim))))
    for alias in symbol.aliases:
        alias.value = f"a tensor that {call.name}_ changed through a view"
    for alias, value in changed:
        alias.value = value
    return symbol


def on_tiles(name: str, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Have `function`, which treats each voxel alone, called with the real tiles of `x`."""
    if not isinstance(x, Symbol):
        return function(x)
    graph, source = x.graph, _value(x.graph, x)
    if source.volume:
        value = add_local(graph, name, function, source)
    else:
        cause = f"{name} cannot be tiled: the spatial axes of its input do not come last."
        value = graph.compute(name, function, gathered(graph, source, cause))
    graph.calls.append(repr((name, source.index)))
    return Symbol(graph, value, value)


def trace(graph: Graph, model: nn.Module, args: Any, kwargs: Any) -> Callable[[Sequence[Any]], Any]:
    """Fill `graph`, whose inputs are among the arguments.

    Returns a function that gives the model's result, from one thing for each of `graph.outputs`.
    """
    check_layers(graph, model)
    graph.layers = {id(module): name for name, module in model.named_modules()}
    args, kwargs = pytree.tree_map_only(Value, lambda v: Symbol(graph, v, v), (args, kwargs))
    try:
        with torch.autocast(graph.home.type, enabled=False):
            leaves, structure = pytree.tree_flatten(model(*args, **kwargs))
    except OutsizeError as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        advice = f" {PATCHES}" * (isinstance(error, UnsupportedError) and not graph.learns)
        raise type(error)(f"{graph.locate(reversed(frames))}{error}{advice}") from error

    @functools.cache
    def returned(value: Value) -> Value:
        if isinstance(value.op, View):
            cause = f"a result of shape {list(value.shape)} cannot be tiled: its spatial axes "
            return gathered(graph, value, cause + "do not come last.")
        return scattered(graph, value, resized=True)

    symbols = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Symbol)}
    found = {at: returned(_value(graph, symbol)) for at, symbol in symbols.items()}
    if not found:
        raise ArgumentError(
            "the model must return tensors that depend on its input, alone or in tuples, lists "
            "or dicts."
        )
    graph.outputs = list(dict.fromkeys(found.values()))
    check_constants(graph)
    fuse(graph)

    def assemble(results: Sequence[Any]) -> Any:
        given = dict(zip(graph.outputs, results, strict=True))
        filled = [given[found[at]] if at in found else leaf for at, leaf in enumerate(leaves)]
        return pytree.tree_unflatten(filled, structure)

    return assemble


def check_method(func: Any) -> None:
    """Some methods of a tensor never become operators."""
    name = getattr(func, "__name__", "")
    if name in _READING:
        raise UnsupportedError(f"{name} cannot be tiled exactly: it {READS_VALUES}.")
    if name in ("register_hook", "retain_grad"):
        raise UnsupportedError(f"{name} cannot be tiled exactly: it needs a whole gradient.")
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        raise UnsupportedError(
            "assigning to .data cannot be tiled exactly. Write y + (new - y).detach() instead."
        )


def check_call(call: Call, func: Any, in_place: bool) -> None:
    learns = any(value.requires_grad for value in call.values)
    if learns and is_in_custom_function():
        call.refuse(CUSTOM_BACKWARD)
    if _reads_values(call, func):
        call.refuse(READS_VALUES)
    if func.namespace != "aten" or (call.schema.is_mutable and not in_place):
        call.refuse("has no rule")
    if (device := call.named.get("device")) and device.type != call.graph.home.type:
        call.refuse(f"moves a tensor to {device}; choose where tiles run with device= or --gpu")
    if in_place and call.x.requires_grad and not torch.is_grad_enabled():
        call.refuse("changes a tensor behind autograd's back; write y + (new - y).detach()")


def _reads_values(call: Call, func: Any) -> bool:
    """Whether values become a Python object, or decide a shape."""
    computed = [value for value in call.values if value not in call.graph.constants]
    if call.name == "index":
        return any(v is not call.x and v.dtype in (torch.bool, torch.uint8) for v in computed)
    if call.name == "one_hot":
        return bool(call["num_classes"] < 0)
    if call.name == "repeat_interleave":
        return call["repeats"] in computed
    if call.name == "where":
        return len(call.args) == 1
    return call.name in _READING or not _READING_TAGS.isdisjoint(func.tags)


def check_layers(graph: Graph, model: nn.Module) -> None:
    for name, layer in model.named_modules():
        where = f'layer "{name}"' if name else "the model"
        if isinstance(layer, getattr(torch.jit, "ScriptModule", ())):  # Torch is removing it.
            raise UnsupportedError(
                f"{where} is TorchScript, which cannot be tiled. Load its state_dict into the "
                f"module that it was made from. {PATCHES}"
            )
        if graph.learns and has_backward_hooks(layer):
            raise UnsupportedError(
                f"{where} has a backward hook, which cannot be tiled exactly: it needs a whole "
                "gradient. Hooks on parameters, and on Tiled itself, work."
            )


def check_constants(graph: Graph) -> None:
    """Tiles run after the trace, and would see what a tensor was changed to meanwhile."""
    for value in graph.live():
        if value in graph.constants and version_of(graph.constants[value]) != graph.versions[value]:
            raise UnsupportedError(
                f"the model changes a tensor of shape {list(value.shape)} in place after using it "
                "on the volume, which cannot be tiled exactly. Use a clone of it."
            )
