"""Turn an exported graph into a tape: one rule for each operator that a tape can do."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from outsize.bundles.tape import (
    LARGE_LAYER,
    MOST_MULTIPLICATIONS,
    ROWS,
    Builder,
    Unsuitable,
    Values,
    check_size,
    codes_of,
    slots_by_row,
)
from outsize.kernels.jobs import Step
from outsize.tables.interface import lookups_in
from outsize.torch_private import pytree, schema_of

GUARDS = "_guards_fn"
"""The submodule that checks the sizes of a graph's inputs."""
_LARGEST = float(np.finfo(np.float32).max)
_mapped: Any = map_aggregate
_LOOKUP = torch.ops.outsize.lookup.default
_REARRANGING = {
    *("alias", "cat", "chunk", "clone", "concat", "contiguous", "detach", "expand", "expand_as"),
    *("flatten", "gather", "index_select", "mT", "narrow", "numpy_T", "permute", "reshape"),
    *("select", "slice", "split", "split_with_sizes", "squeeze", "stack", "t", "transpose"),
    *("unbind", "unflatten", "unsqueeze", "view", "view_as"),
}
_FUNCTIONS = {"exp", "log", "log1p", "tanh", "sin", "cos", "sqrt", "erf"}


@dataclass(frozen=True)
class _Constant:
    node: Node
    tensor: Tensor


@dataclass(frozen=True)
class _Codes:
    """Numbers that a call computes, or with `array`, columns of that input of ids."""

    codes: Tensor
    array: int | None = None


@dataclass(frozen=True)
class _List:
    """An input of ids or offsets that only a bag may read."""

    array: int


@dataclass(frozen=True)
class _Batch:
    """A size that follows the number of rows."""

    size: int


class Tracer:
    """Goes through a graph once, with codes in place of the numbers."""

    def __init__(self, graph: Graph, attributes: Mapping[str, Any], lists: set[int]) -> None:
        self.builder, self.shapes = Builder(), list[tuple[int, ...]]()
        self.recipes: dict[str, Callable[[Mapping[str, Any], Values], Any]] = {}
        self.tables: list[tuple[str, str | None]] = []
        self.known: list[tuple[int, Tensor, Tensor]] = []  # an input, columns, and ids for them
        self.indexes: set[str] = set()  # constants whose values shape the tape
        # For each input, how many more rows it has than the batch, and whether it is offsets.
        self.extra_rows: list[tuple[int, bool] | None] = []
        self._attributes, self._lists = attributes, lists
        self._values: dict[Node, Any] = {}
        self._constants: dict[object, Any] = {}
        for node in graph.nodes:
            if node.op != "get_attr" or node.users:
                self._values[node] = self._visit(node)
        if not any(self.extra_rows):
            raise Unsuitable("no input has rows")

    def _visit(self, node: Node) -> Any:
        args, kwargs = _mapped(
            (node.args, node.kwargs),
            lambda arg: self._values[arg] if isinstance(arg, Node) else arg,
        )
        if node.op == "placeholder":
            check_size(_row_size(node))
            return self._input(node.meta.get("val"))
        if node.op == "output":
            for number, result in enumerate(args[0], len(self.extra_rows)):
                if _kind_of(node.args[0][number - len(self.extra_rows)]) is not torch.float32:  # type: ignore[index]
                    raise Unsuitable("a result is not float32")
                self.builder.save(number, codes := self._codes(result))
                self.shapes.append(tuple(codes.shape[1:]))
            return None
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        if (node.op, node.target) == ("call_module", GUARDS) or name == "_assert_tensor_metadata":
            return None
        if node.op == "get_attr":
            return self._constant(node, lambda attributes, _, at=node.target: attributes[at])
        if node.target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if node.target is _LOOKUP:
            return list(self._look_up(*args))
        if not name or node.target.namespace != "aten" or _writes_input(node):  # type: ignore[union-attr]
            raise Unsuitable(f"it has {node.target}")
        if name == "sym_size":
            is_list = isinstance(args[0], _List)
            if is_list or str(node.meta["val"]).isdigit():
                raise Unsuitable("it asks for the length of a list")
            return _Batch(args[0].codes.shape[args[1]])
        leaves = _leaves((args, kwargs))
        if not any(isinstance(leaf, _Codes | _Batch | _List | _Indexes) for leaf in leaves):
            if torch.Tag.nondeterministic_seeded in node.target.tags:  # type: ignore[union-attr]
                raise Unsuitable(f"it has {node.target}")
            return self._constant(node, _recipe(node))
        check_size(_row_size(node))
        if name in _REARRANGING and not any(isinstance(leaf, torch.dtype) for leaf in leaves):
            return self._rearranged(node, name, args, kwargs)
        if name == "new_zeros":
            sizes = [getattr(size, "size", size) for size in args[1]]
            return _Codes(self.builder.constant(0).expand(sizes))
        rule = getattr(self, f"_on_{name.removesuffix('_')}", None)
        # A truth is 0 or 1 on a tape, which a sum of two would not be.
        is_numeric = _kind_of(node) is torch.float32 or name == "isnan"
        if (
            not (rule or name in _FUNCTIONS)
            or not is_numeric
            or any(isinstance(leaf, _Batch) for leaf in leaves)
        ):
            raise Unsuitable(f"it has {node.target}")
        if rule is None:
            return _Codes(self.builder.call(f"{name}f", self._codes(args[0])))
        try:
            return _Codes(rule(*args, **kwargs))
        except TypeError:
            raise Unsuitable(f"{node.target} has an unusual argument") from None

    def _input(self, value: Any) -> Any:
        number = len(self.extra_rows)
        if not isinstance(value, Tensor) or not value.dim():
            raise Unsuitable("an input is not a tensor with rows")
        if number in self._lists:
            self.extra_rows.append(None)
            if value.dtype is not torch.int64 or value.dim() != 1:
                raise Unsuitable("a list is not of int64")
            return _List(number)
        first, *rest = map(str, value.shape)
        if first.isdigit() or not all(map(str.isdigit, rest)):
            raise Unsuitable("an input has a free size other than its first")
        shape = list(map(int, rest))
        self.extra_rows.append((0, False))
        if value.dtype is torch.float32:
            return _Codes(self.builder.load(number, shape))
        if value.dtype is not torch.int64:
            raise Unsuitable("an input is neither float32 nor int64")
        return _Codes(codes_of(np.arange(math.prod(shape))).view(ROWS, *shape), number)

    def _constant(self, node: Node, recipe: Callable[..., Any]) -> _Constant:
        self.recipes[node.name] = recipe
        value = self._constants[node.name] = recipe(self._attributes, self._constants)
        if not isinstance(value, Tensor) or value.layout is not torch.strided or not value.is_cpu:
            raise Unsuitable(f"{node.name} is not a plain tensor")
        return _Constant(node, value)

    def _codes(self, value: Any) -> Tensor:
        if isinstance(value, _Codes) and value.array is None:
            return value.codes
        if isinstance(value, _Constant) and value.tensor.dtype in (torch.float32, torch.bool):
            return self.builder.constant(value.tensor.detach(), value.node.name)
        if isinstance(value, bool | int | float):
            return self.builder.constant(float(value))
        raise Unsuitable("it computes with integers, or with another type than float32")

    def _rearranged(self, node: Node, name: str, args: Any, kwargs: Any) -> Any:
        arrays = {leaf.array for leaf in _leaves(args[0]) if isinstance(leaf, _Codes)}
        if len(arrays) > 1 or any(isinstance(leaf, _List) for leaf in _leaves(args)):
            raise Unsuitable("it rearranges a list, or joins several inputs of ids")
        if node.target is torch.ops.aten.squeeze.default:
            raise Unsuitable("its squeeze would drop the batch of a single row")
        is_shaping = name in ("expand", "reshape", "view", "unflatten")
        if not is_shaping:
            _check_spares_the_batch(node, name, args, kwargs)

        def unwrap(value: Any, is_data: bool) -> Any:
            if isinstance(value, list):
                return [unwrap(item, is_data) for item in value]
            if isinstance(value, _Batch) and is_shaping:
                return value.size
            if isinstance(value, _Codes) and (is_data or name.endswith("_as")):
                return value.codes
            if isinstance(value, _Constant) and not is_data:
                self.indexes |= set() if name.endswith("_as") else {value.node.name}
                return value.tensor
            if isinstance(value, _Indexes) and not is_data:
                return value.tensor
            if isinstance(value, _Codes | _Batch | _Indexes):
                raise Unsuitable(f"{node.target} follows what a call computes")
            return self._codes(value) if is_data else value

        if isinstance(args[0], _Constant) and args[0].tensor.dtype is torch.int64:
            self.indexes.add(args[0].node.name)
            return _Indexes(node.target(args[0].tensor, *(unwrap(arg, False) for arg in args[1:])))  # type: ignore[operator]
        given = [unwrap(arg, place == 0) for place, arg in enumerate(args)]
        array = arrays.pop() if arrays else None
        if array is not None and any(isinstance(leaf, _Constant) for leaf in _leaves(args[0])):
            raise Unsuitable("it joins ids with constants")
        result = node.target(*given, **{k: unwrap(v, False) for k, v in kwargs.items()})  # type: ignore[operator]
        if isinstance(result, Tensor):
            return _Codes(result, array)
        return [_Codes(each, array) for each in result]

    def _look_up(self, tensors: list[Any], layout: str) -> Iterator[_Codes]:
        for settings, own in lookups_in(tensors, layout):
            weight, pairs, ids, offsets = map(own.get, ("weight", "pairs", "ids", "offsets"))
            is_plain = settings.mode != "max" and settings.max_norm is None and "scales" not in own
            if not (
                is_plain and isinstance(weight, _Constant) and weight.tensor.dtype is torch.float32
            ):
                raise Unsuitable("a lookup has weights, maxima, a largest norm or 16 bits")
            self.tables.append(table := (weight.node.name, pairs and pairs.node.name))
            width, known = weight.tensor.shape[1], torch.arange(min(len(weight.tensor), 2))
            if pairs:
                slots = pairs.tensor[:64]
                known = slots[slots[:, 1] > 0, 0]
            skipped = settings.padding_idx if pairs or settings.mode else None

            def pool(
                columns: Any,
                ids: int,
                offsets: int,
                table: Any = table,
                settings: Any = settings,
                skipped: Any = skipped,
                width: int = width,
                known: Tensor = known,
            ) -> Tensor:
                def words(values: Values) -> Sequence[int]:
                    parts = values[table].words
                    rest = settings.mode == "mean", skipped is not None, skipped or 0
                    return ids, offsets, parts.ctypes.data, len(parts), *rest

                self.known.append((ids, torch.from_numpy(columns), known))
                return self.builder.pool(width, columns, words)

            if isinstance(ids, _List) and isinstance(offsets, _List):
                self.extra_rows[offsets.array] = int(settings.include_last_offset), True
                yield _Codes(pool(np.zeros(1, np.int64), ids.array, offsets.array))
            elif isinstance(ids, _Codes) and ids.array is not None and offsets is None:
                columns, is_bag = slots_by_row(ids.codes), settings.mode is not None
                bags = [
                    pool(some, ids.array, -1)
                    for some in (columns[None] if is_bag else columns[:, None])
                ]
                shape = (ROWS,) if is_bag else ids.codes.shape
                yield _Codes(torch.stack(bags, 1).view(*shape, width))
            else:
                raise Unsuitable("a lookup's ids are computed")

    # One rule for each operator that computes.

    def _each(self, kind: Step, *operands: Any) -> Tensor:
        own = (each if isinstance(each, Tensor) else self._codes(each) for each in operands)
        return self.builder.each(kind, *own)

    def _if_less(self, a: Any, b: Any, then: Any, otherwise: Any) -> Tensor:
        return self._each(Step.CHOOSE, a, b, then, otherwise)

    def _on_add(self, a: Any, b: Any) -> Tensor:
        return self._each(Step.ADD, a, b)

    def _on_sub(self, a: Any, b: Any) -> Tensor:
        return self._each(Step.SUB, a, b)

    def _on_rsub(self, a: Any, b: Any) -> Tensor:
        return self._each(Step.SUB, b, a)

    def _on_mul(self, a: Any, b: Any) -> Tensor:
        return self._each(Step.MUL, a, b)

    def _on_div(self, a: Any, b: Any) -> Tensor:
        return self._each(Step.DIV, a, b)

    def _on_neg(self, a: Any) -> Tensor:
        return self._on_mul(a, -1)

    def _on_square(self, a: Any) -> Tensor:
        return self._on_mul(a, a)

    def _on_relu(self, a: Any) -> Tensor:
        return self._if_less(a, 0, 0, a)

    def _on_leaky_relu(self, a: Any, negative_slope: float = 0.01) -> Tensor:
        return self._if_less(a, 0, self._on_mul(a, negative_slope), a)

    def _on_abs(self, a: Any) -> Tensor:
        return self._if_less(0, a, a, self._on_sub(0, a))

    def _on_sign(self, a: Any) -> Tensor:
        return self._if_less(0, a, 1, self._if_less(a, 0, -1, 0))

    def _on_clamp(self, a: Any, min: float | None = None, max: float | None = None) -> Tensor:
        if not all(isinstance(bound, int | float | None) for bound in (min, max)):
            raise TypeError
        a = self._if_less(a, -math.inf if min is None else min, min or 0, a)
        return a if max is None else self._if_less(max, a, max, a)

    def _on_isnan(self, a: Any) -> Tensor:
        return self._if_less(a, math.inf, 0, self._if_less(0, a, 0, 1))

    def _on_nan_to_num(self, a: Any) -> Tensor:
        below = self._if_less(-_LARGEST, a, a, -_LARGEST)
        return self._if_less(a, _LARGEST, below, self._if_less(0, a, _LARGEST, 0))

    def _on_sigmoid(self, a: Any) -> Tensor:
        return self._on_div(1, self._on_add(1, self.builder.call("expf", self._on_neg(a))))

    def _on_softmax(self, a: Any, dim: int) -> Tensor:
        largest, *others = self._codes(a).split(1, dim)
        for other in others:
            largest = self._if_less(largest, other, other, largest)
        powers = self.builder.call("expf", self._on_sub(a, largest))
        return self._on_div(powers, self._on_sum(_Codes(powers), [dim], True))

    def _on_dropout(self, a: Any, p: float, train: bool) -> Tensor:
        if train:
            raise TypeError
        return self._codes(a)

    def _on_pad(self, a: Any, pad: list[int], mode: str = "constant", value: float = 0) -> Tensor:
        if mode != "constant" or len(pad) != 2 or self._codes(a).dim() < 2:
            raise TypeError
        return torch.nn.functional.pad(self._codes(a), pad, value=int(self._codes(value or 0)))

    def _on_sum(self, a: Any, dim: list[int], keepdim: bool = False) -> Tensor:
        codes = self._codes(a)
        if not dim:
            raise TypeError
        axes = sorted(axis % codes.dim() for axis in dim)
        terms = codes.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
        total = self._dot(terms, self._codes(1))
        shape = [1 if axis in axes else size for axis, size in enumerate(codes.shape)]
        return total.view(shape) if keepdim else total

    def _on_mean(self, a: Any, dim: list[int], keepdim: bool = False) -> Tensor:
        total = self._on_sum(a, dim, keepdim)
        return self._on_div(total, self._codes(a).numel() // total.numel())

    def _dot(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = torch.broadcast_tensors(a, b)
        check_size(2 * a.numel() // ROWS)
        pairs = torch.stack([a, b], -1).flatten(-2)
        if not pairs.shape[-1]:
            return self._codes(0).expand(pairs.shape[:-1])
        return self.builder.reduce(Step.DOT, pairs)

    def _product(self, a: Tensor, b: Any, view: Callable[[Tensor], Tensor]) -> Tensor:
        """`a` [..., M, K] by `view(b)` [..., K, N]."""
        is_weight = (
            isinstance(b, _Constant) and b.tensor.dtype is torch.float32 and b.tensor.numel()
        )
        if not is_weight:
            return self._dot(a[..., None, :], view(self._codes(b)).mT[..., None, :, :])
        weights = view(b.tensor.detach())
        if weights.dim() == 2:
            key, left = b.node.name, MOST_MULTIPLICATIONS - self.builder.multiplications
            if LARGE_LAYER <= weights.numel() <= left and weights.stride(0) != 1:
                # A copy, or the kernel would jump from page to page for every term.
                key, source = f"{key} {weights.stride()}", key
                self.recipes[key] = lambda _, held: view(held[source].detach()).T.contiguous().T
                weights = self.recipes[key](self._attributes, self._constants)
            found = self.builder.dense(a.reshape(-1, a.shape[-1]), key, weights)
            return found.view(*a.shape[:-1], -1)
        if weights.dim() != 3 or a.shape[:-2] != weights.shape[:1]:
            raise TypeError
        pairs = zip(a, weights, strict=True)
        return torch.stack([self.builder.dense(own, b.node.name, each) for own, each in pairs])

    def _on_matmul(self, a: Any, b: Any) -> Tensor:
        if self._codes(a).dim() < 2:
            raise TypeError
        if (b.tensor if isinstance(b, _Constant) else self._codes(b)).dim() == 1:
            return self._product(self._codes(a), b, lambda vector: vector[:, None])[..., 0]
        return self._product(self._codes(a), b, lambda matrix: matrix)

    _on_mm = _on_bmm = _on_matmul

    def _on_addmm(self, bias: Any, a: Any, b: Any) -> Tensor:
        return self._on_add(self._on_matmul(a, b), bias)

    _on_baddbmm = _on_addmm

    def _on_linear(self, a: Any, weight: Any, bias: Any = None) -> Tensor:
        if not isinstance(weight, _Constant) or weight.tensor.dim() != 2:
            raise TypeError
        product = self._product(self._codes(a), weight, lambda matrix: matrix.T)
        return product if bias is None else self._on_add(product, bias)

    def _on_einsum(self, equation: str, operands: list[Any]) -> Tensor:
        """Only a matrix for each of a row's vectors, as in "rnb,nbc->rnc"."""
        r, n, b, c = (equation.ljust(7)[at] for at in (0, 1, 2, 6))
        if equation != f"{r}{n}{b},{n}{b}{c}->{r}{n}{c}" or len({r, n, b, c}) < 4:
            raise TypeError
        return self._on_matmul(
            _Codes(self._codes(operands[0]).transpose(0, 1)), operands[1]
        ).transpose(0, 1)


@dataclass(frozen=True)
class _Indexes:
    """Constant integers, in a shape that follows the number of rows."""

    tensor: Tensor


def _leaves(tree: Any) -> list[Any]:
    return pytree.tree_leaves(tree)


def _kind_of(node: Any) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None) if isinstance(node, Node) else None


def _row_size(node: Node) -> int:
    sizes = map(str, getattr(node.meta.get("val"), "shape", ()))
    return math.prod(int(size) for size in sizes if size.isdigit())


def _writes_input(node: Node) -> bool:
    """In place, only a result that nothing else reads may change, as after `ReLU(inplace=True)`."""
    if not schema_of(node.target).is_mutable:
        return False
    own = node.args[0]
    is_fresh = isinstance(own, Node) and own.op == "call_function" and len(own.users) == 1
    return not (is_fresh and str(own.target) in ("aten.linear.default", "aten.add.Tensor"))  # type: ignore[union-attr]


def _check_spares_the_batch(node: Node, name: str, args: Any, kwargs: Any) -> None:
    """A slice that takes all of three rows might not take all of more."""
    if name not in (
        "slice",
        "narrow",
        "split",
        "split_with_sizes",
        "chunk",
        "gather",
        "index_select",
    ):
        return
    given = (
        dict(zip((a.name for a in schema_of(node.target).arguments), args, strict=False)) | kwargs
    )
    size = node.args[0].meta["val"].shape[given.get("dim", 0)]  # type: ignore[union-attr]
    is_all = name == "slice" and not given.get("start") and (given.get("end") or 2**62) >= 2**62
    if not (str(size).isdigit() or is_all):
        raise Unsuitable("it picks among the rows")


def _recipe(node: Node) -> Callable[[Mapping[str, Any], Values], Any]:
    """How to compute a constant from the earlier ones."""
    target: Any = node.target
    named = _mapped(
        (node.args, node.kwargs), lambda arg: _Name(arg.name) if isinstance(arg, Node) else arg
    )

    def compute(_: Mapping[str, Any], values: Values) -> Any:
        args, kwargs = _mapped(named, lambda a: values[a] if isinstance(a, _Name) else a)
        with torch.no_grad():
            return target(*args, **kwargs)

    return compute


class _Name(str):
    pass
